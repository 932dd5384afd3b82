// Streams a report into the page as it grows. A form's `data-report` names its kind: see reports.html.

import { stream } from "./api.js";
import { backtest } from "./backtest.js";
import { rehearsal } from "./rehearsal.js";

/** Each takes the form's fields and the report's place, and gives `{ rpc, request, take(frame), verdict() }`. */
const KINDS = { backtest, rehearsal };
let running = null;

document.addEventListener("page-loaded", ({ detail }) => detail.isNew && running?.abort());

export async function runReport(form) {
  const { start, stop } = form.elements;
  const [report, standing, findings] = ["report", "standing", "findings"].map((id) => document.getElementById(id));
  const tell = (text, tone) => Object.assign(standing, { textContent: text, className: `banner text ${tone}` });
  running = new AbortController();
  const { signal } = running;
  stop.onclick = () => running.abort();
  [start.disabled, stop.hidden, report.hidden] = [true, false, false];
  findings.replaceChildren();
  tell("Starting…", "busy");
  standing.scrollIntoView({ block: "nearest" });
  let soFar = "";
  try {
    const { rpc, request, take, verdict } = KINDS[form.dataset.report](form.elements, findings);
    const days = Number(form.elements.days.value);
    if (days) request.sinceTime = new Date(Date.now() - days * 86_400_000).toISOString();
    for await (const frame of stream(rpc, request, signal)) {
      soFar = take(frame) ?? soFar;
      if (soFar) tell(soFar, "busy");
    }
    tell(...verdict(soFar));
  } catch (error) {
    const cause = signal.aborted ? "It was stopped." : error.message;
    tell(soFar ? `${soFar} ${cause} The report is not whole.` : cause, signal.aborted ? "attention" : "bad");
  } finally {
    [start.disabled, stop.hidden] = [false, true];
  }
}
