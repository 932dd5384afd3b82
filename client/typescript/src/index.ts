/** The TypeScript SDK for Turnwire. The protocol's messages and services are in `turnwire/v1`. */

export { Code } from "@connectrpc/connect";
export type { ActivityOptions, ActivityStream } from "./activity.js";
export type { Approval, OnApproval } from "./approvals.js";
export { Client } from "./client.js";
export type { ApproveOptions } from "./commands.js";
export type { ClientOptions } from "./connection.js";
export { type Content, document, image, ToolOutput, textOf } from "./content.js";
export { TurnwireError } from "./errors.js";
export type { HostedToolset } from "./host.js";
export { parseJson } from "./json.js";
export type {
  AgentDefinition,
  AgentOptions,
  AttachOptions,
  Hosted,
  InvokeOptions,
  RunOptions,
  StartOptions,
  WaitOptions,
} from "./options.js";
export type { DeepPartial } from "./partial.js";
export type { Result } from "./result.js";
export type { Run } from "./run.js";
export {
  type AfterTool,
  type BeforeTool,
  Deferred,
  type Hooks,
  OutcomeUnknownError,
  type Tier,
  type Tool,
  type ToolContext,
  ToolError,
  type ToolOptions,
  tool,
} from "./tool.js";
export type { BacktestOptions } from "./verbs/admin.js";
export type { PutAgentOptions, RehearseOptions } from "./verbs/agents.js";
export type { EffectFilter } from "./verbs/calls.js";
export type { RunFilter, UsageOptions } from "./verbs/runs.js";
export type { ForkOptions, WatchOptions } from "./verbs/sessions.js";
