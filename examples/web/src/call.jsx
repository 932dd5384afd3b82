import { getToolName } from "ai";
import { pageTools } from "./turnwire.js";

const STATUSES = {
  asked: "Waiting for your approval",
  for_staff: "Waiting for a manager",
  withdrawn: "Cancelled",
  expired: "Expired",
  denied: "Denied",
  repeat: "Already done",
  running: "In progress",
  done: "Done",
  failed: "Not completed",
};
const EXPLANATIONS = {
  for_staff: "You can go on writing. The result will appear here.",
  withdrawn: "The chat moved on, so it was not done.",
  expired: "Nobody decided in time, so it was not done.",
  denied: "It was not done.",
  repeat: "It was not done a second time.",
};

function statusOf(part, { approval, isRepeat }, isOvertaken) {
  if (isRepeat) return "repeat";
  if (["withdrawn", "expired", "denied"].includes(approval)) return approval;
  if (part.state === "output-available") return "done";
  if (part.state === "output-error") return "failed";
  if (approval === "asked" && part.state === "approval-requested") return isOvertaken ? "withdrawn" : "asked";
  return approval === "for_staff" ? approval : "running";
}

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value));

/** Your own tools get their own words here. The rest show their arguments. */
function summaryOf(name, input) {
  const { order, cents } = input ?? {};
  if (name !== "refund" || !Number.isInteger(cents)) return asText(input);
  return `${(cents / 100).toLocaleString("en", { style: "currency", currency: "USD" })} of order ${order}`;
}

export function Call({ part, facts, isOvertaken, chat }) {
  const name = getToolName(part);
  if (name in pageTools) return null;
  const status = statusOf(part, facts, isOvertaken);
  const { preview, earlierPreview } = (status === "asked" && part.approval.descriptor) || {};
  const detail = EXPLANATIONS[status] ?? preview ?? part.errorText ?? asText(part.output);
  // The second half of a double click may land on the next approval.
  const decide = (approved) => (click) => click.detail < 2 && chat.decide(part.approval.id, approved);
  return (
    <section className={`call ${status}`} aria-label={part.title ?? name}>
      {facts.isCutOff && <p className="hint">From an earlier version of this chat.</p>}
      <h2>
        {part.title ?? name} <span className="status">{STATUSES[status]}</span>
      </h2>
      <p className="summary">{summaryOf(name, part.input)}</p>
      {earlierPreview && <p className="error">This has changed since you approved “{earlierPreview}”</p>}
      {detail && <p className="hint">{detail}</p>}
      {status === "asked" && (
        <div className="decision">
          <button type="button" className="primary" disabled={!chat.canAct} onClick={decide(true)}>
            Approve
          </button>
          <button type="button" disabled={!chat.canAct} onClick={decide(false)}>
            Deny
          </button>
        </div>
      )}
    </section>
  );
}
