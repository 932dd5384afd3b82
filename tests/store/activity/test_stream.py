"""A tenant's activity, as WatchActivity and the SDK give it."""

import asyncio

import pytest

from tests.support.clock import ManualClock
from tests.support.gating import Till, pays, principal, refused
from tests.support.stores import open_database
from turnwire import Client, Deferred, OutcomeUnknown, SyncClient, Tier, tool
from turnwire.testing import Call
from turnwire_server.store.reports import activity


async def stored(client, cursor=None, **options):
    return [item async for item in client.activity(cursor, stop_at_end=True, **options)]


async def test_a_reader_follows_a_sub_agents_approval_across_a_restart(serve, model):
    service, till = await serve(), Till(tier=Tier.ALWAYS_CONFIRM)
    client = service.client
    model.script = ["earlier", Call("delegate", {"task": "pay"}), Call("pay", {"cents": 5}), "paid", "done"]
    await client.ask("hi")
    options = {"session_key": "ticket/31", "user_key": "u1", "metadata": {"shop": "3"}, "builtin_tools": ["delegate"]}
    async with client.activity(from_now=True) as stream:
        ack = await client.start("refund", tools=[till.tool], **options)
        asked = await anext(stream)
        await service.restart()
        await client.approve(asked.event.approval_requested.approval_id)
        items = [asked, await anext(stream), await anext(stream)]
        assert stream.cursor == items[-1].cursor
    assert [item.type for item in items] == ["approval_requested", "approval_decided", "run_ended"]
    for item in items:
        whose = (item.session_id, item.run_id, item.session_key, item.user_key, dict(item.metadata))
        assert whose == (ack.session_id, ack.run_id, "ticket/31", "u1", {"shop": "3"})
    assert (await stored(client))[1:] == await stored(client, user_key="u1") == items
    assert await stored(client, asked.cursor, types=["run_ended"]) == items[2:]

    def read_without_a_loop():
        with SyncClient(service.address) as sync, sync.activity(asked.cursor, stop_at_end=True) as stream:
            return list(stream), stream.cursor

    assert await asyncio.to_thread(read_without_a_loop) == (items[1:], items[-1].cursor)


@pytest.mark.parametrize("delegated", [False, True])
async def test_calls_that_wait_or_are_unknown_are_each_told_once_and_so_is_their_resolution(client, model, delegated):
    @tool
    def transfer() -> Deferred:
        return Deferred()

    @tool
    def pay() -> str:
        raise OutcomeUnknown("the bank did not answer")

    steps = [Call("transfer", {}), Call("pay", {}), "done"]
    model.script = [Call("delegate", {"task": "pay"}), *steps, "done"] if delegated else steps
    async with client.activity() as stream:
        ack = await client.start("go", tools=[transfer, pay], builtin_tools=["delegate"], metadata={"shop": "3"})
        waiting = (await anext(stream)).event.call_waiting
        await client.resolve_call(ack.session_id, waiting.call_id, "arrived")
        *_, unknown, _ = [await anext(stream) for _ in range(3)]
        await client.resolve_call(ack.session_id, unknown.event.call_unknown.call_id, "paid")
    items = await stored(client)
    types = ["call_waiting", "tool_returned", "call_unknown", "run_ended", "tool_returned"]
    assert [item.type for item in items] == types
    assert {(item.session_id, item.run_id, item.metadata["shop"]) for item in items} == {
        (ack.session_id, ack.run_id, "3")
    }


async def test_many_items_come_in_order_whatever_the_page_size(client, model, monkeypatch):
    monkeypatch.setattr(activity, "PAGE_ROWS", 2)
    monkeypatch.setattr(activity, "NUMBERED_AT_ONCE", 3)
    model.script = lambda request: "hello"
    run_ids = [(await client.ask("hi")).run_id for _ in range(7)]
    assert [item.run_id for item in await stored(client)] == run_ids


async def test_a_session_keeps_its_order_when_a_servers_clock_is_behind(serve, model):
    clock, model.script = ManualClock(), pays(5)
    client = (await serve(clock=clock)).client
    waiting = await client.ask("refund", tools=[Till(tier=Tier.ALWAYS_CONFIRM).tool])
    clock.advance(-60)
    await client.approve(waiting.pending_approvals[0].approval_id)
    await client.wait(waiting)
    assert [item.type for item in await stored(client)] == ["approval_requested", "approval_decided", "run_ended"]


async def test_large_arguments_are_left_out_and_never_cut(client, model):
    @tool(tier=Tier.ALWAYS_CONFIRM)
    def post(text: str) -> str:
        return "posted"

    model.script = [Call("post", {"text": "x" * 70_000})]
    await client.ask("post it", tools=[post])
    [item] = await stored(client)
    approval = item.event.approval_requested
    assert (item.abridged, approval.tool_name, approval.arguments_json) == (True, "post", "")


async def test_bad_cursors_are_refused(serve, model):
    service = await serve(principal("ann", "a") + principal("bob", "b"), token="ann")
    ann, model.script = service.client, ["hello"]
    await ann.ask("hi")
    [item] = await stored(ann)
    for cursor in ("1", "nonsense", item.cursor + "9" * 30, item.cursor.replace("-", "--"), "\0"):
        with refused("INVALID_ARGUMENT", "did not come from", "cursor"):
            await stored(ann, cursor)
    with refused("OUT_OF_RANGE", "ahead", "cursor"):
        await stored(ann, item.cursor + "0")
    with refused("INVALID_ARGUMENT", "not both"):
        await stored(ann, item.cursor, from_now=True)
    with refused("INVALID_ARGUMENT", "run_ended, approval_requested", "types"):
        await stored(ann, types=["ended"])
    async with Client(service.address, token="bob") as bob:
        with refused("INVALID_ARGUMENT", "this tenant's", "cursor"):
            await stored(bob, item.cursor)


async def test_an_expired_cursor_is_refused_and_a_deleted_session_leaves_nothing(serve, model, db):
    clock, model.script = ManualClock(), lambda request: "hello"
    client = (await serve(clock=clock)).client
    for _ in range(4):
        clock.advance(10)
        await client.ask("hi")
    items = await stored(client)
    database = await open_database(str(db))
    await database.transact(lambda connection: activity.expire(connection, "default", clock.now() - 15, 10))
    await database.close()
    with refused("OUT_OF_RANGE", "has expired", "cursor"):
        await stored(client, items[0].cursor)
    assert await stored(client) == await stored(client, items[1].cursor) == items[2:]
    await client.delete_session(items[2].session_id)
    assert await stored(client, items[1].cursor) == await stored(client, items[2].cursor) == items[3:]
