"""Each test runs beside a bystander: a run in mid-reply, which must then finish as if nothing had happened."""

import asyncio
import json

import grpc
import pytest

from tests.support.gating import blocks, refused
from turnwire import text_of
from turnwire import v1 as pb
from turnwire.testing import Gate, Reply
from turnwire_server.api.grpc import handlers

MIB = 1 << 20
INVALID, MISSING, LIMIT = "INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED"
HELLO = pb.HostRequest(hello=pb.Hello(instance_id="one"))


@pytest.fixture
async def service(serve, model):
    service, gate = await serve(), Gate()
    model.script = [Reply("untouched", hold=gate)]
    service.bystander = await service.client.run("go")
    await gate.reached()
    yield service
    gate.open()
    result = await service.bystander.result()
    assert (result.text, result.receipt.attempts) == ("untouched", 1)


def nested(depth):
    return '{"items":' * (depth - 1) + "{}" + "}" * (depth - 1)


def toolset(name, schema="", count=1, **fields):
    tools = [pb.ToolDefinition(name=f"{name}{n or ''}", input_schema_json=schema, **fields) for n in range(count)]
    return pb.Toolset(name=name, tools=tools)


async def open_host(service):
    """The stream, and a function that registers a toolset and gives the refusal."""
    stream = service.client.stubs.tool.Host()
    await stream.write(HELLO)

    async def register(each):
        await stream.write(pb.HostRequest(register=each))
        return (await stream.read()).toolset_ack.error

    return stream, register


def said(count):
    return {"role": pb.ROLE_USER, "content": blocks("a") * count}


BAD_STARTS = [
    ({"session_id": "ses_gone"}, MISSING, "session_id", "no session 'ses_gone'"),
    ({"session_id": "é" * MIB}, MISSING, "session_id", "no session"),
    ({"agent": {"name": "nobody"}}, MISSING, "agent.name", "no agent 'nobody'"),
    ({"agent": {"model": "nowhere:m"}}, MISSING, "agent.model", "nowhere"),
    ({"agent": {"auxiliary_model": "nowhere:m"}}, MISSING, "agent.auxiliary_model", "nowhere"),
    ({"agent": {"fallback_models": ["nowhere:m"]}}, MISSING, "agent.fallback_models", "nowhere"),
    ({"agent": {"model": "scripted:" + "m" * 5 * MIB}}, INVALID, "agent.model", "400 bytes"),
    ({"agent": {"builtin_tools": ["shell"]}}, MISSING, "agent.builtin_tools", "calculator"),
    ({"agent": {"mcp_servers": ["http://127.0.0.1"]}}, MISSING, "agent.mcp_servers", "config names them"),
    ({"agent": {"toolsets": ["shop"]}}, MISSING, "agent.toolsets", "register it first"),
    ({"agent": {"allowed_tools": ["a"] * 513}}, LIMIT, "agent.allowed_tools", "512"),
    ({"agent": {"instructions": "a" * (MIB + 1)}}, INVALID, "agent.instructions", "1048576 bytes"),
    ({"agent": {"output_schema_json": '{"type": 5}'}}, INVALID, "agent.output_schema_json", "not valid"),
    ({"agent": {"max_steps": 0}}, INVALID, "agent.max_steps", "positive"),
    ({"agent": {"temperature": float("nan")}}, INVALID, "agent.temperature", "0 to 2"),
    ({"agent": {"budget": {"max_seconds": float("inf")}}}, INVALID, "agent.budget.max_seconds", "positive"),
    ({"agent": {"budget": {"max_cost_usd": "$1"}}}, INVALID, "agent.budget.max_cost_usd", "decimal"),
    ({"agent": {"budget": {"max_cost_usd": "1"}}}, INVALID, "agent.budget.max_cost_usd", "needs a price"),
    ({"agent": {"risk_ceiling": 9}}, INVALID, "agent.risk_ceiling", "9 is not"),
    ({"agent": {"interrupt_mode": 9}}, INVALID, "agent.interrupt_mode", "9 is not"),
    ({"on_busy": 9}, INVALID, "on_busy", "9 is not"),
    ({"input": []}, "FAILED_PRECONDITION", "", "give some input"),
    ({"input": blocks(" \n")}, INVALID, "input", "empty"),
    ({"input": [{"thinking": "hm"}]}, INVALID, "input[0]", "text, an image or a document"),
    ({"input": [{"image": {"media_type": "text/html", "data": b"a"}}]}, INVALID, "input[0]", "image/png"),
    ({"input": blocks("a") * 1001}, LIMIT, "input", "1000 blocks"),
    ({"request_id": "a" * 201}, INVALID, "request_id", "200 bytes"),
    ({"user_key": "a\0"}, INVALID, "user_key", "NUL"),
    ({"title": "a" * 1025}, INVALID, "title", "1024 bytes"),
    ({"metadata": {"a": "a" * 65536}}, LIMIT, "metadata", "64 KiB"),
    ({"signals": {"a": "a" * 65536}}, LIMIT, "signals", "64 KiB"),
    ({"merge_deltas_ms": 1001}, INVALID, "merge_deltas_ms", "1000"),
    ({"history": [{}]}, INVALID, "history[0].role", "role"),
    ({"history": [said(1)], "session_id": "ses_1"}, INVALID, "history", "new session"),
    ({"history": [said(1)] * 10_001}, LIMIT, "history", "10000 messages"),
    ({"history": [said(1000)] * 51}, LIMIT, "history", "50000 blocks"),
]


async def test_a_bad_start_names_its_field_and_leaves_nothing_behind(service):
    for fields, code, field, words in BAD_STARTS:
        with refused(code, words, field):
            await service.client.stubs.agent.Ask(pb.AskRequest(start={"input": blocks("hi")} | fields))
    assert [each.session_id async for each in service.client.list_sessions()] == [service.bystander.session_id]


async def test_other_bad_requests(service):
    stubs, run = service.client.stubs, service.bystander
    session, todo = {"session_id": run.session_id}, {"agent": {"builtin_tools": ["todo"]}}
    for rpc, request, code, words in (
        (stubs.agent.Send, pb.SendRequest(), INVALID, "no kind"),
        (stubs.agent.Send, pb.SendRequest(command={"abort": {}}), INVALID, "name the run"),
        (stubs.agent.Send, pb.SendRequest(command={"run_id": run.run_id, "steer": {}}), INVALID, "empty"),
        (stubs.agent.Send, pb.SendRequest(command={"decide": {"reason": "a" * 4097}}), INVALID, "4096 bytes"),
        (stubs.agent.Send, pb.SendRequest(start=session | {"input": blocks("a")}), "FAILED_PRECONDITION", "on_busy"),
        (stubs.agent.ListRuns, pb.ListRunsRequest(page_size=-1), INVALID, "page_size"),
        (stubs.agent.ListRuns, pb.ListRunsRequest(page_token="' OR 1"), INVALID, "page_token"),
        (stubs.session.ListMessages, pb.ListMessagesRequest(**session, page_token="²"), INVALID, "page_token"),
        (stubs.session.SearchSessions, pb.SearchSessionsRequest(query="a " * 17), INVALID, "16 words"),
        (stubs.session.CompactSession, pb.CompactSessionRequest(**session), "FAILED_PRECONDITION", "is live"),
        (stubs.tool.Invoke, pb.InvokeRequest(tool_name="pay", **todo), MISSING, "tools are: todo"),
        (stubs.tool.Invoke, pb.InvokeRequest(arguments_json=" " * (MIB + 1)), LIMIT, "1 MiB"),
        (stubs.admin.RetryRun, pb.RetryRunRequest(run_id=run.run_id), "FAILED_PRECONDITION", "dead letter"),
        (stubs.admin.DismissRun, pb.DismissRunRequest(run_id=run.run_id), "FAILED_PRECONDITION", "dead letter"),
    ):
        with refused(code, words):
            await rpc(request)
    for cursor in (-1, 1000):
        with refused("OUT_OF_RANGE", "go up to", "after_sequence"):
            await stubs.agent.Watch(pb.WatchRequest(**session, after_sequence=cursor)).read()
    for blob_id in ("", "0.0", "2.7", "99.0", "2.-1", "../2"):
        with refused(MISSING, "no blob"):
            await service.client.blob(run.session_id, blob_id)


async def test_a_refusals_reason_and_field_are_in_plain_trailers_too(service):
    call = service.client.stubs.agent.GetRun(pb.GetRunRequest(run_id="run_gone"))
    with refused(MISSING):
        await call
    trailers = await call.trailing_metadata()
    assert (trailers["turnwire-reason"], trailers["turnwire-field"]) == ("RUN_NOT_FOUND", "run_id")


async def test_a_stream_must_open_with_the_right_frame(service):
    stubs = service.client.stubs
    for frames in ([], [pb.RunRequest()], [pb.RunRequest(command={"abort": {}})]):
        with refused(INVALID, "start or attach", "frame"):
            await stubs.agent.Run(frames).read()
    with refused(INVALID, "9 is not", "on_disconnect"):
        await stubs.agent.Run([pb.RunRequest(start={"on_disconnect": 9})]).read()
    for frames in ([], [pb.HostRequest(hello={})], [pb.HostRequest(unregister="shop")]):
        with refused(INVALID, "hello", "frame"):
            await stubs.tool.Host(frames).read()


async def test_bytes_that_are_no_message(service):
    attach = pb.RunRequest(attach={"run_id": service.bystander.run_id}).SerializeToString()
    async with grpc.aio.insecure_channel(service.address) as channel:
        with refused(INVALID, "not UTF-8"):
            await channel.unary_unary("/turnwire.v1.AgentService/GetRun")(b"\x0a\x01\xff")
        run = channel.stream_stream("/turnwire.v1.AgentService/Run", response_deserializer=pb.RunResponse.FromString)
        with refused(INVALID, "not a turnwire.v1.RunRequest"):
            await run([b"\xff"]).read()
        async for frame in run([attach, b"\xff"]):
            if any(ack.error.field == "request" for ack in frame.acks):
                break


async def test_a_message_over_32_mib(service):
    stubs, big = service.client.stubs, blocks("a" * 32 * MIB)
    with refused(LIMIT, "33554432"):
        await stubs.agent.Ask(pb.AskRequest(start={"input": big}))
    attach = pb.RunRequest(attach={"run_id": service.bystander.run_id})
    result = pb.HostRequest(results=[{"output": {"content": big}}])
    for rpc, frames in (
        (stubs.agent.Run, [pb.RunRequest(start={"input": big})]),
        (stubs.agent.Run, [attach, pb.RunRequest(command={"steer": {"content": big}})]),
        (stubs.tool.Host, [HELLO, result]),
    ):
        with refused(LIMIT, "33554432"):
            async for _ in rpc(frames):
                pass


async def test_a_hosts_bad_frames_are_refused_and_its_stream_goes_on(service):
    stream, register = await open_host(service)
    for bad, field, words in (
        (toolset(""), "name", "1 to 128"),
        (toolset("a" * 129), "name", "1 to 128"),
        (toolset("a", "{"), "tools[0].input_schema_json", "not valid"),
        (toolset("a", '{"type": "thing"}'), "tools[0].input_schema_json", "thing"),
        (toolset("a", '{"type": "string"}'), "tools[0].input_schema_json", "an object"),
        (toolset("a", nested(65)), "tools[0].input_schema_json", "64 levels"),
        (toolset("a", nested(20_000)), "tools[0].input_schema_json", "64 levels"),
        (toolset("a", "{}" + " " * (256 << 10)), "tools[0].input_schema_json", "256 KiB"),
        (toolset("a", tier=9), "tools[0].tier", "9 is not"),
        (toolset("a", timeout_seconds=0), "tools[0].timeout_seconds", "positive"),
        (toolset("a", count=5001), "tools", "5000 tools"),
        (toolset("a", description="a" * 16 * MIB), "tools", "16 MiB"),
        (pb.Toolset(name="a", tools=[{"name": "a"}] * 2), "tools[1].name", "duplicate"),
    ):
        refusal = await register(bad)
        assert (refusal.field, words in refusal.message) == (f"register.{field}", True), refusal
    for bad, reason in ((pb.HostRequest(results=[{"token": "ses_1.a"}]), "CALL_NOT_FOUND"), (HELLO, "INVALID_FIELD")):
        await stream.write(bad)
        assert (await stream.read()).error.reason == reason

    heavy = {"description": "a" * 9 * MIB}
    for good in (
        toolset("deep", nested(64)),
        toolset("many", count=5000),
        toolset("b", **heavy),
        toolset("c", **heavy),
    ):
        assert not (await register(good)).code
    for toolsets, words in ((["deep", "many"], "up to 5000 tools"), (["b", "c"], "16 MiB")):
        with refused(LIMIT, words):
            await service.client.list_tools(toolsets=toolsets)


async def test_no_reference_in_a_schema_is_fetched(service, tmp_path):
    visits = []
    (tmp_path / "schema.json").write_text("{}")
    async with await asyncio.start_server(lambda _, writer: visits.append(writer.close()), "127.0.0.1", 0) as listener:
        url, (_, register) = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/", await open_host(service)
        for schema in (
            {"$ref": url},
            {"$ref": (tmp_path / "schema.json").as_uri()},
            {"$id": url, "properties": {"a": {"$ref": "other.json"}}},
            {"$dynamicRef": url},
        ):
            assert "not valid" in (await register(toolset("a", json.dumps(schema)))).message, schema
            with refused(INVALID, "not valid"):
                await service.client.ask("go", output_schema_json=json.dumps(schema))
        await register(toolset("a", json.dumps({"$schema": url})))
    assert not visits


async def test_patterns_that_would_backtrack_for_ever_are_matched_at_once(service):
    _, register = await open_host(service)
    for pattern in ("^(a+)+$", r"^(a|aa)+\1$", "^(?=(a*)*$)"):
        assert not (await register(toolset("t", json.dumps({"properties": {"text": {"pattern": pattern}}})))).code
        result = await service.client.invoke("t", {"text": "a" * 200 + "!"}, toolsets=["t"])
        assert "Invalid arguments" in text_of(result.tool_result.content)


async def test_the_limits_that_are_too_high_to_reach_in_a_test(service, monkeypatch):
    monkeypatch.setattr("turnwire_server.commands.live_runs.MAX_QUEUED_BYTES", MIB)
    with refused(LIMIT, "1 MiB"):
        await service.bystander.follow_up("a" * MIB)
    monkeypatch.setattr("turnwire_server.api.services.host_stream.MAX_TOOLSETS", 1)
    _, register = await open_host(service)
    assert [(await register(toolset(name))).reason for name in "aab"] == ["", "", "LIMIT_EXCEEDED"]


@pytest.mark.parametrize("service_name, rpc", [("agent", "Run"), ("tool", "Host")])
async def test_a_stream_that_never_speaks(service, monkeypatch, service_name, rpc):
    monkeypatch.setattr(handlers, "FIRST_FRAME_SECONDS", 0.01)
    with refused("DEADLINE_EXCEEDED", "no first frame"):
        await getattr(getattr(service.client.stubs, service_name), rpc)().read()
