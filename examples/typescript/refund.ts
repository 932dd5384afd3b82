import { createInterface } from "node:readline/promises";
import { type Approval, Client, ToolError, tool } from "turnwire";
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

async function onApproval({ arguments: { order, cents }, reason }: Approval): Promise<boolean> {
  const terminal = createInterface({ input: process.stdin, output: process.stdout });
  const answer = await terminal.question(`Refund ${cents} cents on order ${order} (${reason})? [y/N] `);
  terminal.close();
  return answer === "y";
}

const client = new Client(process.argv[2] ?? "127.0.0.1:7420");
try {
  const run = await client.run("Refund 4250 cents on order 9007199254740993.", { tools: [refund], onApproval });
  for await (const text of run.text()) process.stdout.write(text);
  console.log();
  (await run.result()).raiseForFailure();
} finally {
  await client.close();
}
