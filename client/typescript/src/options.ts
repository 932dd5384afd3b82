/** The options of the client's methods, and the messages that they become. proto/ describes each field. */

import { randomUUID } from "node:crypto";
import { clone, create, isMessage, type MessageInitShape } from "@bufbuild/protobuf";
import { type Timestamp, timestampFromDate } from "@bufbuild/protobuf/wkt";
import { type Content, inputBlocks } from "./content.js";
import * as pb from "./gen/index.js";
import { type JsonSchema, type Schema, schemaText } from "./json.js";
import type { Hooks, Tool } from "./tool.js";

const ON_BUSY = {
  reject: pb.OnBusy.REJECT,
  steer: pb.OnBusy.STEER,
  queue: pb.OnBusy.QUEUE,
  interrupt: pb.OnBusy.INTERRUPT,
  aside: pb.OnBusy.ASIDE,
};

const NAME_LISTS = [
  "fallbackModels",
  "builtinTools",
  "mcpServers",
  "toolsets",
  "allowedTools",
  "handoffs",
  "subAgents",
  "pinnedTools",
] as const;

const RUN_OPTIONS = {
  agent: true,
  model: true,
  instructions: true,
  toolsets: true,
  onBusy: true,
  returnOnWait: true,
  output: true,
  signal: true,
  tools: true,
  beforeTool: true,
  afterTool: true,
  requestId: true,
  sessionId: true,
  sessionKey: true,
  userKey: true,
  title: true,
  metadata: true,
  signals: true,
  history: true,
} satisfies Record<keyof RunOptions, true>;

const PUT_OPTIONS = {
  extends: true,
  expectedVersion: true,
  publish: true,
  from: true,
  endUsers: true,
  requestId: true,
} satisfies Record<keyof PutAgentOptions, true>;

const REHEARSE_OPTIONS = {
  since: true,
  rated: true,
  maxCostUsd: true,
  onProgress: true,
  signal: true,
} satisfies Record<keyof RehearseOptions, true>;

/** Such as `{ maxSteps: 10, handoffs: ["billing"] }`. In a plain object, but not a message, an empty list means none. */
export type AgentDefinition = MessageInitShape<typeof pb.AgentSchema>;

type StartField = "requestId" | "sessionId" | "sessionKey" | "userKey" | "title" | "metadata" | "signals" | "history";

/** What a run has of its own in this process. They are served until the run ends or the client closes. */
export interface Hosted extends Hooks {
  tools?: readonly Tool[];
}

interface Following<Output> extends Hosted {
  /** The schema of a structured answer, which then is the result's `output`. */
  output?: Schema<Output> | JsonSchema;
  /** Stops waiting and following. The run goes on at the server: `Run.abort` ends it. */
  signal?: AbortSignal;
}

/** How a run starts. A `requestId` of your own makes the start safe to repeat, even from another process. */
export interface RunOptions<Output = unknown> extends Following<Output>, Partial<Pick<pb.Start, StartField>> {
  /** A name, such as "support" or "support@3", or a definition. `{ name, allowedTools: [] }` runs one with no tools. */
  agent?: string | AgentDefinition;
  /** "provider:name". The default is the agent's, or else the server's. */
  model?: string;
  /** The system prompt. */
  instructions?: string;
  /** Named toolsets that some process hosts. They add to a named agent's own, which an empty list takes away. */
  toolsets?: readonly string[];
  /** What to do if the session has a live run. The default is "reject". */
  onBusy?: keyof typeof ON_BUSY;
  /** Makes `ask` return also for a deferred call of a tool that it did not bring. */
  returnOnWait?: boolean;
}

/** How a run starts that nobody follows. With either time, it is stored now and begins then. */
export interface StartOptions extends RunOptions {
  startAfterMs?: number;
  startAt?: Date;
}

/** How a version of an agent is stored. */
export interface PutAgentOptions
  extends Partial<Pick<pb.PutAgentRequest, "extends" | "expectedVersion" | "endUsers" | "requestId">> {
  /** `false` stores a draft. */
  publish?: boolean;
  /** A version to edit. It gives whatever the definition, `extends` and `endUsers` leave out. */
  from?: pb.AgentVersion;
}

/** Which stored runs to rehearse, and how much that may cost. */
export interface RehearseOptions {
  since?: Date;
  rated?: "up" | "down";
  maxCostUsd?: string | number;
  onProgress?(progress: pb.RehearsalProgress): void;
  /** Stops the rehearsal. */
  signal?: AbortSignal;
}

/** How to join a run. Give the tools and hooks that it started with to serve them from here. */
export interface AttachOptions<Output = unknown> extends Following<Output> {
  /** Give only the events after this sequence. */
  after?: bigint | number;
}

/** Which of a session's events to give. */
export interface WatchOptions {
  /** Give only the events after this sequence. */
  after?: bigint | number;
  /** End after the stored events, and do not wait for new ones. */
  stopAtEnd?: boolean;
  signal?: AbortSignal;
}

/** Without a type check, `user_key` would start a session that belongs to no user. */
export function checkKeys(given: object, known: object, what: string): void {
  const misspelt = Object.keys(given).find((key) => !Object.hasOwn(known, key));
  if (misspelt) throw new TypeError(`unknown option "${misspelt}"; ${what} takes ${Object.keys(known).join(", ")}`);
}

function agentMessage(definition: AgentDefinition, hasBase: boolean, toolsets?: readonly string[]): pb.Agent {
  const given: AgentDefinition = isMessage(definition) ? {} : definition; // A message has every list.
  checkKeys(given, pb.AgentSchema.field, "an agent");
  const agent = clone(pb.AgentSchema, create(pb.AgentSchema, definition));
  agent.toolsets.push(...(toolsets ?? []));
  // On the wire an empty list is one that was left out, and one blank entry means none.
  for (const list of hasBase ? NAME_LISTS : (["allowedTools"] as const)) {
    if ((given[list] || (list === "toolsets" && toolsets)) && agent[list].length === 0) agent[list].push("");
  }
  if (hasBase && given.deferredTools?.length === 0) agent.deferredTools.push(create(pb.ToolDefinitionSchema));
  return agent;
}

export function putMessage(name: string, definition: AgentDefinition, options: PutAgentOptions): pb.PutAgentRequest {
  checkKeys(options, PUT_OPTIONS, "putAgent");
  // In `{ ...version.agent, allowedTools: [] }`, the list would pass for one that was left out, and allow every tool.
  if (isMessage(definition))
    throw new TypeError("give a plain object; to edit a version, give it as the option `from`");
  const { from, publish = true, requestId, expectedVersion } = options;
  const { extends: base = from?.extends, endUsers = from?.endUsers } = options;
  const kept = Object.entries(from?.agent ?? {}).filter(
    ([key, value]) => !key.startsWith("$") && !(Array.isArray(value) && !value.length),
  );
  const agent = agentMessage({ ...Object.fromEntries(kept), ...definition }, Boolean(base));
  return create(pb.PutAgentRequestSchema, {
    extends: base,
    endUsers,
    expectedVersion,
    name,
    agent,
    draft: !publish,
    requestId: requestId || randomUUID(),
  });
}

export function later(afterMs: number | undefined, at: Date | undefined): pb.Start["later"] {
  if (at === undefined)
    return afterMs === undefined ? { case: undefined } : { case: "startAfterSeconds", value: afterMs / 1000 };
  if (afterMs !== undefined) throw new TypeError("give startAfterMs or startAt, not both");
  return { case: "startTime", value: timestamp("startAt", at) };
}

export function rehearseMessage(agent: string, options: RehearseOptions): pb.RehearseRequest {
  checkKeys(options, REHEARSE_OPTIONS, "rehearse");
  const { since, rated, maxCostUsd } = options;
  const sinceTime = since === undefined ? undefined : timestamp("since", since);
  return create(pb.RehearseRequestSchema, { agent, sinceTime, rated, maxCostUsd: maxCostUsd?.toString() });
}

function timestamp(option: string, time: Date): Timestamp {
  if (time instanceof Date && !Number.isNaN(time.getTime())) return timestampFromDate(time);
  throw new TypeError(`${option} is a valid Date, not ${time}`);
}

export function startMessage(input: Content | undefined, options: RunOptions): pb.Start {
  checkKeys(options, RUN_OPTIONS, "a run");
  if (options.tools && !Array.isArray(options.tools)) throw new TypeError("tools is a list, such as [refund]");
  const definition = typeof options.agent === "string" ? { name: options.agent } : (options.agent ?? {});
  const agent = agentMessage(definition, Boolean(definition.name), options.toolsets);
  agent.model = options.model ?? agent.model;
  agent.instructions = options.instructions ?? agent.instructions;
  if (options.output) agent.outputSchemaJson = schemaText(options.output);
  const { requestId, sessionId, sessionKey, userKey, title, metadata, signals, history, onBusy } = options;
  if (onBusy !== undefined && !Object.hasOwn(ON_BUSY, onBusy)) {
    throw new TypeError(`onBusy is one of ${Object.keys(ON_BUSY).join(", ")}, not "${onBusy}"`);
  }
  const start = { requestId, sessionId, sessionKey, userKey, title, metadata, signals, history, agent };
  return create(pb.StartSchema, { ...start, input: inputBlocks(input ?? []), onBusy: onBusy && ON_BUSY[onBusy] });
}
