import { createInterface } from "node:readline/promises";
import { Client, ToolError, tool } from "turnwire";
import { z } from "zod";

const refund = tool({
  name: "refund",
  description: "Refund an order.",
  input: z.object({ order: z.coerce.bigint(), cents: z.int() }),
  tier: "always_confirm",
  oncePer: ["order"],
  onceWithinMs: 60_000, // Only so that you can run this again.
  async run({ order, cents }, { callId }) {
    if (cents > 4250) throw new ToolError("That is more than the order cost.");
    return `Refunded ${cents} cents on order ${order}, as ${callId}.`; // Give your bank callId as the idempotency key.
  },
});

async function askAPerson(question: string): Promise<boolean> {
  const terminal = createInterface({ input: process.stdin, output: process.stdout });
  const answer = await terminal.question(`${question} [y/N] `);
  terminal.close();
  return answer === "y";
}

const client = new Client(process.argv[2] ?? "127.0.0.1:7420");
try {
  const run = await client.run("Refund 4250 cents on order 9007199254740993.", { tools: [refund] });
  for await (const { kind } of run) {
    if (kind.case !== "approvalRequested") continue;
    const { approvalId, toolName, argumentsJson, reason } = kind.value;
    if (await askAPerson(`Allow ${toolName} ${argumentsJson} (${reason})?`)) await run.approve(approvalId);
    else await run.deny(approvalId, "Not this time.");
  }
  const { text, receipt } = await run.result();
  console.log(receipt.error?.message ?? text);
} finally {
  await client.close();
}
