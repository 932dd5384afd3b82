// What is typed in a card stays with that card, on every page of this tab, until it is sent or the card goes.

import { goneText, showEdits } from "./approvals.js";
import { isEdited } from "./fields.js";
import { tell } from "./toast.js";

const PREFIX = "turnwire-draft-";
/** The cards on screen that have a draft. */
const begun = new Set();

const fieldsOf = (card) => [...card.querySelectorAll("input:not([type=hidden], [type=checkbox]), textarea, select")];
// Tokens differ in which fields they get, so a field goes by its name and not its place.
const nameOf = (field) => field.dataset.path ?? field.name;

export function saveDraft(card) {
  const typed = fieldsOf(card).filter(isEdited);
  if (!typed.length) return dropDraft(card);
  begun.add(card);
  sessionStorage.setItem(PREFIX + card.id, JSON.stringify(typed.map((field) => [nameOf(field), field.value])));
}

export function dropDraft(card) {
  begun.delete(card);
  sessionStorage.removeItem(PREFIX + card.id);
}

/** Whoever signs in next must not be handed them. */
export function dropAllDrafts() {
  begun.clear();
  for (const key of Object.keys(sessionStorage).filter((each) => each.startsWith(PREFIX)))
    sessionStorage.removeItem(key);
}

/** After each load. Someone whose card has gone must not think that their edit was what ran. */
export function restoreDrafts(isNewPage) {
  for (const card of [...begun].filter((each) => !each.isConnected)) {
    begun.delete(card);
    if (isNewPage) continue;
    tell(`What you typed was not sent. ${goneText(card)}`, true);
  }
  for (const card of document.querySelectorAll("article[id]")) {
    const typed = new Map(JSON.parse(sessionStorage.getItem(PREFIX + card.id) ?? "[]"));
    if (!typed.size || begun.has(card)) continue;
    begun.add(card);
    for (const field of fieldsOf(card).filter((each) => typed.has(nameOf(each)))) {
      field.value = typed.get(nameOf(field));
      field.closest("details")?.toggleAttribute("open", true);
      showEdits(field.form);
    }
  }
}
