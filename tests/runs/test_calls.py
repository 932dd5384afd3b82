"""The path of a call, and the scheduling of a batch."""

import asyncio
import json

import pytest

from tests.support.events import kind, of, results, statuses, until
from turnwire import Client, Image, Tier, ToolContext, ToolOutput, text_of, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Reply


def with_schema(schema, **options):
    """A tool that takes anything, and answers with what it got."""

    async def raw(context: ToolContext, **_) -> object:
        return context.arguments

    made = tool(raw, **options)
    made.definition.input_schema_json = json.dumps(schema)
    return made


async def test_every_failure_is_an_observation(client, model, ask, echo, held):
    async def crash() -> str:
        raise KeyError("the cause")

    observations = {
        "The tools that exist: crash, echo, slow.": Call("ecco"),
        "not valid JSON": Call("echo", '{"text": }'),
        "must be a JSON object": Call("echo", "[]"),
        "repeats a key": Call("echo", '{"text": "a", "text": "b"}'),
        "nests deeper": Call("echo", "[" * 5000),
        "1e999 is too large": Call("echo", '{"text": 1e999}'),
        'text: 7 is not of type "string"': Call("echo", {"text": 7}),
        "KeyError: 'the cause'": Call("crash"),
        "deadline": Call("slow"),
        "allowed": Call("barred"),
    }
    model.script = [Reply(calls=list(observations.values())), "done"]
    tools = [echo, crash, held(timeout=0.05, idempotent=True), held("barred")]
    result = await ask(client, tools=tools, allowed_tools=["echo", "crash", "slow"])
    for cause, shown in zip(observations, model.requests[1].results, strict=True):
        assert cause in shown
    stats = result.receipt.tools
    assert (result.text, stats.error, stats.invalid, stats.timeout, stats.blocked) == ("done", 8, 7, 1, 1)
    assert not echo.heard


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_arguments_cut_short_are_never_run(serve, model, ask, echo, api):
    model.script = [Reply(calls=[Call("echo", '{"text": "half')], stop="length"), "done"]
    result = await ask((await serve(api=api)).client, tools=[echo])
    assert (result.text, echo.heard) == ("done", []) and "output limit" in model.requests[1].results[0]


async def test_an_exclusive_call_runs_alone_and_results_are_shown_in_call_order(client, model, finish, held):
    s1, s2, x, s3 = tools = [held("s1"), held("s2"), held("x", exclusive=True), held("s3")]
    model.script = [Reply(calls=[Call(name) for name in ("s1", "s2", "x", "s3")]), "done"]
    run = await client.run("go", tools=tools)
    await s1.began.wait()
    for each in (s2, s1, x, s3):
        each.release.set()
        assert (await until(run, "tool_ended")).result.tool_name == each.definition.name
    moves = [kind(event) for event in (await finish(client, run)).events]
    order = [move[5] for move in moves if move in ("tool_dispatched", "tool_ended")]
    assert "".join(order) == "ddeedede"
    assert model.requests[1].results == [f"{name} is done" for name in ("s1", "s2", "x", "s3")]


@pytest.mark.parametrize(("sequential", "most"), [(False, 8), (True, 1)])
async def test_how_many_calls_run_at_once(client, model, ask, echo, sequential, most):
    model.script = [Reply(calls=[Call("echo", {"text": str(n)}) for n in range(20)]), "done"]
    running = peak = 0
    for event in (await ask(client, tools=[echo], sequential_tools=sequential)).events:
        running += {"tool_dispatched": 1, "tool_ended": -1}.get(kind(event), 0)
        peak = max(peak, running)
    assert (peak, len(echo.heard)) == (most, 20)


async def test_a_lenient_tool_gets_arguments_that_break_its_schema(client, model, ask):
    @tool(lenient=True)
    async def count(n: int) -> str:
        return repr(n)

    model.script = [Reply(calls=[Call("count", {"n": "many"}), Call("count", "{")]), "done"]
    await ask(client, tools=[count])
    assert model.requests[1].results[0] == "'many'" and "not valid JSON" in model.requests[1].results[1]


async def test_a_tool_answers_to_its_name_and_its_wire_name(client, model, ask, echo):
    names = ["a.b", "a/b", "a_b", "查询", "x" * 100]
    model.script = lambda request: "done" if request.step else Reply(calls=[*map(Call, [*request.tools, "a.b"])])
    result = await ask(client, tools=[tool(echo.function, name=name) for name in names])
    assert [each.tool_name for each in of(result.events, "tool_started")] == [*sorted(names), "a.b"]
    assert statuses(result.events) == ["ok"] * 6


async def test_intent_modes(client, model, ask, echo):
    modes = {"optional": {}, "required": {"intent": True}, "omitted": {"intent": False}}
    modes["derived"] = {"intent": "Say {text}"}
    tools = [tool(echo.function, name=name, **options) for name, options in modes.items()]
    calls = [Call(name, {"_i": "why", "text": "a"}) for name in modes]
    model.script = [
        Reply(calls=[*calls, Call("required"), Call("required", {"_i": 7, "text": "b"})]),
        "done",
        "untraced",
    ]
    result = await ask(client, tools=tools)
    schemas = model.requests[0].schemas
    assert [next(iter(schemas[name]["properties"])) for name in modes] == ["_i", "_i", "text", "text"]
    assert [name for name in modes if "_i" in schemas[name].get("required", ())] == ["required"]
    assert [each.intent for each in of(result.events, "tool_started")] == ["why", "why", "why", "Say a", "", ""]
    assert statuses(result.events) == ["ok"] * 6
    await ask(client, tools=tools, trace_intent=False)
    assert b'"_i"' not in model.requests[-1].raw


async def test_a_tools_own_argument_named_like_the_intent_is_left_alone(client, model, ask):
    model.script = [Call("raw", {"_i": 3}), "done"]
    await ask(client, tools=[with_schema({"properties": {"_i": {"type": "integer"}}})])
    assert model.requests[1].results == ['{"_i":3}']


async def test_a_root_union_is_adapted_for_the_model_and_still_enforced(client, model, ask):
    branches = [{"properties": {name: {"type": "string"}}, "required": [name]} for name in ("id", "url")]
    model.script = [Reply(calls=[Call("raw", {"url": "u"}), Call("raw")]), "done"]
    result = await ask(client, tools=[with_schema({"anyOf": branches})], sequential_tools=True)
    assert list(model.requests[0].schemas["raw"]["properties"]) == ["_i", "id", "url", "_again"]
    assert statuses(result.events) == ["ok", "error"]


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_big_numbers_keep_their_digits(serve, model, ask, api):
    async def move(account: int, amount: float) -> int:
        return account

    numbers = f'"account":{2**80 + 1},"amount":0.10000000000000000001'
    model.script = [Call("move", f'{{"_i":"why",{numbers}}}'), "done"]
    result = await ask((await serve(api=api)).client, tools=[move])
    assert of(result.events, "tool_started")[0].arguments_json == f"{{{numbers}}}"
    assert model.requests[1].results == [str(2**80 + 1)]
    assert model.requests[1].messages[1].calls[0].arguments["account"] == 2**80 + 1


@pytest.mark.parametrize("hook", [None, lambda context, output: output])
async def test_results_are_coerced(client, model, ask, hook):
    outputs = [
        ToolOutput("shown", details={"secret": 1}),
        pb.ToolOutput(content=[pb.Block(thinking="not a tool's")]),
        pb.ToolOutput(content=[pb.Block(text="paid")], details_json="{"),
        Image(b"x", "image/tiff"),
        "x" * 150_000,
        [Image(bytes(4 << 20)), "caption"],
    ]

    async def give(index: int) -> object:
        return outputs[index]

    model.script = [Reply(calls=[Call("give", {"index": index}) for index in range(len(outputs))]), "done"]
    result = await ask(client, tools=[give], after_tool=hook, sequential_tools=True)
    shown = model.requests[1].results
    assert statuses(result.events) == ["ok"] * 6
    assert results(result.events)[0].details_json == '{"secret":1}' and b"secret" not in model.requests[1].raw
    assert all("malformed" in text for text in shown[1:4]) and shown[2].startswith("paid")
    assert "150,000 characters" in shown[4] and "PDFs past 3 MiB" in shown[5]


async def test_progress_is_a_preview(client, model, finish):
    seen = asyncio.Event()

    async def copy(context: ToolContext) -> str:
        context.progress("half way")
        await seen.wait()
        return context.call_id

    model.script = [Call("copy"), "done"]
    run = await client.run("go", tools=[copy])
    progress = await until(run, "tool_progress")
    seen.set()
    events = (await finish(client, run)).events
    assert (progress.text, progress.call_id) == ("half way", text_of(results(events)[0].content))
    assert not of(events, "tool_progress")


async def test_a_call_that_ignores_its_cancel_is_unknown_and_its_late_result_is_a_note(serve, model, finish, ask):
    client = (await serve("[timeouts]\ncancel = 0.05")).client
    began, release = asyncio.Event(), asyncio.Event()

    async def deaf() -> str:
        began.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await release.wait()
        return "sent after all"

    model.script = [Call("deaf"), "noted"]
    run = await client.run("go", tools=[deaf], after_tool=lambda _, output: text_of(output.content).upper())
    await began.wait()
    await run.abort()
    assert statuses((await finish(client, run)).events) == ["unknown"]
    release.set()
    await until(client.watch(run.session_id), "tool_returned")
    await ask(client, session_id=run.session_id)
    assert "SENT AFTER ALL" in model.requests[1].last_text


async def test_several_hosts_share_a_named_toolset(serve, model, finish, ask, held):
    service = await serve()
    first, second = held(tier=Tier.READ_ONLY), held(tier=Tier.READ_ONLY)
    model.script = lambda request: "done" if request.step else Call("slow")
    async with Client(service.address) as one, Client(service.address) as two, two.host("shop", [second]):
        async with one.host("shop", [first]):
            runs = [await service.client.run("go", toolsets=["shop"])]
            await until(runs[0], "tool_dispatched")
            runs.append(await service.client.run("go", toolsets=["shop"]))
            for each in (first, second):
                await each.began.wait()
            first.release.set()
            second.release.set()
            for run in runs:
                assert statuses((await finish(service.client, run)).events) == ["ok"]
        assert statuses((await ask(service.client, toolsets=["shop"])).events) == ["ok"]


async def test_a_mislabelled_image_reaches_the_provider_as_what_it_is(client, model, ask):
    def photo() -> Image:
        return Image(b"\xff\xd8\xff\xe0", "image/png")

    model.script = [Call("photo"), "done"]
    assert statuses((await ask(client, tools=[photo])).events) == ["ok"]
    assert b"image/jpeg" in model.requests[1].raw and b"image/png" not in model.requests[1].raw
