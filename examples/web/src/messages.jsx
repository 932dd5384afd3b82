import { isToolUIPart } from "ai";
import { Call } from "./call.jsx";
import { Composer } from "./composer.jsx";
import { hasEnded, textOf } from "./conversation.js";

const ENDINGS = {
  aborted: "Stopped.",
  output_limit: "This reply was too long, and was cut short.",
  step_limit: "This took too many steps, and was stopped.",
};
const RATINGS = { Helpful: 1, "Not helpful": -1 };

// An aside is answered while a call waits for someone else. It leaves that call alone, and cannot be edited.
const isAside = (reply) => reply?.metadata?.source === "aside";

export function Question({ message, later, chat }) {
  const text = textOf(message);
  if (chat.edit?.id === message.id) {
    return (
      <Composer
        label="Edit your message"
        draft={chat.edit}
        onChange={chat.setEdit}
        onSend={chat.sendEdit}
        canSend={chat.canAct}
      >
        <p className="hint">This replaces what follows, and cancels what still waits. It undoes no refund.</p>
        <button type="button" onClick={() => chat.setEdit(null)}>
          Cancel
        </button>
      </Composer>
    );
  }
  return (
    <article className="question" aria-label="You">
      <p>{text}</p>
      <div className="actions">
        {!isAside(later[0]) && (
          <button
            type="button"
            disabled={!chat.canAct}
            onClick={() => chat.setEdit({ id: message.id, text, original: text })}
          >
            Edit
          </button>
        )}
      </div>
    </article>
  );
}

export function Reply({ message, later, chat }) {
  const { state, error, source, rating, calls = {} } = message.metadata ?? {};
  // The server has cancelled the approvals of this reply, but its stream tells only of the new one.
  const isOvertaken = chat.isBusy && later.some((each) => each.metadata?.state && !each.metadata.source);
  const wasCancelled = Object.values(calls).some((call) => call.approval === "withdrawn");
  return (
    <article className="reply" aria-label="Assistant">
      {message.parts.map((part, index) => {
        const key = part.toolCallId ?? index;
        if (part.type === "text") return <p key={key}>{part.text}</p>;
        if (!isToolUIPart(part) || part.state === "input-streaming") return null;
        return <Call key={key} part={part} facts={calls[key] ?? {}} isOvertaken={isOvertaken} chat={chat} />;
      })}
      {error && <p className="error">{error}</p>}
      {state in ENDINGS && !wasCancelled && <p className="hint">{ENDINGS[state]}</p>}
      {state && hasEnded(message) && (
        <div className="actions">
          {Object.entries(RATINGS).map(([label, score]) => (
            <button
              key={label}
              type="button"
              aria-pressed={rating === score}
              disabled={!chat.canAct}
              onClick={() => chat.rate(message.id, rating === score ? 0 : score)}
            >
              {label}
            </button>
          ))}
          {!later.length && !source && chat.messages.at(-2)?.role === "user" && (
            <button type="button" disabled={!chat.canAct} onClick={chat.regenerate}>
              {error ? "Try again" : "Regenerate"}
            </button>
          )}
        </div>
      )}
    </article>
  );
}
