// Sends what is typed in the chat: each message once, however often it is sent, and with nothing typed meanwhile lost.

import { call, Unanswered } from "./api.js";
import { load } from "./page.js";
import { tell } from "./toast.js";

/** By form: the start that may or may not have arrived. It is sent again under the same request id. */
const unanswered = new WeakMap();
const queues = new WeakMap();

const textOf = (start) => start.input[0].text;
const newId = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

export function say(form) {
  const box = form.elements.message;
  const typed = box.value;
  box.value = "";
  const queue = queues.get(form) ?? { waiting: [], isSending: false };
  queues.set(form, queue);
  if (typed.trim()) queue.waiting.push(typed);
  if (!queue.isSending) return sendAll(form, queue);
}

async function sendAll(form, queue) {
  const box = form.elements.message;
  queue.isSending = true;
  try {
    while (queue.waiting.length) {
      const rest = await sendStartOf(form, queue.waiting[0]);
      queue.waiting.splice(0, 1, ...(rest ? [rest] : []));
    }
    tell("");
  } catch (error) {
    box.value = [...queue.waiting.splice(0), box.value].filter(Boolean).join("\n");
    tell(
      error instanceof Unanswered ? "The server did not answer. Send again: it will not run twice." : error.message,
      true,
    );
  }
  queue.isSending = false;
  await load();
}

/** Sends the text, or only its first lines if they went unanswered before. Returns what is left. */
async function sendStartOf(form, text) {
  const earlier = unanswered.get(form);
  const { agent, session } = form.elements;
  const start =
    earlier && `${text}\n`.startsWith(`${textOf(earlier)}\n`)
      ? earlier
      : {
          requestId: newId(),
          agent: { name: agent.value },
          sessionId: session.value,
          onBusy: "ON_BUSY_STEER",
          input: [{ text }],
        };
  unanswered.delete(form);
  const { ack } = await call("AgentService/Send", { start }).catch((error) => {
    if (error instanceof Unanswered) unanswered.set(form, start);
    throw error;
  });
  if (!session.value && form.isConnected) {
    const address = new URL(location);
    address.searchParams.set("session", ack.sessionId);
    history.pushState(null, "", address);
  }
  session.value = ack.sessionId;
  return text.slice(textOf(start).length).trim();
}
