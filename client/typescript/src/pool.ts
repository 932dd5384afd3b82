/** Which HTTP/2 connection carries a call. A balancer limits the streams on each, and calls past the limit wait. */

import type { DescMethod } from "@bufbuild/protobuf";
import type { Interceptor, Transport } from "@connectrpc/connect";
import { createGrpcTransport } from "@connectrpc/connect-node";
import * as pb from "./gen/index.js";
import type { Sessions } from "./sessions.js";

/** Balancers commonly allow 100. */
const LONG_CALLS_PER_CHANNEL = 64;
const LONG_UNARY_METHODS = new Set<DescMethod>([
  pb.AgentService.method.ask,
  pb.ToolService.method.invoke,
  pb.SessionService.method.compactSession,
  pb.UserService.method.eraseUser,
]);

/** What a call needs before it is sent on these sessions. */
type Prepare = (sessions: Sessions) => Interceptor;

/** One HTTP/2 connection after another, which opens when it is first used. */
class Channel {
  readonly sessions: Sessions;
  readonly transport: Transport;
  calls = 0;

  constructor(sessions: Sessions, prepare: Prepare) {
    this.sessions = sessions;
    const interceptors = [this.#count, prepare(sessions)];
    this.transport = createGrpcTransport({ baseUrl: sessions.authority, sessionManager: sessions, interceptors });
  }

  /** Connect aborts a call's signal however the call ends. */
  readonly #count: Interceptor = (next) => (request) => {
    if (!request.signal.aborted) {
      this.calls++;
      request.signal.addEventListener("abort", () => this.calls--);
    }
    return next(request);
  };
}

/** Gives quick calls one channel, the Host stream another, and long calls as many more as they need. */
export class Pool implements Transport {
  readonly #open: () => Channel;
  readonly #quick: Channel;
  readonly #host: Channel;
  readonly #long: Channel[] = [];

  constructor(newSessions: () => Sessions, prepare: Prepare) {
    this.#open = () => new Channel(newSessions(), prepare);
    this.#quick = this.#open();
    this.#host = this.#open();
  }

  readonly unary: Transport["unary"] = (method, ...rest) => this.#channelFor(method).transport.unary(method, ...rest);

  readonly stream: Transport["stream"] = (method, ...rest) =>
    this.#channelFor(method).transport.stream(method, ...rest);

  /** Whatever listens there has never answered in HTTP/2, and has answered in something else. */
  get isWrongProtocol(): boolean {
    const all = this.#allSessions();
    return all.some((each) => each.sawProtocolError) && !all.some((each) => each.answered);
  }

  close(): void {
    for (const sessions of this.#allSessions()) sessions.abort();
  }

  #allSessions(): Sessions[] {
    return [this.#quick, this.#host, ...this.#long].map((channel) => channel.sessions);
  }

  #channelFor(method: DescMethod): Channel {
    if (method === pb.ToolService.method.host) return this.#host;
    if (method.methodKind === "unary" && !LONG_UNARY_METHODS.has(method)) return this.#quick;
    let channel = this.#long.find(({ calls }) => calls < LONG_CALLS_PER_CHANNEL);
    if (!channel) {
      channel = this.#open();
      this.#long.push(channel);
    }
    return channel;
  }
}
