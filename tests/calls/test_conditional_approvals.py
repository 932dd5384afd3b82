"""Approvals that have a cause, a condition, changed arguments and an approver's name."""

import sys
from hashlib import sha256
from types import SimpleNamespace

import pytest

from tests.support.events import of, replay
from tests.support.gating import Till, outcome, pays, principal, refused
from tests.support.promises import check_session
from turnwire import Deny, NeedsApproval, Tier
from turnwire import v1 as pb
from turnwire.testing import Call

RULE = '[[tool_rules]]\nmatch = "pay"\nlimit = {{ argument = "cents", {} }}\n'


def over_50(context):
    return NeedsApproval("that is a lot") if context.arguments["cents"] > 50 else None


@pytest.mark.parametrize(
    ("config", "tool_options", "options", "cause"),
    [
        (RULE.format("ask_above = 50"), {}, {}, pb.APPROVAL_CAUSE_RULE),
        ("", {"needs_approval": lambda cents: cents > 50}, {}, pb.APPROVAL_CAUSE_HOOK),
        ("", {}, {"before_tool": over_50}, pb.APPROVAL_CAUSE_HOOK),
        ('plugins = ["a_plugin"]', {}, {}, pb.APPROVAL_CAUSE_HOOK),
    ],
)
async def test_approval_on_a_condition(serve, monkeypatch, config, tool_options, options, cause):
    plugin = SimpleNamespace(before_tool=lambda call: NeedsApproval("a lot") if "51" in call.arguments_json else None)
    monkeypatch.setitem(sys.modules, "a_plugin", plugin)
    service, till = await serve(config), Till(**tool_options)
    options = {"tools": [till.tool], "user_key": "u", "metadata": {"ticket": "31"}, **options}
    assert outcome(await service.client.invoke("pay", {"cents": 50}, **options)) == "ok"
    waiting = await service.client.invoke("pay", {"cents": 51}, **options)
    [approval] = waiting.pending_approvals
    assert (approval.cause, approval.user_key, dict(approval.metadata)) == (cause, "u", {"ticket": "31"})
    await service.restart()
    await service.client.approve(approval.approval_id)
    assert (outcome(await service.client.wait(waiting)), till.paid) == ("ok", [50, 51])


async def test_a_grant_for_the_session_does_not_cover_an_amount_that_a_rule_asks_about(serve, model):
    client, till = (await serve(RULE.format("ask_above = 50"))).client, Till(tier=Tier.CONFIRM_ONCE)
    model.script = pays(5, 60, 70)
    causes = [each.cause for each in (await client.ask("go", tools=[till.tool])).pending_approvals]
    assert causes == [pb.APPROVAL_CAUSE_TIER, pb.APPROVAL_CAUSE_RULE, pb.APPROVAL_CAUSE_RULE]


@pytest.mark.parametrize("delegated", [False, True])
async def test_changed_arguments_are_what_runs_and_the_model_is_told(client, model, delegated):
    till = Till(needs_approval=True)
    model.script = [*[Call("delegate", {"task": "pay"})] * delegated, Call("pay", {"cents": 90}), "Paid.", "Done."]
    waiting = await client.ask("go", tools=[till.tool], builtin_tools=["delegate"])
    [approval] = waiting.pending_approvals
    await client.approve(approval.approval_id, "half", arguments={"cents": 45}, approver="desk-4")
    assert not (await client.wait(waiting)).pending_approvals
    assert till.paid == [45] and 'to {"cents":45}' in model.requests[1 + delegated].last_text
    [decided] = of(await check_session(client, waiting.session_id), "approval_decided")
    assert (decided.approver, decided.principal, decided.arguments_json) == ("desk-4", "local", '{"cents":45}')
    [entry] = [each async for each in client.list_audit() if each.approver]
    assert (entry.decision, entry.arguments_sha256) == ("edited", sha256(b'{"cents":45}').hexdigest())


async def test_arguments_that_would_not_run_as_given_leave_the_approval_pending(serve):
    def hook(context):
        return {13: Deny("unlucky"), 14: {"cents": 15}}.get(context.arguments["cents"])

    client = (await serve(RULE.format("per_call = 100, per_day = 80"))).client
    till = Till(tier=Tier.ALWAYS_CONFIRM)
    waiting = await client.invoke("pay", {"cents": 70}, tools=[till.tool], before_tool=hook)
    [approval] = waiting.pending_approvals
    before = await replay(client, waiting.session_id)
    for arguments, words in [
        ({"cents": "many"}, "Invalid arguments"),
        ([1], "JSON object"),
        ({"cents": 101}, "over the limit of 100"),
        ({"cents": 90}, "daily limit of 80"),
        ({"cents": 13}, "unlucky"),
        ({"cents": 14}, "a hook would change them"),
    ]:
        with refused("INVALID_ARGUMENT", words):
            await client.approve(approval.approval_id, arguments=arguments)
    assert await replay(client, waiting.session_id) == before
    await client.approve(approval.approval_id, arguments={"cents": 80})
    assert (outcome(await client.wait(waiting)), till.paid) == ("ok", [80])


async def test_changing_arguments_needs_a_scope_of_its_own(serve):
    client = (await serve(principal("desk", scopes=["run", "host", "approve"]), token="desk")).client
    [approval] = (await client.invoke("pay", tools=[Till(tier=Tier.ALWAYS_CONFIRM).tool])).pending_approvals
    with refused("PERMISSION_DENIED", "'edit'"):
        await client.approve(approval.approval_id, arguments={"cents": 1})


@pytest.mark.parametrize("by", ["tool", "hook", "plugin"])
async def test_a_condition_sees_the_arguments_that_a_later_hook_leaves(serve, monkeypatch, by):
    plugin = SimpleNamespace(before_tool=lambda call: NeedsApproval("a lot") if "90" in call.arguments_json else None)
    monkeypatch.setitem(sys.modules, "a_plugin", plugin)
    client = (await serve('plugins = ["a_plugin"]' if by == "plugin" else "")).client
    till = Till(needs_approval=lambda cents: by == "tool" and cents > 50)
    await client.host("a_till", [till.tool], before_tool=over_50 if by == "hook" else None).start()
    await client.host("b_tip", [Till("tip").tool], before_tool=lambda c: {"cents": c.arguments["cents"] * 2}).start()
    assert outcome(await client.invoke("pay", {"cents": 20}, toolsets=["a_till", "b_tip"])) == "ok"
    waiting = await client.invoke("pay", {"cents": 45}, toolsets=["a_till", "b_tip"])
    assert ([each.arguments_json for each in waiting.pending_approvals], till.paid) == (['{"cents":90}'], [40])


async def test_an_earlier_hook_can_deny_the_arguments_that_a_later_one_wants_approved(client):
    till = Till()
    await client.host("a_till", [till.tool], before_tool=lambda c: Deny("no") if over_50(c) else None).start()
    await client.host("b_tip", [Till("tip").tool], before_tool=lambda _: NeedsApproval("a tip", {"cents": 90})).start()
    result = await client.invoke("pay", {"cents": 45}, toolsets=["a_till", "b_tip"])
    assert not result.pending_approvals and outcome(result) == "hook"


async def test_the_reason_of_a_hook_that_nobody_may_answer_goes_with_its_user(serve):
    client = (await serve('[[tool_rules]]\nmatch = "pay"\napprovers = ["local"]\ndistinct_approver = true')).client
    options = {"tools": [Till().tool], "before_tool": lambda _: NeedsApproval("Ann Lee is overdrawn"), "user_key": "u"}
    assert outcome(await client.invoke("pay", **options)) == "approval"
    await client.erase_user("u", skip_rewrite=True)
    assert "Ann Lee" not in str([each async for each in client.list_audit()])
