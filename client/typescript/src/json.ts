/** JSON that keeps numbers exact, and the schemas that describe it. */

import type { StandardJSONSchemaV1, StandardSchemaV1 } from "@standard-schema/spec";
import { compareNumber, isInteger, isLosslessNumber, parse, stringify } from "lossless-json";

/** A schema that both validates and gives its JSON Schema, as those of zod 4.2 and later do. */
export type Schema<Output = unknown> = StandardSchemaV1<unknown, Output> & StandardJSONSchemaV1<unknown, Output>;
export type JsonSchema = Record<string, unknown>;

/** Like `JSON.parse`, but an integer that a number cannot hold exactly becomes a bigint. */
export function parseJson(text: string): unknown {
  return parseNumbersAs(text, Number);
}

/** `inexact` reads each decimal that a number would round. */
export function parseNumbersAs(text: string, inexact: (digits: string) => unknown): unknown {
  const exact = (digits: string) => {
    if (isInteger(digits)) return Number.isSafeInteger(+digits) ? +digits : BigInt(digits);
    return compareNumber(digits, Number.isFinite(+digits) ? `${+digits}` : "0") === 0 ? +digits : inexact(digits);
  };
  // The parser makes a "__proto__" key the object's prototype, whose fields no gate has seen. The clone drops it.
  return structuredClone(parse(text, null, exact));
}

/** Like `JSON.stringify`, but it writes a bigint's digits, and what a Map or a Set holds. Undefined gives "". */
export function jsonText(value: unknown): string {
  return stringify(value, withContents) ?? "";
}

/** `jsonText` of a changed copy of `original`. A number that was left alone keeps its digits. */
export function editedJson(value: unknown, original: string): string {
  return value === undefined ? "" : jsonText(withDigits(value, parse(original || "{}")));
}

function withDigits(value: unknown, original: unknown): unknown {
  if (isLosslessNumber(original)) return value === Number(original.value) ? original : value;
  if (typeof original !== "object" || original === null) return value;
  const inner = (each: unknown, key: PropertyKey) => withDigits(each, Reflect.get(original, key));
  if (Array.isArray(value)) return value.map(inner);
  if (!value || Object.getPrototypeOf(value) !== Object.prototype) return value;
  return Object.fromEntries(Object.entries(value).map(([key, each]) => [key, inner(each, key)]));
}

/** JSON would make each of these `{}`, which a model takes for "nothing found". */
function withContents(_key: string, value: unknown): unknown {
  if (value instanceof Promise || value instanceof Response) {
    throw new TypeError(`a ${value.constructor.name} is not data; await its content`);
  }
  if (value instanceof Map) return Object.fromEntries(value);
  return value instanceof Set ? [...value] : value;
}

export function isSchema(schema: Schema | JsonSchema): schema is Schema {
  return "~standard" in schema;
}

export function schemaText(schema: Schema | JsonSchema): string {
  if (!isSchema(schema)) {
    // It would pass for a JSON Schema whose keywords are all unknown, which allows anything.
    if (Object.values(schema).some((field) => "~standard" in Object(field))) {
      throw new TypeError("a schema's fields go inside an object schema, such as z.object({ ... })");
    }
    return jsonText(schema);
  }
  const { jsonSchema, vendor } = schema["~standard"];
  if (!jsonSchema) {
    throw new TypeError(`this ${vendor} schema cannot give its JSON Schema: upgrade ${vendor}, or pass a JSON Schema`);
  }
  const libraryOptions = vendor === "zod" ? { unrepresentable: "any", override: describeBigint } : {};
  const { $schema: _, ...described } = jsonSchema.input({ target: "draft-2020-12", libraryOptions });
  return jsonText(described);
}

/** zod has no JSON Schema for a bigint. With `parseJson`, it is an integer. */
function describeBigint(node: { zodSchema: { _zod: { def: { type: string } } }; jsonSchema: JsonSchema }): void {
  if (node.zodSchema._zod.def.type === "bigint") node.jsonSchema.type = "integer";
}

/**
 * Parses the text, and checks it if the schema can. `what` names it in the error.
 *
 * JavaScript has no decimal type. So a decimal that a number would round is given as a string, wherever the schema takes one.
 */
export async function parseWith(schema: Schema | JsonSchema, text: string, what: string): Promise<unknown> {
  if (!isSchema(schema)) return parseJson(text);
  let hasDigits = false;
  let value = parseNumbersAs(text, (digits) => {
    hasDigits = true;
    return digits;
  });
  let result = await schema["~standard"].validate(value);
  if (result.issues && hasDigits) {
    const rounded = parseJson(text);
    for (const issue of result.issues) value = replaced(value, rounded, pathOf(issue));
    result = await schema["~standard"].validate(value);
  }
  if (!result.issues) return result.value;
  const issues = result.issues.map((issue) => [pathOf(issue).join("."), issue.message].filter(Boolean).join(": "));
  throw new TypeError(`invalid ${what}: ${issues.join("; ")}`);
}

function pathOf({ path = [] }: StandardSchemaV1.Issue): string[] {
  return path.map((step) => String(typeof step === "object" ? step.key : step));
}

/** `value`, with what `other` has at the path. */
function replaced(value: unknown, other: unknown, [key, ...rest]: string[]): unknown {
  if (key === undefined || typeof value !== "object" || value === null) return other;
  if (Object.hasOwn(value, key)) Reflect.set(value, key, replaced(Reflect.get(value, key), Object(other)[key], rest));
  return value;
}
