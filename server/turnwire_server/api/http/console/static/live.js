// Keeps the page current while it is in view: by polling, or by watching its session and showing the reply so far.

import { stream } from "./api.js";
import { keepingChatInView, load } from "./page.js";

const POLL_MS = 3000;
const HIDDEN_POLL_MS = 30_000;
const RECONNECT_MS = 1000;
let pollTimer;
let watching = null;
let reloading = false;
let outOfDate = false;
let draft = { text: "", offsets: {} };

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Starts or stops polling and watching, as the page on screen asks. A browser has few connections for all its tabs. */
export function follow(isNewPage = false) {
  const { poll, watch, after, run } = document.getElementById("main").dataset;
  clearTimeout(pollTimer);
  if (poll !== undefined) pollTimer = setTimeout(pollOnce, document.hidden ? HIDDEN_POLL_MS : POLL_MS);
  if (isNewPage || !watch || document.hidden) {
    watching?.abort();
    watching = null;
    clearDraft();
  }
  if (watch && !watching && !document.hidden) {
    watching = new AbortController();
    watchSession(watch, after, run, watching.signal);
  }
  showDraft();
}

async function pollOnce() {
  if (!(await load({ unbidden: true }))) follow();
}

async function watchSession(sessionId, afterSequence, runId, signal) {
  while (!signal.aborted) {
    try {
      for await (const { events = [] } of stream("AgentService/Watch", { sessionId, afterSequence }, signal)) {
        for (const event of events) {
          afterSequence = event.sequence ?? afterSequence;
          if (!runId || event.runId === runId) take(event);
          else if (event.messageAdded || event.runQueued) reloadSoon(); // The user may have spoken of an approval.
        }
      }
    } catch {
      // The reload below says whether the server is there.
    }
    await sleep(RECONNECT_MS);
    if (signal.aborted) return;
    clearDraft();
    reloadSoon();
  }
}

function take({ sequence, textDelta, previewDiscarded, modelCallEnded }) {
  if (textDelta) {
    const { text = "", block = 0, offset = 0 } = textDelta;
    if (Number(offset) !== (draft.offsets[block] ?? 0)) return;
    draft.offsets[block] = Number(offset) + new TextEncoder().encode(text).length;
    draft.text += text;
  }
  if (previewDiscarded || modelCallEnded) clearDraft();
  // A finished reply stays on screen until the page that holds it has come.
  if (sequence) reloadSoon();
  else showDraft();
}

function clearDraft() {
  draft = { text: "", offsets: {} };
}

function showDraft() {
  const place = document.getElementById("draft");
  if (place && place.textContent !== draft.text) keepingChatInView(() => (place.textContent = draft.text));
}

/** One reload at a time, with a pause after it that grows with its cost. */
async function reloadSoon() {
  outOfDate = true;
  if (reloading) return;
  reloading = true;
  while (outOfDate) {
    outOfDate = false;
    const began = performance.now();
    await load({ unbidden: true });
    await sleep(Math.min(100 + 3 * (performance.now() - began), POLL_MS));
  }
  reloading = false;
}
