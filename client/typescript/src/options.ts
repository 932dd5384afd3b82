/** The options that start a run, and the messages that they become. proto/ describes each field. */

import { clone, create, isMessage, type MessageInitShape } from "@bufbuild/protobuf";
import type { OnApproval } from "./approvals.js";
import { checkKeys, enumValue, timestamp, type Word } from "./arguments.js";
import { type Content, inputBlocks } from "./content.js";
import * as pb from "./gen/index.js";
import { type JsonSchema, jsonText, type Schema, schemaText } from "./json.js";
import type { Hooks, Tool } from "./tool.js";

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

const AGENT_OPTIONS = {
  agent: true,
  model: true,
  instructions: true,
  toolsets: true,
} satisfies Record<keyof AgentOptions, true>;

const INVOKE_OPTIONS = {
  ...AGENT_OPTIONS,
  tools: true,
  beforeTool: true,
  afterTool: true,
  deps: true,
  onApproval: true,
  signal: true,
  returnOnWait: true,
  requestId: true,
  sessionId: true,
  userKey: true,
  metadata: true,
} satisfies Record<keyof InvokeOptions, true>;

const RUN_OPTIONS = {
  ...INVOKE_OPTIONS,
  output: true,
  onBusy: true,
  onDisconnect: true,
  sessionKey: true,
  title: true,
  signals: true,
  history: true,
  messageId: true,
  mergeDeltasMs: true,
} satisfies Record<keyof RunOptions, true>;

/** Such as `{ maxSteps: 10, handoffs: ["billing"] }`. In a plain object, but not a message, an empty list means none. */
export type AgentDefinition = MessageInitShape<typeof pb.AgentSchema>;

/** What a run has of its own in this process. They are served until the run ends or the client closes. */
export interface Hosted extends Hooks {
  tools?: readonly Tool[];
}

/** What holds while a caller waits on a run. */
export interface Waiting {
  /** Decides each of the run's approvals, one at a time, whether or not anyone iterates its events. */
  onApproval?: OnApproval;
  /** Stops waiting and following. The run goes on at the server: `Run.abort` ends it. */
  signal?: AbortSignal;
}

interface Following<Output> extends Hosted, Waiting {
  /** The schema of a structured answer, which then is the result's `output`. */
  output?: Schema<Output> | JsonSchema;
  /** "abort" ends the run if its stream breaks for good. `ask` and `start` refuse it. The default is "continue". */
  onDisconnect?: Word<typeof pb.OnDisconnect>;
}

/** Which agent to use. */
export interface AgentOptions {
  /** A name, such as "support" or "support@3", or a definition. `{ name, allowedTools: [] }` runs one with no tools. */
  agent?: string | AgentDefinition;
  /** "provider:name". The default is the agent's, or else the server's. */
  model?: string;
  /** The system prompt. */
  instructions?: string;
  /** Named toolsets that some process hosts. They add to a named agent's own, which an empty list takes away. */
  toolsets?: readonly string[];
}

/** How one tool is run. A `requestId` of your own makes the request safe to repeat, even from another process. */
export interface InvokeOptions
  extends AgentOptions,
    Hosted,
    Waiting,
    Partial<Pick<pb.Start, "requestId" | "sessionId" | "userKey" | "metadata">> {
  /** Makes `ask` and `invoke` return also for a deferred call of a tool that they did not bring. */
  returnOnWait?: boolean;
}

/** How a run starts. */
export interface RunOptions<Output = unknown>
  extends InvokeOptions,
    Following<Output>,
    Partial<Pick<pb.Start, "sessionKey" | "title" | "signals" | "history" | "messageId" | "mergeDeltasMs">> {
  /** What to do if the session has a live run. The default is "reject". */
  onBusy?: Word<typeof pb.OnBusy>;
}

/** How a run starts that nobody follows. With either time, it is stored now and begins then. */
export interface StartOptions extends Omit<RunOptions, "onApproval"> {
  startAfterMs?: number;
  startAt?: Date;
}

/** How to join a run. Give the tools and hooks that it started with to serve them from here. */
export interface AttachOptions<Output = unknown> extends Following<Output> {
  /** Give only the events after this sequence. */
  after?: bigint | number;
}

/** How to wait again. What is left out stays as it was for the result that is given. */
export type WaitOptions<Output = unknown> = Pick<RunOptions<Output>, "output" | "returnOnWait" | keyof Waiting>;

export function agentMessage(definition: AgentDefinition, hasBase: boolean, toolsets?: readonly string[]): pb.Agent {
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

function chosenAgent(options: AgentOptions): pb.Agent {
  const definition = typeof options.agent === "string" ? { name: options.agent } : (options.agent ?? {});
  const agent = agentMessage(definition, Boolean(definition.name), options.toolsets);
  agent.model = options.model ?? agent.model;
  agent.instructions = options.instructions ?? agent.instructions;
  return agent;
}

/** For a method that takes an agent, and no other option. */
export function agentOnly(options: AgentOptions, what: string): pb.Agent {
  checkKeys(options, AGENT_OPTIONS, what);
  return chosenAgent(options);
}

export function later(afterMs: number | undefined, at: Date | undefined): pb.Start["later"] {
  const startTime = timestamp("startAt", at);
  if (startTime && afterMs !== undefined) throw new TypeError("give startAfterMs or startAt, not both");
  if (startTime) return { case: "startTime", value: startTime };
  return afterMs === undefined ? { case: undefined } : { case: "startAfterSeconds", value: afterMs / 1000 };
}

export function startMessage(input: Content | undefined, options: RunOptions): pb.Start {
  checkKeys(options, RUN_OPTIONS, "a run");
  const agent = chosenAgent(options);
  if (options.output) agent.outputSchemaJson = schemaText(options.output);
  const { requestId, sessionId, sessionKey, userKey, title, metadata, signals, history, messageId, mergeDeltasMs } =
    options;
  return create(pb.StartSchema, {
    ...{ requestId, sessionId, sessionKey, userKey, title, metadata, signals, history, messageId, mergeDeltasMs },
    agent,
    input: inputBlocks(input ?? []),
    onBusy: enumValue(pb.OnBusy, "onBusy", options.onBusy),
    onDisconnect: enumValue(pb.OnDisconnect, "onDisconnect", options.onDisconnect),
  });
}

export function invokeMessage(toolName: string, input: object, options: InvokeOptions): pb.InvokeRequest {
  checkKeys(options, INVOKE_OPTIONS, "invoke");
  const { requestId, sessionId, userKey, metadata, returnOnWait } = options;
  const call = { toolName, argumentsJson: jsonText(input), agent: chosenAgent(options) };
  return create(pb.InvokeRequestSchema, { ...call, requestId, sessionId, userKey, metadata, returnOnWait });
}
