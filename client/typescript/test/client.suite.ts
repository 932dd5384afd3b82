/** The client against a real server. The conformance kit covers what happens when things break. */

import assert from "node:assert/strict";
import { AsyncLocalStorage } from "node:async_hooks";
import { EventEmitter, once } from "node:events";
import { createServer as createHttpServer } from "node:http";
import { type AddressInfo, createServer, type Socket } from "node:net";
import { test } from "node:test";
import { create } from "@bufbuild/protobuf";
import { trace } from "@opentelemetry/api";
import { NodeTracerProvider } from "@opentelemetry/sdk-trace-node";
import { z } from "zod";
import { AgentSchema, ApprovalCause, QuestionKind, RunState, ValueSource } from "../src/gen/index.js";
import { Client, Code, type RunOptions, ToolOutput, textOf, tool } from "../src/index.js";
import { Sessions } from "../src/sessions.js";
import { all } from "../src/verbs/base.js";
import { address, approvalOf, connect, guardedPay, pay, payment, script } from "./support.js";

test("a run has as many tools as it can have", async () => {
  await using client = connect();
  const others = Array.from({ length: 4999 }, (_, n) => tool({ ...payment, name: `other_${n}`, run: () => "" }));
  const { text, receipt } = await client.ask(script(["call_tool", { name: "pay", arguments: { cents: 1 } }]), {
    agent: { toolSearch: true, pinnedTools: ["other_7"] },
    tools: [pay, ...others],
  });
  assert.deepEqual([text, receipt?.coverage?.toolsUnused], ["Paid 1.", ["find_tools", "other_7"]]);
});

test("ask returns for an approval, whose edited arguments then run", async () => {
  await using client = connect();
  assert.equal((await client.ask(script(["pay", { cents: 100 }]), { tools: [guardedPay] })).text, "Paid 100.");
  const { runId, receipt, pendingApprovals } = await client.ask(script(["pay", { cents: 101 }]), {
    tools: [guardedPay],
  });
  assert.equal(receipt, undefined);
  assert.match(pendingApprovals[0]?.reason ?? "", /A large sum/);
  await client.approve(pendingApprovals[0]?.approvalId ?? "", { arguments: { cents: 7 } });
  const { sessionId } = await client.wait(runId);
  const results = [];
  for await (const { content } of client.messages(sessionId)) {
    for (const { kind } of content) if (kind.case === "toolResult") results.push(textOf(kind.value.content));
  }
  assert.deepEqual(results, ["Paid 7."]);
});

const crmToken = process.env.TURNWIRE_TEST_CRM_TOKEN ?? "";

test("a credential answers a sign-in", { skip: !crmToken && "needs make test-languages" }, async () => {
  await using client = connect();
  const ask = () => client.ask(script(["whoami", {}]), { agent: { mcpServers: ["crm"] }, userKey: "ann" });
  const { runId, pendingCalls } = await ask();
  assert.equal(pendingCalls[0]?.question?.kind, QuestionKind.SIGN_IN);
  assert.match(pendingCalls[0]?.question?.url ?? "", /^http:/);
  await client.setCredential("ann", "crm", crmToken);
  assert.match((await client.wait(runId)).text, /Ann/);

  await client.deleteCredential("ann", "crm");
  const again = await ask();
  await client.resolveCall(again.sessionId, again.pendingCalls[0]?.callId ?? "", new ToolOutput("", { isError: true }));
  assert.match((await client.wait(again.runId)).text, /chose not to sign in/);
});

test("an approval has its origins, both previews, and what the user has said since", async () => {
  await using client = connect();
  let preview = "To Ann.";
  const tools = [tool({ ...payment, run: pay.run, tier: "always_confirm", preview: () => preview })];
  const { runId, sessionId, pendingApprovals } = await client.ask(script(["pay", { cents: 5001 }]), { tools });
  assert.equal(pendingApprovals[0]?.origins[0]?.source, ValueSource.USER);
  preview = "To Eve.";
  await client.approve(pendingApprovals[0]?.approvalId ?? "");
  const [again] = (await client.wait(runId)).pendingApprovals;
  assert.deepEqual([again?.cause, again?.earlierPreview], [ApprovalCause.PREVIEW_CHANGED, "To Ann."]);
  await (await client.attach(runId)).followUp("Stop.");
  const { approvals } = await client.stubs.agent.listApprovals({ sessionId });
  assert.deepEqual(approvals[0]?.saidSince, ["Stop."]);
  assert.deepEqual((await client.wait(runId)).pendingApprovals[0]?.saidSince, ["Stop."]);
});

test("a tool's condition sees the arguments that the hook left", async () => {
  await using client = connect();
  const beforeTool = () => ({ arguments: { cents: 500 } });
  const { pendingApprovals } = await client.ask(script(["pay", { cents: 1 }]), { tools: [guardedPay], beforeTool });
  assert.deepEqual(JSON.parse(pendingApprovals[0]?.argumentsJson ?? ""), { cents: 500 });
});

test("a hook's misspelt verdict blocks the call", async () => {
  await using client = connect();
  const beforeTool = () => ({ block: "No." }) as never;
  const { receipt } = await client.ask(script(["pay", { cents: 1 }]), { tools: [pay], beforeTool });
  assert.equal(receipt?.tools?.blocked, 1);
});

test("a number schema refuses an integer that it would round", async () => {
  await using client = connect();
  const { text } = await client.ask(script(["pay", '{"cents": 9007199254740993}']), { tools: [pay] });
  assert.match(text, /invalid arguments: cents/);
});

test("a result whose details cannot be sent is still a success", async () => {
  await using client = connect();
  const details: Record<string, unknown> = {};
  details.self = details;
  const tools = [tool({ ...payment, run: () => new ToolOutput("Paid.", { details }) })];
  const { text, receipt } = await client.ask(script(["pay", { cents: 1 }]), { tools });
  assert.match(text, /^Paid\./);
  assert.equal(receipt?.tools?.ok, 1);
});

test("a structured answer has its schema's type", async () => {
  await using client = connect();
  const output = z.object({ order: z.coerce.bigint() });
  const run = await client.run(script('{"order": 9007199254740993}'), { output });
  const order: bigint | undefined = (await run.result()).output?.order;
  assert.equal(order, 9007199254740993n);
});

test("a repeated start joins the first run, and another client can take over its tools", async () => {
  const start = (client: Client) =>
    client.run(script(["pay", { cents: 500 }]), { tools: [guardedPay], requestId: "ticket-31" });
  await using first = connect();
  const run = await start(first);
  const { approvalId } = await approvalOf(run);
  await first.close();
  await assert.rejects(run.result(), { reason: "CLIENT_CLOSED" });
  {
    await using second = connect();
    assert.equal((await start(second)).runId, run.runId);
  }
  await using third = connect();
  const attached = await third.attach(run.runId, { tools: [guardedPay] });
  await attached.approve(approvalId);
  assert.equal((await attached.result()).text, "Paid 500.");
});

test("a signal stops the wait, and the run and its tools go on", async () => {
  await using client = connect();
  const leaving = new AbortController();
  const run = await client.run(script(["pay", { cents: 500 }]), { tools: [guardedPay], signal: leaving.signal });
  const { approvalId } = await approvalOf(run);
  leaving.abort();
  await assert.rejects(run.result(), { name: "AbortError" });
  await client.approve(approvalId);
  assert.equal((await client.wait(run.runId)).text, "Paid 500.");
});

test("a reader that falls far behind still gets every event once", async () => {
  await using client = connect();
  const steps = Array.from({ length: 130 }, (_, cents): [string, object] => ["pay", { cents }]);
  const run = await client.run(script(...steps), { tools: [pay], agent: { maxSteps: 200 } });
  await run.result();
  const sequences = [];
  for await (const { sequence } of run) if (sequence) sequences.push(Number(sequence));
  assert.ok(sequences.length > 1000);
  assert.deepEqual(
    sequences,
    sequences.map((_, index) => index + 1),
  );
});

test("a drain waits for the call that is running", async () => {
  await using client = connect();
  const bank = new EventEmitter();
  const slowPay = tool({ ...payment, run: async () => bank.emit("asked") && (await once(bank, "answer"))[0] });
  const shop = await client.host("shop", [slowPay]);
  const asked = once(bank, "asked");
  const answer = client.ask(script(["pay", { cents: 1 }]), { toolsets: [shop.name] });
  await asked;
  assert.equal(await shop.drain({ timeoutMs: 20 }), false);
  bank.emit("answer", "Paid.");
  assert.equal(await shop.drain(), true);
  await shop.stopped;
  assert.equal((await answer).text, "Paid.");
});

test("a tool runs in its run's trace, and in no caller's async context", async () => {
  new NodeTracerProvider().register();
  await using client = connect();
  const user = new AsyncLocalStorage<string>();
  const run = () => [trace.getActiveSpan()?.spanContext().traceId, user.getStore()];
  const ask = () => client.ask(script(["pay", { cents: 1 }]), { tools: [tool({ ...payment, run })] });
  await trace.getTracer("test").startActiveSpan("request", async (span) => {
    const { text } = await user.run("ann", ask);
    assert.deepEqual(JSON.parse(text), [span.spanContext().traceId, null]);
  });
});

test("a token that has expired is asked for again, once", async () => {
  const tokens = ["expired", "right"];
  await using client = new Client(address, { token: async () => tokens.shift() ?? "revoked" });
  assert.equal((await client.ask(script("Hello."))).text, "Hello.");
  await assert.rejects(client.ask(script("Hello.")), { code: Code.Unauthenticated });
});

test("a refusal has its code, reason and field", async () => {
  await using client = connect();
  const refusal = { name: "TurnwireError", code: Code.InvalidArgument, reason: "INVALID_FIELD", field: /max_steps/ };
  await assert.rejects(client.run("Hello.", { agent: { maxSteps: -1 }, tools: [pay] }), refusal);
  await assert.rejects(client.attach("run_none"), { reason: "RUN_NOT_FOUND" });
});

test("a server that was never reached is an error at once", async () => {
  const listener = createServer().listen(0, "127.0.0.1");
  await once(listener, "listening");
  const { port } = listener.address() as AddressInfo;
  listener.close();
  await using client = new Client(`127.0.0.1:${port}`, { reconnectTimeoutMs: Infinity });
  await assert.rejects(client.ask("Hello."), { reason: "UNREACHABLE", message: /ECONNREFUSED/ });
  await assert.rejects(client.run("Hello.", { tools: [pay] }), { reason: "UNREACHABLE" });
});

test("an HTTP port in place of the gRPC one is an error that says so", async (context) => {
  const http = createHttpServer().listen(0, "127.0.0.1");
  context.after(() => http.close());
  await once(http, "listening");
  await using client = new Client(`127.0.0.1:${(http.address() as AddressInfo).port}`);
  await assert.rejects(client.ask("Hello"), { reason: "UNREACHABLE", message: /does not speak gRPC/ });
  await assert.rejects(client.host("shop", [pay]), /does not speak gRPC/);
});

test("a broken session that reports its error after a retry does not end the process", async (context) => {
  const sockets: Socket[] = [];
  // Half-open, so that each session's socket closes only when this test says.
  const peer = createServer({ allowHalfOpen: true }, (socket) => {
    sockets.push(socket.on("error", () => {}));
    socket.once("data", () => socket.write("HTTP/1.1 502 Bad Gateway\r\n\r\n"));
  }).listen(0, "127.0.0.1");
  context.after(() => peer.close());
  await once(peer, "listening");
  const sessions = new Sessions(`http://127.0.0.1:${(peer.address() as AddressInfo).port}`);
  const stream = await sessions.request("POST", "/", {}, {});
  const closed = new Promise((resolve) => stream.session?.on("close", resolve));
  await once(stream, "error");
  await sessions.connect();
  sessions.abort();
  for (const socket of sockets) socket.destroy();
  await closed;
});

test("options that would be dropped are refused", async () => {
  await using client = connect();
  await assert.rejects(client.ask("Hello", { user_key: "ann" } as never), /unknown option "user_key".*userKey/);
  await assert.rejects(client.run("Hello", { tools: { pay } as never }), /tools is a list/);
  for (const key of [[], "", {}, [7, null], null])
    assert.throws(() => client.listEffects({ key } as never), /key has a value/);
  assert.throws(() => client.approve("apr_1", { args: { cents: 1 } } as never), /unknown option "args"/);
  assert.throws(() => client.host("shop", [pay], { before_tool() {} } as never), /unknown option "before_tool"/);
  assert.throws(() => client.resolveCall("ses_1", "call_1", new Error("Declined.")), /an error is not a result/);
  assert.throws(() => new Client({ address } as never), /give the address first/);
});

test("the empty lists of an agent that is a message are left out", async () => {
  await using client = connect();
  const ask = (agent: RunOptions["agent"]) => client.ask(script(["pay", { cents: 1 }]), { tools: [pay], agent });
  assert.equal((await ask(create(AgentSchema, { maxSteps: 5 }))).text, "Paid 1.");
});

test("a result keeps what a Map or a Set holds, and says when it is an unread Response", async () => {
  await using client = connect();
  const resultOf = async (value: unknown) =>
    (await client.ask(script(["pay", { cents: 1 }]), { tools: [tool({ ...payment, run: () => value })] })).text;
  assert.equal(await resultOf(new Map([["orders", new Set([7n])]])), '{"orders":[7]}');
  assert.match(await resultOf(new Response("Paid.")), /the tool ran.*a Response is not data/);
});

test("an agent is stored, started later, handed off, rated, rehearsed, published and archived", async () => {
  await using client = connect();
  await client.putAgent("billing", { description: "Pays." });
  await client.putAgent("support", { handoffs: ["billing"] }, { expectedVersion: 0 });
  await assert.rejects(client.putAgent("support", {}, { expectedVersion: 0 }), { reason: "STALE_VERSION" });
  await assert.rejects(client.putAgent("support", { allowed_tools: [] } as object), /unknown option "allowed_tools"/);
  await assert.rejects(client.putAgent("support", {}, { draft: true } as object), /unknown option "draft"/);

  const told = tool({ ...payment, run: (_, c) => `${c.tenant} ${c.agent}@${c.agentVersion} ${c.allowedTools}` });
  const input = script(["hand_off", { agent: "billing" }], ["pay", { cents: 1 }]);
  const { runId } = await client.start(input, { agent: "support", tools: [told], startAfterMs: 50 });
  const run = await client.attach(runId);
  const kinds = (await all(run)).map(({ kind }) => kind.case);
  assert.deepEqual([kinds[0], kinds.includes("handedOff")], ["runScheduled", true]);
  assert.equal((await run.result()).text, "default billing@1 pay");

  const startAt = new Date((Math.floor(Date.now() / 1000) + 3600) * 1000);
  await client.start(input, { startAt });
  await client.start(input, { startAfterMs: 7_200_000 });
  const scheduled = await all(client.listRuns({ state: RunState.SCHEDULED }));
  const hours = scheduled.map(({ startTime }) => Math.round((Number(startTime?.seconds) - Date.now() / 1000) / 3600));
  assert.deepEqual(hours, [2, 1]);
  await assert.rejects(client.start(input, { startAt, startAfterMs: 1 }), /not both/);

  await client.rateRun(runId, -1, "Slow.");
  const rated = await all(client.listRuns({ rated: "down" }));
  assert.deepEqual(
    rated.map((each) => [each.runId, each.rating?.comment]),
    [[runId, "Slow."]],
  );
  assert.deepEqual(await all(client.listRuns({ stopReasons: [] })), []);

  await client.putAgent("support", { instructions: "Be quick." }, { publish: false });
  let done = 0n;
  const report = await client.rehearse("support@2", {
    rated: "down",
    onProgress: (each) => {
      done = each.runsDone;
    },
  });
  assert.deepEqual([report.agentVersion, report.cases.map((each) => each.runId), done], [2, [runId], 1n]);
  await assert.rejects(client.rehearse("nobody"), { name: "TurnwireError", code: Code.NotFound });

  assert.equal((await client.getAgent("support")).version, 1);
  await client.publishAgent("support", 2);
  assert.deepEqual(
    (await all(client.listAgentVersions("support"))).map((each) => each.published),
    [true, false],
  );
  const from = await client.putAgent(
    "billing",
    { instructions: "Pay.", budget: { maxTokens: 9n } },
    { endUsers: false },
  );
  await assert.rejects(client.putAgent("billing", { ...from.agent, allowedTools: [] } as object), /the option `from`/);
  const edited = await client.putAgent("billing", { description: "Pays." }, { from });
  assert.deepEqual([edited.agent, edited.endUsers], [{ ...from.agent, description: "Pays." }, false]);
  assert.deepEqual((await client.putAgent("billing", { allowedTools: [] }, { from })).agent?.allowedTools, [""]);
  await client.archiveAgent("billing");
  assert.deepEqual(
    (await client.listAgents()).map((each) => [each.name, each.version]),
    [["support", 2]],
  );
});

test("a later start's tools are served until it ends, though it has moved to a fork", { timeout: 20_000 }, async () => {
  await using client = connect();
  const served = async () => (await client.getHealth()).hosts.some((each) => each.privateToolsets);
  const { sessionId } = await client.ask(script("Hello."), { sessionKey: "moving" });
  const { runId } = await client.start("Later.", { sessionKey: "moving", tools: [pay], startAfterMs: 3_600_000 });
  await client.attach(runId);
  await client.forkSession(sessionId, { takeSessionKey: true });
  assert.equal(await served(), true);
  await (await client.attach(runId)).abort();
  while (await served());
});
