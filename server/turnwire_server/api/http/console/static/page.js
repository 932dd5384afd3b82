// Loads pages, and brings the one on screen up to date without disturbing what a person is typing or reading.

import { request, token } from "./api.js";

const UNITS = [["day", 86400], ["hour", 3600], ["minute", 60]];
const relative = new Intl.RelativeTimeFormat("en", { numeric: "always", style: "short" });
const absolute = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "long" });
const CARDS_MOVED_MS = 700;
let cardsMovedTimer;
let latestLoad = 0;
let needsReplacing = false;

/** Shows the page at the browser's address, as a new page if `replace`. Returns whether the server answered. */
export async function load(replace = false) {
  const thisLoad = ++latestLoad;
  needsReplacing ||= replace;
  const fresh = await fetchPage().catch(() => null);
  document.getElementById("offline").hidden = Boolean(fresh);
  if (!fresh || thisLoad !== latestLoad) return Boolean(fresh);
  document.title = fresh.title;
  prepare(fresh);
  const [shown, next] = [document, fresh].map((each) => each.getElementById("page"));
  const isNew = needsReplacing;
  needsReplacing = false;
  if (isNew) {
    shown.replaceWith(next);
    (document.querySelector("[autofocus]") ?? document.getElementById("main")).focus({ preventScroll: true });
  } else {
    const cards = [...shown.querySelectorAll("article")];
    const said = (page) => [...page.querySelectorAll(".said")].map((each) => each.textContent).join();
    const userSaidMore = said(shown) !== said(next);
    keepingChatInView(() => update(shown, next));
    if (userSaidMore || cards.some((card) => !card.isConnected)) ignoreClicksOnCards();
  }
  document.dispatchEvent(new CustomEvent("page-loaded", { detail: { isNew } }));
  return true;
}

/** Goes to another address of the console. With `stay`, the page does not scroll. */
export async function go(address, stay = false) {
  history.pushState(null, "", address);
  await load(true);
  if (!stay) scrollToStart();
}

export function scrollToStart() {
  const target = document.getElementById(location.hash.slice(1));
  target?.classList.add("found");
  if (target) target.scrollIntoView({ block: "center" });
  else scrollTo(0, document.querySelector("main.chat") ? document.body.scrollHeight : 0);
}

/** A chat follows its newest words, unless the person has scrolled up. */
export function keepingChatInView(change) {
  const follows = document.querySelector("main.chat") && innerHeight + scrollY > document.body.scrollHeight - 60;
  change();
  if (follows) scrollTo(0, document.body.scrollHeight);
}

/** Fills in what only the browser knows: the time, and whether it holds a token. */
export function prepare(page) {
  tellTimes(page);
  page.getElementById("sign-out")?.toggleAttribute("hidden", !token());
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

/** When a card goes or changes, a click that was meant for it as it was must not decide what is now under the pointer. */
function ignoreClicksOnCards() {
  document.body.toggleAttribute("data-cards-moved", true);
  clearTimeout(cardsMovedTimer);
  cardsMovedTimer = setTimeout(() => document.body.removeAttribute("data-cards-moved"), CARDS_MOVED_MS);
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
    if (name === "open" || value === shown.getAttribute(name)) continue;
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
