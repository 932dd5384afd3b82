/** Approvals that a function of the caller's decides. */

import { inspect } from "node:util";
import { type Word, wordOf } from "./arguments.js";
import * as commands from "./commands.js";
import type { Connection } from "./connection.js";
import { TurnwireError, unlessAborted } from "./errors.js";
import * as pb from "./gen/index.js";
import { parseNumbersAs } from "./json.js";

const LOST_RACE = ["APPROVAL_SETTLED", "RUN_ENDED"];

/** A call that waits for a decision. */
export interface Approval extends Omit<pb.Approval, "$typeName" | "$unknown" | "cause"> {
  /** Never rounded: an integer past 2^53 is a bigint, and a decimal that a number cannot hold is a string. */
  arguments: Record<string, unknown>;
  /** Why it waits. Only "tier" is routine: a second refund of one order, for one, is a "repeat". */
  cause: Word<typeof pb.ApprovalCause> | "unspecified";
}

/** True approves, false denies, and undefined or null leaves it to a person. An error goes to whoever waits. */
export type OnApproval = (approval: Approval) => Decision | Promise<Decision>;
type Decision = boolean | undefined | null;

export function pendingApprovals(
  connection: Connection,
  sessionId: string | undefined,
  signal?: AbortSignal,
): AsyncGenerator<pb.Approval> {
  return connection.list(connection.stubs.agent.listApprovals, { sessionId }, (page) => page.approvals, signal);
}

/** Puts one run's approvals to the function: each once, and one at a time, so that it can ask at a terminal. */
export class Approver {
  readonly #onApproval: OnApproval;
  readonly #seen = new Set<string>();
  #turn: Promise<unknown> = Promise.resolve();

  static for(onApproval: OnApproval | undefined): Approver | undefined {
    if (onApproval === undefined) return undefined;
    if (typeof onApproval !== "function") throw new TypeError("onApproval is a function of an approval");
    return new Approver(onApproval);
  }

  private constructor(onApproval: OnApproval) {
    this.#onApproval = onApproval;
  }

  hasSeen({ approvalId }: pb.Approval): boolean {
    return this.#seen.has(approvalId);
  }

  async decide(connection: Connection, approval: pb.Approval, signal?: AbortSignal): Promise<void> {
    if (this.hasSeen(approval)) return;
    this.#seen.add(approval.approvalId);
    const deciding = this.#turn.then(() => this.#decide(connection, approval, signal));
    this.#turn = deciding.catch(() => {});
    await deciding;
  }

  /** Decides those that the run already waits for. */
  async decidePending(connection: Connection, { sessionId, runId }: pb.Ack, signal?: AbortSignal): Promise<void> {
    const oldestFirst = [];
    for await (const approval of pendingApprovals(connection, sessionId, signal)) {
      if (approval.runId === runId) oldestFirst.unshift(approval);
    }
    for (const approval of oldestFirst) await this.decide(connection, approval, signal);
  }

  async #decide(connection: Connection, { sessionId, approvalId }: pb.Approval, signal?: AbortSignal): Promise<void> {
    using operation = connection.operation(signal);
    // An event may be a replay of an approval that is settled, and never has `saidSince`.
    for await (const pending of pendingApprovals(connection, sessionId, operation.signal)) {
      if (pending.approvalId !== approvalId) continue;
      const decision = await unlessAborted(this.#ask(pending), operation.signal);
      if (typeof decision !== "boolean") return;
      const kind = decision ? commands.approve(approvalId, {}) : commands.deny(approvalId, "");
      await commands.send(connection, { kind }).catch((error) => {
        if (!(error instanceof TurnwireError && LOST_RACE.includes(error.reason))) throw error;
      });
      return;
    }
  }

  async #ask({ $typeName: _type, $unknown: _unknown, ...fields }: pb.Approval): Promise<Decision> {
    const decision: unknown = await this.#onApproval({
      ...fields,
      arguments: parseNumbersAs(fields.argumentsJson || "{}", String) as Record<string, unknown>,
      cause: wordOf(pb.ApprovalCause, fields.cause),
    });
    if (typeof decision === "boolean" || decision === undefined || decision === null) return decision;
    throw new TypeError(`onApproval returns true, false or undefined, not ${inspect(decision)}`);
  }
}
