// Sends forms to the RPC that their `data-rpc` names. A field's name is its path in the request, such as "command.runId".

import { call } from "./api.js";
import { asEdited, goneText, showEdits, stillAsShown, summaryOf, undoEdits } from "./approvals.js";
import { dropDraft, saveDraft } from "./drafts.js";
import { editsIn, jsonOf } from "./fields.js";
import { load } from "./page.js";
import { tell } from "./toast.js";

const MAX_LISTED = 10;
const sending = new WeakSet();

export async function submit(form, button) {
  const { done, then, confirm: question } = { ...form.dataset, ...button?.dataset };
  if (sending.has(form) || (question && !confirm(question))) return;
  sending.add(form);
  form.ariaBusy = "true";
  try {
    const request = requestOf(form, button);
    const isApproval = button?.dataset.action === "approve";
    const approved = isApproval && approvedText(form);
    if (isApproval && !(await stillAsShown([button])).length) throw new Error(whyNotApproved(button));
    const answer = await send(request);
    if (then === "name-tools") tellOfTools(done, answer);
    else tell(approved || done);
  } catch (error) {
    tell(error.message, true);
  } finally {
    sending.delete(form);
    form.ariaBusy = null;
  }
  await load();
}

/** Presses one button on each selected card of a group. */
export async function submitSelected(group, action) {
  const cards = [...group.querySelectorAll("[data-pick]:checked")].map((box) => box.closest("article"));
  const buttons = cards.map((card) => card.querySelector(`[data-action="${action}"]`)).filter(Boolean);
  if (!buttons.every((button) => button.formNoValidate || button.form.reportValidity())) return;
  if (!buttons.length) return tell(`None of those has a button to ${action}.`);
  const listed = buttons.map((button) => button.closest("article"));
  // Edited ones come first, so that none is left off the list.
  listed.sort((one, other) => editsIn(other).length - editsIn(one).length);
  const lines = [...listed.slice(0, MAX_LISTED).map(summaryOf), ...(listed.length > MAX_LISTED ? ["…"] : [])];
  if (!confirm([`${action[0].toUpperCase()}${action.slice(1)} the ${buttons.length} selected?`, ...lines].join("\n")))
    return;
  const requests = new Map(buttons.map((button) => [button, requestOf(button.form, button)]));
  const standing =
    action === "approve" ? await stillAsShown(buttons).catch((error) => tell(error.message, true)) : buttons;
  if (!standing) return;
  const refusals = buttons.filter((button) => !standing.includes(button)).map(whyNotApproved);
  const left = cards.length > buttons.length ? ["The others have no such button."] : [];
  for (const button of standing) await send(requests.get(button)).catch((error) => refusals.push(error.message));
  group.querySelector("[data-pick-all]").checked = false;
  const reasons = [...new Set(refusals)].slice(0, 3);
  tell(
    [`${buttons.length - refusals.length} of ${cards.length} done.`, ...reasons, ...left].join(" "),
    refusals.length > 0,
  );
  await load();
}

document.addEventListener("input", ({ target }) => takeTyping(target));
document.addEventListener("click", ({ target }) => {
  if (!target.matches("[data-undo]")) return;
  undoEdits(target.form);
  takeTyping(target);
});
// A field that is refused must be in view to say why.
document.addEventListener("invalid", ({ target }) => target.closest("details")?.toggleAttribute("open", true), {
  capture: true,
});

function takeTyping({ form }) {
  const card = form?.closest("article[id]");
  if (!card) return;
  showEdits(form);
  saveDraft(card);
}

function whyNotApproved(button) {
  const card = button.closest("article");
  if (!card.isConnected) return `Your click did nothing. ${goneText(card)}`;
  return `${summaryOf(card)} changed just now, and still waits. Read it again.`;
}

function approvedText(form) {
  const caution = editsIn(form).length ? " It comes back here if your values need another approval." : "";
  return `Approved ${summaryOf(form.closest("article"))}.${caution}`;
}

async function send({ form, rpc, message }) {
  const card = form.closest("article[id]");
  if (card) dropDraft(card); // Its card may go before the answer comes.
  try {
    const answer = await call(rpc, message);
    form.reset();
    return answer;
  } catch (error) {
    if (error.code === "failed_precondition" && form.querySelector("[data-edits]")) {
      throw new Error(`Your click did nothing. ${goneText(card)}`);
    }
    if (card) saveDraft(card);
    // The name of the request's field means nothing to whoever pressed the button.
    throw new Error(error.message.replace(/^\w+(\.\w+)+: (.)/, (_, _part, first) => first.toUpperCase()));
  }
}

function requestOf(form, button) {
  const message = {};
  for (const field of form.querySelectorAll("input[name], textarea[name]")) put(message, field.name, field.value);
  if (button?.name) put(message, button.name, JSON.parse(button.value));
  if (form.dataset.fieldsIn) put(message, form.dataset.fieldsIn, jsonOf(form));
  if (message.command?.decide) message.command = asEdited(form, message.command.decide);
  return { form, rpc: button?.dataset.rpc ?? form.dataset.rpc, message };
}

function put(message, path, value) {
  const steps = path.split(".");
  const holder = steps
    .slice(0, -1)
    .reduce((at, step, index) => (at[step] ??= steps[index + 1] === "0" ? [] : {}), message);
  holder[steps.at(-1)] = value;
}

function tellOfTools(done, { toolNames = [], warning = "" }) {
  const named = toolNames.length ? `${done} ${toolNames.join(", ")}` : "";
  tell([named, warning].filter(Boolean).join(". "), Boolean(warning));
}
