/** What a run came to. */

import { create } from "@bufbuild/protobuf";
import { Code } from "@connectrpc/connect";
import { type Word, wordOf } from "./arguments.js";
import { TurnwireError } from "./errors.js";
import * as pb from "./gen/index.js";
import { parseWith } from "./json.js";
import type { AttachOptions } from "./options.js";

type Fields<Output> = Pick<Result<Output>, "sessionId" | "runId" | "text"> & Partial<Result<Output>>;

/** How a run ended or, if it has no `receipt`, what it waits for. */
export class Result<Output = unknown> {
  sessionId: string;
  runId: string;
  /** The text of the last reply, or of an invoked tool's result. */
  text: string;
  /** The structured answer, if the run has one. */
  output: Output | undefined;
  outputJson: string;
  /** Such as "completed", or undefined while the run waits. A failed model or a spent budget is no error. */
  stopReason: Word<typeof pb.StopReason> | "unspecified" | undefined;
  /** What the run did and spent. */
  receipt: pb.Receipt | undefined;
  messages: pb.Message[];
  /** The sources that the run's replies cite, in order and each once. */
  citations: pb.Citation[];
  pendingApprovals: pb.Approval[];
  pendingCalls: pb.PendingCall[];
  /** What `invoke` got. */
  toolResult: pb.ToolResult | undefined;

  /** @internal */
  constructor(fields: Fields<Output>) {
    this.sessionId = fields.sessionId;
    this.runId = fields.runId;
    this.text = fields.text;
    this.output = fields.output;
    this.outputJson = fields.outputJson ?? "";
    this.stopReason = fields.receipt && wordOf(pb.StopReason, fields.receipt.stopReason);
    this.receipt = fields.receipt;
    this.messages = fields.messages ?? [];
    const cited = this.messages.flatMap((message) => message.content).flatMap((block) => block.citations);
    this.citations = [...new Map(cited.map((each) => [`${each.url} ${each.citedText}`, each])).values()];
    this.pendingApprovals = fields.pendingApprovals ?? [];
    this.pendingCalls = fields.pendingCalls ?? [];
    this.toolResult = fields.toolResult;
  }

  /** Throws a `TurnwireError` unless the run completed. Its `reason` is the stop reason in capitals, or "WAITING". */
  raiseForFailure(): void {
    if (this.stopReason === "completed") return;
    const options = { code: Code.FailedPrecondition, reason: (this.stopReason ?? "waiting").toUpperCase() };
    throw new TurnwireError(`run ${this.runId} ${this.receipt ? ending(this.receipt) : waits(this)}`, options);
  }
}

function ending({ stopReason, error }: pb.Receipt): string {
  const cause = error?.cause ? ` (${wordOf(pb.FailureCause, error.cause)})` : "";
  return `ended as ${wordOf(pb.StopReason, stopReason)}${cause}${error?.message ? `: ${error.message}` : ""}`;
}

function waits({ pendingApprovals, pendingCalls }: Result): string {
  const approvals = pendingApprovals.map(({ toolName, reason }) => `approval of ${toolName} (${reason})`);
  const results = pendingCalls.map(({ toolName }) => `the result of ${toolName}`);
  return `waits for ${[...approvals, ...results].join(" and ")}`;
}

export async function parseOutput<Output>(
  json: string,
  { output }: AttachOptions<Output>,
): Promise<Output | undefined> {
  return json ? ((await parseWith(output ?? {}, json, "output")) as Output) : undefined;
}

/** The message that an event adds to its run, if it adds one. */
export function messageOf({ kind, sequence }: pb.Event): pb.Message[] {
  if (kind.case === "messageAdded") return [{ ...kind.value, sequence }];
  if (kind.case !== "toolEnded" || !kind.value.result) return [];
  const content = [{ kind: { case: "toolResult", value: kind.value.result } } as const];
  return [create(pb.MessageSchema, { role: pb.Role.TOOL, content, sequence })];
}
