/** A client's one Host stream: registering toolsets, taking calls, and keeping results until they are stored. */

import { AsyncLocalStorage } from "node:async_hooks";
import { randomUUID } from "node:crypto";
import { EventEmitter, once } from "node:events";
import { debuglog } from "node:util";
import { create, type MessageInitShape } from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import { Backoff } from "./backoff.js";
import type { Connection } from "./connection.js";
import { clientClosed, refused, TurnwireError } from "./errors.js";
import * as pb from "./gen/index.js";
import { Queue } from "./queue.js";
import { type Answer, contextOf, hookFailed, type Toolset } from "./toolset.js";

const MAX_PROGRESS_BACKLOG = 1000;
const MAX_PROGRESS_LENGTH = 4096;
/** An after-hook is shown a whole result. */
const MAX_FRAME_BYTES = 32 * 1024 * 1024;
const LAST_ACKS_MS = 2000;
const debug = debuglog("turnwire");

type Frame = MessageInitShape<typeof pb.HostRequestSchema>;

/** A toolset that is being served. The end of an `await using` block stops it. */
export interface HostedToolset extends AsyncDisposable {
  readonly name: string;
  /** Resolves after `stop`, `drain` or the client's close, and rejects if the server will no longer take the toolset. */
  readonly stopped: Promise<void>;
  /** Takes no more calls. Those that are running go on. */
  stop(): Promise<void>;
  /** Takes no more calls, and waits until the server has the results of those that run. False if time ran out. */
  drain(options?: { timeoutMs?: number }): Promise<boolean>;
}

/** A toolset, and how it stands with the server. */
interface Registration {
  toolset: Toolset;
  state: "offered" | "accepted" | "withdrawing" | "withdrawn";
  error?: unknown;
  onRefusal?: (error: unknown) => void;
}

/** A call that is running or, once it has a `result`, that waits for its ack. */
interface HeldCall {
  toolset: string;
  cancel: AbortController;
  result?: pb.CallResult;
}

/** Serves all of a client's toolsets, on one stream after another. */
export class Host {
  readonly #connection: Connection;
  readonly #instanceId = randomUUID();
  /** The stream serves every run, so tools must not see the async context of the run that happened to open it. */
  readonly #inClientsContext = AsyncLocalStorage.snapshot();
  readonly #changes = new EventEmitter().setMaxListeners(0);
  readonly #registrations = new Map<string, Registration>();
  /** By token. */
  readonly #held = new Map<string, HeldCall>();
  readonly #runningHooks = new Set<AbortController>();
  /** What each `register` and `unregister` on this stream that has no ack yet was about, oldest first. */
  #unanswered: { registration: Registration; withdraws: boolean }[] = [];
  #outbox: Queue<Frame> | undefined;
  #serving = false;
  #handingBack = false;

  constructor(connection: Connection) {
    this.#connection = connection;
  }

  /** Returns once the server has accepted the toolset. It replaces any other of its name. */
  async offer(toolset: Toolset, signal?: AbortSignal, onRefusal?: (error: unknown) => void): Promise<HostedToolset> {
    if (this.#handingBack) throw clientClosed();
    const replaced = this.#registrations.get(toolset.name);
    if (replaced) this.#forget(replaced);
    const registration: Registration = { toolset, state: "offered", onRefusal };
    this.#registrations.set(toolset.name, registration);
    if (this.#serving) this.#register(registration);
    else void this.#inClientsContext(() => this.#serve());

    const timeoutMs = (this.#connection.options.reconnectTimeoutMs ?? 60_000) + 10_000; // After the stream gives up.
    if (!(await this.#until(() => registration.state !== "offered", timeoutMs, signal))) {
      this.#withdraw(registration);
      signal?.throwIfAborted();
      const message = `the server at ${this.#connection.address} did not answer the registration of tools`;
      throw new TurnwireError(message, { code: Code.Unavailable, reason: "UNREACHABLE" });
    }
    if (registration.error) throw registration.error;
    const stopped = () => this.#stopped(registration);
    return {
      name: toolset.name,
      get stopped() {
        return stopped();
      },
      stop: () => this.#stop(registration),
      [Symbol.asyncDispose]: () => this.#stop(registration),
      drain: ({ timeoutMs } = {}) => this.#drain(registration, timeoutMs),
    };
  }

  /** Gives running calls a while to finish and be stored, and then hands back those that have not. */
  async close(graceMs: number): Promise<void> {
    for (const registration of this.#registrations.values()) {
      // No other host can take the next call of a private toolset.
      if (!registration.toolset.definition.private) this.#withdraw(registration);
    }
    const isSettled = () => this.#held.size + this.#unanswered.length === 0;
    await this.#until(() => !this.#serving || (isSettled() && this.#runningHooks.size === 0), graceMs);
    this.#handingBack = true;
    for (const registration of this.#registrations.values()) this.#withdraw(registration);
    for (const [token, held] of this.#held) {
      if (held.result) continue;
      this.#answer(token, { abandoned: true });
      held.cancel.abort();
    }
    await this.#until(() => !this.#serving || isSettled(), LAST_ACKS_MS);
    for (const hook of this.#runningHooks) hook.abort();
  }

  async #stopped(registration: Registration): Promise<void> {
    await this.#until(() => registration.state === "withdrawn");
    if (registration.error) throw registration.error;
  }

  async #stop(registration: Registration): Promise<void> {
    this.#withdraw(registration);
    await this.#until(() => registration.state === "withdrawn", LAST_ACKS_MS);
  }

  #drain(registration: Registration, timeoutMs?: number): Promise<boolean> {
    this.#withdraw(registration);
    const holdsCalls = () => [...this.#held.values()].some((held) => held.toolset === registration.toolset.name);
    const isDrained = () => registration.state === "withdrawn" && !holdsCalls();
    return this.#until(() => !this.#serving || isDrained(), timeoutMs).then(isDrained);
  }

  /** Waits for a condition. False if the time runs out or the signal is aborted first. */
  async #until(condition: () => boolean, timeoutMs = Infinity, signal?: AbortSignal): Promise<boolean> {
    let late = false;
    const giveUp = () => {
      late = true;
      this.#changed();
    };
    const timer = Number.isFinite(timeoutMs) ? setTimeout(giveUp, timeoutMs) : undefined;
    try {
      while (!condition() && !late) await once(this.#changes, "change", { signal });
    } catch {
      // The signal was aborted, which its owner reports.
    }
    clearTimeout(timer);
    return condition();
  }

  #changed(): void {
    this.#changes.emit("change");
  }

  /** A suspended run may need its tools hours from now, so this never gives up on a server that it has reached. */
  async #serve(): Promise<void> {
    this.#serving = true;
    try {
      using operation = this.#connection.operation();
      const backoff = new Backoff(this.#connection, operation.signal, Infinity);
      for (;;) await this.#converse(backoff).catch((error) => backoff.waitOrThrow(error));
    } catch (error) {
      this.#serving = false;
      const { reason, message } = TurnwireError.from(error);
      const isRefusal = reason !== "CLIENT_CLOSED" && reason !== "UNREACHABLE";
      if (isRefusal) console.error(`turnwire: tools are not hosted: ${message}`);
      for (const registration of this.#registrations.values()) {
        if (isRefusal) registration.onRefusal?.(error);
        this.#forget(registration, error);
      }
      this.#changed();
    }
  }

  /** One stream, until it breaks. Only this reads, so no call can come between two streams. */
  async #converse(backoff: Backoff): Promise<never> {
    using stream = this.#connection.operation();
    const outbox = new Queue<Frame>();
    this.#outbox = outbox;
    const hello = { instanceId: this.#instanceId, heldTokens: [...this.#held.keys()], maxFrameBytes: MAX_FRAME_BYTES };
    outbox.push({ frame: { case: "hello", value: hello } });
    for (const registration of this.#registrations.values()) this.#register(registration);
    for (const { result } of this.#held.values()) if (result) outbox.push({ results: [result] });
    try {
      for await (const frame of this.#connection.stubs.tool.host(outbox, { signal: stream.signal })) {
        this.#receive(frame);
        backoff.reset();
      }
      throw new TurnwireError("the server ended the Host stream", { code: Code.Unavailable });
    } finally {
      outbox.discard();
      this.#outbox = undefined;
      for (const { registration, withdraws } of this.#unanswered) if (withdraws) this.#forget(registration);
      this.#unanswered = [];
      this.#changed();
    }
  }

  #receive({ ackedTokens, calls, frame }: pb.HostResponse): void {
    for (const token of ackedTokens) this.#held.delete(token);
    for (const call of calls) if (!this.#held.has(call.token)) void this.#take(call);
    if (frame.case === "cancel") {
      const held = this.#held.get(frame.value);
      if (!held?.result) held?.cancel.abort();
    } else if (frame.case === "hookCall") {
      void this.#answerHook(frame.value);
    } else if (frame.case === "toolsetAck") {
      this.#takeAck(frame.value);
    } else if (frame.case === "error") {
      debug("the server refused a frame from this host: %s", frame.value.message);
    }
    this.#changed();
  }

  async #take(call: pb.Call): Promise<void> {
    const { token } = call;
    const held: HeldCall = { toolset: call.toolset, cancel: new AbortController() };
    this.#held.set(token, held);
    const toolset = this.#registrations.get(call.toolset)?.toolset;
    if (this.#handingBack || !toolset?.has(call.toolName)) {
      this.#answer(token, { notStarted: true });
      return;
    }
    const isRunning = () => this.#held.get(token) === held && !held.result;
    const progress = (text: string) => {
      if (!isRunning() || !this.#outbox || this.#outbox.size > MAX_PROGRESS_BACKLOG) return;
      this.#outbox.push({
        frame: { case: "progress", value: { token, text: `${text}`.slice(0, MAX_PROGRESS_LENGTH) } },
      });
    };
    const answer = await toolset.answerCall(contextOf(call, held.cancel.signal, progress, toolset.deps));
    if (isRunning()) this.#answer(token, answer);
  }

  #answer(token: string, answer: Answer): void {
    const result = { ...create(pb.CallResultSchema, answer), token };
    const held = this.#held.get(token);
    if (held) held.result = result;
    this.#outbox?.push({ results: [result] });
  }

  async #answerHook(hook: pb.HookCall): Promise<void> {
    const cancel = new AbortController();
    this.#runningHooks.add(cancel);
    const toolset = this.#registrations.get(hook.toolset)?.toolset;
    const context = contextOf(hook.call ?? create(pb.CallSchema), cancel.signal, () => {}, toolset?.deps);
    const reply = (await toolset?.answerHook(hook, context)) ?? hookFailed(hook, "this host has no such toolset");
    this.#outbox?.push({ frame: { case: "hookReply", value: { ...reply, hookId: hook.hookId } } });
    this.#runningHooks.delete(cancel);
    this.#changed();
  }

  #register(registration: Registration): void {
    if (!this.#outbox) return;
    this.#unanswered.push({ registration, withdraws: false });
    this.#outbox.push({ frame: { case: "register", value: registration.toolset.definition } });
  }

  #withdraw(registration: Registration): void {
    if (registration.state === "withdrawing" || registration.state === "withdrawn") return;
    if (registration.state === "offered") registration.error = clientClosed();
    if (!this.#outbox) {
      this.#forget(registration);
      return;
    }
    // It stays until the ack, for the calls that are already on their way.
    registration.state = "withdrawing";
    this.#unanswered.push({ registration, withdraws: true });
    this.#outbox.push({ frame: { case: "unregister", value: registration.toolset.name } });
  }

  #takeAck({ error }: pb.ToolsetAck): void {
    const asked = this.#unanswered.shift();
    if (!asked) return;
    const { registration, withdraws } = asked;
    if (withdraws) this.#forget(registration);
    else if (error?.code === Code.Unavailable) throw refused(error);
    else if (error) {
      console.error(`turnwire: the toolset "${registration.toolset.name}" is not hosted: ${error.message}`);
      registration.onRefusal?.(refused(error));
      this.#forget(registration, refused(error));
    } else if (registration.state === "offered") registration.state = "accepted";
  }

  #forget(registration: Registration, error?: unknown): void {
    const { name } = registration.toolset;
    if (this.#registrations.get(name) === registration) this.#registrations.delete(name);
    registration.state = "withdrawn";
    registration.error ??= error;
    this.#changed();
  }
}
