// Hosts a refund tool, starts a run that uses it, approves the call, steers, and prints the receipt.
import { randomUUID } from "node:crypto";
import { join } from "node:path";
import { credentials, loadPackageDefinition } from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";
import { parse, parseNumberAndBigInt, stringify } from "lossless-json";
import type { ProtoGrpcType as AgentProto } from "./gen/agent_service.js";
import type { ProtoGrpcType as ToolProto } from "./gen/tool_service.js";
import type { HostResponse__Output } from "./gen/turnwire/v1/HostResponse.js";
import type { Receipt__Output } from "./gen/turnwire/v1/Receipt.js";
import type { RunResponse__Output } from "./gen/turnwire/v1/RunResponse.js";
import type { ToolDefinition } from "./gen/turnwire/v1/ToolDefinition.js";
import type { ToolOutput } from "./gen/turnwire/v1/ToolOutput.js";

const PROMPT = "Refund order 9007199254740993 with the note: 상품이 파손되었습니다";
const STEER = "Also say when the money will arrive.";
const REFUND: ToolDefinition = {
  name: "refund",
  description: "Refund an order.",
  tier: "TIER_ALWAYS_CONFIRM",
  inputSchemaJson: JSON.stringify({
    type: "object",
    properties: { order_id: { type: "integer" }, note: { type: "string" } },
    required: ["order_id", "note"],
  }),
};

// These options must match those of the `generate` script, or the types will lie.
const definition = loadSync(["turnwire/v1/agent_service.proto", "turnwire/v1/tool_service.proto"], {
  includeDirs: [join(import.meta.dirname, "../../../proto")],
  longs: String,
  enums: String,
  defaults: true,
  oneofs: true,
});
const packages = loadPackageDefinition(definition) as unknown as AgentProto & ToolProto;
const { AgentService, ToolService } = packages.turnwire.v1;

/** Prints what a model wrote, less the control characters that would drive the terminal. */
function show(text: string): void {
  process.stdout.write(text.replace(/[^\P{Cc}\n\t]/gu, ""));
}

function refund(argumentsJson: string): ToolOutput {
  // JSON.parse would round the id to 9007199254740992, which is someone else's order.
  const { order_id, note } = parse(argumentsJson, null, parseNumberAndBigInt) as { order_id: bigint; note: string };
  show(`\n[refunding ${order_id}: ${note}]\n`);
  return { content: [{ text: stringify({ refunded: order_id, note }) }] };
}

/** Serves the tool until the stream fails. Calls `ready` once a run may name the toolset. */
async function host(address: string, toolset: string, ready: () => void): Promise<never> {
  const stream = new ToolService(address, credentials.createInsecure()).host();
  stream.write({ hello: { instanceId: randomUUID() } });
  stream.write({ register: { name: toolset, tools: [REFUND], private: true } });
  for await (const { toolsetAck, calls, error } of stream as AsyncIterable<HostResponse__Output>) {
    const refusal = error ?? toolsetAck?.error;
    if (refusal) throw new Error(refusal.message);
    if (toolsetAck) ready();
    for (const call of calls) stream.write({ results: [{ token: call.token, output: refund(call.argumentsJson) }] });
  }
  throw new Error("the Host stream ended");
}

async function run(address: string, toolset: string, model?: string): Promise<Receipt__Output> {
  const stream = new AgentService(address, credentials.createInsecure()).run();
  stream.write({ start: { input: [{ text: PROMPT }], agent: { model, toolsets: [toolset] } } });
  let steered = false;
  for await (const { acks, events } of stream as AsyncIterable<RunResponse__Output>) {
    for (const ack of acks) {
      if (ack.error) console.log(`\n[refused: ${ack.error.message}]`);
      else if (ack.inputId) console.log("\n[steer accepted]");
    }
    for (const event of events) {
      if (event.textDelta) {
        show(event.textDelta.text);
      } else if (event.approvalRequested) {
        const { approvalId, toolName, argumentsJson } = event.approvalRequested;
        show(`\n[approving ${toolName} ${argumentsJson}]\n`);
        stream.write({ command: { decide: { approvalId, approve: true } } });
      } else if (event.toolEnded && !steered) {
        // Any sooner, and the steer would skip the call or withdraw its approval.
        steered = true;
        stream.write({ command: { steer: { content: [{ text: STEER }] } } });
      } else if (event.runEnded?.receipt) {
        return event.runEnded.receipt;
      }
    }
  }
  throw new Error("the Run stream ended before the run did");
}

const [address = "127.0.0.1:7420", model] = process.argv.slice(2);
const toolset = `refunds-${randomUUID()}`;
try {
  const { stopReason, steps, tools, usage, error } = await new Promise<Receipt__Output>((resolve, reject) => {
    host(address, toolset, () => run(address, toolset, model).then(resolve, reject)).catch(reject);
  });
  console.log(
    `\n[${stopReason} steps=${steps} tools_ok=${tools?.ok ?? 0}`,
    `input_tokens=${usage?.inputTokens ?? 0} output_tokens=${usage?.outputTokens ?? 0}]`,
  );
  if (error) throw new Error(error.message);
  process.exit(0);
} catch (error) {
  console.error(`error: ${(error as Error).message}`);
  process.exit(1);
}
