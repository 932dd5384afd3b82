/** Tells from a tool's error whether the tool may have taken effect all the same. */

import { OutcomeUnknownError, type Tool } from "./tool.js";

/** Node's, undici's and axios's codes for a request that may have been sent, and got no whole answer. */
const UNANSWERED = new Set([
  "ECONNABORTED",
  "ECONNRESET",
  "EPIPE",
  "ERR_HTTP2_STREAM_CANCEL",
  "ERR_HTTP2_STREAM_ERROR",
  "ERR_STREAM_PREMATURE_CLOSE",
  "ETIMEDOUT",
  "UND_ERR_RES_CONTENT_LENGTH_MISMATCH",
  "UND_ERR_SOCKET",
]);

export function mayHaveTakenEffect(error: unknown, { unknownOn, idempotent, tier }: Tool): boolean {
  const errors = [...chain(error)];
  if (errors.some((each) => each instanceof OutcomeUnknownError)) return true;
  if (idempotent || tier === "read_only" || unknownOn === false) return false;
  return errors.some((each) => wentUnanswered(each) || unknownOn?.(each));
}

/** The error, and all that it wraps. */
function chain(error: unknown): Set<unknown> {
  const found = new Set([error]);
  for (const each of found) {
    if (each instanceof Error && each.cause !== undefined) found.add(each.cause);
    if (each instanceof AggregateError) for (const inner of each.errors) found.add(inner);
  }
  return found;
}

function wentUnanswered(error: unknown): boolean {
  if (!(error instanceof Error) || failedToConnect(error)) return false;
  const { code = "", name } = error as NodeJS.ErrnoException;
  // A timer that aborts a controller is how many programs time a request out.
  return UNANSWERED.has(code) || /(Timeout|Abort)Error$/.test(name) || /TimeoutError$/.test(error.constructor.name);
}

function failedToConnect(error: NodeJS.ErrnoException): boolean {
  if (error instanceof AggregateError) return error.errors.every(failedToConnect); // One for each address.
  return error.syscall === "connect" || error.code === "UND_ERR_CONNECT_TIMEOUT";
}
