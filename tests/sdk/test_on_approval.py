"""`on_approval`, on both clients."""

import asyncio
import queue
import sys
from decimal import Decimal

import pytest

from tests.support.events import until
from turnwire import Tier, TurnwireError, tool
from turnwire.testing import Call, Reply


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    @tool(tier=Tier.ALWAYS_CONFIRM, once_per=["order"])
    def refund(order: int, usd: Decimal = Decimal(1)) -> str:
        paid.append(order)
        return "paid"

    return refund


def refunds(*orders):
    return Reply(calls=[Call("refund", {"order": order}) for order in orders])


class Terminal:
    """A person who is asked in a thread, and answers when the test says."""

    def __init__(self):
        self.questions, self.answers = queue.SimpleQueue(), queue.SimpleQueue()

    def __call__(self, approval):
        self.questions.put(approval)
        return self.answers.get(timeout=30)

    async def question(self):
        return await asyncio.to_thread(self.questions.get, timeout=30)


async def test_ask_approves_denies_and_leaves_to_a_person_and_wait_keeps_the_function(sdk, model, refund, paid):
    asked = []

    async def decide(approval):
        asked.append(approval)
        return {1: True, 2: False, 3: None, 4: True}[approval.arguments["order"]] if approval.cause == "tier" else None

    model.script = [refunds(1, 2), refunds(3), refunds(4), "Done."]
    result = await sdk.ask("Go", tools=[refund], on_approval=decide)
    assert (result.stop_reason, paid) == (None, [1])
    with pytest.raises(TurnwireError, match="waits for approval of refund") as waiting:
        result.raise_for_failure()
    assert waiting.value.reason == "WAITING"
    [left] = (await sdk.wait(result)).pending_approvals
    await sdk.approve(left.approval_id)
    result = await sdk.wait(result)
    result.raise_for_failure()
    assert (result.stop_reason, paid) == ("completed", [1, 3, 4])
    assert [each.arguments["order"] for each in asked] == [1, 2, 3, 4]

    usd = Decimal("90071992547409.93")
    assert (await sdk.invoke("refund", {"order": 1, "usd": usd}, tools=[refund], on_approval=decide)).pending_approvals
    repeat = asked[-1]
    assert (repeat.cause, repeat.arguments["usd"], repeat.tier) == ("repeat", usd, Tier.ALWAYS_CONFIRM)
    assert [each.call_id for each in repeat.earlier_effects] == [asked[0].call_id]


async def test_a_sub_agents_call_is_asked_once_on_its_parent_and_again_under_a_new_id(sdk, model):
    asked, previews = [], iter(["$5", "$6", "$6"])

    @tool(tier=Tier.ALWAYS_CONFIRM, preview=lambda: next(previews))
    def pay() -> str:
        return "paid"

    model.script = [Call("delegate", {"task": "Pay"}), Call("pay", {}), "Paid.", "Done."]
    options = {"tools": [pay], "builtin_tools": ["delegate"]}
    run = await sdk.run("Go", on_approval=lambda approval: asked.append(approval) or True, **options)
    assert (await run.result()).receipt.tools_by_name["pay"].ok == 1
    assert [(each.cause, each.preview, each.run_id) for each in asked] == [
        ("tier", "$5", run.run_id),
        ("preview_changed", "$6", run.run_id),
    ]
    with pytest.raises(TurnwireError, match=f"attach to {run.run_id}"):
        await sdk.attach(asked[0].child_run_id, on_approval=asked.append)


async def test_attach_asks_only_what_waits_and_an_aside_or_a_fork_asks_nothing(sdk, server, model, refund, paid):
    model.script = [refunds(1), refunds(2), "Not yet.", "Hello.", "Done."]
    first = await sdk.run("Go", tools=[refund])
    await first.approve((await until(first, "approval_requested")).approval_id)
    await until(first, "approval_requested")
    await until(first, "run_suspended")
    strangers, terminal, late = [], Terminal(), Terminal()
    aside = await sdk.run("Any news?", session_id=first.session_id, on_busy="aside", on_approval=strangers.append)
    assert "".join([text async for text in aside.text()]) == "Not yet."
    question = await anext(sdk.list_messages(first.session_id))
    fork = await sdk.fork_session(first.session_id, before_sequence=question.sequence)
    await (await sdk.run("Hi", session_id=fork.session_id, on_approval=strangers.append)).result()

    replayed = await sdk.attach(first.run_id, on_approval=terminal)
    approval = await terminal.question()
    assert (approval.arguments, approval.said_since) == ({"order": 2}, ["Any news?"])
    await sdk.attach(first.run_id, after_sequence=first.cursor, on_approval=late)
    assert await late.question() == approval
    late.answers.put(None)

    await server.restart()
    terminal.answers.put(True)
    assert (await replayed.result()).text == "Done."
    assert (paid, strangers) == ([1, 2], [])
    assert terminal.questions.empty() and late.questions.empty()


async def test_a_blocked_function_holds_up_no_other_run_and_may_lose_the_race(sdk, model, refund, paid):
    model.script = lambda request: "Done." if request.step else refunds(int(request.last_text))
    terminal = Terminal()
    asking = asyncio.create_task(sdk.ask("1", tools=[refund], session_key="chat", on_approval=terminal))
    approval = await terminal.question()
    assert (await sdk.ask("2", tools=[refund], on_approval=lambda _: True)).stop_reason == "completed"
    question = await anext(sdk.list_messages(approval.session_id))
    await sdk.fork_session(approval.session_id, before_sequence=question.sequence, take_session_key=True)
    terminal.answers.put(True)
    assert ((await asking).stop_reason, paid) == ("aborted", [2])


async def test_a_function_that_fails_decides_nothing_and_its_waiters_hear(sdk, model, refund, paid):
    model.script = lambda request: "Done." if request.step else refunds(1)
    with pytest.raises(TypeError, match="takes a function"):
        await sdk.run("Go", tools=[refund], on_approval=True)
    with pytest.raises(TypeError, match="True, False or None, not 'no'"):
        await sdk.ask("Go", tools=[refund], on_approval=lambda _: "no")
    with pytest.raises(RuntimeError, match="SystemExit"):
        await sdk.ask("Go", tools=[refund], on_approval=lambda _: sys.exit())
    run = await sdk.run("Go", tools=[refund], on_approval=lambda approval: approval.arguments["cents"])
    with pytest.raises(KeyError, match="cents"):
        await anext(run.text())
    with pytest.raises(KeyError, match=f"of run {run.run_id}"):
        await run.result()
    assert len([each async for each in sdk.list_approvals()]) == 3 and not paid

    await (await sdk.attach(run.run_id, on_approval=lambda _: True)).result()
    assert paid == [1]
