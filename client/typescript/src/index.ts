/** The TypeScript SDK for Turnwire. The protocol's messages and services are in `turnwire/v1`. */

export { Code } from "@connectrpc/connect";
export { Client } from "./client.js";
export type { ApproveOptions } from "./commands.js";
export type { ClientOptions } from "./connection.js";
export { type Content, document, image, ToolOutput, textOf } from "./content.js";
export { TurnwireError } from "./errors.js";
export type { HostedToolset } from "./host.js";
export { parseJson } from "./json.js";
export type {
  AgentDefinition,
  AttachOptions,
  Hosted,
  PutAgentOptions,
  RehearseOptions,
  RunOptions,
  StartOptions,
  WatchOptions,
} from "./options.js";
export type { Result, Run } from "./run.js";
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
