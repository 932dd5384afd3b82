// Loads pages, and brings the one on screen up to date without disturbing what a person is typing or reading.

import { request, token } from "./api.js";
import { isEdited } from "./fields.js";
import { steadily } from "./steady.js";

const OF_THE_BROWSER = new Set(["open", "aria-busy", "aria-disabled"]);
const UNITS = [
  ["day", 86400],
  ["hour", 3600],
  ["minute", 60],
];
const relative = new Intl.RelativeTimeFormat("en", { numeric: "always", style: "short" });
const absolute = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "long" });
let lastBegun = 0;
let lastShown = 0;
let needsReplacing = false;

/**
 * Shows the page at the browser's address, and returns whether the server answered. With `replace` it is a new page.
 * With `unbidden`, nobody asked for it.
 */
export async function load({ replace = false, unbidden = false } = {}) {
  const thisLoad = ++lastBegun;
  if (replace) [needsReplacing, lastShown] = [true, thisLoad - 1];
  const fresh = await fetchPage().catch(() => null);
  document.getElementById("offline").hidden = Boolean(fresh);
  if (!fresh || thisLoad <= lastShown) return Boolean(fresh);
  lastShown = thisLoad;
  document.title = fresh.title;
  prepare(fresh);
  const [shown, next] = [document, fresh].map((each) => each.getElementById("page"));
  const isNew = needsReplacing;
  needsReplacing = false;
  if (isNew) {
    steadily(() => shown.replaceWith(next), false);
    (document.querySelector("[autofocus]") ?? document.getElementById("main")).focus({ preventScroll: true });
  } else {
    keepWhatIsBeingAnswered(fresh);
    keepingChatInView(() => update(shown, next), unbidden);
  }
  document.dispatchEvent(new CustomEvent("page-loaded", { detail: { isNew } }));
  return true;
}

/** Takes everything off the screen at once, whether or not the server answers. */
export function clear() {
  document.title = "Turnwire";
  document.getElementById("page").replaceWith(document.getElementById("signed-out").content.cloneNode(true));
  document.dispatchEvent(new CustomEvent("page-loaded", { detail: { isNew: true } }));
  return load({ replace: true });
}

/** Goes to another address of the console. With `stay`, the page does not scroll. */
export async function go(address, stay = false) {
  history.pushState(null, "", address);
  await load({ replace: true });
  if (!stay) scrollToStart();
}

export function scrollToStart() {
  const target = document.getElementById(location.hash.slice(1));
  target?.classList.add("found");
  if (target) target.scrollIntoView({ block: "center" });
  else scrollTo(0, document.querySelector("main.chat") ? document.body.scrollHeight : 0);
}

/** A chat follows its newest words, unless the person has scrolled up. */
export function keepingChatInView(change, unbidden = true) {
  const follows = document.querySelector("main.chat") && innerHeight + scrollY > document.body.scrollHeight - 60;
  steadily(() => {
    change();
    if (follows) scrollTo(0, document.body.scrollHeight);
  }, unbidden);
}

/** Fills in the time and whether the browser holds a token, and takes out the links that this visitor would be refused. */
export function prepare(page) {
  tellTimes(page);
  page.getElementById("sign-out")?.toggleAttribute("hidden", !token());
  const closed = new RegExp(
    `^(${page
      .getElementById("page")
      .dataset.closed.replace(/\{\w+\}/g, "[^/]+")
      .replaceAll(" ", "|")})$`,
  );
  for (const link of page.querySelectorAll('a[href^="/"]')) {
    if (closed.test(new URL(link.getAttribute("href"), location).pathname)) link.removeAttribute("href");
  }
}

export function tellTimes(part) {
  for (const time of part.querySelectorAll("time")) {
    const date = new Date(time.dateTime);
    const seconds = (date - Date.now()) / 1000;
    const [unit, size] = UNITS.find(([, size]) => Math.abs(seconds) >= size) ?? [];
    const soon = seconds > 2 ? `in ${Math.round(seconds)} sec.` : "just now";
    time.textContent = unit ? relative.format(Math.trunc(seconds / size), unit) : soon;
    time.title = absolute.format(date);
  }
}

/** A more urgent card may push one off a full list while someone types in it. */
function keepWhatIsBeingAnswered(fresh) {
  for (const card of document.querySelectorAll(".cards > article")) {
    const isBegun = [...card.querySelectorAll("input:not([type=checkbox]), textarea, select")].some(isEdited);
    const list = fresh.getElementById(card.parentElement.id);
    if (isBegun && list?.hasAttribute("data-overflows") && !fresh.getElementById(card.id))
      list.append(card.cloneNode(true));
  }
}

async function fetchPage() {
  const response = await request(location.href, { signal: AbortSignal.timeout(60_000) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  return page.getElementById("page") && response.status < 500 ? page : null;
}

/** Makes `shown` like `fresh`. An element with an id is only ever matched with that id, so no form changes its subject. */
function update(shown, fresh) {
  if (shown.nodeType !== Node.ELEMENT_NODE) {
    if (shown.nodeValue !== fresh.nodeValue) shown.nodeValue = fresh.nodeValue;
    return;
  }
  if (shown.hasAttribute("data-keep") || shown.isEqualNode(fresh)) return;
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (OF_THE_BROWSER.has(name) || value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
  const wanted = new Set([...fresh.children].map((child) => child.id));
  const byId = new Map();
  for (const child of [...shown.children].filter((child) => child.id)) {
    if (wanted.has(child.id)) byId.set(child.id, child);
    else child.remove();
  }
  let next = shown.firstChild;
  const dropNext = () => {
    const dropped = next;
    next = next.nextSibling;
    dropped.remove();
  };
  for (const child of [...fresh.childNodes]) {
    const match = child.id ? byId.get(child.id) : !next?.id && next?.nodeName === child.nodeName && next;
    while (match && next !== match && next && !next.id) dropNext();
    if (match && match === next) next = next.nextSibling;
    else shown.insertBefore(match || child, next);
    if (match) update(match, child);
  }
  while (next) dropNext();
}
