/** The server that the suites share, and what they ask of it. */

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { after } from "node:test";
import { z } from "zod";
import type * as pb from "../src/gen/index.js";
import { Client, type Run, tool } from "../src/index.js";

const server = spawn(process.env.TURNWIRE_PYTHON ?? "../../.venv/bin/python", ["test/server.py"], {
  env: { ...process.env, OTEL_TRACES_EXPORTER: "console" },
  stdio: ["pipe", "ignore", "pipe"],
});
export const [address] = await once(createInterface(server.stderr), "line");
after(() => server.stdin.end());

export const connect = (token = "right") => new Client(address, { token });
export const script = (...steps: (string | [string, object | string] | object)[]) => JSON.stringify(steps);
export const payment = { name: "pay", description: "Pay.", input: z.object({ cents: z.number() }) };
export const pay = tool({ ...payment, run: ({ cents }) => `Paid ${cents}.` });
export const guardedPay = tool({
  ...payment,
  run: pay.run,
  needsApproval: ({ cents }) => cents > 100 && "A large sum.",
});

export async function approvalOf(run: Run): Promise<pb.Approval> {
  for await (const { kind } of run) if (kind.case === "approvalRequested") return kind.value;
  assert.fail("the run asked for no approval");
}
