/** The client's other verbs, in a tenant of their own. */

import assert from "node:assert/strict";
import { once } from "node:events";
import { connect as connectTo, createServer, type Socket } from "node:net";
import { test } from "node:test";
import * as pb from "../src/gen/index.js";
import { Client, Deferred, textOf, tool } from "../src/index.js";
import { all } from "../src/verbs/base.js";
import { address, approvalOf, connect, guardedPay, payment, script } from "./support.js";

const field = async <T, Key extends keyof T>(items: AsyncIterable<T>, key: Key) =>
  (await all(items)).map((item) => item[key]);

test("a session is read, searched, forked, compacted, exported, deleted and erased", async () => {
  await using client = connect("office");
  const ann = { userKey: "ann", sessionKey: "ticket" };
  const { sessionId, runId, messages } = await client.ask(script("Marmalade."), { ...ann, messageId: "m1" });
  assert.deepEqual([messages.length, messages[0]?.messageId], [2, "m1"]);
  await client.ask(script("Jam."), { userKey: "bob" });
  assert.equal((await client.getSession(ann)).sessionId, sessionId);
  assert.deepEqual(await field(client.listSessions({ userKey: "ann" }), "sessionId"), [sessionId]);
  assert.throws(() => client.listSessions({ user_key: "ann" } as object), /unknown option "user_key"/);
  assert.deepEqual(await all(client.searchSessions("marmalade")), []);
  assert.equal((await all(client.searchSessions("marmalade", { userKey: "ann" })))[0]?.sessionId, sessionId);
  assert.equal((await client.getRun(runId)).userKey, "ann");
  assert.deepEqual(await field(client.listRuns({ userKey: "ann", stopReasons: ["completed"] }), "runId"), [runId]);
  assert.deepEqual(await all(client.listRuns({ since: new Date(Date.now() + 60_000) })), []);
  await assert.rejects(all(client.listRuns({ state: "done" as never })), /state is one of queued, .*not "done"/);
  assert.equal(textOf((await client.getModelRequest(runId, 1)).messages[0]?.content ?? []), script("Marmalade."));
  assert.equal((await client.getUsage({ by: "user" })).rows.length, 2);
  assert.deepEqual((await client.getUsage({ lastDay: "2001-01-01" })).rows, []);

  const fork = await client.forkSession(sessionId, { throughSequence: messages[0]?.sequence, title: "Again" });
  assert.equal((await client.getSession(fork.sessionId)).title, "Again");
  assert.equal((await all(client.messages(fork.sessionId))).length, 1);
  await client.deleteSession(fork.sessionId);
  await assert.rejects(client.getSession(fork.sessionId), { reason: "SESSION_NOT_FOUND" });
  const compaction = await client.compactSession(sessionId, { model: "scripted:m" });
  assert.equal(compaction.receipt?.stopReason, pb.StopReason.COMPLETED);

  assert.ok((await all(client.exportUser("ann"))).some(({ item }) => item.case === "event"));
  assert.equal((await client.eraseUser("ann")).sessions, 1n);
  assert.deepEqual(await all(client.listSessions({ userKey: "ann" })), []);
});

test("a result and a list go past their first page", async () => {
  await using client = connect("office");
  const step = (from: number) => ({ calls: Array.from({ length: 30 }, (_, n) => ["pay", { cents: from + n }]) });
  const tools = [tool({ ...payment, tier: "read_only", run: ({ cents }) => cents })];
  const { sessionId, messages } = await client.ask(script(...[0, 30, 60, 90].map(step), "Done."), { tools });
  assert.equal(messages.length, 126);
  assert.deepEqual(await all(client.messages(sessionId)), messages);
});

test("a tool is invoked through its gates, and another client waits for it", async () => {
  await using client = connect("office");
  await using first = connect("office");
  const tools = [tool({ ...guardedPay, oncePer: ["cents"], run: (_, { deps }) => `${deps}`.repeat(600_000) })];
  const waiting = await first.invoke("pay", { cents: 501 }, { tools, deps: "é" });
  const { sessionId, runId } = waiting;
  assert.throws(() => waiting.raiseForFailure(), { reason: "WAITING", message: /waits for approval of pay/ });
  await first.close();
  const [approval] = await all(client.listApprovals({ sessionId }));
  await client.approve(approval?.approvalId ?? "");
  const paid = await client.wait(waiting);
  assert.deepEqual([paid.toolResult?.status, paid.text === "é".repeat(600_000)], [pb.ToolStatus.OK, true]);
  assert.equal(await client.wait(paid), paid);
  for (const key of [501, [501n], { cents: "501" }]) {
    assert.deepEqual(await field(client.listEffects({ toolName: "pay", key }), "callId"), [approval?.callId]);
  }
  assert.deepEqual(new Set(await field(client.listAudit({ runId }), "runId")), new Set([runId]));
  await assert.rejects(client.invoke("pay", {}, { deps: 1 }), /deps reach only/);

  const draft = '[[tool_rules]]\nname = "small"\nmatch = "pay"\nrequire = "args.cents < 500"';
  let sessionsRead = 0n;
  const onProgress = (progress: pb.BacktestProgress) => {
    sessionsRead = progress.sessionsRead;
  };
  const { rules } = await client.backtestRules(draft, { since: new Date(0), onProgress });
  assert.deepEqual(
    [rules.map(({ failed }) => failed.map(({ call }) => call?.runId)), sessionsRead > 0],
    [[[runId]], true],
  );
});

test("a toolset is listed, switched off, left waiting and stopped", async () => {
  await using client = connect("office");
  const bank = await client.host("bank", [tool({ ...payment, run: () => new Deferred() })]);
  const toolsets = ["bank"];
  assert.equal((await client.listTools({ toolsets })).tools[0]?.name, "pay");
  assert.deepEqual((await client.listTools({ toolsets, agent: { allowedTools: [] } })).tools, []);
  assert.equal((await client.getHealth()).hosts.length, 1);

  await client.setKillSwitch("pay", { reason: "Fraud." });
  assert.equal((await client.listKillSwitches())[0]?.reason, "Fraud.");
  assert.equal((await client.invoke("pay", { cents: 1 }, { toolsets })).toolResult?.status, pb.ToolStatus.BLOCKED);
  await client.setKillSwitch("pay", { engaged: false });

  const waiting = await client.invoke("pay", { cents: 1 }, { toolsets, returnOnWait: true });
  assert.throws(() => waiting.raiseForFailure(), /waits for the result of pay/);
  assert.deepEqual(await all(client.listCalls({ state: "unknown" })), []);
  const [call] = await all(client.listCalls({ state: "waiting" }));
  await client.resolveCall(waiting.sessionId, call?.callId ?? "", "Paid late.");
  assert.equal((await client.wait(waiting)).text, "Paid late.");
  await bank.stop();
  await bank.stopped;
  await client.resumeWebhooks();
  assert.deepEqual(await client.listWebhooks(), []);
});

test("dead letters are retried and dismissed", async () => {
  await using client = connect("office");
  const dead = await client.ask(script({ status: 401 }), { model: "scripted:dead" });
  assert.equal(dead.stopReason, "dead_letter");
  assert.throws(() => dead.raiseForFailure(), { name: "TurnwireError", reason: "DEAD_LETTER", message: /\(auth\): ./ });
  const retry = await client.retryRun(dead.runId);
  await client.wait(retry.runId);
  assert.deepEqual(await client.retryDeadLetters("quota"), []);
  const [again] = await client.retryDeadLetters("auth");
  assert.equal(again?.deadRunId, retry.runId);
  await client.wait(again.runId);
  await client.dismissRun(again.runId);
  assert.deepEqual(await all(client.listRuns({ state: "dead_letter" })), []);
});

test("workflows start by name and by event, and show in the activity", async () => {
  await using client = connect("office");
  await using live = await client.activity({ fromNow: true, types: ["run_ended"] });
  const before = live.cursor;
  assert.equal((await client.listWorkflows())[0]?.name, "greet");
  const run = await client.startWorkflow("greet", { name: "Ann" });
  assert.deepEqual((await run.result()).output, { hello: "Ann" });
  const [emitted] = await client.emit("arrived", { name: "Bob" }, { requestId: "bob" });
  assert.deepEqual(await client.emit("arrived", { name: "Bob" }, { requestId: "bob" }), [emitted]);

  const seen = [];
  for await (const { runId } of live) if (seen.push(runId) === 1) break;
  const between = live.cursor;
  for await (const { runId } of live) if (seen.push(runId) === 2) await live.close();
  assert.deepEqual(seen, [run.runId, emitted?.runId]);
  assert.deepEqual(await field(await client.activity({ cursor: between, stopAtEnd: true }), "runId"), [emitted?.runId]);
  assert.deepEqual(await all(await client.activity({ cursor: before, stopAtEnd: true, types: [] })), []);
});

test("a run keeps a message for the app, and gives all of its messages to whoever joins late", async () => {
  await using client = connect("office");
  const run = await client.run(script(["pay", { cents: 502 }]), { tools: [guardedPay], onDisconnect: "abort" });
  const { approvalId } = await approvalOf(run);
  await run.appendMessage("Seen by Ann.", "note");
  const late = await client.attach(run.runId, { after: run.cursor });
  await run.approve(approvalId);
  const { messages } = await run.result();
  assert.deepEqual(
    messages.map(({ role }) => pb.Role[role]),
    ["USER", "ASSISTANT", "APP", "TOOL", "ASSISTANT"],
  );
  assert.deepEqual((await late.result()).messages, messages);
  await assert.rejects(client.ask("Hello.", { onDisconnect: "abort" }), { field: /on_disconnect/ });
});

test("a request with no id is repeated only if it was never sent", async (context) => {
  const [host, port] = address.split(":");
  const sockets = new Set<Socket>();
  let cutsTheNextRequest = false;
  const relay = createServer((near) => {
    const far = connectTo(Number(port), host);
    for (const socket of [near, far]) sockets.add(socket.on("error", () => {}));
    near.on("data", (bytes) => {
      if (!(cutsTheNextRequest && bytes.includes("ses_"))) return void far.write(bytes);
      cutsTheNextRequest = false;
      relay.close();
      for (const socket of sockets) socket.destroy();
    });
    far.pipe(near);
  }).listen(0, "127.0.0.1");
  context.after(() => relay.close());
  await once(relay, "listening");
  const relayPort = Object(relay.address()).port;
  let triesUntilBack = Infinity;
  const token = () => {
    if (--triesUntilBack === 0) relay.listen(relayPort, "127.0.0.1");
    return "office";
  };
  await using client = new Client(`127.0.0.1:${relayPort}`, { token, reconnectTimeoutMs: Infinity });
  const { sessionId } = await client.ask(script("Hello."));
  cutsTheNextRequest = true;
  await assert.rejects(client.forkSession(sessionId), { name: "TurnwireError", reason: "" });
  triesUntilBack = 3;
  assert.equal((await client.forkSession(sessionId)).forkedFromSessionId, sessionId);
});
