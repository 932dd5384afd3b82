import { pendingApprovals } from "../approvals.js";
import { checkKeys, enumValue, timestamp, type Word } from "../arguments.js";
import * as commands from "../commands.js";
import * as pb from "../gen/index.js";
import { jsonText } from "../json.js";
import { type AgentOptions, agentOnly } from "../options.js";
import { all, Verbs } from "./base.js";

type KeyValue = string | number | bigint | boolean;

/** Which effects to list. */
export interface EffectFilter {
  toolName?: string;
  /** One value, or a list or an object with one for each path of `oncePer`. */
  key?: KeyValue | readonly KeyValue[] | Record<string, KeyValue>;
  sessionId?: string;
  userKey?: string;
  state?: Word<typeof pb.EffectState> | pb.EffectState;
  since?: Date;
  before?: Date;
}

/** The client's methods for tools and their calls. */
export class CallVerbs extends Verbs {
  /** Sends any command, to any run, exactly once. */
  send(command: commands.Command): Promise<pb.Ack> {
    return commands.send(this.connection, command);
  }

  /** Lets a call run, whichever run it belongs to. */
  approve(approvalId: string, options: commands.ApproveOptions = {}): Promise<pb.Ack> {
    return this.send({ kind: commands.approve(approvalId, options) });
  }

  /** Denies a call. The model sees the reason. */
  deny(approvalId: string, reason = "", options: { approver?: string } = {}): Promise<pb.Ack> {
    return this.send({ kind: commands.deny(approvalId, reason, options.approver) });
  }

  /** Supplies the result of a call that waits or has an unknown outcome (anything that a tool may return), or an answer. */
  resolveCall(sessionId: string, callId: string, result: unknown): Promise<pb.Ack> {
    return this.send({ kind: commands.resolveCall(sessionId, callId, result) });
  }

  /** Those that are pending, newest first. */
  listApprovals(filter: { sessionId?: string } = {}): AsyncGenerator<pb.Approval> {
    checkKeys(filter, ["sessionId"], "listApprovals");
    return pendingApprovals(this.connection, filter.sessionId);
  }

  /** The calls that can be resolved, newest first. */
  listCalls(filter: { sessionId?: string; state?: Word<typeof pb.CallState> } = {}): AsyncGenerator<pb.PendingCall> {
    checkKeys(filter, ["sessionId", "state"], "listCalls");
    const request = { ...filter, state: enumValue(pb.CallState, "state", filter.state) };
    return this.connection.list(this.stubs.agent.listCalls, request, (page) => page.calls);
  }

  /** The calls that changed something, or may have, newest first. */
  listEffects(filter: EffectFilter = {}): AsyncGenerator<pb.Effect> {
    checkKeys(filter, ["toolName", "key", "sessionId", "userKey", "state", "since", "before"], "listEffects");
    const { key, state, since, before, ...rest } = filter;
    const request = {
      ...rest,
      key: keyTexts(key),
      state: enumValue(pb.EffectState, "state", state),
      sinceTime: timestamp("since", since),
      beforeTime: timestamp("before", before),
    };
    return this.connection.list(this.stubs.tool.listEffects, request, (page) => page.effects);
  }

  /** Newest first. */
  listAudit(filter: { runId?: string } = {}): AsyncGenerator<pb.AuditEntry> {
    checkKeys(filter, ["runId"], "listAudit");
    return this.connection.list(this.stubs.tool.listAudit, filter, (page) => page.entries);
  }

  /** The `tools` that an agent would be allowed, and `warnings` about sources that could not be listed. */
  async listTools(options: AgentOptions = {}): Promise<Pick<pb.ListToolsResponse, "tools" | "warnings">> {
    const request = { agent: agentOnly(options, "listTools") };
    const pages = await all(this.connection.list(this.stubs.tool.listTools, request, (page) => [page]));
    return { tools: pages.flatMap((page) => page.tools), warnings: pages.flatMap((page) => page.warnings) };
  }
}

function keyTexts(key: EffectFilter["key"]): string[] {
  if (key === undefined) return [];
  const values: unknown[] = typeof key === "object" && key !== null ? Object.values(key) : [key];
  // On the wire an empty key is no filter, and every other order's effects would pass for this one's.
  if (key === "" || values.length === 0 || values.some((value) => value === null || value === undefined)) {
    throw new TypeError("key has a value for each path of oncePer, such as 7 or [7, 2]");
  }
  return values.map((value) => (typeof value === "string" ? value : jsonText(value)));
}
