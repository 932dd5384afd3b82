// Makes JSON of the fields of fields.py. It is put together as text, so that no number is rounded.

const SHOWN_LENGTH = 24;

const fieldsOf = (form) => [...form.querySelectorAll("[data-path]")];

export const firstValue = (field) => field.defaultValue ?? field.querySelector("[selected]")?.value ?? "";

export const isEdited = (field) => field.value !== firstValue(field);

export const editsIn = (form) => fieldsOf(form).filter(isEdited);

export function jsonOf(form) {
  const root = new Map();
  for (const field of fieldsOf(form)) {
    const path = JSON.parse(field.dataset.path);
    const holder = path.slice(0, -1).reduce((at, name) => at.get(name) ?? at.set(name, new Map()).get(name), root);
    const json = isEdited(field) ? typedJson(field) : field.dataset.json;
    if (json) holder.set(path.at(-1), json);
  }
  return written(root);
}

/** Such as "cents = 100". */
export function describe(edits) {
  const each = edits.map(({ dataset: { label }, value }) =>
    value.trim() && value.length <= SHOWN_LENGTH && !value.includes("\n") ? `${label} = ${value}` : `your ${label}`,
  );
  return each.length > 2 ? `your ${each.length} changes` : each.join(" and ");
}

/** A field that is not one whole value could pass for others, so the browser refuses it. */
export function validate(field) {
  const { kind } = field.dataset;
  let problem = "";
  if (kind === "number" && !/^-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?$/.test(field.value.trim())) {
    problem = "Give a plain number, such as 1250 or 12.5, with no commas or currency.";
  } else if (kind === "json") {
    try {
      JSON.parse(field.value);
    } catch {
      problem = 'Give one JSON value, such as null, [1, 2] or "text".';
    }
  }
  field.setCustomValidity(problem);
}

function typedJson({ dataset: { kind }, value }) {
  if (kind === "text") return JSON.stringify(value);
  if (kind === "lines")
    return JSON.stringify(
      value
        .split("\n")
        .map((line) => line.trim())
        .filter(Boolean),
    );
  return value.trim();
}

function written(value) {
  if (!(value instanceof Map)) return value;
  return `{${[...value].map(([name, member]) => `${JSON.stringify(name)}:${written(member)}`).join(",")}}`;
}
