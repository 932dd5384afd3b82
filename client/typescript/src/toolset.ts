/** A set of tools and hooks, and the running of their functions. Whatever they do becomes an answer. */

import { inspect } from "node:util";
import { create, isMessage, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import { propagation, ROOT_CONTEXT, SpanStatusCode, trace } from "@opentelemetry/api";
import { ToolOutput, toolOutput } from "./content.js";
import * as pb from "./gen/index.js";
import { editedJson, parseJson, parseWith } from "./json.js";
import { Deferred, type Hooks, type Tool, type ToolContext, ToolError, tool } from "./tool.js";
import { Witness } from "./unknown.js";

/** A larger request would end the stream that all tools share. */
const MAX_ANSWER_BYTES = 32 * 1024 * 1024 - 1024;
const MAX_REMARK_LENGTH = 100_000;

/** What became of a call. */
export type Answer = MessageInitShape<typeof pb.CallResultSchema>;
type Reply = MessageInitShape<typeof pb.HookReplySchema>;

/** Tools and hooks under one name. */
export class Toolset {
  readonly name: string;
  readonly definition: pb.Toolset;
  readonly deps: unknown;
  readonly #tools: Map<string, Tool>;
  readonly #hooks: Hooks;

  constructor(name: string, given: readonly Tool[], hooks: Hooks, isPrivate: boolean) {
    // A copy such as `{ ...pay, tier: "always_confirm" }` still carries the original's definition.
    const tools = given.map((each) => tool(each));
    this.name = name;
    this.#tools = new Map(tools.map((each) => [each.name, each]));
    this.#hooks = hooks;
    this.deps = hooks.deps;
    this.definition = create(pb.ToolsetSchema, {
      name,
      tools: tools.map((each) => each.definition),
      private: isPrivate,
      beforeToolHook: Boolean(hooks.beforeTool) || tools.some((each) => each.needsApproval),
      afterToolHook: Boolean(hooks.afterTool),
    });
  }

  has(toolName: string): boolean {
    return this.#tools.has(toolName);
  }

  /** Runs a tool, in a span of the run's trace. */
  answerCall(context: ToolContext): Promise<Answer> {
    const attributes = { "gen_ai.tool.name": context.toolName, "gen_ai.tool.call.id": context.callId };
    const parent = propagation.extract(ROOT_CONTEXT, context.traceContext);
    const tracer = trace.getTracer("turnwire");
    return tracer.startActiveSpan(`tool ${context.toolName}`, { attributes }, parent, async (span) => {
      // Only `unknownOn` can throw here, and then nobody can tell what the tool did.
      const answer = await this.#run(context).catch(outcomeUnknown);
      if (answer.output?.isError || answer.outcomeUnknown) span.setStatus({ code: SpanStatusCode.ERROR });
      span.end();
      return answer;
    });
  }

  async answerHook(hook: pb.HookCall, context: ToolContext): Promise<Reply> {
    try {
      const reply = create(pb.HookReplySchema, await this.#verdict(hook, context));
      checkSize(toBinary(pb.HookReplySchema, reply));
      return reply;
    } catch (error) {
      return hookFailed(hook, error);
    }
  }

  async #run(context: ToolContext): Promise<Answer> {
    const tool = this.#tool(context);
    let input: unknown;
    try {
      input = await inputFor(tool, context.argumentsJson);
    } catch (error) {
      return failed(remark(error), { inDoubt: false });
    }
    if (context.signal.aborted) return { notStarted: true };
    using witness = new Witness();
    try {
      const value = await tool.run(input, context);
      if (value instanceof Error) throw value; // As a result, it would pass for a success.
      if (!(value instanceof Deferred)) return { output: sendable(value) };
      return { deferred: { timeoutSeconds: value.timeoutMs && value.timeoutMs / 1000 } };
    } catch (error) {
      if (context.signal.aborted) return { cancelled: true };
      if (error instanceof ToolError) return failed(remark(error.message), { inDoubt: false });
      return witness.isUnknown(error, tool) ? outcomeUnknown(error) : failed(remark(error), { inDoubt: true });
    }
  }

  async #verdict({ kind, output }: pb.HookCall, context: ToolContext): Promise<Reply> {
    if (kind === pb.HookKind.BEFORE_TOOL) return this.#before(context);
    if (kind === pb.HookKind.AFTER_TOOL) {
      const verdict = await this.#hooks.afterTool?.(context, output ?? create(pb.ToolOutputSchema));
      checkVerdict(verdict, ["deny", "result"]);
      if (verdict?.deny !== undefined) return blocked(verdict.deny);
      return verdict?.result === undefined ? {} : { verdict: { case: "output", value: toolOutput(verdict.result) } };
    }
    const tool = this.#tool(context);
    const input = await inputFor(tool, context.argumentsJson);
    if (kind === pb.HookKind.PREVIEW && tool.preview) {
      return { verdict: { case: "preview", value: remark(await tool.preview(input, context)) } };
    }
    if (kind === pb.HookKind.RECONCILE && tool.reconcile) {
      const found = await tool.reconcile(input, context);
      const confirmed = found !== undefined && found !== null && !(found instanceof Deferred);
      return confirmed ? { verdict: { case: "output", value: toolOutput(found) } } : {};
    }
    throw new Error(`this host has no such hook for the toolset "${this.name}"`);
  }

  /** Asks the toolset's hook, and then the tool's own condition, about the arguments that the hook left. */
  async #before(context: ToolContext): Promise<Reply> {
    const verdict = await this.#hooks.beforeTool?.(context);
    checkVerdict(verdict, ["deny", "arguments", "needsApproval"]);
    if (verdict?.deny !== undefined) return blocked(verdict.deny);
    const argumentsJson = editedJson(verdict?.arguments, context.argumentsJson);
    const reason = verdict?.needsApproval ?? (await this.#reasonToAsk(context, argumentsJson || context.argumentsJson));
    if (reason === undefined) return argumentsJson ? { verdict: { case: "argumentsJson", value: argumentsJson } } : {};
    return { needsApproval: { reason: remark(reason), argumentsJson } };
  }

  async #reasonToAsk(context: ToolContext, argumentsJson: string): Promise<string | undefined> {
    if (context.toolset !== this.name) return undefined;
    const tool = this.#tool(context);
    const answer = tool.needsApproval && (await tool.needsApproval(await inputFor(tool, argumentsJson), context));
    if (!answer) return undefined;
    return typeof answer === "string" ? answer : `${tool.name} needs approval for these arguments`;
  }

  #tool({ toolName }: ToolContext): Tool {
    const tool = this.#tools.get(toolName);
    if (!tool) throw new Error(`this host has no tool "${toolName}" in the toolset "${this.name}"`);
    return tool;
  }
}

export function contextOf(
  call: pb.Call,
  signal: AbortSignal,
  progress: (text: string) => void,
  deps?: unknown,
): ToolContext {
  const { $typeName: _type, token: _token, ...fields } = call;
  return {
    ...fields,
    signal,
    progress,
    deps,
    get arguments() {
      return parseJson(call.argumentsJson || "{}") as Record<string, unknown>;
    },
  };
}

export function hookFailed({ kind }: pb.HookCall, error: unknown): Reply {
  return kind === pb.HookKind.RECONCILE ? {} : blocked(`the hook failed: ${remark(error)}`);
}

function inputFor(tool: Tool, argumentsJson: string): Promise<unknown> {
  return parseWith(tool.input, argumentsJson || "{}", "arguments");
}

/** A tool that returned has taken effect. If a value that cannot be sent made it an error, the model would call again. */
function sendable(value: unknown): pb.ToolOutput {
  try {
    const output = toolOutput(value);
    checkSize(toBinary(pb.ToolOutputSchema, output));
    return output;
  } catch (error) {
    const note = `[Note: the tool ran, but its result cannot be sent: ${remark(error)}]`;
    if (isMessage(value, pb.ToolOutputSchema)) {
      return { ...toolOutput(note), isError: value.isError, inDoubt: value.inDoubt, truncated: true };
    }
    const { content, details, isError } = value instanceof ToolOutput ? value : new ToolOutput(value);
    const kept = details === undefined ? note : content;
    return { ...sendable(new ToolOutput(kept, { isError })), truncated: true };
  }
}

function checkSize({ length }: Uint8Array): void {
  if (length > MAX_ANSWER_BYTES) throw new RangeError(`it is ${length} bytes, and the limit is 32 MiB`);
}

/** In plain JavaScript, a hook that meant to refuse in other words must not let the call through. */
function checkVerdict(verdict: unknown, keys: string[]): void {
  if (verdict === undefined || verdict === null) return;
  if (typeof verdict !== "object" || Object.keys(verdict).some((key) => !keys.includes(key))) {
    throw new TypeError(`it must return nothing, or an object with any of ${keys.join(", ")}`);
  }
}

function failed(text: string, { inDoubt }: { inDoubt: boolean }): Answer {
  return { output: { ...toolOutput(text), isError: true, inDoubt } };
}

function outcomeUnknown(error: unknown): Answer {
  return { outcomeUnknown: { reason: remark(error).replace(/^OutcomeUnknownError: /, "") } };
}

function blocked(reason: string): Reply {
  return { verdict: { case: "block", value: remark(reason) } };
}

/** Anything can be thrown, even an object that has no `toString`. */
function remark(value: unknown): string {
  return (typeof value === "string" || value instanceof Error ? `${value}` : inspect(value)).slice(
    0,
    MAX_REMARK_LENGTH,
  );
}
