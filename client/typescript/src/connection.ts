/** Requests that outlive a broken connection: what is tried again, and for how long. */

import { setTimeout as sleep } from "node:timers/promises";
import type { SecureContextOptions } from "node:tls";
import { type CallOptions, type Client, Code, ConnectError, createClient, type Interceptor } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import { context, propagation } from "@opentelemetry/api";
import { clientClosed, TurnwireError } from "./errors.js";
import * as pb from "./gen/index.js";
import { Sessions } from "./sessions.js";

const CONNECT_TIMEOUT_MS = 10_000;
const TOKEN_TIMEOUT_MS = 10_000;
const QUICK_CALL_MS = 60_000;
const PING = { pingIntervalMs: 10_000, pingTimeoutMs: 10_000 };
/** How Node and proxies report a broken connection. An error from the server itself has a reason. */
const BROKEN = new Set([Code.Canceled, Code.Internal, Code.Unknown, Code.DeadlineExceeded, Code.Aborted]);

/** Any of them ends a request, with its reason as the error. */
export type Signals = (AbortSignal | undefined)[];

/** How a client reaches its server. */
export interface ClientOptions {
  /** A bearer token. A function is asked before each request and each reconnection, so it can refresh the token. */
  token?: string | (() => string | Promise<string>);
  /** `true` trusts Node's own authorities. An object can give `ca`, and a client's `cert` and `key`. */
  tls?: boolean | (SecureContextOptions & { servername?: string });
  /** How long requests and runs wait through an outage. The default is a minute. Hosted tools wait for ever. */
  reconnectTimeoutMs?: number;
}

/** The generated clients of every service. They carry the token, and do not retry. */
export interface Stubs {
  agent: Client<typeof pb.AgentService>;
  tool: Client<typeof pb.ToolService>;
  session: Client<typeof pb.SessionService>;
  user: Client<typeof pb.UserService>;
  workflow: Client<typeof pb.WorkflowService>;
  admin: Client<typeof pb.AdminService>;
  storedAgent: Client<typeof pb.StoredAgentService>;
}

/** One HTTP/2 connection after another, to one server. */
export class Connection {
  readonly address: string;
  readonly options: ClientOptions;
  readonly stubs: Stubs;
  /** Until the server has been reached once, a failure to connect is an error at once. */
  reached = false;
  readonly #sessions: Sessions;
  readonly #operations = new Set<AbortController>();
  #closed = false;

  constructor(address: string, options: ClientOptions) {
    if (typeof address !== "string") throw new TypeError("give the address first, as HOST:PORT, and then the options");
    if (address.includes("://"))
      throw new TypeError(`write the address as HOST:PORT, not ${address}; tls turns on TLS`);
    this.address = address;
    this.options = options;
    const baseUrl = `${options.tls ? "https" : "http"}://${address}`;
    const tls = typeof options.tls === "object" ? options.tls : {};
    // In megabytes. Past its default of 10, Node refuses new streams while a large result is being sent.
    this.#sessions = new Sessions(baseUrl, PING, { ...tls, maxSessionMemory: 1024 });
    const transport = createGrpcTransport({ baseUrl, sessionManager: this.#sessions, interceptors: [this.#prepare] });
    this.stubs = {
      agent: createClient(pb.AgentService, transport),
      tool: createClient(pb.ToolService, transport),
      session: createClient(pb.SessionService, transport),
      user: createClient(pb.UserService, transport),
      workflow: createClient(pb.WorkflowService, transport),
      admin: createClient(pb.AdminService, transport),
      storedAgent: createClient(pb.StoredAgentService, transport),
    };
  }

  /** The address is that of something other than gRPC, so trying again is no use. */
  get isWrongProtocol(): boolean {
    return this.#sessions.isWrongProtocol;
  }

  /** Makes a request that the server answers at once, and that is safe to repeat. */
  call<T>(request: (options: CallOptions) => Promise<T>, signal?: AbortSignal): Promise<T> {
    return this.#retry((options) => request({ ...options, timeoutMs: QUICK_CALL_MS }), [signal], false);
  }

  /** Makes a request whose answer may take hours. A proxy that cuts it is no outage, however often it does. */
  wait<T>(request: (options: CallOptions) => Promise<T>, ...signals: Signals): Promise<T> {
    return this.#retry(request, signals, true);
  }

  /** The frames of a stream that `open` opens again after every break. */
  async *stream<T>(open: (options: CallOptions) => AsyncIterable<T>, ...signals: Signals): AsyncGenerator<T> {
    using operation = this.operation(...signals);
    const backoff = new Backoff(this, operation.signal);
    for (;;) {
      try {
        for await (const frame of open({ signal: operation.signal })) {
          backoff.reset();
          yield frame;
        }
        return;
      } catch (error) {
        await backoff.waitOrThrow(error);
      }
    }
  }

  /** The frames of a stream that is not safe to repeat. */
  async *streamOnce<T>(open: (options: CallOptions) => AsyncIterable<T>, signal?: AbortSignal): AsyncGenerator<T> {
    using operation = this.operation(signal);
    try {
      yield* open({ signal: operation.signal });
    } catch (error) {
      operation.signal.throwIfAborted();
      throw TurnwireError.from(error);
    }
  }

  /** A signal that is aborted with the caller's, when the client closes, and at the end of the `using` block. */
  operation(...callers: Signals): { signal: AbortSignal } & Disposable {
    if (this.#closed) throw clientClosed();
    for (const caller of callers) caller?.throwIfAborted();
    // Not AbortSignal.any, which in Node 20 keeps every signal that was made from a long-lived one.
    const controller = new AbortController();
    for (const caller of callers) {
      caller?.addEventListener("abort", () => controller.abort(caller.reason), { signal: controller.signal });
    }
    this.#operations.add(controller);
    return {
      signal: controller.signal,
      [Symbol.dispose]: () => {
        this.#operations.delete(controller);
        controller.abort();
      },
    };
  }

  close(): void {
    this.#closed = true;
    for (const operation of this.#operations) operation.abort(clientClosed());
    this.#sessions.abort();
  }

  async #retry<T>(request: (options: CallOptions) => Promise<T>, signals: Signals, isLong: boolean): Promise<T> {
    using operation = this.operation(...signals);
    const backoff = new Backoff(this, operation.signal);
    for (;;) {
      try {
        return await request({ signal: operation.signal });
      } catch (error) {
        const wasCut = isLong && this.reached && !TurnwireError.from(error).reason;
        if (wasCut && (await this.#serverAnswers(operation.signal))) backoff.reset();
        await backoff.waitOrThrow(error);
      }
    }
  }

  /** Only the server itself refuses an empty request with a reason. */
  #serverAnswers(signal: AbortSignal): Promise<boolean> {
    return this.stubs.agent.getRun({}, { signal, timeoutMs: CONNECT_TIMEOUT_MS }).then(
      () => true,
      (error) => !["", "TOKEN_FAILED"].includes(TurnwireError.from(error).reason),
    );
  }

  readonly #prepare: Interceptor = (next) => async (request) => {
    const { token } = this.options;
    if (token)
      request.header.set("authorization", `Bearer ${typeof token === "string" ? token : await tokenFrom(token)}`);
    // The Host stream serves many traces, and belongs to none.
    if (request.method !== pb.ToolService.method.host) {
      propagation.inject(context.active(), request.header, { set: (header, name, value) => header.set(name, value) });
    }
    await this.#connect();
    return next(request);
  };

  /** Node sets no deadline for connecting. */
  async #connect(): Promise<void> {
    if (this.#closed) throw new ConnectError("the client is closed", Code.Canceled);
    const giveUp = () => this.#sessions.abort(new ConnectError("connecting took too long", Code.Unavailable));
    const deadline = setTimeout(giveUp, CONNECT_TIMEOUT_MS);
    const state = await this.#sessions.connect();
    clearTimeout(deadline);
    if (state === "error") {
      const cause = this.#sessions.error();
      throw new ConnectError(ConnectError.from(cause).rawMessage, Code.Unavailable, undefined, undefined, cause);
    }
    this.reached = true;
  }
}

async function tokenFrom(source: () => unknown): Promise<string> {
  let deadline: NodeJS.Timeout | undefined;
  const tooLate = new Promise((_, reject) => {
    deadline = setTimeout(() => reject(new Error("it took too long")), TOKEN_TIMEOUT_MS);
  });
  try {
    const token = await Promise.race([source(), tooLate]);
    if (typeof token === "string" && /^[ -~]+$/.test(token.trim())) return token.trim();
    throw new TypeError("a token is a string of printable ASCII, and not empty");
  } catch (cause) {
    const trailers = { "turnwire-reason": "TOKEN_FAILED" };
    throw new ConnectError(`the token function failed: ${cause}`, Code.Unavailable, trailers, undefined, cause);
  } finally {
    clearTimeout(deadline);
  }
}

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
