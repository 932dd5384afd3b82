// The pieces of a report. Whatever a model or a user wrote goes into text nodes.

import { tellTimes } from "./page.js";

const HIDDEN_MARKS = /\p{Cf}/gu;
const spelt = (mark) => `\\u${mark.codePointAt(0).toString(16).padStart(4, "0")}`;

/** Children that are false or undefined are left out. */
export function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  for (const child of children.filter((each) => (each ?? false) !== false)) {
    made.append(child instanceof Node ? child : String(child).replace(HIDDEN_MARKS, spelt));
  }
  return made;
}

export function when(dateTime) {
  const holder = element("span", "quiet", Object.assign(element("time", ""), { dateTime }));
  tellTimes(holder);
  return holder;
}

/** It opens another tab, since leaving the page would lose the report. Only an opener's tabs are signed in as it is. */
export const runLink = (runId, text) =>
  Object.assign(element("a", "", text), { href: `/console/runs/${runId}`, target: "_blank", rel: "opener" });

export const count = (number, noun) =>
  `${Number(number ?? 0).toLocaleString("en")} ${noun}${Number(number) === 1 ? "" : "s"}`;
