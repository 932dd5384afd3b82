/** This SDK's adapter for the conformance kit: `turnwire conformance -- node dist/conformance/adapter.js`. */

import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { toBinary } from "@bufbuild/protobuf";
import { z } from "zod";
import { type Event, EventSchema } from "../src/gen/index.js";
import * as turnwire from "../src/index.js";

/** Every field that any line from the kit has. */
interface Line {
  id: number;
  op: string;
  client: string;
  address: string;
  ca_file?: string;
  token?: string;
  token_file?: string;
  reconnect_timeout_ms?: number;
  grace_ms: number;
  toolset: string;
  hooks: boolean;
  input: string;
  model: string;
  toolsets?: string[];
  agent?: string;
  empty?: string[];
  tools: boolean;
  session_id: string;
  run_id: string;
  after_sequence: number;
  approval_id: string;
  call_id: string;
  blob_id: string;
  tool_name: string;
  key: string[];
  invocation: number;
  action: string;
  text: string;
  repeat: number;
}

const clients = new Map<string, turnwire.Client>();
const runs = new Map<string, turnwire.Run>();
const toolsets = new Map<string, turnwire.HostedToolset>();
const waiting = new Map<number, (answer: Line) => void>();
let invocations = 0;

function write(line: object): void {
  console.log(JSON.stringify(line));
}

function writeEvent({ id }: Line, event: Event): void {
  write({ id, event: Buffer.from(toBinary(EventSchema, event)).toString("base64") });
}

/** Tells the kit that a function was called, and waits for its answer. */
function invoke(client: string, name: string, { callId, signal }: turnwire.ToolContext, order?: bigint): Promise<Line> {
  const invocation = ++invocations;
  write({ invocation, client, function: name, call_id: callId, order: order?.toString() });
  return new Promise<Line>((resolve, reject) => {
    waiting.set(invocation, resolve);
    signal.addEventListener("abort", () => {
      write({ cancelled: invocation, client });
      reject(signal.reason);
    });
  }).finally(() => waiting.delete(invocation));
}

function act({ action, text, repeat }: Line, order?: bigint): unknown {
  switch (action) {
    case "return":
      return text.repeat(repeat);
    case "echo":
      return { order };
    case "fail":
      throw new Error(text);
    case "refuse":
      throw new turnwire.ToolError(text);
    case "http_error":
      throw Object.assign(new Error("the bank's client failed"), { response: { status: Number(text) } });
    case "disconnect":
      throw new Error("the bank's client failed", { cause: Object.assign(new Error("reset"), { code: "ECONNRESET" }) });
    case "unsendable":
      return new Response();
    case "timeout":
      throw new Error("the bank's client failed", { cause: new DOMException("It timed out.", "TimeoutError") });
    case "unknown":
      throw new turnwire.OutcomeUnknownError(text);
    case "defer":
      return new turnwire.Deferred();
    default:
      return undefined;
  }
}

function toolsOf(client: string): turnwire.Tool[] {
  const common = {
    description: "It does as the kit says.",
    input: z.object({ order: z.coerce.bigint() }),
    async run({ order }: { order: bigint }, context: turnwire.ToolContext) {
      context.progress("working");
      return act(await invoke(client, context.toolName, context, order), order);
    },
  };
  return [
    turnwire.tool({ ...common, name: "pay" }),
    turnwire.tool({ ...common, name: "lookup", tier: "read_only" }),
    turnwire.tool({ ...common, name: "ship", idempotent: true, oncePer: ["order"], onceWithinMs: 3_600_000 }),
    turnwire.tool({ ...common, name: "poll", repeatable: true }),
    turnwire.tool({
      ...common,
      name: "refund",
      tier: "always_confirm",
      preview: async (_, context) => String(act(await invoke(client, "preview", context))),
      reconcile: async (_, context) => act(await invoke(client, "reconcile", context)),
    }),
  ];
}

function hooksOf(client: string): turnwire.Hooks {
  return {
    async beforeTool(context) {
      const answer = await invoke(client, "before", context);
      if (answer.action === "deny") return { deny: answer.text };
      if (answer.action === "needs_approval") return { needsApproval: answer.text };
      if (answer.action === "rewrite") return { arguments: JSON.parse(answer.text) };
      return void act(answer);
    },
    async afterTool(context) {
      const answer = await invoke(client, "after", context);
      return answer.action === "deny" ? { deny: answer.text } : { result: act(answer) };
    },
  };
}

function found<T>(map: Map<string, T>, key: string): T {
  const value = map.get(key);
  if (!value) throw new Error(`there is no ${key}`);
  return value;
}

async function serve(request: Line): Promise<object | undefined> {
  if (request.op === "connect") {
    const tls = request.ca_file ? { ca: readFileSync(request.ca_file) } : false;
    const { token_file, reconnect_timeout_ms: reconnectTimeoutMs } = request;
    const token = token_file ? () => readFileSync(token_file, "utf8") : request.token;
    clients.set(request.client, new turnwire.Client(request.address, { tls, token, reconnectTimeoutMs }));
    return;
  }
  const client = found(clients, request.client);
  const run = () => found(runs, `${request.client} ${request.run_id}`);
  const keep = (kept: turnwire.Run) => {
    runs.set(`${request.client} ${kept.runId}`, kept);
    return { run_id: kept.runId, session_id: kept.sessionId };
  };
  const tools = toolsOf(request.client);
  const emptyLists = request.empty?.map((name) => [name.replace(/_(.)/g, (_, letter) => letter.toUpperCase()), []]);
  const options = {
    agent: { name: request.agent, ...Object.fromEntries(emptyLists ?? []) },
    model: request.model,
    toolsets: request.toolsets?.length ? request.toolsets : undefined,
    tools: request.tools ? tools : [],
  };
  switch (request.op) {
    case "close":
      await client.close({ graceMs: request.grace_ms });
      return;
    case "host":
      toolsets.set(
        request.toolset,
        await client.host(request.toolset, tools, request.hooks ? hooksOf(request.client) : {}),
      );
      return;
    case "serve":
      await found(toolsets, request.toolset).stopped;
      return;
    case "wait":
      return { text: (await client.wait(request.run_id)).text };
    case "run":
      return keep(await client.run(request.input, options));
    case "attach":
      return keep(await client.attach(request.run_id, { after: request.after_sequence }));
    case "follow": {
      for await (const event of run()) writeEvent(request, event);
      const { text, receipt } = await run().result();
      return { text, stop_reason: receipt.stopReason };
    }
    case "ask": {
      const { runId, text, pendingApprovals } = await client.ask(request.input, options);
      return { run_id: runId, text, pending_approvals: pendingApprovals.map((each) => each.approvalId) };
    }
    case "watch":
      for await (const event of client.watch(request.session_id, { after: request.after_sequence })) {
        writeEvent(request, event);
        if (event.kind.case === "runEnded") break;
      }
      return;
    case "put_agent":
      await client.putAgent(request.text, Object.fromEntries(emptyLists ?? []), { extends: request.agent });
      return;
    case "steer":
      await run().steer(request.text);
      return;
    case "abort":
      await run().abort();
      return;
    case "approve":
      await run().approve(request.approval_id);
      return;
    case "resolve":
      await run().resolveCall(request.call_id, request.text);
      return;
    case "blob":
      return { text: (await client.blob(request.session_id, request.blob_id)).toString() };
    case "messages": {
      const sequences = [];
      for await (const { sequence } of client.messages(request.session_id)) sequences.push(Number(sequence));
      return { sequences };
    }
    case "effects": {
      const ids = [];
      for await (const { callId } of client.listEffects({ toolName: request.tool_name, key: request.key }))
        ids.push(callId);
      return { call_ids: ids };
    }
    default:
      throw new Error(`unknown op ${request.op}`);
  }
}

for await (const text of createInterface({ input: process.stdin })) {
  const line: Line = JSON.parse(text);
  if (line.op === "answer") {
    waiting.get(line.invocation)?.(line);
    continue;
  }
  serve(line).then(
    (ok = {}) => write({ id: line.id, ok }),
    (error) => write({ id: line.id, error: { reason: error.reason ?? "", message: String(error) } }),
  );
}
await Promise.all([...clients.values()].map((client) => client.close({ graceMs: 0 })));
