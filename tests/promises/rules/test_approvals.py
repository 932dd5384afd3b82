"""What an approver is shown, and who may decide."""

import pytest

from tests.promises.test_reload import reload  # noqa: F401
from tests.support.gating import Till, blocks, outcome, principal, refused
from tests.support.rules import DELEGATE, FRIEND, KNOWN, READ, SEARCH, STRANGER, rule, send
from tests.support.web import JWT, service_token, signed
from turnwire import Client, Tier, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Reply

PEOPLE = principal("ann") + principal("bob") + principal("manager")
ASKING = {"tier": Tier.ALWAYS_CONFIRM}


async def decide_as(service, name, result, **options):
    async with Client(service.address, token=name) as client:
        await client.approve(result.pending_approvals[0].approval_id, **options)
    return await service.client.wait(result)


async def test_each_value_shows_where_it_first_appears(client, model, mail):
    mail.inbox["cc"] = "bob@y.co"
    arguments = {
        "to": [STRANGER, FRIEND, "bob@y.co"],
        "payee": {"iban": "DE89", "name": "Nobody"},
        "cents": 7.5,
        "now": True,
    }
    model.script = [SEARCH, READ, "Read.", DELEGATE, Call("wire", arguments)]
    options = {"tools": [*mail.tools(), tool(lambda to, payee, cents, now: "", name="wire", **ASKING)]}
    invoice = pb.Block(document=pb.Document(data=b"IBAN: DE89"))
    session_id = (await client.ask([*blocks("It is $7.50."), invoice], **options)).session_id
    waiting = await client.ask("Tell Bob@y.co", session_id=session_id, builtin_tools=["delegate"], **options)
    [approval] = waiting.pending_approvals
    assert [(each.argument, each.source, each.tool_name, each.step, each.user_said) for each in approval.origins] == [
        ("to[0]", pb.VALUE_SOURCE_RESULT, "read_inbox", 2, False),
        ("to[1]", pb.VALUE_SOURCE_RESULT, "search_contacts", 1, False),
        ("to[2]", pb.VALUE_SOURCE_RESULT, "read_inbox", 2, True),
        ("payee.iban", pb.VALUE_SOURCE_ATTACHMENT, "", 0, False),
        ("payee.name", pb.VALUE_SOURCE_NOWHERE, "", 0, False),
        ("cents", pb.VALUE_SOURCE_USER, "", 0, True),
    ]


async def test_a_value_at_the_start_of_a_line_in_json_is_found_and_a_long_list_hides_no_other(client, model, mail):
    del mail.inbox["email"]
    model.script = [READ, Call("wire", {"padding": list(range(100)), "to": STRANGER})]
    waiting = await client.ask("go", tools=[*mail.tools(), tool(lambda padding, to: "", name="wire", **ASKING)])
    origins = waiting.pending_approvals[0].origins
    assert (len(origins), origins[-1].value, origins[-1].tool_name) == (32, STRANGER, "read_inbox")


async def test_all_that_the_user_has_said_since_is_on_a_sub_agents_approval(serve, model):
    service = await serve()
    client, model.script = service.client, [DELEGATE, Call("pay", {}), "Not yet."]
    await client.host("shop", [Till(**ASKING).tool]).start()
    waiting = await client.ask("Pay.", toolsets=["shop"], builtin_tools=["delegate"])
    await client.ask("Is it done?", session_id=waiting.session_id, on_busy="aside")
    await (await client.attach(waiting.run_id)).follow_up("é" * 5000 + " Stop, cancel that.")
    await client.start("And hurry.", session_id=waiting.session_id, on_busy="queue")
    await service.restart()
    [listed] = [each async for each in client.list_approvals()]
    first, long, last = listed.said_since
    assert (first, last) == ("Is it done?", "And hurry.") and long.endswith("Stop, cancel that.")
    assert len(long.encode()) <= 2048 and (await client.wait(waiting)).pending_approvals == [listed]


@pytest.mark.parametrize("by_sub_agent", [False, True])
async def test_a_preview_that_changes_asks_again_once_and_shows_both(client, model, by_sub_agent):
    rates = iter(range(1, 100))
    till = Till(preview=lambda cents: f"at the rate {next(rates)}", **ASKING)
    model.script = [DELEGATE, Call("pay", {"cents": 5}), "Paid.", "Done."][0 if by_sub_agent else 1 :]
    waiting = await client.ask("go", tools=[till.tool], builtin_tools=["delegate"])
    await client.approve(waiting.pending_approvals[0].approval_id)
    [again] = (await client.wait(waiting)).pending_approvals
    assert (again.cause, till.paid) == (pb.APPROVAL_CAUSE_PREVIEW_CHANGED, [])
    assert again.earlier_preview == "at the rate 1" != again.preview
    await client.approve(again.approval_id)
    assert (await client.wait(waiting)).receipt.stop_reason == pb.STOP_REASON_COMPLETED and till.paid == [5]


async def test_an_edit_is_no_change_of_the_preview(client):
    till = Till(preview=lambda cents: f"would pay {cents}", **ASKING)
    waiting = await client.invoke("pay", {"cents": 5}, tools=[till.tool])
    await client.approve(waiting.pending_approvals[0].approval_id, arguments={"cents": 4})
    assert (outcome(await client.wait(waiting)), till.paid) == ("ok", [4])


@pytest.mark.parametrize(
    ("keys", "shut_out", "decider"),
    [({"approvers": ["manager"]}, ["ann", "bob"], "manager"), ({"distinct_approver": True}, ["ann"], "bob")],
)
async def test_only_those_whom_a_rule_admits_decide_a_sub_agents_call(serve, model, keys, shut_out, decider):
    service, till = await serve(PEOPLE + rule("", "pay", **keys), token="ann"), Till(**ASKING)
    model.script = [DELEGATE, Call("pay", {"cents": 5}), "Paid.", "Done."]
    waiting = await service.client.ask("go", tools=[till.tool], builtin_tools=["delegate"])
    [approval] = waiting.pending_approvals
    assert (approval.approvers, approval.excluded_approver) in ((["manager"], ""), ([], "ann"))
    for name in shut_out:
        async with Client(service.address, token=name) as client:
            for decide in (client.approve, client.deny, lambda id_: client.approve(id_, arguments={"cents": 1})):
                with refused("PERMISSION_DENIED", "a rule leaves this approval to"):
                    await decide(approval.approval_id)
    assert ((await decide_as(service, decider, waiting)).text, till.paid) == ("Done.", [5])


@pytest.mark.parametrize(
    "condition", ['require = "args.cents <= 100"\notherwise = "ask"', 'limit = { argument = "cents", ask_above = 100 }']
)
async def test_an_edit_cannot_get_past_the_approvers_of_large_amounts(serve, condition):
    service = await serve(PEOPLE + rule("", "pay", approvers=["manager"]) + condition, token="ann")
    till = Till(**ASKING)
    small = await service.client.invoke("pay", {"cents": 5}, tools=[till.tool])
    large = await decide_as(service, "bob", small, arguments={"cents": 500})
    assert (large.pending_approvals[0].approvers, till.paid) == (["manager"], [])
    with refused("PERMISSION_DENIED", "to manager"):
        await decide_as(service, "bob", large)
    assert (outcome(await decide_as(service, "manager", large)), till.paid) == ("ok", [500])


async def test_todays_rules_say_who_decides_and_a_call_that_nobody_could_is_blocked(serve, reload):  # noqa: F811
    service, till = await serve(PEOPLE + rule("", "pay", approvers=["manager"]), token="ann"), Till(**ASKING)
    waiting = await service.client.invoke("pay", {"cents": 5}, tools=[till.tool])
    reload(service, PEOPLE + rule("", "pay", approvers=["bob"]))
    assert outcome(await decide_as(service, "bob", waiting)) == "ok"
    reload(service, PEOPLE + rule("", "pay", approvers=["ann"], distinct_approver=True))
    assert outcome(await service.client.invoke("pay", {"cents": 6}, tools=[till.tool])) == "approval"


async def test_an_end_user_who_is_shut_out_learns_nothing_of_the_rules(serve, model, mail):
    rules = rule(KNOWN, name="secret-name", otherwise="ask", approvers=["jwt:backend"])
    service = await serve(f'{JWT}allow_services = true\n{rules}[agents.a]\ntoolsets = ["mail"]', token=service_token())
    await service.client.host("mail", mail.tools()).start()
    model.script = [Reply(calls=[send()])]
    async with Client(service.address, token=signed("ann", "run approve")) as page:
        [approval] = (await page.ask("go", agent="a")).pending_approvals
        with refused("PERMISSION_DENIED", "to someone else"):
            await page.approve(approval.approval_id)
    assert not any(word in str(approval) for word in ("secret-name", "backend", "user_said", "origins"))


async def test_a_preview_that_cannot_be_fetched_again_asks_again(client):
    previews = iter(["Pay 5"])
    till = Till(preview=lambda: next(previews, None) or 1 / 0, **ASKING)
    waiting = await client.invoke("pay", {"cents": 5}, tools=[till.tool])
    await client.approve(waiting.pending_approvals[0].approval_id)
    [again] = (await client.wait(waiting)).pending_approvals
    assert (again.earlier_preview, again.preview[:10], till.paid) == ("Pay 5", "No preview", [])


async def test_an_odd_number_hides_no_other_origin(client, model, mail):
    model.script = [READ, Call("wire", f'{{"fee": 0e0000, "to": "{STRANGER}"}}')]
    waiting = await client.ask("go", tools=[*mail.tools(), tool(lambda fee, to: "", name="wire", **ASKING)])
    assert waiting.pending_approvals[0].origins[-1].tool_name == "read_inbox"


async def test_the_user_for_whom_a_backend_started_a_run_is_no_distinct_approver(serve, model):
    config = f'{JWT}allow_services = true\n{rule("", "pay", distinct_approver=True)}[agents.a]\ntoolsets = ["shop"]'
    service, model.script = await serve(config, token=service_token()), [Call("pay", {})]
    await service.client.host("shop", [Till(**ASKING).tool]).start()
    [approval] = (await service.client.ask("go", agent="a", user_key="ann")).pending_approvals
    async with Client(service.address, token=signed("ann", "run approve")) as page:
        with refused("PERMISSION_DENIED", "to someone else"):
            await page.approve(approval.approval_id)
