/** Requests that outlive a broken connection: what is tried again, and for how long. */

import type { SecureContextOptions } from "node:tls";
import { type CallOptions, type Client, Code, ConnectError, createClient, type Interceptor } from "@connectrpc/connect";
import { context, propagation } from "@opentelemetry/api";
import { Backoff } from "./backoff.js";
import { clientClosed, TurnwireError } from "./errors.js";
import * as pb from "./gen/index.js";
import { Pool } from "./pool.js";
import { Sessions } from "./sessions.js";

const CONNECT_TIMEOUT_MS = 10_000;
const TOKEN_TIMEOUT_MS = 10_000;
const QUICK_CALL_MS = 60_000;
const PING = { pingIntervalMs: 10_000, pingTimeoutMs: 10_000 };
const failuresToConnect = new WeakSet<object>();

type Paged = { nextPageToken: string };
type PagedMethod<Request, Page> = (request: Request, options: CallOptions) => Promise<Page>;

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

/** Sends requests to one server, and tries them again while it cannot be reached. */
export class Connection {
  readonly address: string;
  readonly options: ClientOptions;
  readonly stubs: Stubs;
  /** Until the server has been reached once, a failure to connect is an error at once. */
  reached = false;
  readonly #pool: Pool;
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
    const newSessions = () => new Sessions(baseUrl, PING, { ...tls, maxSessionMemory: 1024 });
    this.#pool = new Pool(newSessions, (sessions) => this.#prepare(sessions));
    this.stubs = {
      agent: createClient(pb.AgentService, this.#pool),
      tool: createClient(pb.ToolService, this.#pool),
      session: createClient(pb.SessionService, this.#pool),
      user: createClient(pb.UserService, this.#pool),
      workflow: createClient(pb.WorkflowService, this.#pool),
      admin: createClient(pb.AdminService, this.#pool),
      storedAgent: createClient(pb.StoredAgentService, this.#pool),
    };
  }

  get isClosed(): boolean {
    return this.#closed;
  }

  /** The address is that of something other than gRPC, so trying again is no use. */
  get isWrongProtocol(): boolean {
    return this.#pool.isWrongProtocol;
  }

  /** Makes a request that the server answers at once, and that is safe to repeat. */
  call<T>(request: (options: CallOptions) => Promise<T>, signal?: AbortSignal): Promise<T> {
    return this.#retry((options) => request({ ...options, timeoutMs: QUICK_CALL_MS }), [signal], "quick");
  }

  /** Makes a quick request that is not safe to repeat. It is tried again only if it cannot have taken effect. */
  callOnce<T>(request: (options: CallOptions) => Promise<T>): Promise<T> {
    return this.#retry((options) => request({ ...options, timeoutMs: QUICK_CALL_MS }), [], "once");
  }

  /** The items of every page of a list. */
  async *list<Request extends object, Page extends Paged, Item>(
    method: PagedMethod<Request, Page>,
    request: NoInfer<Request>,
    itemsOf: (page: Page) => Item[],
    signal?: AbortSignal,
  ): AsyncGenerator<Item> {
    for (let next = request; ; ) {
      const page = await this.call((options) => method(next, options), signal);
      yield* itemsOf(page);
      if (!page.nextPageToken) return;
      next = { ...request, pageToken: page.nextPageToken };
    }
  }

  /** Makes a request whose answer may take hours. A proxy that cuts it is no outage, however often it does. */
  wait<T>(request: (options: CallOptions) => Promise<T>, ...signals: Signals): Promise<T> {
    return this.#retry(request, signals, "long");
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
    this.#pool.close();
  }

  async #retry<T>(
    request: (options: CallOptions) => Promise<T>,
    signals: Signals,
    kind: "quick" | "once" | "long",
  ): Promise<T> {
    using operation = this.operation(...signals);
    const backoff = new Backoff(this, operation.signal);
    for (;;) {
      try {
        return await request({ signal: operation.signal });
      } catch (error) {
        if (kind === "once" && !didNothing(error)) {
          operation.signal.throwIfAborted();
          throw TurnwireError.from(error);
        }
        const wasCut = kind === "long" && this.reached && !TurnwireError.from(error).reason;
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

  #prepare(sessions: Sessions): Interceptor {
    return (next) => async (request) => {
      const { token } = this.options;
      if (token)
        request.header.set("authorization", `Bearer ${typeof token === "string" ? token : await tokenFrom(token)}`);
      // The Host stream serves many traces, and belongs to none.
      if (request.method !== pb.ToolService.method.host) {
        propagation.inject(context.active(), request.header, { set: (header, name, value) => header.set(name, value) });
      }
      await this.#connect(sessions);
      return next(request);
    };
  }

  /** Node sets no deadline for connecting. */
  async #connect(sessions: Sessions): Promise<void> {
    if (this.#closed) throw new ConnectError("the client is closed", Code.Canceled);
    const giveUp = () => sessions.abort(new ConnectError("connecting took too long", Code.Unavailable));
    const deadline = setTimeout(giveUp, CONNECT_TIMEOUT_MS);
    const state = await sessions.connect();
    clearTimeout(deadline);
    if (state === "error") {
      const cause = sessions.error();
      const error = new ConnectError(
        ConnectError.from(cause).rawMessage,
        Code.Unavailable,
        undefined,
        undefined,
        cause,
      );
      failuresToConnect.add(error);
      throw error;
    }
    this.reached = true;
  }
}

/** Whether the request was never sent, or was turned away at the door. */
function didNothing(failure: unknown): boolean {
  const { code, reason, field, retryAfterMs } = TurnwireError.from(failure);
  if (reason === "TOKEN_EXPIRED") return Boolean(field); // With none, the token was good when the request began.
  const wasTurnedAway = code === Code.Unauthenticated || retryAfterMs !== undefined;
  return wasTurnedAway || reason === "TOKEN_FAILED" || failuresToConnect.has(Object(failure));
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
