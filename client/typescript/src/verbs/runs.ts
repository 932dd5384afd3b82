import { randomUUID } from "node:crypto";
import { create, merge } from "@bufbuild/protobuf";
import { checkKeys, enumValue, timestamp, type Word } from "../arguments.js";
import * as pb from "../gen/index.js";
import { all } from "./base.js";
import { CallVerbs } from "./calls.js";

/** Which runs to list. */
export interface RunFilter {
  sessionId?: string;
  state?: Word<typeof pb.RunState> | pb.RunState;
  since?: Date;
  before?: Date;
  /** An empty list matches no run. */
  stopReasons?: readonly (Word<typeof pb.StopReason> | pb.StopReason)[];
  /** That of an agent, a workflow or an invoked tool. */
  name?: string;
  userKey?: string;
  metadata?: Record<string, string>;
  rated?: "up" | "down";
  endedSince?: Date;
  endedBefore?: Date;
}

/** Which usage to report. */
export interface UsageOptions {
  /** What a row stands for. The default is "day". */
  by?: Word<typeof pb.UsageGrouping>;
  /** As "2027-01-31", in UTC. Both ends count. */
  firstDay?: string;
  lastDay?: string;
  userKey?: string;
}

/** The client's methods for runs that exist. */
export class RunVerbs extends CallVerbs {
  async getRun(runId: string): Promise<pb.RunInfo> {
    const { run } = await this.connection.call((call) => this.stubs.agent.getRun({ runId }, call));
    return run ?? create(pb.RunInfoSchema);
  }

  /** Newest first. */
  async *listRuns(filter: RunFilter = {}): AsyncGenerator<pb.RunInfo> {
    checkKeys(
      filter,
      [
        "sessionId",
        "state",
        "since",
        "before",
        "stopReasons",
        "name",
        "userKey",
        "metadata",
        "rated",
        "endedSince",
        "endedBefore",
      ],
      "listRuns",
    );
    const { state, since, before, endedSince, endedBefore, stopReasons, ...rest } = filter;
    if (stopReasons?.length === 0) return; // On the wire, no reasons means all of them.
    const request = {
      ...rest,
      state: enumValue(pb.RunState, "state", state),
      sinceTime: timestamp("since", since),
      beforeTime: timestamp("before", before),
      endedSinceTime: timestamp("endedSince", endedSince),
      endedBeforeTime: timestamp("endedBefore", endedBefore),
      stopReasons: stopReasons?.map((reason) => enumValue(pb.StopReason, "a stop reason", reason)),
    };
    yield* this.connection.list(this.stubs.agent.listRuns, request, (page) => page.runs);
  }

  /** Keeps a score from -1 to 1 with a run that has ended, in place of any earlier one. */
  async rateRun(runId: string, score: number, comment = ""): Promise<void> {
    const request = { requestId: randomUUID(), runId, score, comment };
    await this.connection.call((call) => this.stubs.agent.rateRun(request, call));
  }

  /** What a step sent to its model, rebuilt from the log. Its `digestCheck` says whether it is the same. */
  getModelRequest(runId: string, step: number): Promise<pb.ModelRequest> {
    return this.connection.call(async (call) => {
      const whole = create(pb.ModelRequestSchema);
      for await (const { request } of this.stubs.agent.getModelRequest({ runId, step }, call)) {
        if (request) merge(pb.ModelRequestSchema, whole, request);
      }
      return whole;
    });
  }

  /** What model calls used and cost: every row, and their `total`. */
  async getUsage(options: UsageOptions = {}): Promise<pb.GetUsageResponse> {
    checkKeys(options, ["by", "firstDay", "lastDay", "userKey"], "getUsage");
    const { by = "day", ...filter } = options;
    const request = { ...filter, groupBy: enumValue(pb.UsageGrouping, "by", by), pageSize: 1000 };
    const report = await this.connection.call((call) => this.stubs.agent.getUsage(request, call));
    if (!report.nextPageToken) return report;
    const rest = { ...request, pageToken: report.nextPageToken };
    const rows = await all(this.connection.list(this.stubs.agent.getUsage, rest, (page) => page.rows));
    return { ...report, rows: report.rows.concat(rows), nextPageToken: "" };
  }

  /** Retries a dead letter as a new run, or ends a run's wait for its next attempt. */
  async retryRun(runId: string): Promise<pb.Ack> {
    const { ack } = await this.connection.callOnce((call) => this.stubs.admin.retryRun({ runId }, call));
    return ack ?? create(pb.AckSchema);
  }

  /** Retries the dead letters with these causes, such as "capacity". With none named, all but "worker_lost". */
  async retryDeadLetters(...causes: (Word<typeof pb.FailureCause> | pb.FailureCause)[]): Promise<pb.DeadLetterRetry[]> {
    const request = { causes: causes.map((cause) => enumValue(pb.FailureCause, "a cause", cause)) };
    return all(this.connection.list(this.stubs.admin.retryDeadLetters, request, (page) => page.retries));
  }

  /** Takes a dead letter off the list. */
  async dismissRun(runId: string): Promise<void> {
    await this.connection.callOnce((call) => this.stubs.admin.dismissRun({ runId }, call));
  }
}
