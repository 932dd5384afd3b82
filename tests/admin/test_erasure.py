"""Erasing and exporting a user."""

import asyncio
import gc
import json
import random
import sqlite3
from base64 import b64decode
from contextlib import closing

import pytest

from tests.support.events import replay
from tests.support.gating import Till, principal, refused
from tests.support.stores import eventually, file_bytes, opened, rows_by_table
from turnwire import Client, Image, Tier, tool
from turnwire import v1 as pb
from turnwire.testing import Call
from turnwire_server.admin.erasure import SESSION_TABLES
from turnwire_server.session.state import SessionState
from turnwire_server.store import request_ids, snapshots
from turnwire_server.store.databases import sqlite

ERASED = {
    *SESSION_TABLES,
    "sessions",
    "memory_entries",
    "credentials",
    "usage_by_user",
    "effects",
    "effect_marks",
    "files",
    "file_uses",
}
STAYING = {
    "audit_log": "decisions, with ids and a digest of the arguments, and not the user's name or words",
    "requests": "a caller's request ids for a day, so that a late repeat runs nothing again",
    "key_secrets": "what the tenant's keys are digested with",
    "counters": "the tenant's totals",
    "usage_totals": "the tenant's totals",
    "activity_positions": "positions",
    "webhooks": "positions",
    "agents": "the tenant's agents",
    "agent_versions": "the tenant's agents",
    "tool_definitions": "the tenant's tools",
    "hosted_toolsets": "the tenant's tools",
    "toolset_revisions": "the tenant's tools",
    "switches": "an operator's setting",
    "dispatch_hold": "an operator's setting",
    "health_probe": "it is always empty",
    "turnwire_format": "a number",
}
"""docs/data.md tells users of these. A new table belongs in one of the two lists.

An effect with a `once_per` key stays too, as tests/promises/effects/test_keys.py shows.
"""
PICTURE = b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(1_100_000)
sqlite_only = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


def obedient(request):
    """Told "call NAME ARGUMENTS", calls that tool."""
    if request.messages[-1].role == "user" and request.last_text.startswith("call "):
        _, name, arguments = request.last_text.splitlines()[0].split(" ", 2)
        return Call(name, json.loads(arguments))
    return "Done."


def call(name, **arguments):
    return f"call {name} {json.dumps(arguments)}"


@tool(tier=Tier.ALWAYS_CONFIRM, description="Wire money. " * 100)
async def wire(to: str) -> str:
    raise TimeoutError


async def use_everything(client, name):
    """Leaves the name in every table that can hold a user's data."""
    user = {"user_key": name, "builtin_tools": ["memory", "delegate"]}
    chat = await client.ask([name, Image(PICTURE, "image/png")], session_key=name, metadata={"who": name}, **user)
    await client.fork_session(chat.session_id)
    await client.rate_run(chat.run_id, 1, name)
    await client.ask(call("memory", action="save", key="name", text=name), **user)
    await client.ask(call("memory", action="propose", text=f"{name} likes tea"), **user)
    await client.ask(call("delegate", task=f"Greet {name}"), **user)
    asking = await client.ask(call("wire", to=name), tools=[wire], **user)
    await client.approve(asking.pending_approvals[0].approval_id)
    await client.wait(asking)


async def test_every_table_is_erased_or_listed_as_staying(serve, model, db, monkeypatch):
    monkeypatch.setattr(snapshots, "is_due", lambda state, _: state.run is None)
    model.script = obedient
    crm = f'encryption_key = "{"k" * 32}"\n[mcp_servers.crm]\nurl = "http://127.0.0.1/mcp"\nper_user = true\n'
    service = await serve(crm + principal("ann", "a") + principal("bob", "b"), token="ann")
    client = service.client
    async with Client(service.address, token="bob") as bob:
        await bob.ask("Hello", user_key="zelda")
        await bob.set_credential("zelda", "crm", "another-tenants")
        await client.ask(call("memory", action="save", text="yuri"), user_key="yuri", builtin_tools=["memory"])
        await service.restart()  # Every snapshot has been written.
        before = await rows_by_table(db)
        await use_everything(client, "zelda")
        await client.set_credential("zelda", "crm", "token")
        during = await rows_by_table(db)
        assert set(during) == ERASED | set(STAYING)
        assert [table for table in ERASED if len(during[table]) <= len(before[table])] == []

        assert await client.erase_user("zelda") == pb.EraseUserResponse(sessions=7, memories=1)
        assert await client.erase_user("zelda") == pb.EraseUserResponse()
        assert [frame async for frame in client.export_user("zelda")] == []
        assert [frame async for frame in bob.export_user("yuri")] == []

    after = await rows_by_table(db)
    after["sessions"] = [row for row in after["sessions"] if row[4] != -1]
    assert {table: len(after[table]) for table in ERASED} == {table: len(before[table]) for table in ERASED}
    assert [table for table in STAYING if "zelda" in repr(after[table])] == []
    assert [entry.decision async for entry in client.list_audit()][:2] == ["erased", "erased"]


@sqlite_only
async def test_the_bytes_leave_the_files(client, model, db):
    model.script = obedient
    await use_everything(client, "zelda")
    assert b"zelda" in file_bytes(db)
    await client.erase_user("zelda")
    left = file_bytes(db)
    assert b"zelda" not in left and PICTURE[5000:5032] not in left and len(left) < len(PICTURE)

    deleted = await client.ask("a secret of nobody's")
    await client.delete_session(deleted.session_id)
    assert b"a secret" not in file_bytes(db)


@sqlite_only
async def test_copies_that_sqlite_left_where_rows_used_to_lie_go_too(client, db):
    chance = random.Random(1)
    rows = [(f"user{chance.randrange(40):02}!", str(n), "x" * chance.randrange(300)) for n in range(6000)]
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.executemany("INSERT INTO memory_entries VALUES ('default', ?, ?, ?)", rows)
    last, *names = sorted({name for name, _, _ in rows})[::2]
    for name in names:
        await client.erase_user(name, skip_rewrite=True)
    left = file_bytes(db)
    if not any(name.encode() in left for name in names):
        pytest.skip("this SQLite left no stray copy")
    await client.erase_user(last)
    left = file_bytes(db)
    assert [name for name in [*names, last] if name.encode() in left] == []


@sqlite_only
async def test_a_reader_that_keeps_the_log_is_reported(client, model, db, monkeypatch):
    model.script = ["Hi"]
    await client.ask("Hello", user_key="zelda")
    monkeypatch.setattr(sqlite, "LOCK_WAIT_SECONDS", 0.1)
    with closing(sqlite3.connect(db, isolation_level=None)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT count(*) FROM sessions").fetchall()
        with refused("FAILED_PRECONDITION", "erase again"):
            await client.erase_user("zelda")
    await client.erase_user("zelda")
    assert b"zelda" not in file_bytes(db)


async def test_a_live_run_or_an_empty_key_refuses_it_and_nothing_goes(client, model):
    model.script = obedient
    idle = await client.ask("Hello", user_key="zelda")
    waiting = await client.ask(call("pay"), user_key="zelda", tools=[Till(tier=Tier.ALWAYS_CONFIRM).tool])
    with refused("FAILED_PRECONDITION", f"run {waiting.run_id} has not ended"):
        await client.erase_user("zelda")
    with refused("INVALID_ARGUMENT", "name the user", "user_key"):
        await client.erase_user("")
    assert await replay(client, idle.session_id)


async def test_the_request_ids_of_an_end_user_go_too(client, db):
    ids = [f"{request_ids.space_of_user(name)}:1" for name in ("zed", "zedd")]
    async with opened(db) as database:
        for each in ids:
            sql = "INSERT INTO requests VALUES ('default', $1, $2, $2, 1e12)"
            await database.transact(lambda connection: connection.execute(sql, each, b""))  # noqa: B023
    await client.erase_user("zed")
    assert [row[1] for row in (await rows_by_table(db))["requests"]] == ids[1:]


@pytest.mark.slow
async def test_another_server_forgets_the_user_and_ends_its_watchers(serve, model):
    async def is_forgotten():
        gc.collect()
        states = [each for each in gc.get_objects() if type(each) is SessionState]
        return not any("xanthe" in str(state.history) for state in states)

    one, other, model.script = await serve(), await serve(), ["Hi"]
    chat = await one.client.ask("I am xanthe", user_key="x")
    watch = one.client.watch(chat.session_id)
    await anext(watch)
    assert not await is_forgotten()
    await other.client.erase_user("x")
    with refused("NOT_FOUND"):
        _ = [event async for event in watch]
    await eventually(is_forgotten)


@sqlite_only
@pytest.mark.slow
async def test_the_commands_export_everything_and_then_erase_it(serve, model, db, turnwire):
    model.script, service = obedient, await serve()
    await use_everything(service.client, "zoë")
    data = json.loads((await turnwire("users", "export", "zoë", "--server", service.address)).out)
    assert (len(data["sessions"]), data["memories"]) == (7, [{"key": "name", "text": "zoë"}])
    assert (data["proposedMemories"], len(data["usage"])) == ([{"text": "zoë likes tea"}], 1)
    assert {item["type"] for item in data["activity"]} >= {"run_ended", "call_unknown"}
    first = data["sessions"][0]
    assert len(first["events"]) == int(first["lastSequence"])
    assert [b64decode(blob) for blob in first["blobs"].values()] == [PICTURE]
    assert (await turnwire("users", "erase", "zoë", "--db", db)).out == "erased 7 sessions and 1 memory item\n"
    assert "zoë".encode() not in await asyncio.to_thread(file_bytes, db)


@sqlite_only
async def test_the_export_has_the_input_of_a_queued_run_that_never_began(serve, model, turnwire):
    model.script, service = [Call("pay", {"cents": 5}), "Sorry.", "Hello."], await serve()
    client = service.client
    waiting = await client.ask("Pay.", tools=[Till(tier=Tier.ALWAYS_CONFIRM).tool], user_key="zoë")
    queue = {"session_id": waiting.session_id, "on_busy": "queue"}
    never = await client.start(["Never read.", Image(PICTURE, "image/png")], **queue)
    later = await client.start("Read later.", **queue)
    await (await client.attach(never.run_id)).abort()
    await client.deny(waiting.pending_approvals[0].approval_id)
    await (await client.attach(later.run_id)).result()
    exported = (await turnwire("users", "export", "zoë", "--server", service.address)).out
    assert (exported.count("Never read."), exported.count("Read later.")) == (1, 1)
    assert [b64decode(blob) for blob in json.loads(exported)["sessions"][0]["blobs"].values()] == [PICTURE]
