"""What an inbox asks of the API: the most urgent first, switched-off tools, and the conversation behind a card."""

from tests.support.gating import principal, refused
from turnwire import Client, Deferred, OutcomeUnknown, Tier, ToolOutput, tool
from turnwire import v1 as pb
from turnwire.testing import Call


@tool(tier=Tier.ALWAYS_CONFIRM)
async def pay(order: int) -> str:
    return "Paid."


@tool
async def book(hours: int) -> Deferred:
    return Deferred(timeout=hours * 3600)


async def test_pages_go_from_what_expires_soonest_and_say_what_is_switched_off(serve):
    client = (await serve()).client
    for hours in (3, 1, 4, 2):
        await client.invoke("book", {"hours": hours}, tools=[book])
        await client.invoke("pay", {"order": hours}, tools=[pay], return_on_wait=True)
    await client.set_kill_switch("Pay")

    async def listed(rpc, request, field):
        found = []
        while request.page_token or not found:
            page = await rpc(request)
            found += getattr(page, field)
            request.page_token = page.next_page_token
        return found

    stub = client.stubs.agent
    calls = await listed(stub.ListCalls, pb.ListCallsRequest(soonest_first=True, page_size=3), "calls")
    approvals = await listed(stub.ListApprovals, pb.ListApprovalsRequest(soonest_first=True, page_size=3), "approvals")
    assert [each.arguments_json[-2] for each in (*calls, *approvals)] == list("1234" + "3142")
    assert all(each.switched_off for each in approvals)


async def test_an_approver_reads_a_session_only_while_it_waits_for_them(serve, model):
    config = principal("shop") + principal("boss", scopes=["approve"]) + principal("clerk", scopes=["approve"])
    service = await serve(config + '[[tool_rules]]\nmatch = "pay"\napprovers = ["boss"]', token="shop")
    model.script = ["Hello.", Call("pay", {"order": 7}), "Done."]
    other = await service.client.ask("Hi.")
    waiting = await service.client.ask("Pay order 7.", tools=[pay], return_on_wait=True)

    async def read(client, session_id, stop_at_end=True):
        return [event async for event in client.watch(session_id, stop_at_end=stop_at_end)]

    async with Client(service.address, token="boss") as boss, Client(service.address, token="clerk") as clerk:
        assert "Pay order 7." in str(await read(boss, waiting.session_id))
        assert (await boss.get_session(waiting.session_id)).title == "Pay order 7."
        for client, session_id, stop_at_end in (
            (boss, waiting.session_id, False),
            (boss, other.session_id, True),
            (clerk, waiting.session_id, True),
        ):
            with refused("PERMISSION_DENIED", "'read'"):
                await read(client, session_id, stop_at_end)
        await boss.deny(waiting.pending_approvals[0].approval_id)
        with refused("PERMISSION_DENIED", "nothing in this session waits"):
            await boss.get_session(waiting.session_id)


async def test_a_listed_approval_shows_its_earlier_effect_as_it_was_since_settled(client):
    @tool(once_per=["order"])
    async def wire(order: int) -> str:
        raise OutcomeUnknown("The bank hung up.")

    for order, is_error, state in ((1, False, pb.EFFECT_STATE_DONE), (2, True, pb.EFFECT_STATE_UNSPECIFIED)):
        lost, repeat = [await client.invoke("wire", {"order": order}, tools=[wire], return_on_wait=True) for _ in "ab"]
        [call] = [each async for each in client.list_calls(lost.session_id)]
        await client.resolve_call(lost.session_id, call.call_id, ToolOutput("Seen.", is_error=is_error))
        [approval] = [each async for each in client.list_approvals(repeat.session_id)]
        assert [(each.state, each.result_text) for each in approval.earlier_effects] == [(state, "")]
