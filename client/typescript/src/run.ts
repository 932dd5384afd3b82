/** A run as its caller holds it: events, commands and the result. */

import { Code } from "@connectrpc/connect";
import type { Approver } from "./approvals.js";
import { withText } from "./blobs.js";
import * as commands from "./commands.js";
import type { Connection } from "./connection.js";
import { type Content, inputBlocks } from "./content.js";
import { TurnwireError, unlessAborted } from "./errors.js";
import { Position } from "./events.js";
import { endOf, type Opening, runFrames } from "./frames.js";
import type * as pb from "./gen/index.js";
import { type Lease, releaseAtEnd } from "./leases.js";
import type { AttachOptions } from "./options.js";
import { type DeepPartial, partialOutputs } from "./partial.js";
import { Queue } from "./queue.js";
import { Replies } from "./replies.js";
import { messageOf, parseOutput, Result } from "./result.js";

const MAX_UNREAD_EVENTS = 1000;

/** What this process does for a run, besides following it. */
interface Duties {
  lease?: Lease;
  approver?: Approver;
}

/** A run on the server. Iterate it for its events, or don't: it goes on either way. */
export class Run<Output = unknown> implements AsyncIterable<pb.Event> {
  readonly runId: string;
  readonly sessionId: string;
  readonly #connection: Connection;
  readonly #options: AttachOptions<Output>;
  readonly #position: Position;
  readonly #unread = new Queue<pb.Event>();
  readonly #replies: Replies;
  readonly #approver: Approver | undefined;
  /** Aborted with the error of `onApproval`. The stream stays open, or `onDisconnect` would end the run. */
  readonly #undecided = new AbortController();
  readonly #followed: Promise<pb.RunEnded | undefined>;
  /** Undefined unless every one since the run's start is here. */
  #messages: pb.Message[] | undefined;
  /** Nobody kept up with the events, so whoever comes back for them reads them from the log. */
  #fellBehind = false;

  /** @internal Returns once the server has acknowledged the opening. */
  static async open<Output>(
    connection: Connection,
    opening: Opening,
    options: AttachOptions<Output>,
    duties: Duties,
  ): Promise<Run<Output>> {
    const frames = runFrames(connection, opening, options.signal, duties.lease?.refused);
    const { value: first } = await frames.next();
    const ack = first?.acks[0];
    if (!first || !ack) {
      await frames.return(undefined);
      throw new TurnwireError("the server did not acknowledge the run", { code: Code.Internal });
    }
    const cursor = opening.case === "attach" ? (opening.value.afterSequence ?? 0n) : ack.afterSequence;
    const run = new Run(connection, ack, cursor, prepended(first, frames), options, duties);
    // Whoever joins a run in its middle is sent no event for an approval that already waits.
    const hasJoined = opening.case === "attach" ? cursor > 0n : Boolean(ack.inputId);
    if (hasJoined) run.#report(duties.approver?.decidePending(connection, ack, options.signal));
    return run;
  }

  private constructor(
    connection: Connection,
    ack: pb.Ack,
    cursor: bigint,
    frames: AsyncIterable<pb.RunResponse>,
    options: AttachOptions<Output>,
    { lease, approver }: Duties,
  ) {
    this.runId = ack.runId;
    this.sessionId = ack.sessionId;
    this.#connection = connection;
    this.#options = options;
    this.#approver = approver;
    this.#position = new Position(cursor);
    const blobSessionId = ack.asideSessionId || ack.sessionId;
    this.#replies = new Replies(this, (content) => withText(connection, blobSessionId, content, options.signal));
    const following = endOf(frames, (event) => this.#receive(event));
    // A failure is for `result` and the iterator to report. The run may still be live then, and need its tools.
    following.then(lease?.release, () => releaseAtEnd(connection, this.runId, lease));
    this.#followed = unlessAborted(following, this.#undecided.signal);
    const endEvents = () => this.#unread.end();
    this.#followed.then(endEvents, endEvents);
  }

  /** The sequence of the last durable event that iteration gave. */
  get cursor(): bigint {
    return this.#position.cursor;
  }

  /** Gives each event once, through any outage. A loop that is left with `break` can be taken up again. */
  async *[Symbol.asyncIterator](): AsyncGenerator<pb.Event> {
    for await (const event of this.#unread) if (this.#position.advance(event)) yield event;
    if (!this.#fellBehind) {
      await this.#followed;
      return;
    }
    for await (const { events } of this.#replay(this.cursor, this.#undecided.signal)) {
      for (const event of events) if (this.#position.advance(event)) yield event;
    }
  }

  /**
   * The replies' text as it comes, whole and once through any outage. It takes the run's events.
   *
   * A blank line comes before each later reply, and before one that was begun again and differs.
   */
  text(): AsyncGenerator<string> {
    return this.#replies.text();
  }

  /**
   * The structured answer as it fills in, unchecked, and last of all whole and validated. It takes the run's events.
   *
   * It throws if the run ends with no answer.
   */
  async *partialOutputs(): AsyncGenerator<DeepPartial<Output>> {
    yield* partialOutputs<Output>(this.#replies.drafts());
    const result = await this.result();
    result.raiseForFailure();
    if (!result.outputJson) throw new TypeError("the run has no structured answer: start it with `output`");
    yield result.output as DeepPartial<Output>;
  }

  /** Waits for the run's end, through any approvals. It takes no events away from an iterator. */
  async result(): Promise<Result<Output> & { receipt: pb.Receipt }> {
    let end = await this.#followed;
    let messages = this.#messages;
    if (!end || !messages) {
      const replayed: pb.Message[] = [];
      end = await endOf(this.#replay(0n), (event) => replayed.push(...messageOf(event)));
      messages = replayed;
    }
    if (!end?.receipt) throw new TurnwireError("the run's stream ended before the run", { code: Code.Internal });
    const { sessionId, runId } = this;
    const output = await parseOutput(end.outputJson, this.#options);
    return Object.assign(new Result({ ...end, sessionId, runId, output, messages }), { receipt: end.receipt });
  }

  /** Gives the model this input before its next step. It skips calls that have not started, and withdraws approvals. */
  steer(content: Content): Promise<pb.Ack> {
    return this.#send({ case: "steer", value: { content: inputBlocks(content) } });
  }

  /** Gives the model this input when it would otherwise be done. */
  followUp(content: Content): Promise<pb.Ack> {
    return this.#send({ case: "followUp", value: { content: inputBlocks(content) } });
  }

  /** Ends the run now. Calls that are not abortable are waited for. */
  abort(reason = ""): Promise<pb.Ack> {
    return this.#send({ case: "abort", value: { reason } });
  }

  /** Ends the run after this step. A run with no input continues it. */
  pause(reason = ""): Promise<pb.Ack> {
    return this.#send({ case: "pause", value: { reason } });
  }

  /** Lets a call run. */
  approve(approvalId: string, options: commands.ApproveOptions = {}): Promise<pb.Ack> {
    return this.#send(commands.approve(approvalId, options));
  }

  /** Denies a call. The model sees the reason. */
  deny(approvalId: string, reason = "", options: { approver?: string } = {}): Promise<pb.Ack> {
    return this.#send(commands.deny(approvalId, reason, options.approver));
  }

  /** Supplies the result of a call that waits or has an unknown outcome: anything that a tool may return. */
  resolveCall(callId: string, result: unknown): Promise<pb.Ack> {
    return this.#send(commands.resolveCall(this.sessionId, callId, result));
  }

  /** Stores a message in the session that no model sees. */
  appendMessage(content: Content, label = ""): Promise<pb.Ack> {
    return this.#send({ case: "appendMessage", value: { label, content: inputBlocks(content) } });
  }

  #send(kind: commands.CommandKind): Promise<pb.Ack> {
    return commands.send(this.#connection, { runId: this.runId, kind });
  }

  #receive(event: pb.Event): void {
    const { kind } = event;
    if (kind.case === "runStarted") this.#messages = [];
    if (kind.case === "approvalRequested") {
      this.#report(this.#approver?.decide(this.#connection, kind.value, this.#options.signal));
    }
    this.#messages?.push(...messageOf(event));
    this.#unread.push(event);
    if (this.#unread.size <= MAX_UNREAD_EVENTS) return;
    this.#fellBehind = true;
    this.#messages = undefined;
    this.#unread.discard();
  }

  #report(deciding: Promise<void> | undefined): void {
    deciding?.catch((error) => this.#undecided.abort(error));
  }

  #replay(afterSequence: bigint, signal?: AbortSignal): AsyncIterable<pb.RunResponse> {
    const opening = { case: "attach", value: { runId: this.runId, afterSequence } } as const;
    return runFrames(this.#connection, opening, this.#options.signal, signal);
  }
}

async function* prepended<T>(first: T, rest: AsyncGenerator<T>): AsyncGenerator<T> {
  try {
    yield first;
    yield* rest;
  } finally {
    await rest.return(undefined);
  }
}
