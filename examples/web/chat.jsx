import { useChat } from "@ai-sdk/react";
import {
  DefaultChatTransport,
  isToolUIPart,
  getToolName,
  lastAssistantMessageIsCompleteWithApprovalResponses,
  lastAssistantMessageIsCompleteWithToolCalls,
} from "ai";
import { createRoot } from "react-dom/client";

const signIn = async () => (await fetch("/sign-in")).json();
const headers = async () => ({ authorization: `Bearer ${(await signIn()).token}` });
const { api } = await signIn();

// The chat's id is all that the page keeps. Turnwire has the conversation.
const id = (sessionStorage.chatId ??= crypto.randomUUID());

async function storedMessages() {
  const response = await fetch(`${api}/${id}/messages`, { headers: await headers() });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

const tools = { local_time: { description: "The customer's local date and time." } };
const transport = new DefaultChatTransport({
  api: `${api}?sdk=7`,
  headers,
  // The server has the earlier messages, and needs their ids only to tell whether this tab is out of date.
  prepareSendMessagesRequest: ({ id, messages, trigger }) => {
    const earlier = messages.slice(0, -1).map((message) => ({ id: message.id }));
    return { body: { id, trigger, tools, messages: [...earlier, messages.at(-1)] } };
  },
});

function Chat({ stored }) {
  const chat = useChat({
    id,
    transport,
    messages: stored,
    resume: true,
    onToolCall: ({ toolCall: { toolName, toolCallId } }) => {
      if (toolName === "local_time") chat.addToolOutput({ tool: toolName, toolCallId, output: new Date().toString() });
    },
    sendAutomaticallyWhen: (state) =>
      lastAssistantMessageIsCompleteWithToolCalls(state) || lastAssistantMessageIsCompleteWithApprovalResponses(state),
  });
  const shown = chat.messages.filter((message) => message.parts.length);
  const isUnanswered = Boolean(chat.error) && shown.at(-1)?.role === "user";
  function reconnect() {
    if (!isUnanswered) return chat.resumeStream();
    // Sending it again is safe: a message that did arrive runs again only if its run failed.
    chat.setMessages(shown);
    return chat.sendMessage();
  }
  return (
    <>
      <h1>Shop support</h1>
      {!shown.length && <p>Ask for a refund of order 7, or what time it is. Try a reload in mid-reply.</p>}
      {shown.map((message) => (
        <div key={message.id} className={message.role}>
          {message.parts.map((part, index) => (
            <Part key={index} part={part} decide={chat.addToolApprovalResponse} isIdle={chat.status === "ready"} />
          ))}
        </div>
      ))}
      {chat.error && (
        <p role="alert">
          {explain(chat.error)} <button onClick={reconnect}>Reconnect</button>
        </p>
      )}
      <form action={(form) => void chat.sendMessage({ text: form.get("text") })}>
        <input name="text" aria-label="Message" autoComplete="off" autoFocus required />
        <button disabled={isUnanswered}>Send</button>
      </form>
    </>
  );
}

/** A refusal comes as JSON, and a broken connection as plain words. */
function explain(error) {
  try {
    return JSON.parse(error.message).message;
  } catch {
    return error.message;
  }
}

function Part({ part, decide, isIdle }) {
  if (part.type === "text") return <p>{part.text}</p>;
  if (!isToolUIPart(part)) return null;
  // A possible repeat, or what a rule keeps for staff, is not put to the customer. The reply just stops at its call.
  const waitsForShop = isIdle && part.state === "input-available" && part.providerExecuted;
  return (
    <div className="call">
      <strong>{part.title ?? getToolName(part)}</strong> <code>{JSON.stringify(part.input)}</code>
      {waitsForShop && <p>The shop will check this first.</p>}
      {part.state === "approval-requested" && part.approval.descriptor?.earlierPreview && (
        <p role="alert">
          You approved “{part.approval.descriptor.earlierPreview}”, but it is now “{part.approval.descriptor.preview}”.
        </p>
      )}
      {part.state === "approval-requested" && (
        <p>
          <button onClick={() => decide({ id: part.approval.id, approved: true })}>Approve</button>{" "}
          <button onClick={() => decide({ id: part.approval.id, approved: false })}>Deny</button>
        </p>
      )}
      {part.state === "output-available" && <p>{String(part.output)}</p>}
      {part.state === "output-error" && <p>{part.errorText}</p>}
      {part.state === "output-denied" && <p>Denied.</p>}
    </div>
  );
}

const root = createRoot(document.getElementById("chat"));
storedMessages().then(
  (stored) => root.render(<Chat stored={stored} />),
  (error) => root.render(<p role="alert">{explain(error)}</p>),
);
