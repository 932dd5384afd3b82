// Everything that the page asks of Turnwire, which it reaches directly with a token from the shop.
import { DefaultChatTransport } from "ai";

const CHAT = "/chat/support";
// An open stream has a heartbeat every 15 seconds, so a longer silence is a dead connection.
const SILENCE_MS = 35_000;
const TOKEN_REUSE_MS = 60_000;

export const pageTools = {
  local_time: { description: "The customer's local date and time.", run: () => new Date().toString() },
};

/** A request that got no reply to show. Its message is fit for the customer. */
export class RequestFailed extends Error {
  constructor(message, reason) {
    super(message);
    this.reason = reason;
  }
}

let signedIn = { until: 0 };

async function signIn(signal) {
  if (Date.now() < signedIn.until) return signedIn;
  const response = await fetch("/sign-in", { signal });
  if (!response.ok) throw new Error(`sign-in: ${response.status}`);
  signedIn = { ...(await response.json()), until: Date.now() + TOKEN_REUSE_MS };
  return signedIn;
}

async function request(path, options = {}) {
  const silence = new AbortController();
  const signal = AbortSignal.any([silence.signal, options.signal].filter(Boolean));
  let timer;
  const expectMore = () => {
    clearTimeout(timer);
    timer = setTimeout(() => silence.abort(new Error("The connection went silent.")), SILENCE_MS);
  };
  let response;
  try {
    expectMore();
    const { url, token } = await signIn(signal);
    const headers = { "content-type": "application/json", authorization: `Bearer ${token}` };
    response = await fetch(url + path, { ...options, headers, signal });
  } catch (error) {
    throw options.signal?.aborted ? error : new RequestFailed("The connection was lost.");
  }
  if (!response.ok) throw await refusal(response);
  if (response.status === 204) return response;
  const watched = new TransformStream({
    transform(chunk, stream) {
      expectMore();
      stream.enqueue(chunk);
    },
    flush: () => clearTimeout(timer),
  });
  return new Response(response.body.pipeThrough(watched), response);
}

async function refusal(response) {
  if (response.status === 401) signedIn.until = 0;
  // A proxy's error page is not JSON.
  const { message, details } = await response.json().catch(() => ({}));
  const isExplained = message && response.status < 500;
  const text = isExplained ? `It was refused: ${message}` : "The chat was unavailable.";
  return new RequestFailed(text, details?.[0]?.debug?.reason);
}

const rpc = (method, body) =>
  request(`/turnwire.v1.AgentService/${method}`, { method: "POST", body: JSON.stringify(body) });

export const storedMessages = async (id) => (await request(`${CHAT}/${encodeURIComponent(id)}/messages`)).json();

export const rateRun = (runId, score) => rpc("RateRun", { runId, score });

/** Closing a stream stops nothing: the run would go on, and could still pay. */
export const abortRun = (runId) =>
  rpc("Send", { command: { runId, abort: {} } }).catch((error) => {
    if (error.reason !== "RUN_ENDED") throw error;
  });

export const transport = new DefaultChatTransport({
  api: `${CHAT}?sdk=7`,
  fetch: request,
  // The server has the earlier messages, and needs their ids only to tell whether this tab is out of date.
  prepareSendMessagesRequest({ id, messages, trigger, messageId }) {
    const last = messages.find((message) => message.id === messageId) ?? messages.at(-1);
    const earlier = messages.slice(0, messages.indexOf(last)).map((message) => ({ id: message.id }));
    return { body: { id, trigger, messageId, tools: pageTools, messages: [...earlier, last] } };
  },
});
