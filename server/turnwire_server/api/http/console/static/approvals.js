// An approval has one Approve button. It says what it will do, and does only what its card showed.

import { describe, editsIn, firstValue, jsonOf, validate } from "./fields.js";
import { load } from "./page.js";
import { factsAround } from "./steady.js";

const SUMMARY_LENGTH = 120;

/** Brings the card's button and warning into line with its fields. */
export function showEdits(form) {
  const place = form.querySelector("[data-edits]");
  if (!place) return;
  for (const field of form.querySelectorAll("[data-path]")) validate(field);
  const edits = editsIn(form);
  place.textContent = edits.length ? ` with ${describe(edits)}` : "";
}

/** A card's call in a line, as the model asked for it unless other arguments are given. */
function callOn(card, given = card.querySelector(".arguments")?.textContent ?? "") {
  const name = (card.querySelector("h3 code") ?? card.querySelector("h3")).textContent;
  const line = `${name} ${given.replace(/\n\s*/g, " ")}`.trim();
  return line.length > SUMMARY_LENGTH ? `${line.slice(0, SUMMARY_LENGTH)}…` : line;
}

export const goneText = (card) =>
  `${callOn(card)} no longer waits. It may have run, with these or other values, or not at all: its run shows which.`;

/** The call that a card's button would send. */
export const summaryOf = (card) =>
  card.querySelector("[data-edits]:not(:empty)") ? `${callOn(card, jsonOf(card))} (edited)` : callOn(card);

export function undoEdits(form) {
  for (const field of editsIn(form)) field.value = firstValue(field);
  showEdits(form);
}

/** The command for what the button says, given the plain decision. */
export function asEdited(form, { approve, ...decision }) {
  if (!approve || !editsIn(form).length) return { decide: { ...decision, approve } };
  return { approveEdited: { ...decision, argumentsJson: jsonOf(form) } };
}

/** A card may be seconds old, and its user may have said "stop" since. Returns the Approve buttons that still stand. */
export async function stillAsShown(buttons) {
  const shown = buttons.map(factsAround);
  if (!(await load())) throw new Error("The server is not answering, so nothing was approved.");
  return buttons.filter((button, index) => button.isConnected && factsAround(button) === shown[index]);
}
