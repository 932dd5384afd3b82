import { createHash, randomUUID } from "node:crypto";
import { create, isMessage, type MessageInitShape, merge, toBinary } from "@bufbuild/protobuf";
import { type CallOptions, Code } from "@connectrpc/connect";
import * as commands from "./commands.js";
import { type ClientOptions, Connection, type Stubs } from "./connection.js";
import type { Content } from "./content.js";
import { TurnwireError } from "./errors.js";
import { Position } from "./events.js";
import * as pb from "./gen/index.js";
import { Host, type HostedToolset } from "./host.js";
import {
  type AgentDefinition,
  type AttachOptions,
  checkKeys,
  type Hosted,
  later,
  type PutAgentOptions,
  putMessage,
  type RehearseOptions,
  type RunOptions,
  rehearseMessage,
  type StartOptions,
  startMessage,
  type WatchOptions,
} from "./options.js";
import { type Lease, parseOutput, type Result, Run, releaseAtEnd } from "./run.js";
import type { Hooks, Tool } from "./tool.js";
import { Toolset } from "./toolset.js";

/**
 * A connection to a Turnwire server. Call `close` when you are done, or declare it with `await using`.
 *
 * If the first connection fails, that is an error at once. After that, requests and streams wait through an outage.
 */
export class Client implements AsyncDisposable {
  /** The generated clients, for every RPC that has no method here. */
  readonly stubs: Stubs;
  readonly #connection: Connection;
  readonly #host: Host;
  /** By run id, for the runs that `wait` may be asked about. */
  readonly #leases = new Map<string, Lease>();
  #closing: Promise<void> | undefined;

  /** @param address HOST:PORT. */
  constructor(address = "127.0.0.1:7420", options: ClientOptions = {}) {
    this.#connection = new Connection(address, options);
    this.#host = new Host(this.#connection);
    this.stubs = this.#connection.stubs;
  }

  /** Starts a run, and returns once the server has stored it. No input means "continue". */
  async run<Output = unknown>(input?: Content, options: RunOptions<Output> = {}): Promise<Run<Output>> {
    const start = startMessage(input, options);
    const lease = await this.#prepare(start, options);
    return releasingIfRefused(lease, Run.open(this.#connection, { case: "start", value: start }, options, lease));
  }

  /** Starts a run, and waits until it ends or needs an approval or a call's result. Settle those, and then `wait`. */
  async ask<Output = unknown>(input?: Content, options: RunOptions<Output> = {}): Promise<Result<Output>> {
    const start = startMessage(input, options);
    const lease = await this.#prepare(start, options);
    const answer = await releasingIfRefused(lease, this.#ask({ start }, options, lease));
    if (answer.receipt) lease?.release();
    else releaseAtEnd(this.#connection, answer.runId, lease && this.#keep(answer.runId, lease));
    return resultOf(answer, options);
  }

  /** Starts a run, now or later, and leaves it to go on alone. Its `tools` are served while this client is open. */
  async start(input?: Content, { startAfterMs, startAt, ...options }: StartOptions = {}): Promise<pb.Ack> {
    const start = { ...startMessage(input, options), later: later(startAfterMs, startAt) };
    const lease = await this.#prepare(start, options);
    const request = { kind: { case: "start", value: start } } as const;
    const sending = this.#connection.call((call) => this.stubs.agent.send(request, call), options.signal);
    const { ack = create(pb.AckSchema) } = await releasingIfRefused(lease, sending);
    releaseAtEnd(this.#connection, ack.runId, lease && this.#keep(ack.runId, lease));
    return ack;
  }

  /** Waits again for a run whose `ask` returned with pending approvals or calls. */
  async wait<Output = unknown>(
    runId: string,
    options: Pick<RunOptions<Output>, "output" | "returnOnWait" | "signal"> = {},
  ): Promise<Result<Output>> {
    return resultOf(await this.#ask({ runId }, options, this.#leases.get(runId)), options);
  }

  /** Joins a run, live or ended. */
  async attach<Output = unknown>(runId: string, options: AttachOptions<Output> = {}): Promise<Run<Output>> {
    let lease: Lease | undefined;
    if (hostsAnything(options)) {
      const { run } = await this.#connection.call((call) => this.stubs.agent.getRun({ runId }, call), options.signal);
      const name = run?.privateToolsets.at(-1);
      if (!name) {
        const message = `run ${runId} was started with no tools of its caller's, so there are none to take back`;
        throw new TurnwireError(message, { code: Code.FailedPrecondition, reason: "NO_PRIVATE_TOOLSET" });
      }
      lease = this.#keep(runId, await this.#hostPrivately(name, options, options.signal));
    }
    const opening = { case: "attach", value: { runId, afterSequence: BigInt(options.after ?? 0) } } as const;
    return releasingIfRefused(lease, Run.open(this.#connection, opening, options, lease));
  }

  /** A session's stored events after a cursor, and then its live ones: each once, through any outage. */
  async *watch(sessionId: string, { after = 0, stopAtEnd, signal }: WatchOptions = {}): AsyncGenerator<pb.Event> {
    const position = new Position(BigInt(after));
    const frames = this.#connection.stream(
      (call) => this.stubs.agent.watch({ sessionId, afterSequence: position.cursor, stopAtEnd }, call),
      signal,
    );
    for await (const { events } of frames) {
      for (const event of events) if (position.advance(event)) yield event;
    }
  }

  /** Serves tools under a name that any run can give in `toolsets`. It returns once the server has accepted them. */
  host(name: string, tools: readonly Tool[], hooks: Hooks = {}): Promise<HostedToolset> {
    return this.#host.offer(new Toolset(name, tools, hooks, false));
  }

  /** Lets a call run, whichever run it belongs to. */
  approve(approvalId: string, options: commands.ApproveOptions = {}): Promise<pb.Ack> {
    return this.send({ kind: commands.approve(approvalId, options) });
  }

  /** Refuses a call. The model sees the reason. */
  deny(approvalId: string, reason = "", options: { approver?: string } = {}): Promise<pb.Ack> {
    return this.send({ kind: commands.deny(approvalId, reason, options.approver) });
  }

  /** Supplies the result of a call that waits or has an unknown outcome (anything that a tool may return), or an answer. */
  resolveCall(sessionId: string, callId: string, result: unknown): Promise<pb.Ack> {
    return this.send({ kind: commands.resolveCall(sessionId, callId, result) });
  }

  /** Stores the token that this user's calls to a `per_user` MCP server carry. Nothing reads it back. */
  async setCredential(userKey: string, server: string, token: string): Promise<void> {
    await this.#connection.call((call) => this.stubs.user.setCredential({ userKey, server, token }, call));
  }

  /** Deletes the user's token or sign-in for that server, if there is one. */
  async deleteCredential(userKey: string, server: string): Promise<void> {
    await this.#connection.call((call) => this.stubs.user.deleteCredential({ userKey, server }, call));
  }

  /** Sends any command, to any run, exactly once. */
  send(command: commands.Command): Promise<pb.Ack> {
    return commands.send(this.#connection, command);
  }

  /** A session's messages, or one of its runs', oldest first. */
  async *messages(
    sessionId: string,
    { runId, signal }: { runId?: string; signal?: AbortSignal } = {},
  ): AsyncGenerator<pb.Message> {
    const pages = this.#pages(
      (pageToken, call) => this.stubs.session.listMessages({ sessionId, runId, pageToken }, call),
      signal,
    );
    for await (const page of pages) yield* page.messages;
  }

  /** The calls that changed something, or may have, newest first. `key` has a value for each path of `oncePer`. */
  async *effects(
    options: {
      toolName?: string;
      key?: readonly (string | number | bigint)[];
      sessionId?: string;
      signal?: AbortSignal;
    } = {},
  ): AsyncGenerator<pb.Effect> {
    const { toolName, sessionId, key, signal } = options;
    // On the wire an empty key is no filter, and every other order's effects would pass for this one's.
    if (key !== undefined && !(Array.isArray(key) && key.length)) throw new TypeError("key is a list, such as [7]");
    const pages = this.#pages(
      (pageToken, call) => this.stubs.tool.listEffects({ toolName, sessionId, key: key?.map(String), pageToken }, call),
      signal,
    );
    for await (const page of pages) yield* page.effects;
  }

  /** Runs, newest first, by a filter such as `{ name: "support", rated: "down" }`. */
  async *runs(filter: MessageInitShape<typeof pb.ListRunsRequestSchema> = {}): AsyncGenerator<pb.RunInfo> {
    const given: typeof filter = isMessage(filter) ? {} : filter;
    checkKeys(given, pb.ListRunsRequestSchema.field, "runs");
    if (given.stopReasons?.length === 0) return; // On the wire, no reasons means all of them.
    const pages = this.#pages((pageToken, call) => this.stubs.agent.listRuns({ ...filter, pageToken }, call));
    for await (const page of pages) yield* page.runs;
  }

  /** Keeps a score from -1 to 1 with a run that has ended, in place of any earlier one. */
  async rateRun(runId: string, score: number, comment = ""): Promise<void> {
    const request = { requestId: randomUUID(), runId, score, comment };
    await this.#connection.call((call) => this.stubs.agent.rateRun(request, call));
  }

  /** Tries an agent, such as "support@8", on stored runs, and calls no tool. Its model costs money, so a break throws. */
  async rehearse(agent: string, options: RehearseOptions = {}): Promise<pb.RehearsalReport> {
    const request = rehearseMessage(agent, options);
    const report = create(pb.RehearsalReportSchema);
    const frames = this.#connection.streamOnce((call) => this.stubs.admin.rehearse(request, call), options.signal);
    for await (const frame of frames) {
      if (frame.report) merge(pb.RehearsalReportSchema, report, frame.report);
      if (frame.progress) options.onProgress?.(frame.progress);
    }
    return report;
  }

  /** Stores a new version, which is whole unless `from` is given. Like the next four, it needs the scope `admin`. */
  async putAgent(name: string, definition: AgentDefinition, options: PutAgentOptions = {}): Promise<pb.AgentVersion> {
    const request = putMessage(name, definition, options);
    return this.#version((call) => this.stubs.storedAgent.putAgent(request, call));
  }

  /** With no `version`, the published one or, if none is, the newest. */
  getAgent(name: string, version = 0): Promise<pb.AgentVersion> {
    return this.#version((call) => this.stubs.storedAgent.getAgent({ name, version }, call));
  }

  /** A stored agent's versions, newest first. */
  async *agentVersions(name: string): AsyncGenerator<pb.AgentVersion> {
    const pages = this.#pages((pageToken, call) => this.stubs.storedAgent.listAgentVersions({ name, pageToken }, call));
    for await (const page of pages) yield* page.versions;
  }

  /** Makes a version the one that runs. An earlier one rolls the agent back. */
  publishAgent(name: string, version: number): Promise<pb.AgentVersion> {
    return this.#version((call) => this.stubs.storedAgent.publishAgent({ name, version }, call));
  }

  /** Stops an agent from being started, until a version is published again. */
  async archiveAgent(name: string): Promise<void> {
    await this.#connection.call((call) => this.stubs.storedAgent.archiveAgent({ name }, call));
  }

  /** The agents in the server's config that this tenant may run, and then its stored ones. */
  async *agents(): AsyncGenerator<pb.AgentSummary> {
    const pages = this.#pages((pageToken, call) => this.stubs.agent.listAgents({ pageToken }, call));
    for await (const page of pages) yield* page.agents;
  }

  /** The content that a `blob` block stands for. */
  blob(sessionId: string, blobId: string, options: { signal?: AbortSignal } = {}): Promise<Buffer> {
    return this.#connection.call(async (call) => {
      const pieces = [];
      for await (const { data } of this.stubs.session.getBlob({ sessionId, blobId }, call)) pieces.push(data);
      return Buffer.concat(pieces);
    }, options.signal);
  }

  /** Gives running tools `graceMs` to finish and deliver their results. Runs go on at the server. */
  close({ graceMs = 5000 }: { graceMs?: number } = {}): Promise<void> {
    this.#closing ??= this.#host.close(graceMs).finally(() => this.#connection.close());
    return this.#closing;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async *#pages<Page extends { nextPageToken: string }>(
    fetchPage: (pageToken: string, call: CallOptions) => Promise<Page>,
    signal?: AbortSignal,
  ): AsyncGenerator<Page> {
    let pageToken = "";
    do {
      const page = await this.#connection.call((call) => fetchPage(pageToken, call), signal);
      yield page;
      pageToken = page.nextPageToken;
    } while (pageToken);
  }

  async #version(request: (call: CallOptions) => Promise<{ version?: pb.AgentVersion }>): Promise<pb.AgentVersion> {
    return (await this.#connection.call(request)).version ?? create(pb.AgentVersionSchema);
  }

  /** Gives the start an id, and a toolset for what this process hosts. */
  async #prepare(start: pb.Start, options: RunOptions): Promise<Lease | undefined> {
    start.requestId ||= randomUUID();
    if (!hostsAnything(options)) return undefined;
    // A repeat of the start, even from a new process, must name the same toolset, and no other start may.
    const name = `private-${createHash("sha256").update(toBinary(pb.StartSchema, start)).digest("hex").slice(0, 32)}`;
    start.agent?.toolsets.push(name);
    return this.#hostPrivately(name, options, options.signal);
  }

  async #hostPrivately(name: string, hosted: Hosted, signal?: AbortSignal): Promise<Lease> {
    const refusal = new AbortController();
    const toolset = new Toolset(name, hosted.tools ?? [], hosted, true);
    const served = await this.#host.offer(toolset, signal, (error) => refusal.abort(error));
    return { refused: refusal.signal, release: () => void served.drain() };
  }

  #keep(runId: string, lease: Lease): Lease {
    this.#leases.set(runId, lease);
    const release = () => {
      this.#leases.delete(runId);
      lease.release();
    };
    return { ...lease, release };
  }

  #ask(
    { start, runId }: MessageInitShape<typeof pb.AskRequestSchema>,
    { returnOnWait, signal }: RunOptions,
    lease: Lease | undefined,
  ): Promise<pb.AskResponse> {
    return this.#connection.wait(
      (call) => this.stubs.agent.ask({ start, runId, returnOnWait }, call),
      signal,
      lease?.refused,
    );
  }
}

function hostsAnything({ tools, beforeTool, afterTool }: Hosted): boolean {
  return Boolean(tools?.length || beforeTool || afterTool);
}

/** After any failure but a refusal, a run may exist and need its tools. */
async function releasingIfRefused<T>(lease: Lease | undefined, starting: Promise<T>): Promise<T> {
  try {
    return await starting;
  } catch (error) {
    if (error instanceof TurnwireError && error.code !== Code.Unavailable) lease?.release();
    throw error;
  }
}

async function resultOf<Output>(answer: pb.AskResponse, options: RunOptions<Output>): Promise<Result<Output>> {
  const { sessionId, runId, text, receipt, pendingApprovals, pendingCalls } = answer;
  const output = await parseOutput(answer.outputJson, options);
  return { sessionId, runId, text, output, receipt, pendingApprovals, pendingCalls };
}
