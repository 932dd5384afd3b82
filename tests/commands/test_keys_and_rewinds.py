"""Session keys, and forks before a message."""

import asyncio

import pytest

from tests.support.events import of, replay, until, user_sequences
from tests.support.gating import Till, blocks, pays, principal, refused
from turnwire import Client, Tier, text_of, tool
from turnwire import v1 as pb
from turnwire.testing import Call


@tool(tier=Tier.READ_ONLY)
def look_up() -> str:
    return "order 7"


async def texts(client, session_id):
    return [text_of(each.content) async for each in client.list_messages(session_id)]


async def test_a_key_names_one_session_within_its_tenant_and_user_key(serve, model):
    service = await serve(principal("ann", "a") + principal("bob", "b"), token="ann")
    client, model.script = service.client, lambda request: "hello"
    key = "ticket/31 '%_ é"
    first = await client.ask("one", session_key=key)
    await service.restart()
    again = await client.ask("two", session_key=key)
    users = await client.ask("three", session_key=key, user_key="u1")
    async with Client(service.address, token="bob") as bob:
        with refused("NOT_FOUND", "there is no session", "session_key"):
            await bob.get_session(session_key=key)
        foreign = await bob.ask("four", session_key=key)
    assert again.session_id == first.session_id not in (users.session_id, foreign.session_id)
    assert await texts(client, first.session_id) == ["one", "hello", "two", "hello"]
    found = await client.get_session(session_key=key, user_key="u1")
    assert (found.session_id, found.session_key) == (users.session_id, key)
    listed = [each.session_id async for each in client.list_sessions(session_key=key)]
    assert listed == [users.session_id, first.session_id]
    assert [each.user_key async for each in client.list_sessions(session_key=key, user_key="u1")] == ["u1"]

    await client.delete_session(first.session_id)
    assert (await client.ask("five", session_key=key)).session_id != first.session_id


async def test_first_uses_that_race_share_one_session(serve, model):
    clients, model.script = [(await serve()).client, (await serve()).client], lambda request: "hello"
    starts = (clients[number % 2].ask(f"q{number}", session_key="k", on_busy="queue") for number in range(6))
    results = await asyncio.gather(*starts)
    [session] = [each async for each in clients[0].list_sessions()]
    assert {each.session_id for each in results} == {session.session_id}
    assert len(await user_sequences(clients[0], session.session_id)) == 6


async def test_bad_keys_and_cuts_are_refused_and_change_nothing(client, model):
    model.script = lambda request: "hello"
    keyed, plain = await client.ask("hi", session_key="k"), await client.ask("hi")
    before = await replay(client, keyed.session_id)
    [user] = await user_sequences(client, keyed.session_id)
    for field, options in (
        ("session_key", {"session_key": "x" * 201}),
        ("session_key", {"session_key": "a\0b"}),
        ("session_key", {"session_key": "k", "session_id": plain.session_id}),
        ("history", {"session_key": "k", "history": [pb.Message(role=pb.ROLE_USER, content=blocks("hi"))]}),
    ):
        with refused("INVALID_ARGUMENT", field=field):
            await client.ask("hi", **options)
    for options in ({"before_sequence": n} for n in (-1, 1, len(before) - 1, len(before) + 1)):
        with refused("INVALID_ARGUMENT", field="before_sequence"):
            await client.fork_session(keyed.session_id, take_session_key=True, **options)
    with refused("INVALID_ARGUMENT", "not both"):
        await client.fork_session(keyed.session_id, before_sequence=user, through_sequence=user)
    with refused("FAILED_PRECONDITION", "has no key"):
        await client.fork_session(plain.session_id, take_session_key=True)
    assert await replay(client, keyed.session_id) == before
    assert len([each async for each in client.list_sessions()]) == 2


async def test_a_fork_before_the_first_message_is_empty_and_usable(client, model):
    model.script = [Call("look_up", {}), "old", Call("look_up", {}), "new"]
    first = await client.ask("hi", tools=[look_up], session_key="k")
    [user] = await user_sequences(client, first.session_id)
    fork = await client.fork_session(first.session_id, before_sequence=user)
    assert (await texts(client, fork.session_id), fork.session_key) == ([], "")
    assert (await client.ask("hi", tools=[look_up], session_id=fork.session_id)).text == "new"


@pytest.mark.parametrize("delegated", [False, True])
@pytest.mark.parametrize("forks_between", [0, 1])
async def test_a_rewind_tells_of_the_payment_that_it_cuts_off_and_holds_its_tool(
    client, model, delegated, forks_between
):
    till = Till()
    options = {"tools": [till.tool, look_up], "builtin_tools": ["delegate"]}
    paying = [Call("look_up", {}), Call("pay", {"cents": 731}), "done"]
    model.script = ["hello", *([Call("delegate", {"task": "pay"}), *paying, "done"] if delegated else paying)]
    session_id = (await client.ask("hi", **options)).session_id
    await client.ask("refund me", session_id=session_id, **options)
    model.script = lambda request: "you are welcome"
    for _ in range(forks_between):
        await client.ask("thanks", session_id=session_id, **options)
        last = (await user_sequences(client, session_id))[-1]
        session_id = (await client.fork_session(session_id, before_sequence=last)).session_id
        await client.ask("thanks", session_id=session_id, **options)

    # The second rewind goes back past the note that the first one left.
    for message, kept in ((1, ["hi", "hello"]), (0, [])):
        cut = (await user_sequences(client, session_id))[message]
        session_id = (await client.fork_session(session_id, before_sequence=cut)).session_id
        *copied, note = await texts(client, session_id)
        assert copied == kept
        assert "731" in note and "paid" in note and "look_up" not in note and "delegate" not in note
    model.script = pays(732)
    again = await client.ask("refund me", session_id=session_id, **options)
    assert ([each.tool_name for each in again.pending_approvals], till.paid) == (["pay"], [731])


async def test_taking_the_key_leaves_one_approval_for_one_payment(client, model):
    till, model.script = Till(tier=Tier.ALWAYS_CONFIRM), pays(5)
    old = await client.ask("refund me", session_key="k", tools=[till.tool])
    queued = await client.start("and again", session_key="k", tools=[till.tool], on_busy="queue")
    [user] = await user_sequences(client, old.session_id)
    forks = [client.fork_session(old.session_id, before_sequence=user, take_session_key=True) for _ in range(3)]
    [fork] = [each for each in await asyncio.gather(*forks, return_exceptions=True) if isinstance(each, pb.Session)]

    for run_id in (old.run_id, queued.run_id):
        assert (await client.get_run(run_id)).receipt.stop_reason == pb.STOP_REASON_ABORTED
    with refused("FAILED_PRECONDITION", "withdrawn"):
        await client.approve(old.pending_approvals[0].approval_id)
    assert [(each.session_id, each.session_key) async for each in client.list_sessions()] == [
        (fork.session_id, "k"),
        (old.session_id, ""),
    ]
    [moved] = of(await replay(client, old.session_id), "forked")
    assert (moved.to_session_id, await texts(client, fork.session_id)) == (fork.session_id, [])
    new = await client.ask("refund me", session_key="k", tools=[till.tool])
    [approval] = [each async for each in client.list_approvals()]
    await client.approve(approval.approval_id)
    assert ((await client.wait(new)).session_id, till.paid) == (fork.session_id, [5])


async def test_a_call_that_is_running_when_the_key_is_taken_is_held(client, model):
    finish = asyncio.Event()

    @tool(abortable=False)
    async def pay(cents: int) -> str:
        await finish.wait()
        return "paid"

    model.script = pays(5)
    old = await client.run("refund me", session_key="k", tools=[pay])
    await until(old, "tool_dispatched")
    [user] = await user_sequences(client, old.session_id)
    fork = await client.fork_session(old.session_id, before_sequence=user, take_session_key=True)
    finish.set()
    assert (await old.result()).receipt.stop_reason == pb.STOP_REASON_ABORTED
    assert "in flight" in (await texts(client, fork.session_id))[0]
    model.script = pays(6)
    assert (await client.ask("refund me", session_key="k", tools=[pay])).pending_approvals
