/** The commands that both a client and a run can send. */

import { randomUUID } from "node:crypto";
import { create, type MessageInitShape } from "@bufbuild/protobuf";
import { checkKeys } from "./arguments.js";
import type { Connection } from "./connection.js";
import { toolOutput } from "./content.js";
import * as pb from "./gen/index.js";
import { jsonText } from "./json.js";

export type Command = MessageInitShape<typeof pb.CommandSchema>;
export type CommandKind = NonNullable<Command["kind"]>;

/** What goes with an approval. */
export interface ApproveOptions {
  /** For the audit log. */
  reason?: string;
  /** The person behind this client's credentials. */
  approver?: string;
  /** Run the call with these in place of the model's. It needs the scope `edit`. */
  arguments?: Record<string, unknown>;
}

/** Every command goes by the unary Send, so none waits behind events that nobody reads. */
export async function send(connection: Connection, given: Command): Promise<pb.Ack> {
  const command = { ...create(pb.CommandSchema, given), requestId: given.requestId || randomUUID() };
  const request = { kind: { case: "command", value: command } } as const;
  const { ack } = await connection.call((options) => connection.stubs.agent.send(request, options));
  return ack ?? create(pb.AckSchema);
}

export function approve(approvalId: string, options: ApproveOptions): CommandKind {
  checkKeys(options, ["reason", "approver", "arguments"], "approve");
  const { reason, approver, arguments: edited } = options;
  if (!edited) return { case: "decide", value: { approvalId, approve: true, reason, approver } };
  return { case: "approveEdited", value: { approvalId, argumentsJson: jsonText(edited), reason, approver } };
}

export function deny(approvalId: string, reason: string, approver?: string): CommandKind {
  return { case: "decide", value: { approvalId, approve: false, reason, approver } };
}

export function resolveCall(sessionId: string, callId: string, result: unknown): CommandKind {
  const { content, detailsJson, isError } = toolOutput(result);
  return { case: "resolveCall", value: { sessionId, callId, content, detailsJson, isError } };
}
