import { setTimeout as sleep } from "node:timers/promises";
import { Code } from "@connectrpc/connect";
import type { Connection } from "./connection.js";
import { TurnwireError } from "./errors.js";

/** How Node and proxies report a broken connection. An error from the server itself has a reason. */
const BROKEN = new Set([Code.Canceled, Code.Internal, Code.Unknown, Code.DeadlineExceeded, Code.Aborted]);

/** The waits of one request or stream through an outage. */
export class Backoff {
  readonly #connection: Connection;
  readonly #signal: AbortSignal;
  readonly #patienceMs: number;
  #failures = 0;
  #firstFailure = 0;
  #tokenFailures = 0;
  #firstTokenFailure = 0;

  constructor(connection: Connection, signal: AbortSignal, patienceMs = connection.options.reconnectTimeoutMs) {
    this.#connection = connection;
    this.#signal = signal;
    this.#patienceMs = patienceMs ?? 60_000;
  }

  /** The server has answered, so the next failure begins a new outage. */
  reset(): void {
    this.#failures = 0;
  }

  /** Returns when it is time to try again. It throws if the error is final, or the outage has lasted too long. */
  async waitOrThrow(cause: unknown): Promise<void> {
    this.#signal.throwIfAborted();
    const error = TurnwireError.from(cause);
    const canRenew = typeof this.#connection.options.token === "function";
    if (canRenew && ["TOKEN_EXPIRED", "TOKEN_FAILED"].includes(error.reason)) return this.#waitForToken(error);
    this.#tokenFailures = 0;
    if (!this.#mayPass(error, canRenew)) throw error;
    if (this.#failures === 0) this.#firstFailure = performance.now();
    const delay = (error.retryAfterMs ?? Math.min(25 * 2 ** this.#failures, 400)) * (1 + Math.random() / 2);
    const { address, reached, isWrongProtocol } = this.#connection;
    if (!reached || isWrongProtocol || performance.now() + delay - this.#firstFailure > this.#patienceMs) {
      if (error.reason) throw error;
      const why = isWrongProtocol
        ? "it does not speak gRPC; give the port of `listen`, not the HTTP one"
        : error.message;
      const message = `cannot reach a Turnwire server at ${address}: ${why}`;
      throw new TurnwireError(message, { code: Code.Unavailable, reason: "UNREACHABLE", cause });
    }
    this.#failures++;
    await this.#sleep(delay);
  }

  /** Even a host gives up on a function that has no good token, since its owner must hear of that. */
  async #waitForToken(error: TurnwireError): Promise<void> {
    if (error.reason === "TOKEN_EXPIRED" && !error.field) {
      // The token was good when the request began.
      this.#failures = 0;
      this.#tokenFailures = 0;
    }
    const { reached, options } = this.#connection;
    if (this.#tokenFailures === 0) this.#firstTokenFailure = performance.now();
    else if (performance.now() - this.#firstTokenFailure >= (options.reconnectTimeoutMs ?? 60_000)) throw error;
    if (!reached) throw error;
    await this.#sleep(25 * 2 ** Math.min(this.#tokenFailures++, 6) * (1 + Math.random() / 2));
  }

  #sleep(ms: number): Promise<void> {
    return sleep(ms, undefined, { signal: this.#signal }).catch(() => this.#signal.throwIfAborted());
  }

  #mayPass({ code, reason, retryAfterMs }: TurnwireError, canRenew: boolean): boolean {
    if (code === Code.Unauthenticated) return this.#failures === 0 && canRenew; // It may have been replaced.
    return code === Code.Unavailable || retryAfterMs !== undefined || (!reason && BROKEN.has(code));
  }
}
