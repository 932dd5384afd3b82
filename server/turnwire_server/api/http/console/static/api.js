// Requests to the server. The token travels in a header and never in a cookie, so no other page can borrow it.

const TOKEN = "turnwire-token";
const END_OF_STREAM = 2;

/** The request may or may not have arrived. */
export class Unanswered extends Error {
  message = "The server did not answer, so this may or may not have been done.";
}

export const token = () => sessionStorage.getItem(TOKEN) ?? localStorage.getItem(TOKEN);

export function signIn(given, remember) {
  signOut();
  (remember ? localStorage : sessionStorage).setItem(TOKEN, given);
}

export function signOut() {
  sessionStorage.removeItem(TOKEN);
  localStorage.removeItem(TOKEN);
}

export function request(address, { headers, ...options } = {}) {
  return fetch(address, {
    ...options,
    headers: { ...headers, ...(token() && { authorization: `Bearer ${token()}` }) },
  });
}

/** Makes a unary RPC, such as "AgentService/Send". A refusal is thrown. */
export async function call(rpc, message) {
  const response = await request(`/turnwire.v1.${rpc}`, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify(message),
    signal: AbortSignal.timeout(60_000),
  }).catch(unanswered);
  if (!response.ok) throw await refusalIn(response);
  return response.json().catch(unanswered);
}

function unanswered() {
  throw new Unanswered();
}

/** A proxy's own error page says nothing of what the server did. */
async function refusalIn(response) {
  const { code, message } = (await response.json().catch(() => null)) ?? {};
  if (typeof code !== "string" || !message) return new Unanswered();
  return Object.assign(response.status < 500 ? new Error() : new Unanswered(), { code, message });
}

/** Yields the frames of a streaming RPC, and throws unless it ends well. In Connect, each follows a byte of flags and four of length. */
export async function* stream(rpc, message, signal) {
  const body = new TextEncoder().encode(JSON.stringify(message));
  const prefix = new DataView(new ArrayBuffer(5));
  prefix.setUint32(1, body.length);
  const headers = { "content-type": "application/connect+json" };
  const options = { method: "POST", headers, body: new Blob([prefix, body]), signal };
  const response = await request(`/turnwire.v1.${rpc}`, options).catch(unanswered);
  if (!response.ok) throw await refusalIn(response);
  const reader = response.body.getReader();
  const read = () => reader.read().catch(() => ({ done: true }));
  let unread = new Uint8Array();
  for (let piece = await read(); !piece.done; piece = await read()) {
    const joined = new Uint8Array(unread.length + piece.value.length);
    joined.set(unread);
    joined.set(piece.value, unread.length);
    unread = joined;
    while (unread.length >= 5) {
      const end = 5 + new DataView(unread.buffer, unread.byteOffset).getUint32(1);
      if (unread.length < end) break;
      const frame = JSON.parse(new TextDecoder().decode(unread.subarray(5, end)));
      if (unread[0] & END_OF_STREAM) {
        if (frame.error) throw new Error(frame.error.message);
        return;
      }
      yield frame;
      unread = unread.subarray(end);
    }
  }
  throw new Error("The connection was lost.");
}
