import { Code, ConnectError } from "@connectrpc/connect";
import type { Refusal } from "./gen/index.js";

/** A request that was refused, or that failed. */
export class TurnwireError extends Error {
  override readonly name = "TurnwireError";
  /** The gRPC status. */
  readonly code: Code;
  /** A constant for programs, such as "RUN_ENDED". Empty if the error is the transport's, and not the server's. */
  readonly reason: string;
  /** The field at fault, if one is. */
  readonly field: string;
  /** How long until the server may grant the same request, if it said so. */
  readonly retryAfterMs: number | undefined;

  constructor(
    message: string,
    options: { code: Code; reason?: string; field?: string; retryAfterMs?: number; cause?: unknown },
  ) {
    super(message, options);
    this.code = options.code;
    this.reason = options.reason ?? "";
    this.field = options.field ?? "";
    this.retryAfterMs = options.retryAfterMs;
  }

  /** Reads the error of a generated stub. */
  static from(cause: unknown): TurnwireError {
    if (cause instanceof TurnwireError) return cause;
    const { rawMessage, code, metadata } = ConnectError.from(cause);
    return new TurnwireError(rawMessage, {
      code,
      reason: metadata.get("turnwire-reason") ?? "",
      field: metadata.get("turnwire-field") ?? "",
      retryAfterMs: Number(metadata.get("turnwire-retry-after")) * 1000 || undefined,
      cause,
    });
  }
}

/** A refusal inside a stream, as an error. */
export function refused({ message, code, reason, field }: Refusal): TurnwireError {
  return new TurnwireError(message, { code, reason, field });
}

export function clientClosed(): TurnwireError {
  return new TurnwireError("the client is closed", { code: Code.Canceled, reason: "CLIENT_CLOSED" });
}

/** What the promise gives, or the signal's reason if that comes first. */
export function unlessAborted<T>(promise: Promise<T>, signal: AbortSignal): Promise<T> {
  return new Promise((resolve, reject) => {
    promise.then(resolve, reject);
    signal.throwIfAborted();
    signal.addEventListener("abort", () => reject(signal.reason));
  });
}
