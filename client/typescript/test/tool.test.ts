/** Tools' definitions, their arguments, and what their errors mean. */

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer, get, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { test } from "node:test";
import { create } from "@bufbuild/protobuf";
import { z } from "zod";
import * as pb from "../src/gen/index.js";
import { type BeforeTool, parseJson, type Tool, ToolError, type ToolOptions, tool } from "../src/index.js";
import { contextOf, Toolset } from "../src/toolset.js";

const payment = { name: "pay", description: "Pay.", run: () => "Paid." };
const pay = tool(payment);

test("a schema becomes JSON Schema, with a bigint as an integer", () => {
  const input = z.object({ order: z.coerce.bigint(), note: z.string().default("") });
  assert.deepEqual(JSON.parse(tool({ ...payment, input }).definition.inputSchemaJson), {
    type: "object",
    properties: { order: { type: "integer" }, note: { type: "string", default: "" } },
    required: ["order"],
  });
  const plain = { type: "object", required: ["order"] };
  assert.deepEqual(JSON.parse(tool({ ...payment, input: plain }).definition.inputSchemaJson), plain);
});

test("a misspelt option or tier is refused", () => {
  assert.throws(() => tool({ ...payment, teir: "always_confirm" } as never), /unknown option "teir"/);
  assert.throws(() => tool({ ...payment, tier: "always-confirm" as never }), /tier is one of/);
});

test("only integers that a number would round become bigints", () => {
  const parsed = parseJson("[9007199254740991, -9007199254740993, 0.1, 1e30]");
  assert.deepEqual(parsed, [9007199254740991, -9007199254740993n, 0.1, 1e30]);
});

test("an argument named __proto__ supplies no other argument", () => {
  assert.equal((parseJson('{"__proto__": {"cents": 5}}') as { cents?: number }).cents, undefined);
});

test("a key is checked when its tool is defined", () => {
  const input = z.object({ order: z.object({ id: z.int() }), tags: z.record(z.string(), z.string()) });
  const keyed = (options: object) => tool({ ...payment, input, ...options }).definition;
  const { oncePer, onceWithinSeconds } = keyed({ oncePer: ["order.id", "tags.shop"], onceWithinMs: 1500 });
  assert.deepEqual([oncePer, onceWithinSeconds], [["order.id", "tags.shop"], 1.5]);
  for (const oncePer of ["order", [], Array(9).fill("order")])
    assert.throws(() => keyed({ oncePer }), /list of 1 to 8/);
  for (const path of ["ordr", "order.di", "tags.", "", 7]) {
    assert.throws(() => keyed({ oncePer: [path] }), /not one of its arguments/);
  }
  assert.throws(() => keyed({ onceWithinMs: 5 }), /needs oncePer/);
  for (const onceWithinMs of [0, -1, Number.NaN, Infinity, "5"]) {
    assert.throws(() => keyed({ oncePer: ["order"], onceWithinMs }), /above 0/);
  }
  assert.throws(() => keyed({ repeatable: "false" }), /true or false/);
});

test("a wrapped, copied or inherited tool keeps its guards", () => {
  const refund = tool({ ...payment, tier: "always_confirm" });
  class Refund {
    name = "pay";
    description = "Pay.";
    run = payment.run;
    get tier() {
      return "always_confirm" as const;
    }
    needsApproval() {
      return true;
    }
  }
  const wrapped = [tool({ ...refund, run: () => "Wrapped." }), { ...pay, tier: refund.tier }, tool(new Refund())];
  const { tools, beforeToolHook } = new Toolset("shop", wrapped, {}, false).definition;
  assert.deepEqual([tools.map((each) => each.tier), beforeToolHook], [Array(3).fill(pb.Tier.ALWAYS_CONFIRM), true]);
});

function contextWith(argumentsJson: string) {
  const call = create(pb.CallSchema, { toolset: "shop", toolName: "pay", argumentsJson });
  return contextOf(call, new AbortController().signal, () => {});
}

function answerOf(options: Partial<ToolOptions<never>>, argumentsJson = "{}") {
  const toolset = new Toolset("shop", [tool({ ...payment, ...options }) as Tool], {}, false);
  return toolset.answerCall(contextWith(argumentsJson));
}

async function fateOf(run: () => unknown, options: Partial<ToolOptions<never>> = {}): Promise<string> {
  const { output, outcomeUnknown } = await answerOf({ run, ...options });
  if (outcomeUnknown) return "unknown";
  if (!output?.isError) return "done";
  return output.inDoubt ? "in doubt" : "certain";
}

test("a decimal keeps its digits wherever its schema takes a string", async () => {
  const amount = z.union([z.number(), z.string()]).transform(String);
  const input = z.object({ lines: z.array(z.object({ amount, rate: z.number() })), large: z.number() });
  const given = '{"lines": [{"amount": 90071992547409.93, "rate": 0.33333333333333333333}], "large": 1e30}';
  let got: unknown;
  await answerOf({ input: input as never, run: (parsed) => (got = parsed) }, given);
  assert.deepEqual(got, { lines: [{ amount: "90071992547409.93", rate: 1 / 3 }], large: 1e30 });
});

test("a before-hook rounds no number that it leaves alone", async () => {
  const beforeTool: BeforeTool = (context) => ({ arguments: { ...context.arguments, fee: 2 } });
  const reply = await new Toolset("shop", [pay], { beforeTool }, false).answerHook(
    create(pb.HookCallSchema, { kind: pb.HookKind.BEFORE_TOOL }),
    contextWith('{"lines":[{"amount":90071992547409.93}],"fee":1.5}'),
  );
  assert.equal(reply.verdict?.value, '{"lines":[{"amount":90071992547409.93}],"fee":2}');
});

test("only the tool's own ToolError is certain", async () => {
  const timeout = new DOMException("It timed out.", "TimeoutError");
  assert.equal(await fateOf(() => Promise.reject(new ToolError("No.", { cause: timeout }))), "certain");
  assert.equal(await fateOf(() => Promise.reject(new Error("No mail.", { cause: new ToolError("No.") }))), "in doubt");
  assert.equal(await fateOf(() => new ToolError("No.")), "certain");
  assert.equal(await fateOf(() => new Error("No mail.")), "in doubt");
  for (const thrown of ["No.", null, Object.create(null)]) {
    assert.equal(await fateOf(() => Promise.reject(thrown)), "in doubt");
  }
});

test("an error in doubt that is too large to send stays in doubt", async () => {
  const output = create(pb.ToolOutputSchema, { isError: true, inDoubt: true, detailsJson: "1".repeat(33 << 20) });
  assert.equal(await fateOf(() => output), "in doubt");
});

const CLIENTS = {
  fetch: async (url: string, signal: AbortSignal) => (await fetch(url, { signal })).text(),
  http: async (url: string, signal: AbortSignal) => (await once(get(url, { signal }), "response"))[0].toArray(),
};

for (const [name, request] of Object.entries(CLIENTS)) {
  type Bank = (response: ServerResponse, caller: AbortController) => unknown;

  /** A tool's function, which calls a bank that does this, or that is not there. */
  const calling = (bank?: Bank) => async () => {
    const caller = new AbortController();
    const server = createServer((_, response) => bank?.(response, caller)).listen(0, "127.0.0.1");
    await once(server, "listening");
    const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
    if (!bank) server.close();
    const cause = await request(url, caller.signal).then(assert.fail, (error) => error);
    server.close().closeAllConnections();
    throw new Error("the payment failed", { cause });
  };

  test(`${name}: a hang-up, or an abort for any reason, leaves the outcome unknown`, async () => {
    const reasons = [undefined, new DOMException("Late.", "TimeoutError"), new Error("Late."), "Late.", { late: true }];
    const banks: Bank[] = [
      (response) => response.destroy(),
      (response) => response.write("Pa", () => response.destroy()),
      (response, caller) => response.write("Pa", () => setImmediate(() => caller.abort(new Error("Late.")))),
      ...reasons.map(
        (reason): Bank =>
          (_, caller) =>
            caller.abort(reason),
      ),
    ];
    for (const bank of banks) {
      assert.equal(await fateOf(calling(bank)), "unknown", `${banks.indexOf(bank)}`);
      assert.equal(await fateOf(calling(bank), { idempotent: true }), "in doubt");
      assert.equal(await fateOf(calling(bank), { unknownOn: false }), "in doubt");
    }
  });

  test(`${name}: a failure to connect is in doubt, since the tool may have paid first`, async () => {
    assert.equal(await fateOf(calling()), "in doubt");
    assert.equal(await fateOf(calling(), { unknownOn: (each) => Object(each).code === "ECONNREFUSED" }), "unknown");
  });
}

test("other libraries' ways to write a tool are refused with ours", () => {
  assert.throws(() => tool({ ...payment, input: { cents: z.int() } }), /z\.object/);
  assert.throws(() => tool({ ...payment, needsApproval: true as never }), /always_confirm/);
  assert.throws(() => tool({ ...payment, inputSchema: {} } as never), /a tool takes name, description, input, run/);
});
