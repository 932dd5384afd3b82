/** A run as its caller holds it: events, commands and the result. */

import type { MessageInitShape } from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import * as commands from "./commands.js";
import type { Connection, Signals } from "./connection.js";
import { type Content, inputBlocks } from "./content.js";
import { TurnwireError } from "./errors.js";
import { Position } from "./events.js";
import type * as pb from "./gen/index.js";
import { parseWith } from "./json.js";
import type { AttachOptions } from "./options.js";
import { Queue } from "./queue.js";

const MAX_UNREAD_EVENTS = 1000;

/** How a run ended or, if it has no `receipt`, what it waits for. */
export interface Result<Output = unknown> {
  sessionId: string;
  runId: string;
  /** The text of the last reply. */
  text: string;
  /** The structured answer, if the run has one. */
  output: Output | undefined;
  /** Read its `stopReason`: a failed model or a spent budget is no error. */
  receipt: pb.Receipt | undefined;
  pendingApprovals: pb.Approval[];
  pendingCalls: pb.PendingCall[];
}

/** A run's own tools, while this process serves them. */
export interface Lease {
  /** Aborted, with the error, if the server refuses to have them served. */
  refused: AbortSignal;
  release(): void;
}

type Opening = NonNullable<MessageInitShape<typeof pb.RunRequestSchema>["frame"]>;

/** A run's frames, through any break. Until its ack has come it repeats the opening, and after that it attaches. */
async function* runFrames(
  connection: Connection,
  opening: Opening,
  ...signals: Signals
): AsyncGenerator<pb.RunResponse> {
  let attach = opening.case === "attach" ? { afterSequence: 0n, ...opening.value } : undefined;
  async function* request() {
    yield { frame: attach ? ({ case: "attach", value: attach } as const) : opening };
  }
  const frames = connection.stream((options) => connection.stubs.agent.run(request(), options), ...signals);
  for await (const frame of frames) {
    const [ack] = frame.acks;
    if (!attach && ack) attach = { runId: ack.runId, afterSequence: ack.afterSequence };
    const last = frame.events.findLast((event) => event.sequence > 0n);
    if (attach && last) attach = { ...attach, afterSequence: last.sequence };
    yield frame;
  }
}

/** Follows a run that nobody else here does. If it cannot be followed, its tools stay until the client closes. */
export function releaseAtEnd(connection: Connection, runId: string, lease: Lease | undefined): void {
  if (!lease) return;
  endOf(runFrames(connection, { case: "attach", value: { runId } })).then(lease.release, (error) => {
    // A later start goes with its session's key to a fork.
    if (error instanceof TurnwireError && error.reason === "SESSION_KEY_MOVED") releaseAtEnd(connection, runId, lease);
  });
}

export async function parseOutput<Output>(
  json: string,
  { output }: AttachOptions<Output>,
): Promise<Output | undefined> {
  return json ? ((await parseWith(output ?? {}, json, "output")) as Output) : undefined;
}

/** A run on the server. Iterate it for its events, or don't: it goes on either way. */
export class Run<Output = unknown> implements AsyncIterable<pb.Event> {
  readonly runId: string;
  readonly sessionId: string;
  readonly #connection: Connection;
  readonly #options: AttachOptions<Output>;
  readonly #position: Position;
  readonly #unread = new Queue<pb.Event>();
  readonly #followed: Promise<pb.RunEnded | undefined>;
  /** Nobody kept up with the events, so whoever comes back for them reads them from the log. */
  #fellBehind = false;

  /** @internal Returns once the server has acknowledged the opening. */
  static async open<Output>(
    connection: Connection,
    opening: Opening,
    options: AttachOptions<Output>,
    lease?: Lease,
  ): Promise<Run<Output>> {
    const frames = runFrames(connection, opening, options.signal, lease?.refused);
    const { value: first } = await frames.next();
    const ack = first?.acks[0];
    if (!first || !ack) {
      await frames.return(undefined);
      throw new TurnwireError("the server did not acknowledge the run", { code: Code.Internal });
    }
    const cursor = opening.case === "attach" ? (opening.value.afterSequence ?? 0n) : ack.afterSequence;
    return new Run(connection, ack, cursor, prepended(first, frames), options, lease);
  }

  private constructor(
    connection: Connection,
    ack: pb.Ack,
    cursor: bigint,
    frames: AsyncIterable<pb.RunResponse>,
    options: AttachOptions<Output>,
    lease: Lease | undefined,
  ) {
    this.runId = ack.runId;
    this.sessionId = ack.sessionId;
    this.#connection = connection;
    this.#options = options;
    this.#position = new Position(cursor);
    this.#followed = this.#follow(frames);
    // A failure is for `result` and the iterator to report. The run may still be live then, and need its tools.
    this.#followed.then(lease?.release, () => releaseAtEnd(connection, this.runId, lease));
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
    for await (const { events } of this.#replay(this.cursor)) {
      for (const event of events) if (this.#position.advance(event)) yield event;
    }
  }

  /** Waits for the run's end, through any approvals. It takes no events away from an iterator. */
  async result(): Promise<Result<Output> & { receipt: pb.Receipt }> {
    const end = (await this.#followed) ?? (await endOf(this.#replay(0n)));
    if (!end?.receipt) throw new TurnwireError("the run's stream ended before the run", { code: Code.Internal });
    const { sessionId, runId } = this;
    const output = await parseOutput(end.outputJson, this.#options);
    return { sessionId, runId, text: end.text, output, receipt: end.receipt, pendingApprovals: [], pendingCalls: [] };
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

  /** Refuses a call. The model sees the reason. */
  deny(approvalId: string, reason = "", options: { approver?: string } = {}): Promise<pb.Ack> {
    return this.#send(commands.deny(approvalId, reason, options.approver));
  }

  /** Supplies the result of a call that waits or has an unknown outcome: anything that a tool may return. */
  resolveCall(callId: string, result: unknown): Promise<pb.Ack> {
    return this.#send(commands.resolveCall(this.sessionId, callId, result));
  }

  #send(kind: commands.CommandKind): Promise<pb.Ack> {
    return commands.send(this.#connection, { runId: this.runId, kind });
  }

  async #follow(frames: AsyncIterable<pb.RunResponse>): Promise<pb.RunEnded | undefined> {
    try {
      return await endOf(frames, (event) => {
        this.#unread.push(event);
        if (this.#unread.size <= MAX_UNREAD_EVENTS) return;
        this.#fellBehind = true;
        this.#unread.discard();
      });
    } finally {
      this.#unread.end();
    }
  }

  #replay(afterSequence: bigint): AsyncIterable<pb.RunResponse> {
    const opening = { case: "attach", value: { runId: this.runId, afterSequence } } as const;
    return runFrames(this.#connection, opening, this.#options.signal);
  }
}

/** Reads a run's frames to its end. That is undefined if the cursor was already past it. */
async function endOf(
  frames: AsyncIterable<pb.RunResponse>,
  onEvent: (event: pb.Event) => void = () => {},
): Promise<pb.RunEnded | undefined> {
  for await (const { events } of frames) {
    for (const event of events) {
      onEvent(event);
      if (event.kind.case === "runEnded") return event.kind.value;
    }
  }
  return undefined;
}

async function* prepended<T>(first: T, rest: AsyncGenerator<T>): AsyncGenerator<T> {
  try {
    yield first;
    yield* rest;
  } finally {
    await rest.return(undefined);
  }
}
