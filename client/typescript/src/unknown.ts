/** Tells from a tool's error whether its outcome is unknown. An error that this misses is still in doubt. */

import { channel } from "node:diagnostics_channel";
import { OutcomeUnknownError, type Tool } from "./tool.js";

/** Node's, undici's and axios's codes for a request that may have been sent, and got no whole answer. */
const UNANSWERED = new Set([
  "ECONNABORTED",
  "ECONNRESET",
  "EPIPE",
  "ERR_CANCELED",
  "ERR_HTTP2_STREAM_CANCEL",
  "ERR_HTTP2_STREAM_ERROR",
  "ERR_STREAM_PREMATURE_CLOSE",
  "ETIMEDOUT",
  "UND_ERR_RES_CONTENT_LENGTH_MISMATCH",
  "UND_ERR_SOCKET",
]);
const requestsSent = channel("undici:client:sendHeaders");
const requestErrors = channel("undici:request:error");

/** Watches one run of a tool. */
export class Witness implements Disposable {
  /** `fetch` rejects with whatever was given to `abort`, so only undici can say that a value ended a request. */
  readonly #endedRequests = new Set<unknown>();
  readonly #note = (message: unknown) => {
    const { request, error } = Object(message);
    if (this.#sent.has(request)) this.#endedRequests.add(error);
  };
  readonly #sent = new WeakSet<object>();
  readonly #noteSent = (message: unknown) => this.#sent.add(Object(message).request);

  constructor() {
    requestsSent.subscribe(this.#noteSent);
    requestErrors.subscribe(this.#note);
  }

  [Symbol.dispose](): void {
    requestsSent.unsubscribe(this.#noteSent);
    requestErrors.unsubscribe(this.#note);
  }

  isUnknown(error: unknown, { unknownOn, idempotent, tier }: Tool): boolean {
    const errors = [...chain(error)];
    if (errors.some((each) => each instanceof OutcomeUnknownError)) return true;
    if (idempotent || tier === "read_only" || unknownOn === false) return false;
    const broke = (each: unknown) => this.#endedRequests.has(each) || wentUnanswered(each);
    return errors.some((each) => (broke(each) && !failedToConnect(each)) || unknownOn?.(each));
  }
}

/** The error, and all that it wraps. Stripe keeps a cause in `detail`. */
function chain(error: unknown): Set<unknown> {
  const found = new Set([error]);
  for (const each of found) {
    const { cause, detail } = Object(each);
    if (cause !== undefined) found.add(cause);
    if (detail instanceof Error) found.add(detail);
    if (each instanceof AggregateError) for (const inner of each.errors) found.add(inner);
  }
  return found;
}

function wentUnanswered(error: unknown): boolean {
  const { code, name, constructor: kind, status, statusCode, response } = Object(error);
  if (UNANSWERED.has(code) || [name, kind?.name].some((each) => /(Timeout|Abort)Error$/.test(each))) return true;
  // With no status, Stripe could not read the answer, as when it is a proxy's page about a 504.
  if (kind?.name === "StripeAPIError" && statusCode === undefined) return true;
  return [status, statusCode, response?.status, response?.statusCode].some(leavesUnknown);
}

/** An error with a status of success is about an answer that could not be read. */
function leavesUnknown(status: unknown): boolean {
  return typeof status === "number" && /^(2\d\d|408|5\d\d)$/.test(`${status}`);
}

function failedToConnect(error: unknown): boolean {
  if (error instanceof AggregateError) return error.errors.every(failedToConnect); // One for each address.
  const { syscall, code } = Object(error);
  return syscall === "connect" || code === "UND_ERR_CONNECT_TIMEOUT";
}
