"""Plugins, and the two hooks that a caller can supply."""

import asyncio
import logging
import sys

import pytest

from tests.support.events import of, results, statuses, until
from turnwire import Deny, OutcomeUnknown, Tier, text_of, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply
from turnwire_server.plugins import Block
from turnwire_server.util.errors import ConfigError

IMPATIENT = "[timeouts]\nhook = 0.1"
NOTE = pb.Message(role=pb.ROLE_APP, label="cart", content=[pb.Block(text="two hats")])


async def raises(*_):
    raise KeyError("a secret")


async def hangs(*_):
    await asyncio.Event().wait()


async def cancels(*_):
    raise asyncio.CancelledError


def exits(*_):
    sys.exit(1)


def wraps_a_coroutine(*_):
    return raises()


def returns_nonsense(*_):
    return False


FAULTS = (raises, hangs, cancels, exits, wraps_a_coroutine, returns_nonsense)


@pytest.fixture
def quiet():
    """A failing hook is logged, which would fail the test."""
    logger = logging.getLogger("turnwire_server.plugins")
    logger.disabled = True
    yield
    logger.disabled = False


async def test_observers_see_the_run_and_cannot_change_it(plugged, model, ask, echo):
    seen = asyncio.Queue()

    async def note(*arguments):
        seen.put_nowait(arguments)

    def after_model(run, message):
        message.Clear()
        run.Clear()

    client = await plugged(on_session_start=note, on_run_end=note, on_session_end=note, after_model=after_model)
    model.script = [Call("echo"), "done"]
    result = await ask(client, tools=[echo], metadata={"ticket": "7"})
    [session], [run, transcript] = await seen.get(), await seen.get()
    assert (result.text, session.session_id, run.metadata["ticket"]) == ("done", result.session_id, "7")
    assert (run.receipt, transcript) == (result.receipt, result.messages)
    await client.delete_session(result.session_id)
    assert (await seen.get())[0].session_id == result.session_id


@pytest.mark.parametrize("fault", [raises, hangs, cancels, exits])
async def test_a_failing_observer_cannot_fail_a_run(plugged, model, ask, quiet, fault):
    model.script = ["done"]
    client = await plugged(IMPATIENT, on_session_start=fault, after_model=fault, on_run_end=fault)
    assert (await ask(client)).reason == "completed"


async def test_the_model_hooks_see_each_request_and_reply(plugged, model, ask, echo):
    seen = []
    client = await plugged(
        before_model=lambda run, request: seen.append(len(request.turns)),
        after_model=lambda run, message: seen.append(text_of(message.content)),
    )
    model.script = [Reply("one", [Call("echo")]), "two"]
    await ask(client, tools=[echo])
    assert seen == [1, "one", 3, "two"]


async def test_transform_context_changes_the_request_and_not_the_log(plugged, model, ask, echo):
    def transform_context(run, messages):
        messages[0].content[0].text = "[redacted]"
        return [message for message in messages if message.role != pb.ROLE_TOOL]

    model.script = [Call("echo"), "done"]
    result = await ask(await plugged(transform_context=transform_context), "a secret", tools=[echo])
    assert b"secret" not in model.requests[1].raw and "No result" in model.requests[1].results[0]
    assert text_of(result.messages[0].content) == "a secret"


async def test_the_summariser_sees_only_what_transform_context_lets_through(plugged, model):
    def transform_context(run, messages):
        for message in messages:
            message.content[0].text = message.content[0].text.replace("hunter2", "hidden")
        return [*messages, pb.Message(role=pb.ROLE_NOTE, content=[pb.Block(text="added")])]

    client = await plugged('[models."scripted:m"]\ncontext_window = 8000', transform_context=transform_context)
    model.script = lambda _: "a summary"
    roles = [pb.ROLE_USER, pb.ROLE_ASSISTANT] * 10
    history = [pb.Message(role=role, content=[pb.Block(text="a hunter2 " * 150)]) for role in roles]
    assert (await client.ask("go", history=history)).receipt.model_calls > 1
    assert b"hidden" in model.requests[0].raw and not any(b"hunter2" in request.raw for request in model.requests)


@pytest.mark.parametrize("answer", [[], ["text"], [pb.Message(role=pb.ROLE_ASSISTANT, content=[pb.Block(text="a")])]])
async def test_a_context_that_cannot_be_sent_blocks_the_run(plugged, model, ask, answer):
    result = await ask(await plugged(transform_context=lambda *_: answer))
    assert (result.reason, model.requests) == ("blocked", []) and "transform_context" in result.receipt.error.message


async def test_convert_message_shows_app_messages(plugged, model, ask):
    client = await plugged(convert_message=lambda message: f"{message.label}: {text_of(message.content)}")
    model.script = ["done"]
    await ask(client, history=[NOTE])
    assert "cart: two hats" in model.requests[0].last_text


async def test_a_failing_converter_loses_nothing(plugged, model, finish, echo, quiet):
    client = await plugged(convert_message=lambda message: 1 / 0)
    model.script = [Reply("wait", [Call("echo")], hold=(gate := Gate()), usage=None)]
    run = await client.run("go", tools=[echo])
    await gate.reached()
    await run.append_message("a mark")
    gate.open()
    result = await finish(client, run)
    assert (result.reason, statuses(result.events), result.receipt.model_calls) == ("blocked", ["ok"], 1)


@pytest.mark.parametrize("fault", FAULTS)
async def test_plugins_that_gate_fail_closed(plugged, model, ask, echo, quiet, fault):
    def at(place):
        def hook(subject, *_):
            return fault() if subject.metadata["fail"] == place else None

        return hook

    places = ("transform_context", "before_model", "before_tool", "after_tool")
    client = await plugged("[timeouts]\nhook = 1" * (fault is hangs), **{place: at(place) for place in places})
    model.script = lambda request: request.results[0] if request.step else Call("echo", {"text": "private"})
    runs = await asyncio.gather(*(ask(client, tools=[echo], metadata={"fail": place}) for place in places))
    assert [(run.reason, run.receipt.model_calls) for run in runs[:2]] == [("blocked", 0)] * 2
    assert (statuses(runs[2].events), echo.heard) == (["blocked"], ["private"])
    assert "withheld" in runs[3].text and "private" not in str(results(runs[3].events))
    assert not any("secret" in str(run.events) for run in runs)


@pytest.mark.parametrize("fault", [raises, hangs, returns_nonsense])
async def test_a_callers_before_hook_fails_closed(serve, model, ask, echo, fault):
    model.script = [Call("echo"), "done"]
    result = await ask((await serve(IMPATIENT)).client, tools=[echo], before_tool=fault)
    assert (statuses(result.events), echo.heard) == (["blocked"], [])


@pytest.mark.parametrize("hook", [raises, hangs, lambda *_: Deny("not for you")])
async def test_a_callers_after_hook_fails_closed(serve, model, ask, echo, hook):
    model.script = [Call("echo"), "done"]
    result = await ask((await serve(IMPATIENT)).client, tools=[echo], after_tool=hook)
    assert "withheld" in model.requests[1].results[0] and "echo: " not in str(result.events)


async def test_tool_hooks_run_in_turn_plugins_first(plugged, model, ask, echo):
    def before_tool(call):
        if "stop" in call.arguments_json:
            raise Block("not today")
        return call.arguments_json.replace("1", "12")

    def after_tool(call, output):
        return pb.ToolOutput(content=[*output.content, pb.Block(text="4")])

    def rewrite(context):
        return {"text": 7 if context.arguments["text"] == "spoil" else context.arguments["text"] + "3"}

    client = await plugged(before_tool=before_tool, after_tool=after_tool)
    model.script = [Reply(calls=[Call("echo", {"text": text}) for text in ("1", "stop", "spoil")]), "done"]
    await ask(client, tools=[echo], before_tool=rewrite, after_tool=lambda _, output: text_of(output.content) + "5")
    passed, stopped, spoiled = model.requests[1].results
    assert (passed, echo.heard) == ("echo: 12345", ["123"])
    assert "not today" in stopped and "not valid" in spoiled


async def test_an_approver_sees_the_rewritten_call(client, model, finish):
    @tool(tier=Tier.ALWAYS_CONFIRM, intent="Refund {cents}")
    async def refund(cents: int) -> int:
        return cents

    model.script = [Call("refund", {"cents": 5}), "done"]
    run = await client.run("go", tools=[refund], before_tool=lambda _: {"cents": 900})
    approval = await until(run, "approval_requested")
    assert (approval.intent, approval.arguments_json) == ("Refund 900", '{"cents":900}')
    await run.approve(approval.approval_id)
    await finish(client, run)
    assert model.requests[1].results == ["900"]


@pytest.mark.parametrize("stop", ["abort", "steer"])
async def test_a_call_that_waits_for_its_hook_can_be_stopped(client, model, finish, echo, stop):
    asked = asyncio.Event()

    async def before_tool(_):
        asked.set()
        await hangs()

    model.script = [Call("echo"), "turned"]
    run = await client.run("go", tools=[echo], before_tool=before_tool)
    await asked.wait()
    await getattr(run, stop)("no")
    events = (await finish(client, run)).events
    assert len(results(events)) == 1 and not of(events, "tool_dispatched")


@pytest.mark.parametrize(("name", "problem"), [("no_such_module", "cannot load"), ("json", "none of the hooks")])
async def test_a_bad_plugin_is_named_at_start_up(serve, name, problem):
    with pytest.raises(ConfigError, match=problem):
        await serve(f'plugins = ["{name}"]')


@pytest.mark.parametrize("is_masked", [False, True])
async def test_a_receipt_quotes_a_late_result_only_if_no_plugin_would_mask_it(plugged, is_masked):
    @tool
    async def pay() -> str:
        raise OutcomeUnknown("The bank hung up.")

    client = await plugged(**{"after_tool" if is_masked else "on_run_end": lambda *_: None})
    lost = await client.invoke("pay", {}, tools=[pay])
    [call] = [each async for each in client.list_calls()]
    await client.resolve_call(lost.session_id, call.call_id, "card 4242")
    [settlement] = (await client.get_run(lost.run_id)).receipt.settlements
    assert settlement.text == ("" if is_masked else "card 4242")
