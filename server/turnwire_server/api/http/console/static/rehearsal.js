// Runs a rehearsal, and shows its report as it grows. Whatever a model or a user wrote goes into text nodes.

import { stream } from "./api.js";
import { tellTimes } from "./page.js";

const TONES = { same: "good", different: "attention", diverged: "attention", incomplete: "bad" };
const HIDDEN_MARKS = /\p{Cf}/gu;
let running = null;

export const stopRehearsal = () => running?.abort();

export async function rehearse(form) {
  const { agent, days, rated, maxCostUsd, start, stop } = form.elements;
  const sinceTime = new Date(Date.now() - days.value * 86_400_000).toISOString();
  const request = { agent: agent.value.trim(), sinceTime, rated: rated.value, maxCostUsd: maxCostUsd.value.trim() };
  const [report, standing, totals, list] = ["report", "standing", "totals", "cases"].map((id) => document.getElementById(id));
  const tell = (text, tone) => Object.assign(standing, { textContent: text, className: `banner ${tone}` });
  const cases = [];
  let soFar = "";
  let stoppedBecause;
  const { signal } = (running = new AbortController());
  [start.disabled, stop.hidden, report.hidden] = [true, false, false];
  for (const part of [totals, list]) part.replaceChildren();
  tell("Choosing runs…", "busy");
  try {
    for await (const { progress, report: part } of stream("AdminService/Rehearse", request, signal)) {
      if (!progress) continue;
      stoppedBecause ??= part?.stoppedBecause;
      for (const each of part?.cases ?? []) {
        cases.push(each);
        list.append(caseCard(each));
        totals.replaceChildren(sideBySide(totalsOf(cases.map(({ real }) => real)), totalsOf(cases.map(({ rehearsed }) => rehearsed))));
      }
      const outcomes = Object.keys(TONES).map((name) => [cases.filter((each) => outcomeOf(each) === name).length, name]);
      const tally = outcomes.filter(([times]) => times).map((pair) => ` ${pair.join(" ")}.`).join("");
      const cost = Number(progress.costUsd) ? `, for ${dollars(progress.costUsd)}` : "";
      soFar = `Rehearsed ${progress.runsDone ?? 0} of ${progress.runs} runs${cost}.${tally}`;
      tell(soFar, "busy");
    }
    if (stoppedBecause) tell(`${soFar} It stopped early, since ${stoppedBecause}.`, "attention");
    else tell(soFar, "plain");
  } catch (error) {
    tell(`${soFar} ${signal.aborted ? "It was stopped." : error.message}`.trim(), signal.aborted ? "attention" : "bad");
  } finally {
    [start.disabled, stop.hidden] = [false, true];
  }
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  const spelt = (mark) => `\\u${mark.codePointAt(0).toString(16).padStart(4, "0")}`;
  made.append(...children.map((child) => (child instanceof Node ? child : String(child).replace(HIDDEN_MARKS, spelt))));
  return made;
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
  return { End: side.stopReason ? word(side.stopReason) : "stopped", ...totalsOf([side]), ...names, Answer: side.answer ?? "" };
}

function sideBySide(real, rehearsed, writes = []) {
  const row = (name, ...cells) => element("tr", "", element("th", "", name), ...cells.map((cell) => element("td", "text", cell ?? "")));
  const head = element("tr", "", ...["", "Real", "Rehearsed"].map((name) => element("th", "", name)));
  const changes = writes.map((each) => row(`${each.toolName}: ${word(each.change)}`, each.realArguments, each.rehearsedArguments));
  return element("table", "sides", head, ...changes, ...Object.keys(real).map((name) => row(name, real[name], rehearsed[name])));
}

function caseCard(each) {
  const outcome = outcomeOf(each);
  const time = Object.assign(element("time", ""), { dateTime: each.createTime });
  // In another tab, since leaving this page would lose a report that was paid for.
  const link = Object.assign(element("a", "", "The real run"), { href: `/console/runs/${each.runId}`, target: "_blank" });
  const card = element(
    "details",
    "card",
    element("summary", "", element("span", `pill ${TONES[outcome]}`, outcome), " ", time, " ", element("bdi", "", each.input?.slice(0, 120) ?? "")),
    element("p", "text warning", each.reason ? `Stopped: ${each.reason}` : ""),
    sideBySide(factsOf(each.real), factsOf(each.rehearsed), each.writes),
    link,
  );
  card.open = outcome !== "same";
  tellTimes(card);
  return card;
}
