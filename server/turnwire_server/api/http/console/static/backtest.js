// A backtest's report: for each rule of a draft, the stored calls that did not meet it.

import { count, element, runLink, when } from "./elements.js";

const CALLS_SHOWN = 100;
const FATES = { block: ["stopped", "bad"], ask: ["asked about", "attention"], log: ["logged", "plain"] };

document.addEventListener("click", ({ target }) => {
  if (!target.dataset.example) return;
  const { draft } = target.form.elements;
  draft.value = `${draft.value.trim()}\n\n${target.dataset.example}\n`.trimStart();
  draft.focus();
});

export function backtest({ draft, agent }, findings) {
  const rules = [];
  const letThrough = [];
  const unblocked = [];
  let totals = {};

  function take({ progress, report }) {
    for (const { index = 0, failed = [], ...facts } of report?.rules ?? []) {
      rules[index] ??= { failed: [] };
      const rule = Object.assign(rules[index], facts);
      for (const each of failed) rule.failed.push(each);
    }
    for (const each of report?.letThrough ?? []) letThrough.push(each);
    for (const call of report?.unblocked ?? []) unblocked.push({ call });
    if (report) {
      totals = report;
      findings.replaceChildren(...rules.map((rule) => ruleCard(rule, false)));
    }
    return progress && `Read ${progress.sessionsRead ?? 0} of ${count(progress.sessions, "session")}.`;
  }

  function verdict() {
    if (!totals.calls && !unblocked.length) {
      findings.replaceChildren();
      return ["No stored call fits this period and agent, so nothing was judged.", "attention"];
    }
    findings.replaceChildren(...rules.map((rule) => ruleCard(rule, true)), approvalsCard(totals, letThrough));
    if (unblocked.length) findings.prepend(unblockedCard(unblocked));
    // A call that fails several rules counts once, under the strictest.
    const seen = new Set();
    const [stopped, asked] = ["block", "ask"].map((otherwise) => {
      const before = seen.size;
      for (const rule of rules.filter((each) => each.otherwise === otherwise)) {
        for (const { call } of rule.failed) seen.add(`${call.sessionId} ${call.callId}`);
      }
      return seen.size - before;
    });
    return [
      `Of ${count(totals.calls, "stored call")}, the draft would have stopped ${stopped} and asked about ${asked}.`,
      unblocked.length ? "attention" : "plain",
    ];
  }

  return {
    rpc: "AdminService/BacktestRules",
    request: { draftToml: draft.value, agent: agent.value.trim() },
    take,
    verdict,
  };
}

/** How many calls a rule judged is known only once the report `isWhole`. */
function ruleCard({ name, match, require, otherwise, judged, failed, unmatchedPatterns = [] }, isWhole) {
  const [fate, tone] = FATES[otherwise];
  const tally = isWhole ? `${failed.length} of ${count(judged, "call")}` : `${count(failed.length, "call")} so far`;
  const doubts = unmatchedPatterns.map(
    (pattern) => `It reads the results of “${pattern}”, and there were none. Is that spelt right?`,
  );
  if (isWhole && !judged) doubts.push(`“${match}” matched no call, so this rule was not tried.`);
  return element(
    "section",
    "card",
    element(
      "header",
      "",
      element("h3", "", name),
      judged || !isWhole ? element("span", `pill ${failed.length ? tone : "good"}`, `${tally} ${fate}`) : false,
    ),
    element("code", "text quiet", require),
    ...doubts.map((doubt) => element("p", "banner attention", doubt)),
    callList(failed, ({ error }) => error && `The rule had no value, which may be its own mistake: ${error}`),
  );
}

function approvalsCard({ approvalsGiven, approvalsSpared = 0 }, letThrough) {
  const overruled = ({ decision: { verdict, approver, principal, reason } }) =>
    `${verdict === "VERDICT_DENIED" ? "Denied" : "Edited"} by ${approver ?? principal}${reason ? `: ${reason}` : ""}`;
  return element(
    "section",
    "card",
    element("h3", "", "If these rules took the approver's place"),
    element("p", "", `Of ${count(approvalsGiven, "approval")} given, they would have spared ${approvalsSpared}.`),
    element(
      "p",
      letThrough.length ? "warning" : "",
      `They would have let through ${count(letThrough.length, "call")} that an approver denied or edited.`,
    ),
    element("p", "quiet", "That is with only the draft's own tiers: a tool that keeps a tier of its own still asks."),
    callList(letThrough, overruled),
  );
}

function unblockedCard(calls) {
  const heading = `With no other rules, these would pass ${count(calls.length, "call")} that a rule blocked`;
  return element(
    "section",
    "card",
    element("h3", "warning", heading),
    callList(calls, () => ""),
  );
}

function callList(items, remarkOn) {
  const row = (item) => {
    const { toolName, argumentsExcerpt, time, runId } = item.call;
    return element(
      "li",
      "",
      element(
        "p",
        "about",
        element("code", "text", element("b", "", toolName), " ", argumentsExcerpt),
        when(time),
        runLink(runId, "See the run"),
      ),
      remarkOn(item) && element("p", "text warning", remarkOn(item)),
    );
  };
  const more = items.length - CALLS_SHOWN;
  const rest =
    more > 0 &&
    element("li", "quiet", `And ${count(more, "more call")}, which “turnwire rules backtest --json” lists.`);
  return items.length > 0 && element("ol", "judged", ...items.slice(0, CALLS_SHOWN).map(row), rest);
}
