"""Steering, abort and pause."""

import asyncio

import pytest

from tests.support.events import of, results, statuses, until
from turnwire import Tier, TurnwireError, text_of, tool
from turnwire.testing import Call, Gate, Reply


def batch(*names):
    return Reply(calls=[Call(name) for name in names])


@pytest.mark.parametrize(("tier", "status"), [(Tier.READ_ONLY, "aborted"), (0, "unknown")])
async def test_a_steer_cancels_running_calls_and_skips_the_rest(client, model, finish, echo, held, tier, status):
    slow, later = held(tier=tier), held("later", exclusive=True)
    model.script = [batch("echo", "slow", "later"), "turned"]
    run = await client.run("go", tools=[echo, slow, later])
    await until(run, "tool_ended")
    await slow.began.wait()
    await run.steer("turn")
    result = await finish(client, run)
    assert statuses(result.events) == ["ok", "skipped", status]
    assert slow.cancelled and not later.began.is_set()
    assert model.requests[1].results[0] == "echo: " and "turn" in model.requests[1].last_text


@pytest.mark.parametrize(("mode", "abortable"), [("wait", True), ("immediate", False)])
async def test_a_steer_can_wait_for_running_calls(client, model, finish, echo, held, mode, abortable):
    slow = held(abortable=abortable)
    model.script = [batch("slow", "echo"), "turned"]
    run = await client.run("go", tools=[slow, echo], interrupt_mode=mode, sequential_tools=True)
    await slow.began.wait()
    await run.steer("turn")
    await until(run, "tool_ended")
    slow.release.set()
    assert statuses((await finish(client, run)).events) == ["skipped", "ok"]
    assert model.requests[1].results[0] == "slow is done" and not echo.heard


async def test_a_steer_lets_a_reply_finish_and_skips_its_calls(client, model, finish, echo):
    model.script = [Reply("I will", [Call("echo", {"_i": "why", "text": "a"})], hold=(gate := Gate())), "turned"]
    run = await client.run("go", tools=[echo])
    await gate.reached()
    await run.steer("left")
    await run.steer("no, right")
    gate.open()
    result = await finish(client, run)
    assert (statuses(result.events), echo.heard) == (["skipped"], [])
    [started] = of(result.events, "tool_started")
    assert (started.intent, started.arguments_json) == ("why", '{"text":"a"}')
    assert model.requests[1].messages[1].text == "I will"
    assert model.requests[1].last_text.split() == ["left", "no,", "right"]


async def test_a_steer_withdraws_an_approval(client, model, finish, held):
    model.script = [batch("pay"), "turned"]
    run = await client.run("go", tools=[held("pay", tier=Tier.ALWAYS_CONFIRM)])
    approval = await until(run, "approval_requested")
    await until(run, "run_suspended")
    await run.steer("don't")
    assert statuses((await finish(client, run)).events) == ["skipped"]
    with pytest.raises(TurnwireError, match="withdrawn"):
        await run.approve(approval.approval_id)


async def test_a_steer_that_races_the_end_is_answered_or_refused(client, model, finish):
    outcomes = set()
    for head_start in (None, 0, 0.0005, 0.001, 0.002, 0.004, 0.008, "ended"):
        model.script = [Reply("first", hold=(gate := Gate())), "steered"]
        run = await client.run("go")
        await gate.reached()
        if head_start is not None:
            gate.open()
            await (run.result() if head_start == "ended" else asyncio.sleep(head_start))
        try:
            await run.steer("turn")
            expected = "steered"
        except TurnwireError as error:
            assert error.reason == "RUN_ENDED"
            expected = "first"
        gate.open()
        assert (await finish(client, run)).text == expected
        outcomes.add(expected)
    assert outcomes == {"first", "steered"}


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_abort_keeps_the_text_and_drops_half_streamed_calls(serve, model, finish, ask, echo, api):
    client = (await serve(api=api)).client
    model.script = [Reply("So far", [Call("echo", {"text": "a b c d"})], "hm", hold=Gate(mid_call=True)), "next"]
    run = await client.run("go", tools=[echo])
    await until(run, "arguments_delta")
    await run.follow_up("never")
    await run.abort()
    await model.requests[0].closed()
    result = await finish(client, run)
    assert (result.reason, result.text, result.receipt.tools.total) == ("aborted", "So far", 0)
    assert len(of(result.events, "input_discarded")) == 1
    assert (await ask(client, session_id=run.session_id)).text == "next"
    assert [(each.text, list(each.calls)) for each in model.requests[1].messages[1:]] == [("So far", []), ("go", [])]


async def test_abort_interrupts_a_silent_provider(client, model, finish, ask):
    model.script = [Reply(hold=(gate := Gate())), "next"]
    run = await client.run("go")
    await gate.reached()
    await run.abort()
    await model.requests[0].closed()
    assert (await finish(client, run)).receipt.model_calls_by_stop == {"interrupted": 1}
    assert (await ask(client, session_id=run.session_id)).text == "next"


async def test_abort_cancels_what_it_can_and_waits_for_the_rest(client, model, finish, ask, held):
    read, commit = held("read", idempotent=True), held("commit", abortable=False)
    tools = [read, commit, held("pay", tier=Tier.ALWAYS_CONFIRM), held("later", exclusive=True)]
    model.script = [batch("read", "commit", "pay", "later"), "next"]
    run = await client.run("go", tools=tools)
    await read.began.wait()
    await commit.began.wait()
    await run.abort()
    for _ in range(3):
        await until(run, "tool_ended")
    with pytest.raises(TurnwireError, match="aborted"):
        await run.steer("too late")
    commit.release.set()
    result = await finish(client, run)
    assert (result.reason, statuses(result.events)) == ("aborted", ["aborted"] * 3 + ["ok"])
    assert read.cancelled and not commit.cancelled
    assert (await ask(client, session_id=run.session_id)).text == "next"
    assert model.requests[1].results[1] == "commit is done"


async def test_a_cancelled_call_that_finishes_keeps_its_result(client, model, finish):
    began = asyncio.Event()

    async def stubborn() -> str:
        began.set()
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return "finished anyway"

    model.script = [batch("stubborn")]
    run = await client.run("go", tools=[stubborn])
    await began.wait()
    await run.abort()
    [result] = results((await finish(client, run)).events)
    assert text_of(result.content) == "finished anyway"


async def test_pause_ends_at_the_steps_edge_and_continue_takes_the_queued_input(client, model, finish, ask, held):
    slow = held()
    model.script = [batch("slow"), "steered", "followed"]
    run = await client.run("go", tools=[slow], interrupt_mode="wait")
    await slow.began.wait()
    await run.pause()
    await run.follow_up("then")
    await run.steer("turn")
    slow.release.set()
    paused = await finish(client, run)
    assert (paused.reason, statuses(paused.events), len(model.requests)) == ("paused", ["ok"], 1)
    assert (await ask(client, None, session_id=run.session_id)).text == "followed"
    assert [request.last_text for request in model.requests[1:]] == ["turn", "then"]


async def test_a_named_agents_run_is_not_continued_by_the_default_agent(serve, model, held):
    client, slow = (await serve('[agents.clerk]\ninstructions = "Never refund twice."')).client, held()
    model.script = [batch("slow"), "done"]
    run = await client.run("go", agent="clerk", tools=[slow])
    await slow.began.wait()
    await run.pause()
    slow.release.set()
    await run.result()
    for options in ({}, {"max_steps": 5}, {"tools": [slow]}):
        with pytest.raises(TurnwireError, match="had the agent 'clerk'; name it again"):
            await client.ask(None, session_id=run.session_id, **options)
    assert (await client.ask(None, session_id=run.session_id, agent="clerk", tools=[slow])).text == "done"


async def test_a_pause_that_finds_the_work_done_completes(client, model, finish):
    model.script = [Reply("done", hold=(gate := Gate()))]
    run = await client.run("go")
    await gate.reached()
    await run.pause()
    gate.open()
    assert (await finish(client, run)).reason == "completed"


async def test_a_continued_run_is_nudged_like_any_other(client, model, ask, held):
    slow = held()
    model.script = [batch("slow"), "", "done"]
    run = await client.run("go", tools=[slow])
    await slow.began.wait()
    await run.pause()
    slow.release.set()
    await run.result()
    assert (await ask(client, None, session_id=run.session_id)).text == "done"


LIMIT = '[[tool_rules]]\nmatch = "pay"\nlimit = { argument = "order", per_call = 9 }'
KEY = '[[tool_rules]]\nmatch = "pay"\nonce_per = ["order"]'


@pytest.mark.parametrize("delegated", [False, True])
@pytest.mark.parametrize(
    ("rule", "options", "is_cut"),
    [
        ("", {"once_per": ["order"]}, False),
        ("", {"reconcile": lambda _: None}, False),
        (LIMIT, {}, False),
        (KEY, {}, False),
        (KEY, {"abortable": True}, True),
        (KEY, {"idempotent": True}, True),
        ("", {}, True),
    ],
    ids=["key", "reconcile", "limit", "rule's key", "abortable", "idempotent", "not risky"],
)
async def test_a_steer_lets_a_risky_call_finish(serve, model, rule, options, is_cut, delegated):
    client = (await serve(rule)).client
    began, witness_began, witness_ended, paid = asyncio.Event(), asyncio.Event(), asyncio.Event(), []

    async def pay(order: int) -> str:
        began.set()
        await witness_ended.wait()
        paid.append(order)
        return "paid"

    async def witness() -> None:
        witness_began.set()
        await asyncio.Future()

    both = Reply(calls=[Call("pay", {"order": 7}), Call("witness")])
    model.script = [*[Call("delegate", {"task": "pay"})] * delegated, both, "Done."]
    run = await client.run("go", tools=[tool(pay, **options), witness], builtin_tools=["delegate"])
    await asyncio.gather(began.wait(), witness_began.wait())
    [caller] = [each async for each in client.list_runs() if bool(each.parent_run_id) == delegated]
    await run.steer("Thanks!")
    await until(await client.attach(caller.run_id), "tool_ended")
    witness_ended.set()
    await run.result()
    assert paid == [7] * (not is_cut)
