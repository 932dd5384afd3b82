// A rehearsal's report: each stored run beside how it would have gone.

import { count, element, runLink, when } from "./elements.js";

const TONES = { same: "good", different: "attention", diverged: "attention", incomplete: "bad" };

export function rehearsal({ agent, rated, maxCostUsd }, findings) {
  const totals = element("section", "card");
  const cases = [];
  let stoppedBecause;

  function take({ progress, report }) {
    if (!progress) return undefined;
    stoppedBecause ??= report?.stoppedBecause;
    for (const each of report?.cases ?? []) {
      if (!cases.length) findings.append(totals);
      cases.push(each);
      findings.append(caseCard(each));
    }
    if (report?.cases) totals.replaceChildren(...totalsCard(cases));
    const outcomes = Object.keys(TONES).map((name) => [cases.filter((each) => outcomeOf(each) === name).length, name]);
    const tally = outcomes
      .filter(([times]) => times)
      .map((pair) => ` ${pair.join(" ")}.`)
      .join("");
    const cost = Number(progress.costUsd) ? `, for ${dollars(progress.costUsd)}` : "";
    return `Rehearsed ${progress.runsDone ?? 0} of ${count(progress.runs, "run")}${cost}.${tally}`;
  }

  function verdict(soFar) {
    if (stoppedBecause) return [`${soFar} It stopped early, since ${stoppedBecause}.`, "attention"];
    return cases.length
      ? [soFar, "plain"]
      : ["No ended run of this agent fits, so nothing was rehearsed.", "attention"];
  }

  const request = { agent: agent.value.trim(), rated: rated.value, maxCostUsd: maxCostUsd.value.trim() };
  return { rpc: "AdminService/Rehearse", request, take, verdict };
}

/** An enum's value without its prefix of two words, such as "not reached". */
const word = (value) => value.split("_").slice(2).join(" ").toLowerCase();
const outcomeOf = (each) => word(each.outcome);
const dollars = (amount) => `$${Number(amount).toFixed(4)}`;

function totalsOf(sides) {
  const sum = (amountOf) => sides.reduce((total, side) => total + Number(amountOf(side ?? {}) ?? 0), 0);
  return {
    Writes: sum((side) => side.writes),
    Approvals: sum((side) => side.approvals?.length),
    "Rules broken": sum((side) => side.brokenRules?.length),
    Steps: sum((side) => side.steps),
    Cost: sides.some((side) => side?.costUsd) ? dollars(sum((side) => side.costUsd)) : "",
  };
}

function factsOf(side = {}) {
  const names = { Approvals: side.approvals?.join(", ") ?? 0, "Rules broken": side.brokenRules?.join(", ") ?? 0 };
  return {
    End: side.stopReason ? word(side.stopReason) : "stopped",
    ...totalsOf([side]),
    ...names,
    Answer: side.answer ?? "",
  };
}

function sideBySide(real, rehearsed, writes = []) {
  const row = (name, ...cells) =>
    element(
      "tr",
      cells[0] === cells[1] ? "same" : "",
      element("th", "", name),
      ...cells.map((cell) => element("td", "text", cell ?? "")),
    );
  const head = element("tr", "", ...["", "Real", "Rehearsed"].map((name) => element("th", "", name)));
  const changes = writes.map((each) =>
    row(`${each.toolName}: ${word(each.change)}`, each.realArguments, each.rehearsedArguments),
  );
  return element(
    "table",
    "sides",
    head,
    ...changes,
    ...Object.keys(real).map((name) => row(name, real[name], rehearsed[name])),
  );
}

const wasCutShort = (each) => ["diverged", "incomplete"].includes(outcomeOf(each));

/** A run that was cut short would pass for a cheap one with few writes. */
function totalsCard(cases) {
  const whole = cases.filter((each) => !wasCutShort(each));
  const leftOut = cases.length - whole.length;
  return [
    element("h3", "", `Totals of the ${count(whole.length, "run")} played to an end`),
    leftOut > 0 && element("p", "quiet", `They leave out ${count(leftOut, "run")} cut short, whose end is not known.`),
    whole.length > 0 &&
      sideBySide(totalsOf(whole.map(({ real }) => real)), totalsOf(whole.map(({ rehearsed }) => rehearsed))),
  ].filter(Boolean);
}

function caseCard(each) {
  const outcome = outcomeOf(each);
  const card = element(
    "details",
    "card case",
    element(
      "summary",
      "",
      element("span", `pill ${TONES[outcome]}`, outcome),
      " ",
      element("bdi", "", each.input?.slice(0, 120)),
      " ",
      when(each.createTime),
    ),
    wasCutShort(each) &&
      element(
        "p",
        `banner text ${TONES[outcome]}`,
        `Stopped: ${each.reason}\nNothing is known of what would have followed.`,
      ),
    sideBySide(factsOf(each.real), factsOf(each.rehearsed), each.writes),
    runLink(each.runId, "See the real run"),
  );
  card.open = outcome !== "same";
  return card;
}
