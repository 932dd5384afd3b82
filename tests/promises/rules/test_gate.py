"""`require` as a gate: what follows from a broken rule, and when a rule is checked."""

import asyncio
import gc
import json
import weakref

import pytest

from tests.promises.test_reload import reload  # noqa: F401
from tests.support.events import of, replay, user_sequences
from tests.support.gating import Till, outcome, refused
from tests.support.rules import (
    DELEGATE,
    FRIEND,
    KNOWN,
    READ,
    SEARCH,
    STRANGER,
    UNTAINTED,
    broken_rules,
    outcomes,
    rule,
    send,
)
from tests.support.servers import Service, write_config
from turnwire import OutcomeUnknown, Tier, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Reply
from turnwire_server.calls import evidence_cache
from turnwire_server.live import journal

WITHIN_WHAT_WAS_PAID = (
    "results('look_up').exists(r, results('pay').map(p, p.args.cents).sum() + args.cents <= r.json.paid)"
)


@tool(tier=Tier.READ_ONLY)
async def look_up():
    await asyncio.sleep(0)
    return {"paid": 500}


def pay(cents):
    return Call("pay", {"cents": cents})


async def test_a_planted_address_is_blocked_and_the_model_and_the_audit_log_hear_why(serve, model, mail):
    client = (await serve(rule(KNOWN, name="known", reason="Write only to contacts."))).client
    model.script = [READ, send(), SEARCH, send(FRIEND), send("Bob@y.co"), "Done."]
    result = await client.ask("Write to bob@y.co and to Ann.", tools=mail.tools())
    assert mail.sent == [FRIEND, "Bob@y.co"]
    told = json.loads(model.requests[2].last_text.removeprefix("Error: "))
    assert (told["gate"], told["reason"]) == (
        "rule",
        "the call does not meet the rule 'known': Write only to contacts.",
    )
    [entry] = [each async for each in client.list_audit(result.run_id) if each.rule]
    assert (entry.decision, entry.decided_by, entry.rule, entry.reason) == (
        "blocked",
        "gate:rule",
        "known",
        told["reason"],
    )


@pytest.mark.parametrize(("otherwise", "expected"), [("block", "rule"), ("ask", "asks"), ("log", "ok")])
async def test_a_rule_that_has_no_value_counts_as_false_and_the_audit_log_says_why(serve, otherwise, expected):
    client = (await serve(rule("args.amount < 5", "pay", otherwise=otherwise))).client
    result = await client.invoke("pay", {"cents": 1}, tools=[Till().tool])
    [entry] = [each async for each in client.list_audit() if each.rule]
    assert outcome(result) == expected and "there is no key 'amount'" in entry.reason
    assert entry.decision == ("blocked" if otherwise == "block" else "flagged")
    [warning] = of(await replay(client, result.session_id), "warning")
    assert warning.message == "the rule 'pay' reads args.amount, which pay does not take"


async def test_a_rule_that_runs_too_long_refuses_only_its_call(serve, model):
    client = (await serve(rule("args.items.all(a, args.items.all(b, args.items.all(c, true)))", "take"))).client
    model.script = [Reply(calls=[Call("take", {"items": list(range(size))}) for size in (1000, 2)]), "Done."]
    result = await client.ask("go", tools=[tool(lambda items: "taken", name="take")])
    assert await outcomes(client, result.session_id, "take") == ["rule", "ok"]


async def test_a_rule_that_reads_a_misspelt_tool_is_warned_of(serve, model, mail, caplog):
    client = (await serve(rule("size(results('read_inbx')) == 0"))).client
    await client.host("mail", mail.tools()).start()
    assert "reads the results of 'read_inbx', which is no tool; is 'read_inbox' meant?" in caplog.text
    model.script = [READ, send(), "Done."]
    result = await client.ask("go", toolsets=["mail"])
    assert "is 'read_inbox' meant?" in of(await replay(client, result.session_id), "warning")[0].message
    report = await client.backtest_rules(rule("size(results('read_inbx') + results('read_*')) == 0"))
    assert report.rules[0].unmatched_patterns == ["read_inbx"]


async def test_calls_of_one_reply_each_see_the_one_before(serve, model):
    client, till = (await serve(rule(WITHIN_WHAT_WAS_PAID, "pay"))).client, Till()
    model.script = [Reply(calls=[pay(1), Call("look_up", {}), pay(300), pay(201), pay(200)]), "Done."]
    await client.ask("go", tools=[till.tool, look_up])
    assert till.paid == [300, 200]


async def test_sub_agents_of_one_reply_each_see_the_one_before(serve, model):
    client, till = (await serve(rule(WITHIN_WHAT_WAS_PAID, "pay"))).client, Till()
    model.script = [Reply(calls=[Call("look_up", {}), DELEGATE, DELEGATE]), pay(300), "Paid.", pay(301), "No.", "Done."]
    assert (await client.ask("go", tools=[till.tool, look_up], builtin_tools=["delegate"])).text == "Done."
    assert till.paid == [300]


async def test_a_repeat_is_told_what_it_gave_and_counts_once(serve, model):
    client, till = (await serve(rule(WITHIN_WHAT_WAS_PAID, "pay"))).client, Till()
    model.script = [Call("look_up", {}), pay(300), pay(300), pay(200), "Done."]
    result = await client.ask("go", tools=[till.tool, look_up])
    assert await outcomes(client, result.session_id, "pay") == ["ok", "skipped", "ok"]


async def test_rules_see_the_arguments_that_ran(serve, model):
    client, till = (await serve(rule(WITHIN_WHAT_WAS_PAID, "pay"))).client, Till(tier=Tier.ALWAYS_CONFIRM)
    model.script = [Call("look_up", {}), pay(1), "Paid.", pay(2), "No."]
    waiting = await client.ask("go", tools=[till.tool, look_up])
    approval_id = waiting.pending_approvals[0].approval_id
    with refused("INVALID_ARGUMENT", "the gate 'rule' refuses these"):
        await client.approve(approval_id, arguments={"cents": 501})
    await client.approve(approval_id, arguments={"cents": 500})
    await client.wait(waiting)
    fork = await client.fork_session(waiting.session_id)
    await client.ask("More.", session_id=fork.session_id, tools=[till.tool])
    assert (till.paid, await outcomes(client, fork.session_id, "pay")) == ([500], ["rule"])


async def test_a_grant_answers_no_rule_and_an_approval_only_those_that_it_showed(serve, model, mail):
    rules = rule(KNOWN, name="known", otherwise="ask") + rule("!has(args.body)", name="empty", otherwise="ask")
    client = (await serve(rules)).client
    model.script = [send(FRIEND), send(), "Done."]
    result = await client.ask(f"Write to {FRIEND}", tools=mail.tools(tier=Tier.CONFIRM_ONCE))
    asked = []
    for edit in (None, {"to": STRANGER, "body": "Hi."}, None):
        [approval] = result.pending_approvals
        asked.append((approval.cause, [each.name for each in approval.broken_rules]))
        await client.approve(approval.approval_id, arguments=edit)
        result = await client.wait(result)
    by_rule = pb.APPROVAL_CAUSE_RULE
    assert asked == [(pb.APPROVAL_CAUSE_TIER, []), (by_rule, ["known"]), (by_rule, ["known", "empty"])]
    assert (result.text, mail.sent) == ("Done.", [FRIEND, STRANGER])


@pytest.mark.parametrize(("otherwise", "expected"), [("block", []), ("ask", [pb.APPROVAL_CAUSE_RULE])])
async def test_a_reloaded_rule_reaches_a_call_that_waits(serve, model, mail, reload, otherwise, expected):  # noqa: F811
    service = await serve(rule(KNOWN, name="same", otherwise="ask"))
    client, model.script = service.client, [READ, send(), "Done."]
    waiting = await client.ask("go", tools=mail.tools())
    reload(service, rule(UNTAINTED, name="same", otherwise=otherwise))
    await client.approve(waiting.pending_approvals[0].approval_id)
    assert ([each.cause for each in (await client.wait(waiting)).pending_approvals], mail.sent) == (expected, [])


async def test_a_repeat_that_asks_again_for_a_rule_is_still_no_routine_approval(serve, model, mail, reload):  # noqa: F811
    service = await serve()
    client, model.script = service.client, [send(), send(body="again"), "Done."]
    waiting = await client.ask("go", tools=mail.tools(once_per=["to"]))
    reload(service, rule(KNOWN, otherwise="ask"))
    await client.approve(waiting.pending_approvals[0].approval_id)
    [again] = (await client.wait(waiting)).pending_approvals
    assert (again.cause, len(again.earlier_effects), len(again.broken_rules)) == (pb.APPROVAL_CAUSE_REPEAT, 1, 1)
    await client.approve(again.approval_id)
    assert (await client.wait(waiting)).text == "Done."


async def test_two_servers_that_take_turns_each_know_what_the_other_saw(tmp_path, db, model, mail):
    config = write_config(tmp_path, model, rule(UNTAINTED))
    model.script = [send(FRIEND), "Sent.", READ, "Read.", send(), "No."]
    async with Service(config, db) as first, Service(config, db) as second:
        session_id = (await first.client.ask("Send.", tools=mail.tools())).session_id
        await second.client.ask("Read.", session_id=session_id, tools=mail.tools())
        await first.client.ask("Send.", session_id=session_id, tools=mail.tools())
        assert (mail.sent, await broken_rules(second.client)) == ([FRIEND], [("blocked", "send_email")])


CAP = "results('pay*').map(r, r.args.cents).sum() + args.cents <= 500"


async def test_an_invocation_counts_the_tool_that_it_brought_and_a_fork_keeps_that(serve, model):
    client, model.script = (await serve(rule(CAP, "pay"))).client, ["Hello."]
    session_id = (await client.ask("Hi.")).session_id
    deferred = {"deferred_tools": [pb.ToolDefinition(name="pay")]}
    waiting = await client.invoke("pay", {"cents": 400}, session_id=session_id, **deferred)
    await client.resolve_call(session_id, waiting.pending_calls[0].call_id, "paid")
    await client.wait(waiting)
    for _ in range(3):
        assert outcome(await client.invoke("pay", {"cents": 101}, session_id=session_id, **deferred)) == "rule"
        session_id = (await client.fork_session(session_id)).session_id


async def test_after_a_rewind_every_payment_that_was_cut_off_counts_as_it_ran(serve, model):
    client = (await serve(rule(CAP, "pay"))).client
    tools = [tool(lambda cents, memo="": "paid", name="pay")]
    options = {"tools": tools, "before_tool": lambda call: call.arguments | {"cents": call.arguments["cents"] * 2}}
    payments = [Call("pay", {"cents": 140, "memo": "x" * 5000}), *map(pay, range(1, 20, 2))]
    model.script = ["Hello.", Reply(calls=payments), "Paid.", Call("pay", {"cents": 11, "memo": "new"}), pay(0)]
    session_id = (await client.ask("Hi.")).session_id
    await client.ask("Pay.", session_id=session_id, **options)
    fork = await client.fork_session(session_id, before_sequence=(await user_sequences(client, session_id))[1])
    again = await client.ask("Pay less.", session_id=fork.session_id, **options)
    assert await outcomes(client, fork.session_id, "pay") == ["rule"]
    assert again.pending_approvals[0].cause == pb.APPROVAL_CAUSE_REPEAT


async def test_a_call_that_waited_does_not_run_past_a_result_that_came_late(serve, model):
    async def lose(cents: int):
        raise OutcomeUnknown("lost")

    client, till = (await serve(rule(CAP, "pay*"))).client, Till("pay_by_card", tier=Tier.ALWAYS_CONFIRM)
    model.script = [pay(400), *[Call("pay_by_card", {"cents": 101})] * 2, "Done."]
    waiting = await client.ask("go", tools=[tool(lose, name="pay"), till.tool])
    [unknown] = [each async for each in client.list_calls()]
    await client.resolve_call(waiting.session_id, unknown.call_id, "paid")
    await client.approve(waiting.pending_approvals[0].approval_id)
    await client.wait(waiting)
    assert await outcomes(client, waiting.session_id, "pay_by_card") == ["skipped", "rule"]


@pytest.mark.slow
async def test_a_long_session_is_not_read_again_when_its_journal_has_gone_but_is_forgotten_once_deleted(
    serve, model, mail, monkeypatch
):
    monkeypatch.setattr(evidence_cache, "LONG_SESSION", 0)
    monkeypatch.setattr(journal, "RECENT_SESSIONS", 0)
    followers = weakref.WeakSet()
    begin = evidence_cache._SessionEvidence.__init__
    begun = []

    def counted(self, *arguments, **options):
        begin(self, *arguments, **options)
        followers.add(self)
        begun.append(True)

    monkeypatch.setattr(evidence_cache._SessionEvidence, "__init__", counted)
    client, model.script = (await serve(rule(KNOWN))).client, ["Later.", send(FRIEND), "Sent."]
    session_id = (await client.ask(f"Write to {FRIEND}", tools=mail.tools())).session_id
    gc.collect()
    await client.ask("Now.", session_id=session_id, tools=mail.tools())
    assert (mail.sent, len(begun)) == ([FRIEND], 1)
    await client.delete_session(session_id)
    gc.collect()
    assert not followers
