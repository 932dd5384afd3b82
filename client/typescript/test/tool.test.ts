/** Tools' definitions, their arguments, and what their errors mean. */

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer, get, type RequestListener } from "node:http";
import type { AddressInfo } from "node:net";
import { test } from "node:test";
import { z } from "zod";
import { parseJson, tool } from "../src/index.js";
import { mayHaveTakenEffect } from "../src/unknown.js";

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

const CLIENTS = {
  fetch: async (url: string, signal: AbortSignal) => (await fetch(url, { signal })).text(),
  http: async (url: string, signal: AbortSignal) => (await once(get(url, { signal }), "response"))[0].toArray(),
};

for (const [name, request] of Object.entries(CLIENTS)) {
  /** The error of a request to a bank that does this, or that is not there. */
  async function errorFrom(bank: RequestListener | undefined, signal = new AbortController().signal): Promise<Error> {
    const server = createServer(bank).listen(0, "127.0.0.1");
    await once(server, "listening");
    const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
    if (!bank) server.close();
    const cause = await request(url, signal).then(assert.fail, (error) => error);
    server.close().closeAllConnections();
    return new Error("the payment failed", { cause });
  }

  test(`${name}: a bank that hangs up or hangs may have paid`, async () => {
    const errors = [
      await errorFrom(({ socket }) => socket.destroy()),
      await errorFrom((_, response) => response.write("Pa", () => response.destroy())),
      await errorFrom(() => {}, AbortSignal.timeout(100)),
    ];
    for (const error of errors) {
      assert.equal(mayHaveTakenEffect(error, pay), true);
      assert.equal(mayHaveTakenEffect(error, tool({ ...payment, idempotent: true })), false);
      assert.equal(mayHaveTakenEffect(error, tool({ ...payment, unknownOn: false })), false);
    }
  });

  test(`${name}: a bank that was never reached has not paid`, async () => {
    const error = await errorFrom(undefined);
    assert.equal(mayHaveTakenEffect(error, pay), false);
    assert.equal(mayHaveTakenEffect(error, tool({ ...payment, unknownOn: (each) => each === error.cause })), true);
  });
}

test("other libraries' ways to write a tool are refused with ours", () => {
  assert.throws(() => tool({ ...payment, input: { cents: z.int() } }), /z\.object/);
  assert.throws(() => tool({ ...payment, needsApproval: true as never }), /always_confirm/);
  assert.throws(() => tool({ ...payment, inputSchema: {} } as never), /a tool takes name, description, input, run/);
});
