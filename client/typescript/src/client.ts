import { randomUUID } from "node:crypto";
import { create } from "@bufbuild/protobuf";
import type { CallOptions } from "@connectrpc/connect";
import { type ActivityOptions, ActivityStream } from "./activity.js";
import { type Answer, resultOf } from "./answers.js";
import { Approver } from "./approvals.js";
import { checkKeys, enumValue } from "./arguments.js";
import { type ClientOptions, Connection } from "./connection.js";
import type { Content } from "./content.js";
import * as pb from "./gen/index.js";
import { Host, type HostedToolset } from "./host.js";
import { jsonText } from "./json.js";
import { type Lease, Leases, releasingIfRefused } from "./leases.js";
import {
  type AttachOptions,
  type InvokeOptions,
  invokeMessage,
  later,
  type RunOptions,
  type StartOptions,
  startMessage,
  type WaitOptions,
} from "./options.js";
import type { Result } from "./result.js";
import { Run } from "./run.js";
import type { Hooks, Tool } from "./tool.js";
import { Toolset } from "./toolset.js";
import { AdminVerbs } from "./verbs/admin.js";

/** What any client needs to go on waiting for a run. */
interface Wait<Output> {
  method: "ask" | "invoke";
  options: WaitOptions<Output>;
  approver?: Approver;
  lease?: Lease;
}

const waits = new WeakMap<Result, Wait<unknown>>();

/**
 * A connection to a Turnwire server. Call `close` when you are done, or declare it with `await using`.
 *
 * If the first connection fails, that is an error at once. After that, requests and streams wait through an outage.
 */
export class Client extends AdminVerbs implements AsyncDisposable {
  readonly #host: Host;
  readonly #leases: Leases;
  #closing: Promise<void> | undefined;

  /** @param address HOST:PORT. */
  constructor(address = "127.0.0.1:7420", options: ClientOptions = {}) {
    super(new Connection(address, options));
    this.#host = new Host(this.connection);
    this.#leases = new Leases(this.connection, this.#host);
  }

  /** Starts a run, and returns once the server has stored it. No input means "continue". */
  async run<Output = unknown>(input?: Content, options: RunOptions<Output> = {}): Promise<Run<Output>> {
    const start = startMessage(input, options);
    const approver = Approver.for(options.onApproval);
    const lease = await this.#leases.prepare(start, options, options.signal);
    const opening = { case: "start", value: start } as const;
    return releasingIfRefused(lease, Run.open(this.connection, opening, options, { lease, approver }));
  }

  /** Starts a run, and waits until it ends or needs a person or a call's result. Settle those, and then `wait`. */
  async ask<Output = unknown>(input?: Content, options: RunOptions<Output> = {}): Promise<Result<Output>> {
    const request = { start: startMessage(input, options), returnOnWait: options.returnOnWait };
    return this.#begin("ask", request.start, options, (call) => this.stubs.agent.ask(request, call));
  }

  /** Runs one tool with no model, through the same gates. The result has `toolResult`, or waits as that of `ask` does. */
  async invoke(toolName: string, input: object = {}, options: InvokeOptions = {}): Promise<Result> {
    const request = invokeMessage(toolName, input, options);
    return this.#begin("invoke", request, options, (call) => this.stubs.tool.invoke(request, call));
  }

  /**
   * Waits again for an `ask` or `invoke` that returned with pending approvals or calls. An `ask`'s run id will do too.
   *
   * The result may be another client's. If that one has been closed, this one takes over the run's `tools`.
   */
  async wait<Output = unknown>(run: Result<Output> | string, given: WaitOptions<Output> = {}): Promise<Result<Output>> {
    if (typeof run !== "string" && run.receipt) return run;
    const runId = typeof run === "string" ? run : run.runId;
    const earlier = typeof run === "string" ? undefined : (waits.get(run) as Wait<Output> | undefined);
    const options = { ...earlier?.options, signal: undefined, ...given };
    const approver = Approver.for(given.onApproval) ?? earlier?.approver;
    await this.#leases.takeOver(runId, earlier?.lease, options.signal);
    const lease = this.#leases.of(runId) ?? earlier?.lease;
    const wait = { method: earlier?.method ?? "ask", options, approver, lease };
    return this.#finish(await this.#waitAgain(runId, wait), wait);
  }

  /** Starts a run, now or later, and leaves it to go on alone. Its `tools` are served while this client is open. */
  async start(input?: Content, { startAfterMs, startAt, ...options }: StartOptions = {}): Promise<pb.Ack> {
    if ("onApproval" in options) throw new TypeError("start leaves a run alone: give onApproval to run or attach");
    const start = { ...startMessage(input, options), later: later(startAfterMs, startAt) };
    const lease = await this.#leases.prepare(start, options, options.signal);
    const request = { kind: { case: "start", value: start } } as const;
    const sending = this.connection.call((call) => this.stubs.agent.send(request, call), options.signal);
    const { ack = create(pb.AckSchema) } = await releasingIfRefused(lease, sending);
    this.#leases.keepUntilEnd(ack.runId, lease);
    return ack;
  }

  /** Joins a run, live or ended. */
  async attach<Output = unknown>(runId: string, options: AttachOptions<Output> = {}): Promise<Run<Output>> {
    const onDisconnect = enumValue(pb.OnDisconnect, "onDisconnect", options.onDisconnect);
    const attach = { runId, afterSequence: BigInt(options.after ?? 0), onDisconnect };
    const approver = Approver.for(options.onApproval);
    const lease = await this.#leases.takeBack(runId, options, options.signal);
    const opening = { case: "attach", value: attach } as const;
    return releasingIfRefused(lease, Run.open(this.connection, opening, options, { lease, approver }));
  }

  async listWorkflows(): Promise<pb.Workflow[]> {
    return (await this.connection.call((call) => this.stubs.workflow.listWorkflows({}, call))).workflows;
  }

  /** Starts a workflow, and joins its run. */
  async startWorkflow(
    name: string,
    input?: object,
    options: { requestId?: string; metadata?: Record<string, string> } = {},
  ): Promise<Run> {
    checkKeys(options, ["requestId", "metadata"], "startWorkflow");
    const request = { ...options, requestId: options.requestId || randomUUID(), name, inputJson: jsonText(input) };
    const { ack } = await this.connection.call((call) => this.stubs.workflow.startWorkflow(request, call));
    return this.attach(ack?.runId ?? "");
  }

  /** Starts every workflow that the event triggers, and names their runs. */
  async emit(event: string, input?: object, options: { requestId?: string } = {}): Promise<pb.Ack[]> {
    checkKeys(options, ["requestId"], "emit");
    const request = { requestId: options.requestId || randomUUID(), event, inputJson: jsonText(input) };
    return (await this.connection.call((call) => this.stubs.workflow.emitEvent(request, call))).acks;
  }

  /** The tenant's runs that end, and its approvals and calls that wait or are settled. It returns once connected. */
  activity(options: ActivityOptions = {}): Promise<ActivityStream> {
    return ActivityStream.open(this.connection, options);
  }

  /** Serves tools under a name that any run can give in `toolsets`. It returns once the server has accepted them. */
  host(name: string, tools: readonly Tool[], hooks: Hooks = {}): Promise<HostedToolset> {
    checkKeys(hooks, ["beforeTool", "afterTool", "deps"], "host");
    return this.#host.offer(new Toolset(name, tools, hooks, false));
  }

  /** Gives running tools `graceMs` to finish and deliver their results. Runs go on at the server. */
  close({ graceMs = 5000 }: { graceMs?: number } = {}): Promise<void> {
    this.#closing ??= this.#host.close(graceMs).finally(() => this.connection.close());
    return this.#closing;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  async #begin<Output>(
    method: Wait<Output>["method"],
    request: pb.Start | pb.InvokeRequest,
    options: RunOptions<Output>,
    send: (call: CallOptions) => Promise<Answer>,
  ): Promise<Result<Output>> {
    const approver = Approver.for(options.onApproval);
    const lease = await this.#leases.prepare(request, options, options.signal);
    const answer = await releasingIfRefused(lease, this.connection.wait(send, options.signal, lease?.refused));
    if (answer.receipt) lease?.release();
    else this.#leases.keepUntilEnd(answer.runId, lease);
    return this.#finish(answer, { method, options, approver, lease });
  }

  /** Goes on for as long as `onApproval` has something to decide. */
  async #finish<Output>(first: Answer, wait: Wait<Output>): Promise<Result<Output>> {
    const { approver, options } = wait;
    let answer = first;
    while (approver && answer.pendingApprovals.some((approval) => !approver.hasSeen(approval))) {
      for (const approval of answer.pendingApprovals) await approver.decide(this.connection, approval, options.signal);
      answer = await this.#waitAgain(answer.runId, wait);
    }
    const result = await resultOf(this.connection, answer, options);
    if (!result.receipt) waits.set(result, wait);
    return result;
  }

  #waitAgain(runId: string, { method, options }: Wait<unknown>): Promise<Answer> {
    const send = method === "ask" ? this.stubs.agent.ask : this.stubs.tool.invoke;
    const request = { runId, returnOnWait: options.returnOnWait };
    return this.connection.wait<Answer>((call) => send(request, call), options.signal, this.#leases.of(runId)?.refused);
  }
}
