"""The two loops, and what the model is shown."""

import sqlite3
from contextlib import closing
from itertools import pairwise

import pytest

from tests.support.events import kind, statuses
from turnwire import Image, Tier, TurnwireError, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply, Usage

APIS = ("openai-chat", "openai-responses", "anthropic")


def said(role, *blocks):
    return pb.Message(role=role, content=[pb.Block(text=each) if isinstance(each, str) else each for each in blocks])


def called(call_id):
    return pb.Block(tool_call=pb.ToolCall(call_id=call_id, tool_name="old.tool", arguments_json="{broken"))


def answered(call_id, text):
    return pb.Block(tool_result=pb.ToolResult(call_id=call_id, content=[pb.Block(text=text)]))


async def test_a_step_is_a_reply_and_its_calls(client, model, ask, echo):
    model.script = [Call("echo", {"text": "a"}), "done"]
    result = await ask(client, tools=[echo])
    reply = ["step_started", "model_call_started", "model_call_ended", "message_added"]
    assert [kind(event) for event in result.events] == [
        *["run_started", "message_added", "attempt_started"],
        *[*reply, "tool_started", "tool_dispatched", "tool_ended", "step_ended"],
        *[*reply, "step_ended", "run_ended"],
    ]
    assert (result.text, result.reason, model.requests[1].results) == ("done", "completed", ["echo: a"])


async def test_follow_ups_go_one_at_a_time_when_the_model_is_done(client, model, finish, echo):
    model.script = [Reply("wait", [Call("echo")], hold=(gate := Gate())), "first", "second", "third"]
    run = await client.run("go", tools=[echo])
    await gate.reached()
    await run.follow_up("and then")
    await run.follow_up("and last")
    gate.open()
    assert (await finish(client, run)).text == "third"
    assert [request.last_text for request in model.requests] == ["go", "echo: ", "and then", "and last"]


@pytest.mark.parametrize("api", APIS)
async def test_each_request_begins_with_the_one_before(serve, model, ask, finish, echo, api):
    service, gate = await serve(api=api), Gate()
    calls = [Call("echo", {"text": "a"}), Call("nothing")]
    model.script = [Reply("hm", calls, "so"), Reply("wait", calls, hold=gate), "", "one", "two", "three"]
    run = await service.client.run("go", tools=[echo], signals={"locale": "fr"})
    await gate.reached()
    await run.steer("turn")
    await run.append_message("a bookmark", "mark")
    await run.follow_up("more")
    gate.open()
    result = await finish(service.client, run)
    await service.restart()
    assert (
        await ask(service.client, session_id=run.session_id, tools=[echo], signals={"locale": "de"})
    ).text == "three"
    for before, after in pairwise(model.requests):
        assert (after.system, after.schemas) == (before.system, before.schemas)
        *settled, last = before.messages
        assert after.messages[: len(settled)] == settled
        assert after.messages[len(settled)].text.startswith(last.text)
    assert b"bookmark" not in model.requests[-1].raw
    assert [message.label for message in result.messages if message.role == pb.ROLE_APP] == ["mark"]


@pytest.mark.parametrize("api", APIS)
async def test_supplied_history_is_repaired(serve, model, api):
    model.script = ["fine"]
    history = [
        said(pb.ROLE_ASSISTANT, "Hello."),
        said(pb.ROLE_TOOL, answered("stray", "an orphan")),
        said(pb.ROLE_USER, "one"),
        said(pb.ROLE_USER, " "),
        said(pb.ROLE_ASSISTANT, called("a"), called("b")),
        said(pb.ROLE_USER, "in between"),
        said(pb.ROLE_TOOL, answered("b", "late"), answered("b", "repeated")),
        said(pb.ROLE_APP, "private"),
    ]
    assert (await (await serve(api=api)).client.ask("go", history=history)).text == "fine"
    [request] = model.requests
    assert "No result was recorded" in request.results[0] and request.results[1:] == ["late"]
    assert not any(word in request.raw for word in (b"orphan", b"repeated", b"private"))


@pytest.mark.parametrize("api", APIS)
async def test_odd_results_stay_valid_input(serve, model, ask, api):
    @tool
    async def give(index: int) -> object:
        return [None, "", " \n", Image(b"\x89PNG"), "nul \0"][index]

    model.script = [Reply("\n\n", [Call("give", {"index": index}) for index in range(5)]), "seen"]
    result = await ask((await serve(api=api)).client, tools=[give])
    assert (result.text, statuses(result.events)) == ("seen", ["ok"] * 5)
    assert sum(message.images for message in model.requests[1].messages) == 1


async def test_continue_needs_something_to_answer(client, model):
    model.script = ["done"]
    for session_id in (None, (await client.ask("go")).session_id):
        with pytest.raises(TurnwireError, match="give some input"):
            await client.ask(session_id=session_id)


async def test_the_receipt_has_coverage_and_an_exact_cost(serve, model, ask, echo, held):
    prices = '[models."scripted:m"]\ninput_price = 0.1\noutput_price = 0.3\ncache_read_price = 0.01'
    model.script = [
        Reply(calls=[Call("echo"), Call("nothing")], usage=Usage(1000, 100, cache_read_tokens=400, reasoning_tokens=9)),
        Reply(calls=[Call("echo", {"text": "b"})], usage=None),
        Reply("done", usage=Usage(3, 1)),
    ]
    tools = [echo, held("idle", tier=Tier.READ_ONLY), held("barred")]
    receipt = (await ask((await serve(prices)).client, tools=tools, allowed_tools=["echo", "idle"])).receipt
    assert receipt.usage == pb.Usage(
        input_tokens=1003, output_tokens=101, cache_read_tokens=400, reasoning_tokens=9, unreported_calls=1
    )
    assert receipt.cost.usd.rstrip("0") == "0.0000946"
    assert receipt.coverage == pb.Coverage(
        tools_available=["echo", "idle"],
        tools_invoked=["echo"],
        tools_unused=["idle"],
        models_used=["scripted:m"],
        providers_used=["scripted"],
    )
    assert (receipt.tools.ok, receipt.tools.invalid, receipt.model_calls_by_stop) == (2, 1, {"tool_use": 2, "end": 1})


@pytest.mark.parametrize("api", APIS)
async def test_usage_is_replaced_within_a_call_and_added_across_calls(serve, model, ask, echo, api):
    model.script = [Reply(calls=[Call("echo")], usage=Usage(100, 10)), Reply("done", usage=Usage(200, 20))]
    receipt = (await ask((await serve(api=api)).client, tools=[echo])).receipt
    assert receipt.usage == pb.Usage(input_tokens=300, output_tokens=30)
    assert receipt.cost == pb.Cost(unpriced_models=["scripted:m"])


async def test_a_step_takes_two_appends_and_storage_grows_linearly(serve, model, echo, db):
    client, sizes = (await serve()).client, []
    for steps in (10, 20, 30):
        model.script = [*(Call("echo", {"text": f"{step:0500}"}) for step in range(steps)), "done"]
        session_id = (await client.ask("go", tools=[echo])).session_id
        with closing(sqlite3.connect(db)) as log:
            query = "SELECT count(*), sum(length(records)) FROM session_log WHERE session_id = ?"
            sizes.append(log.execute(query, [session_id]).fetchone())
    appends, stored = ([after - before for before, after in pairwise(column)] for column in zip(*sizes, strict=True))
    assert appends == [20, 20]
    assert stored[1] < stored[0] * 1.05
