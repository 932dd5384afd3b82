/** A run's text, its partial outputs, and `onApproval`. */

import assert from "node:assert/strict";
import { test } from "node:test";
import { z } from "zod";
import { type Approval, tool } from "../src/index.js";
import { partialOutputs } from "../src/partial.js";
import { all } from "../src/verbs/base.js";
import { approvalOf, connect, guardedPay, pay, payment, script } from "./support.js";

const tools = [guardedPay];
const pays = (...amounts: number[]) => script({ calls: amounts.map((cents) => ["pay", { cents }]) }, "Done.");

test("text gives each reply once, live, after a break and after the end", async () => {
  await using client = connect();
  const first = { text: "Let me pay that now.", calls: [["pay", { cents: 1 }]], delay: 0.01 };
  const run = await client.run(script(first, ["pay", { cents: 2 }], "Paid."), { tools: [pay], mergeDeltasMs: 0 });
  const pieces = [];
  for await (const piece of run.text()) if (pieces.push(piece)) break;
  pieces.push(...(await all(run.text())));
  assert.equal(pieces.join(""), "Let me pay that now.\n\nPaid.");
  assert.deepEqual(await all((await client.attach(run.runId)).text()), ["Let me pay that now.", "\n\nPaid."]);
});

test("text is silent while a second try repeats the first, and starts over if it differs", async () => {
  await using client = connect();
  const textOf = async (step: object) =>
    (await all((await client.run(script(step), { mergeDeltasMs: 0 })).text())).join("");
  const texts = [textOf({ cut: "It is", text: "It is paid." }), textOf({ cut: "It is", text: "It was paid." })];
  assert.deepEqual(await Promise.all(texts), ["It is paid.", "It is\n\nIt was paid."]);
});

test("text fetches a reply that travels as a blob", async () => {
  await using client = connect();
  const repeat = 524_280; // The reply is within 1 MiB, and its event is not.
  const { runId, messages } = await client.ask(script({ text: "é", repeat }));
  assert.ok(messages[1]?.content.some(({ kind }) => kind.case === "blob"));
  assert.ok((await all((await client.attach(runId)).text())).join("") === "é".repeat(repeat));
});

test("partial outputs end with the validated answer, or throw", async () => {
  await using client = connect();
  const output = z.object({ note: z.string(), order: z.coerce.bigint() });
  const text = '{"note": "It is paid in full today.", "order": 7}';
  const run = await client.run(script({ text, delay: 0.01 }), { output, mergeDeltasMs: 0 });
  const outputs: { note?: string; order?: bigint | number }[] = await all(run.partialOutputs());
  assert.deepEqual(outputs.at(-1), { note: "It is paid in full today.", order: 7n });
  assert.ok(outputs.length > 1);
  const failing = await client.run(script("{}", "{}", "{}"), { output });
  await assert.rejects(all(failing.partialOutputs()), { reason: "MODEL_ERROR" });
});

test("a partial output has no number that is cut short or rounded", async () => {
  const answer = 'Here:\n```json\n{"a": "1\\"", "b": [-42, 9007199254740993]}\n```';
  async function* drafts() {
    for (let end = 0; end <= answer.length; end++) yield { text: answer.slice(0, end), isWhole: false };
  }
  const a = '1"';
  assert.deepEqual(await all(partialOutputs(drafts())), [
    ...[{}, { a: "" }, { a: "1" }, { a }],
    ...[[], [-42], [-42, 9007199254740993n]].map((b) => ({ a, b })),
  ]);
});

test("onApproval approves, denies and leaves to a person, once each", async () => {
  await using client = connect();
  const asked: unknown[] = [];
  const onApproval = async ({ arguments: { cents }, cause }: Approval) => {
    asked.push([cents, cause]);
    return cents === 103 ? undefined : cents === 101;
  };
  const waiting = await client.ask(pays(101, 102, 103), { tools, onApproval });
  const left = waiting.pendingApprovals.map(({ argumentsJson }) => JSON.parse(argumentsJson).cents);
  assert.deepEqual([waiting.stopReason, left], [undefined, [103]]);
  assert.equal((await client.wait(waiting)).pendingApprovals.length, 1);
  await client.approve(waiting.pendingApprovals[0]?.approvalId ?? "");
  const { stopReason, receipt } = await client.wait(waiting);
  assert.deepEqual([stopReason, receipt?.tools?.ok], ["completed", 2]);
  await (await client.attach(waiting.runId, { onApproval })).result();
  assert.deepEqual(
    asked.sort(),
    [101, 102, 103].map((cents) => [cents, "hook"]),
  );
});

test("onApproval has exact numbers, and decides for an invoked tool and a sub-agent", async () => {
  await using client = connect();
  const exactPay = tool({ ...payment, input: { type: "object" }, tier: "always_confirm", run: () => "Paid." });
  const seen: unknown[] = [];
  const options = { tools: [exactPay], onApproval: (approval: Approval) => seen.push(approval.arguments) > 0 };
  assert.equal((await client.invoke("pay", { order: 9007199254740993n }, options)).text, "Paid.");
  const task = script(["pay", '{"dollars": 90071992547409.93}']);
  const run = await client.run(script(["delegate", { task }]), { ...options, agent: { builtinTools: ["delegate"] } });
  assert.match((await run.result()).text, /Paid\./);
  assert.deepEqual(seen, [{ order: 9007199254740993n }, { dollars: "90071992547409.93" }]);
});

test("onApproval is asked about what waited before the cursor, and may lose a race", async () => {
  await using client = connect();
  const run = await client.run(pays(104), { tools });
  await approvalOf(run);
  await run.followUp("Be careful.");
  let said: string[] = [];
  const onApproval = async ({ approvalId, saidSince }: Approval) => {
    said = saidSince;
    await client.deny(approvalId);
    return true;
  };
  const { receipt } = await (await client.attach(run.runId, { after: run.cursor, onApproval })).result();
  assert.deepEqual([said, receipt.tools?.ok], [["Be careful."], 0]);
  assert.equal((await client.ask(pays(105), { tools, onApproval })).stopReason, "completed");
});

test("an onApproval that fails decides nothing, and whoever waits is told", async () => {
  await using client = connect();
  const run = await client.run(pays(106), { tools, onApproval: () => "yes" as never });
  await assert.rejects(run.result(), /returns true, false or undefined, not 'yes'/);
  await assert.rejects(all(run.text()), /not 'yes'/);
  const failing = () => Promise.reject(new Error("No terminal."));
  await assert.rejects(client.wait(run.runId, { onApproval: failing }), /No terminal/);
  assert.equal((await client.wait(run.runId, { onApproval: () => true })).receipt?.tools?.ok, 1);
});
