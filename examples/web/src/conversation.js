// `useChat`, kept in step with the server. Turnwire's log is the truth, so whenever no reply is streaming the page
// loads it again. That one rule covers a reload, a lost connection, a manager's decision and an approval that expires.
import { useChat } from "@ai-sdk/react";
import { generateId, getToolName, isToolUIPart, lastAssistantMessageIsCompleteWithToolCalls } from "ai";
import { useEffect, useEffectEvent, useRef, useState } from "react";
import { abortRun, pageTools, RequestFailed, rateRun, storedMessages, transport } from "./turnwire.js";

const POLL_MS = 2000;

export const textOf = (message) => message.parts.map((part) => (part.type === "text" ? part.text : "")).join("");
export const isWorking = (message) => ["working", "retrying"].includes(message.metadata?.state);
export const hasEnded = (message) => !isWorking(message) && message.metadata?.state !== "waiting";

const openCalls = (message) => message.parts.filter((part) => isToolUIPart(part) && part.state === "input-available");
const needsStream = (message) =>
  isWorking(message) || openCalls(message).some((call) => getToolName(call) in pageTools);
const mayChange = (message) => !hasEnded(message) || openCalls(message).length > 0;

// A message keeps its id until it has arrived, so sending it again can never run it twice.
const emptyDraft = () => ({ id: generateId(), text: "" });

export function useConversation(id) {
  const [draft, setDraft] = useStoredState(`${id}/draft`, emptyDraft);
  const [edit, setEdit] = useStoredState(`${id}/edit`, () => null);
  const [outbox, setOutbox] = useStoredState(`${id}/outbox`, () => null);
  const [connection, setConnection] = useState("loading");
  const [notice, setNotice] = useState("");
  const [isBusy, setBusy] = useState(false);
  const failure = useRef(null);
  const actedAt = useRef(-Infinity);
  const isActing = useRef(false);

  const chat = useChat({
    id,
    transport,
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithToolCalls,
    onToolCall({ toolCall: { toolName, toolCallId } }) {
      if (toolName in pageTools) chat.addToolOutput({ tool: toolName, toolCallId, output: pageTools[toolName].run() });
    },
    onError(error) {
      failure.current = error;
    },
  });

  /** One request at a time, however fast the clicks come. */
  async function act(request, { keepsNotice = false } = {}) {
    if (isActing.current) return;
    isActing.current = true;
    actedAt.current = performance.now();
    setBusy(true);
    if (!keepsNotice) setNotice("");
    try {
      await request();
    } finally {
      isActing.current = false;
      setBusy(false);
    }
  }

  /** Shows what the server has, and gives back a message that never reached it. */
  const show = useEffectEvent((stored) => {
    const error = failure.current;
    failure.current = null;
    chat.setMessages(stored);
    setConnection("online");
    setOutbox(null);
    const kept = stored.find((message) => message.id === outbox?.id);
    if (outbox && (!kept || textOf(kept) === outbox.original)) {
      setNotice(`Your message was not sent. ${error?.message ?? ""}`);
      if (kept) setEdit(outbox);
      else setDraft({ id: outbox.id, text: [outbox.text, draft.text].filter(Boolean).join("\n") });
    } else if (error instanceof RequestFailed) {
      setNotice(`${error.message} This is where the chat stands now.`);
    }
    if (stored.some(needsStream) && performance.now() - actedAt.current > POLL_MS)
      act(chat.resumeStream, { keepsNotice: true });
  });

  useEffect(() => {
    if (isBusy) return;
    let timer;
    let latest;
    async function catchUp() {
      clearTimeout(timer);
      if (document.hidden) return;
      latest = storedMessages(id).catch(() => null);
      const asked = latest;
      const stored = await asked;
      if (asked !== latest || isActing.current) return;
      if (stored) show(stored);
      else setConnection("offline");
      if (!stored || stored.some(mayChange)) timer = setTimeout(catchUp, POLL_MS);
    }
    catchUp();
    document.addEventListener("visibilitychange", catchUp);
    return () => {
      latest = null;
      clearTimeout(timer);
      document.removeEventListener("visibilitychange", catchUp);
    };
  }, [id, isBusy]);

  // Until the last message is known to have arrived, there is no other.
  const canAct = connection === "online" && !isBusy && !outbox;
  const working = chat.messages.findLast(isWorking);

  return {
    messages: chat.messages,
    connection,
    notice,
    isBusy,
    canAct,
    working,
    draft,
    setDraft,
    edit,
    setEdit,
    send() {
      setOutbox(draft);
      setDraft(emptyDraft());
      act(() => chat.sendMessage({ id: draft.id, parts: [{ type: "text", text: draft.text.trim() }] }));
    },
    sendEdit() {
      setOutbox(edit);
      setEdit(null);
      act(() => chat.sendMessage({ messageId: edit.id, text: edit.text.trim() }));
    },
    regenerate() {
      const question = chat.messages.at(-2);
      setOutbox({ id: question.id, text: textOf(question) });
      act(chat.regenerate);
    },
    decide: (approvalId, approved) =>
      act(async () => {
        await chat.addToolApprovalResponse({ id: approvalId, approved });
        await chat.sendMessage();
      }),
    stop: () => abortRun(working.id).catch((error) => setNotice(`The reply was not stopped. ${error.message}`)),
    async rate(runId, rating) {
      try {
        await rateRun(runId, rating);
      } catch (error) {
        return setNotice(`Your rating was not saved. ${error.message}`);
      }
      const rated = (each) => (each.id === runId ? { ...each, metadata: { ...each.metadata, rating } } : each);
      chat.setMessages((messages) => messages.map(rated));
    },
  };
}

/** State that outlasts a reload of this tab. */
function useStoredState(key, initial) {
  const [value, setValue] = useState(() => JSON.parse(sessionStorage.getItem(key)) ?? initial());
  useEffect(() => sessionStorage.setItem(key, JSON.stringify(value)), [key, value]);
  return [value, setValue];
}
