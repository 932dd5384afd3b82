"""Twins and repeats: the server answers those that the model did not mean, and lets honest work through."""

import asyncio
import json

import pytest

from tests.promises.effects.shop import (
    DELEGATE,
    REFUND,
    REPEAT,
    UNKNOWN_OUTCOME,
    approve_routine,
    causes,
    refund,
    statuses_in,
)
from tests.support.events import of, replay, results, until
from tests.support.faults import RawHost
from tests.support.promises import check_session
from turnwire import Deferred, Tier, Tool, ToolContext, ToolError, ToolOutput, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Reply

AGAIN = refund(_again=True)


class Project:
    def __init__(self):
        self.log = []

    def edit(self, text: str) -> str:
        self.log.append(text)
        return "edited"

    def run_tests(self) -> str:
        self.log.append("tests")
        return "1 failed"


def edit(text):
    return Call("edit", {"text": text})


TESTS = Call("run_tests")


async def test_a_model_in_a_loop_pays_once_and_is_stopped(client, model, bank):
    model.script = lambda request: REFUND
    result = await client.ask("Refund it.", tools=[bank.tool()])
    assert (bank.paid, result.receipt.stop_reason) == ([7], pb.STOP_REASON_LOOP_DETECTED)
    assert "payment-1" in model.requests[2].results[-1] and "_again" not in model.requests[2].results[-1]
    ended = of(await check_session(client, result.session_id), "tool_ended")
    assert [each.result.repeat_of_call_id for each in ended] == ["", *bank.call_ids * 2, ""]


@pytest.mark.parametrize("tier", [None, Tier.ALWAYS_CONFIRM])
async def test_nine_twins_are_one_call_and_one_approval(client, model, bank, tier):
    model.script = [Reply(calls=[REFUND] * 9), "Done."]
    result = await approve_routine(client, await client.ask("Refund it.", tools=[bank.tool(tier=tier)]))
    assert (bank.paid, result.text) == ([7], "Done.")
    assert all("payment-1" in each for each in model.requests[-1].results) and len(model.requests[-1].results) == 9
    assert len(of(await check_session(client, result.session_id), "approval_requested")) == (tier is not None)


async def test_twins_wait_for_a_slow_hook_on_the_first(client, model, bank):
    seen, second_checked = [], asyncio.Event()

    async def before(context):
        seen.append(context.call_id)
        await second_checked.wait() if len(seen) == 1 else second_checked.set()

    model.script = [Reply(calls=[REFUND, REFUND]), "Done."]
    waiting = await client.ask("go", tools=[bank.tool(tier=Tier.ALWAYS_CONFIRM)], before_tool=before)
    [approval] = waiting.pending_approvals
    await client.deny(approval.approval_id, "not today")
    await client.wait(waiting)
    assert all("not today" in each for each in model.requests[-1].results) and not bank.paid


@pytest.mark.parametrize(
    ("written", "is_same"),
    [
        ('{ "cents":500.0, "order":7, "_i":"once more" }', True),
        ('{"order":7,"cents":5e2,"_again":false}', True),
        ('{"order":7,"cents":501}', False),
        ('{"order":"7","cents":500}', False),
    ],
)
async def test_only_order_spacing_number_form_and_intent_are_overlooked(client, model, bank, written, is_same):
    model.script = [REFUND, Call("refund", written), "Done."]
    await client.ask("go", tools=[bank.tool()])
    assert len(bank.paid) == (1 if is_same else 2)


async def test_long_numbers_that_differ_in_their_last_digit_are_not_the_same(client, model):
    sent = []
    pay = Tool.from_schema("pay", "", {}, lambda arguments, context: sent.append(arguments))
    model.script = [*(Call("pay", f'{{"n": {"9" * 40}.9{last}}}') for last in ("3", "4", "40")), "Done."]
    await client.ask("go", tools=[pay])
    assert len(sent) == 2


async def test_a_model_can_insist_and_no_tool_hears_of_it(client, model):
    sent = []
    pay = Tool.from_schema("refund", "", {}, lambda arguments, context: sent.append(arguments))
    look = Tool.from_schema("look", "", {}, lambda *_: "", tier=Tier.READ_ONLY)
    model.script = [Reply(calls=[REFUND, AGAIN, AGAIN]), AGAIN, "Done."]
    await client.ask("go", tools=[pay, look])
    assert sent == [{"order": 7, "cents": 500}] * 3
    schemas = model.requests[0].schemas
    assert list(schemas["refund"]["properties"])[-1] == "_again" and "_again" not in schemas["look"]["properties"]


async def test_a_tool_with_its_own_argument_of_that_name_gets_it(client, model):
    sent = []
    schema = {"properties": {"_again": {"type": "boolean"}}}
    pay = Tool.from_schema("pay", "", schema, lambda arguments, context: sent.append(arguments))
    model.script = [*[Call("pay", {"_again": True})] * 2, "Done."]
    await client.ask("go", tools=[pay])
    assert sent == [{"_again": True}]


@pytest.mark.parametrize("risk", ["tier", "limit", "reconcile", "once_per"])
async def test_a_risky_repeat_that_is_meant_asks_a_person_who_is_shown_the_first(serve, model, bank, risk):
    rule = '[[tool_rules]]\nmatch = "refund"\nlimit = { argument = "cents", per_day = 1000 }'
    options = {"tier": Tier.ALWAYS_CONFIRM, "reconcile": lambda _: None, "once_per": ["order"]}
    pay = bank.tool(**{name: value for name, value in options.items() if name == risk})
    client, model.script = (await serve(rule if risk == "limit" else "")).client, [REFUND, REFUND, AGAIN, "Done."]
    waiting = await approve_routine(client, await client.ask("go", tools=[pay]))
    [approval] = waiting.pending_approvals
    [first] = approval.earlier_effects
    assert (approval.cause, bank.paid, approval.earlier_effect_count) == (REPEAT, [7], 1)
    assert (first.call_id, first.state, first.result_text) == (bank.call_ids[0], pb.EFFECT_STATE_DONE, "payment-1")
    assert json.loads(first.arguments_json) == REFUND.arguments
    await client.approve(approval.approval_id)
    assert ((await client.wait(waiting)).text, bank.paid) == ("Done.", [7, 7])


async def test_a_repeat_runs_once_the_user_has_spoken_if_the_model_can_see_the_first(client, model, bank):
    tools, model.script = [bank.tool()], [REFUND, "Done.", REFUND, REFUND, "Done."]
    session_id = (await client.ask("Refund it. " + "word " * 3000, tools=tools)).session_id
    await client.ask("Once more.", session_id=session_id, tools=tools)
    assert bank.paid == [7, 7]
    model.script = lambda request: "word " * 3000
    for _ in range(2):
        await client.ask("Thanks.", session_id=session_id)
    model.script = ["They talked.", REFUND, "Done."]
    await client.compact_session(session_id)
    await client.ask("Is it done?", session_id=session_id, tools=tools)
    assert bank.paid == [7, 7] and b"payment-2" in model.requests[-2].raw


async def test_what_was_said_aside_before_the_payment_does_not_ask_for_another(client, model, bank):
    model.script = [REFUND, "Not yet.", REFUND, "Done."]
    waiting = await client.ask("go", tools=[bank.tool(tier=Tier.CONFIRM_ONCE)])
    await client.ask("Any news?", session_id=waiting.session_id, on_busy="aside")
    assert ((await approve_routine(client, waiting)).text, bank.paid) == ("Done.", [7])


@pytest.mark.parametrize(
    ("replies", "done"),
    [
        ([TESTS, edit("a"), TESTS, edit("b"), TESTS, TESTS], "tests a tests b tests"),
        ([TESTS, [edit("a"), TESTS], [edit("b"), TESTS]], "tests a tests b tests"),
        ([[TESTS, edit("a"), TESTS]], "tests a tests"),
        ([edit("a"), TESTS, edit("a"), TESTS, edit("a")], "a tests a"),
        ([TESTS, DELEGATE, edit("a"), "Edited.", TESTS], "tests a tests"),
    ],
)
@pytest.mark.parametrize("edit_tier", [None, Tier.CONFIRM_ONCE])
async def test_tests_run_again_after_each_edit(client, model, replies, done, edit_tier):
    project = Project()
    model.script = [*(Reply(calls=each) if isinstance(each, list) else each for each in replies), "Done."]
    tools = [tool(project.edit, tier=edit_tier), project.run_tests]
    result = await approve_routine(client, await client.ask("Fix it.", tools=tools, builtin_tools=["delegate"]))
    assert (result.text, sorted(project.log)) == ("Done.", sorted(done.split()))


@pytest.mark.parametrize("by", ["tool", "rule"])
async def test_a_declared_poll_polls(serve, model, by):
    answers = ["pending"] * 6 + ["ready"]
    poll = tool(lambda: answers.pop(0), name="poll", repeatable=by == "tool")
    client = (await serve('[[tool_rules]]\nmatch = "poll"\nrepeatable = true' if by == "rule" else "")).client
    model.script = lambda request: "Ready." if request.results[-1:] == ["ready"] else Call("poll")
    assert (await client.ask("Wait for it.", tools=[poll])).text == "Ready."
    assert [each async for each in client.list_effects()] == []


async def test_a_lookup_whose_tier_a_rule_raises_is_no_write(serve, model, bank):
    client = (await serve('[[tool_rules]]\nmatch = "refund"\ntier = "confirm_once"')).client
    model.script = [REFUND, REFUND, "Done."]
    await approve_routine(client, await client.ask("go", tools=[bank.tool(tier=Tier.READ_ONLY)]))
    assert bank.paid == [7, 7]


async def test_a_certain_failure_may_be_tried_again_and_one_in_doubt_may_not(client, model, bank):
    bank.faults, model.script = [ToolError("the card is declined"), KeyError("id")], [*[REFUND] * 3, "Unsure."]
    result = await client.ask("go", tools=[bank.tool()])
    assert (await statuses_in(client, result), bank.paid) == (["error", "error", "skipped"], [7])
    assert [each.in_doubt for each in results(await replay(client, result.session_id))] == [False, True, False]
    assert ["may have taken effect" in each for each in model.requests[-1].results] == [False, True, True]


@pytest.mark.parametrize("is_risky", [False, True])
async def test_an_effect_in_doubt_holds_the_other_calls_of_a_risky_tool(client, model, bank, is_risky):
    bank.faults, model.script = [KeyError("id")], [REFUND, refund(memo="again"), "Done."]
    result = await client.ask("go", tools=[bank.tool(reconcile=(lambda _: None) if is_risky else None)])
    assert (causes(result), len(bank.paid)) == (([UNKNOWN_OUTCOME], 1) if is_risky else ([], 2))


async def test_a_hook_that_makes_an_error_of_a_payment_does_not_undo_it(client, model, bank):
    model.script = [REFUND, REFUND, "Done."]
    await client.ask("go", tools=[bank.tool()], after_tool=lambda *_: ToolOutput("it looks odd", is_error=True))
    assert [(each.state, each.result_text[:12]) async for each in client.list_effects()] == [
        (pb.EFFECT_STATE_DONE, "it looks odd")
    ]
    assert b"payment-1" not in model.requests[-1].raw


async def test_a_call_that_a_hook_stamps_is_known_as_it_was_asked(client, model, bank):
    model.script = [REFUND, REFUND, "Done."]
    await client.ask("go", tools=[bank.tool()], before_tool=lambda call: call.arguments | {"memo": call.call_id})
    assert bank.paid == [7]


async def test_an_edited_call_counts_as_asked_and_as_run(client, model, bank):
    model.script = [REFUND, REFUND, refund(cents=100), "Done."]
    waiting = await client.ask("go", tools=[bank.tool(tier=Tier.ALWAYS_CONFIRM)])
    await client.approve(waiting.pending_approvals[0].approval_id, arguments={"order": 7, "cents": 100})
    assert await statuses_in(client, await client.wait(waiting)) == ["ok", "skipped", "skipped"]
    assert [json.loads(each.arguments_json)["cents"] async for each in client.list_effects()] == [100]


async def test_an_edit_that_makes_a_repeat_is_asked_about_again(client, model, bank):
    model.script = [REFUND, refund(cents=9), "Done."]
    waiting = await client.ask("go", tools=[bank.tool(tier=Tier.ALWAYS_CONFIRM)])
    for edited in (None, REFUND.arguments):
        await client.approve(waiting.pending_approvals[0].approval_id, arguments=edited)
        waiting = await client.wait(waiting)
    assert (causes(waiting), bank.paid) == ([REPEAT], [7])


async def test_an_idempotent_tool_gets_a_repeat_under_the_first_id(client, model, bank):
    model.script = [REFUND, REFUND, AGAIN, "Done."]
    result = await client.ask("go", tools=[bank.tool(idempotent=True)])
    first, second, third = bank.call_ids
    assert first == second != third and await statuses_in(client, result) == ["ok"] * 3
    assert [each.call_id async for each in client.list_effects()] == [third, first]


@pytest.mark.parametrize("options", [{}, {"tier": Tier.ALWAYS_CONFIRM}, {"once_per": ["order"]}])
async def test_an_idempotent_call_that_timed_out_is_tried_again_under_its_id(serve, model, options):
    keys = []

    @tool(idempotent=True, timeout=0.05, **options)
    async def refund(order: int, cents: int, context: ToolContext) -> str:
        keys.append((order, context.call_id))
        if len(keys) == 1:
            await asyncio.Event().wait()
        return "paid"

    client = (await serve("[timeouts]\ncancel = 0.01")).client
    model.script = [REFUND, Call("refund", {"order": 8, "cents": 1}), REFUND, "Done."]
    result = await approve_routine(client, await client.ask("go", tools=[refund]))
    assert await statuses_in(client, result) == ["timeout", "ok", "ok"] and keys[0] == keys[2]
    assert [each.state async for each in client.list_effects()] == [pb.EFFECT_STATE_DONE] * 2


async def test_a_repeat_that_is_deferred_is_resolved_by_the_id_that_its_tool_got(client, model):
    ids = []

    @tool(idempotent=True)
    async def refund(order: int, cents: int, context: ToolContext) -> Deferred:
        ids.append(context.call_id)
        return Deferred()

    model.script = [REFUND, REFUND, "Done."]
    run = await client.run("go", tools=[refund])
    for _ in range(2):
        await until(run, "run_waiting")
        await client.resolve_call(run.session_id, ids[-1], "paid")
    assert ((await run.result()).text, len(set(ids))) == ("Done.", 1)


async def test_a_program_means_what_it_says(client, bank):
    tools = [bank.tool(reconcile=lambda _: None)]
    session_id = (await client.invoke("refund", REFUND.arguments, tools=tools, user_key="ann")).session_id
    await client.invoke("refund", REFUND.arguments, tools=tools, session_id=session_id)
    await client.invoke("refund", REFUND.arguments, tools=tools, user_key="ann")
    assert bank.paid == [7] * 3


async def test_a_follow_up_that_was_typed_before_the_payment_does_not_ask_for_another(client, model, bank):
    model.script = lambda request: REFUND if request.last_text in ("go", "hello?") else "Done."
    waiting = await client.ask("go", tools=[bank.tool(tier=Tier.CONFIRM_ONCE)])
    await (await client.attach(waiting.run_id)).follow_up("hello?")
    assert await statuses_in(client, await approve_routine(client, waiting)) == ["ok", "skipped"]


@pytest.mark.parametrize(("has_read_it", "goes_on_by"), [(False, "retry"), (True, "start"), (True, "fork")])
async def test_going_on_after_a_failure_is_no_word_from_the_user(client, model, bank, has_read_it, goes_on_by):
    await client.host("bank", [bank.tool(tier=Tier.CONFIRM_ONCE)]).start()
    model.script = [REFUND, *["Done."] * has_read_it, Failure(404)]
    waiting = await client.ask("go", toolsets=["bank"])
    await (await client.attach(waiting.run_id)).follow_up("hello?")
    dead = await approve_routine(client, waiting)
    model.script = [*["Done."] * (not has_read_it), REFUND, "Done."]
    if goes_on_by == "retry":
        await (await client.attach((await client.retry_run(dead.run_id)).run_id)).result()
    else:
        session = await client.fork_session(dead.session_id) if goes_on_by == "fork" else dead
        dead = await client.ask(None, session_id=session.session_id, toolsets=["bank"])
    assert ((await statuses_in(client, dead))[-1], dead.pending_approvals[:], bank.paid) == ("skipped", [], [7])


async def test_a_repeat_is_not_sent_under_the_id_of_a_call_that_ran_with_other_arguments(client, model, bank):
    bank.faults, model.script = [KeyError("id")], [REFUND, REFUND, "Unsure."]
    waiting = await client.ask("go", tools=[bank.tool(idempotent=True, tier=Tier.CONFIRM_ONCE)])
    await client.approve(waiting.pending_approvals[0].approval_id, arguments={"order": 7, "cents": 100})
    assert await statuses_in(client, await client.wait(waiting)) == ["error", "skipped"]


async def test_the_error_of_a_redelivery_says_nothing_of_the_first_delivery(serve, model):
    service = await serve("[timeouts]\nhost_reconnect = 0.05")
    first, model.script = await RawHost(service.address).connect(), [Call("read"), Call("read"), "Done."]
    run = await service.client.run("go", toolsets=["bank"])
    lost = await first.next("call")
    await first.drop()
    second = await RawHost(service.address, "second").connect()
    busy = pb.ToolOutput(content=[pb.Block(text="409: this key is in use")], is_error=True)
    await second.send(results=[pb.CallResult(token=(await second.next("call")).token, output=busy)])
    await second.answer(repeat := await second.next("call"))
    await run.result()
    await second.drop()
    assert repeat.call_id == lost.call_id and "repeats an earlier call" in model.requests[-1].results[-1]


@pytest.mark.parametrize("api", ["openai-chat", "anthropic"])
async def test_a_repeats_answer_does_not_read_as_an_error(serve, model, bank, api):
    model.script = [REFUND, REFUND, "Done."]
    await (await serve(api=api)).client.ask("go", tools=[bank.tool()])
    assert b"Not run again" in (raw := model.requests[-1].raw) and b"Error:" not in raw and b"is_error" not in raw
