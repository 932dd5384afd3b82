"""Retention, on a clock that the tests move."""

import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.admin.test_erasure import call, obedient, sqlite_only, wire
from tests.support.clock import ManualClock
from tests.support.gating import principal, refused
from tests.support.stores import eventually, rows_by_table
from turnwire import Client, Image
from turnwire_server.admin import retention
from turnwire_server.util.errors import ConfigError

DAY = 86400


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def after_days(clock, monkeypatch):
    """`await after_days(n)` moves the clock, and waits for a sweep that began at the new time."""
    swept = set()
    sweep = retention.Retention._sweep

    async def noted(self, now):
        await sweep(self, now)
        swept.add(now)

    async def is_swept():
        return clock.now() in swept

    async def move(days):
        clock.advance(days * DAY)
        await eventually(is_swept)

    monkeypatch.setattr(retention.Retention, "_sweep", noted)
    return move


async def session_ids(client):
    return {session.session_id async for session in client.list_sessions()}


async def test_it_goes_by_the_last_write_and_spares_live_runs_and_unknown_outcomes(serve, model, db, clock, after_days):
    model.script = obedient
    client = (await serve("[retention]\nsessions_days = 2\n[timeouts]\napproval = 1e8", clock=clock)).client
    await client.ask(call("delegate", task="Hello"), builtin_tools=["delegate"])
    resumed = await client.ask("Hello")
    waiting = await client.ask(call("wire", to="a"), tools=[wire])
    unknown = await client.ask(call("wire", to="b"), tools=[wire])
    await client.approve(unknown.pending_approvals[0].approval_id)
    await client.wait(unknown)
    await after_days(1.5)
    await client.ask("Again", session_id=resumed.session_id)
    assert len(await session_ids(client)) == 4

    await after_days(1)
    assert await session_ids(client) == {resumed.session_id, waiting.session_id, unknown.session_id}
    await after_days(100)
    assert await session_ids(client) == {waiting.session_id, unknown.session_id}

    [pending] = [each async for each in client.list_calls()]
    await client.resolve_call(pending.session_id, pending.call_id, "wired")
    await client.deny(waiting.pending_approvals[0].approval_id)
    await client.wait(waiting)
    await after_days(3)
    await after_days(3)  # For the empty rows that deleted sessions leave.
    rows = await rows_by_table(db)
    assert rows["sessions"] == rows["session_log"] == rows["runs"] == rows["requests"] == []
    assert rows["audit_log"]


async def test_each_tenant_has_its_own_periods_and_an_expired_cursor_is_refused(
    serve, model, clock, after_days, monkeypatch
):
    monkeypatch.setattr(retention, "ROWS_AT_ONCE", 2)
    monkeypatch.setattr(retention, "SESSIONS_AT_ONCE", 2)
    periods = "[retention]\nsessions_days = 1\naudit_days = 3\n[tenants.ab.retention]\nsessions_days = inf\n"
    model.script = obedient
    service = await serve(periods + principal("ann", "a") + principal("bob", "ab"), clock=clock, token="ann")
    ann = service.client

    async def kept(client):
        activity = [item async for item in client.activity(stop_at_end=True)]
        return len(await session_ids(client)), len(activity), len([entry async for entry in client.list_audit()])

    async with Client(service.address, token="bob") as bob:
        for client in [ann, bob] * 3:
            await client.ask("Hello")
            await client.set_kill_switch("x")
        cursors = [item.cursor async for item in ann.activity(stop_at_end=True)]
        await after_days(2)
        assert (await kept(ann), await kept(bob)) == ((0, 0, 3), (3, 3, 3))
        await after_days(2)
        assert (await kept(ann), await kept(bob)) == ((0, 0, 0), (3, 3, 0))
    with refused("OUT_OF_RANGE", "has expired", "cursor"):
        await anext(ann.activity(cursors[0], stop_at_end=True))
    assert [item async for item in ann.activity(cursors[-1], stop_at_end=True)] == []


@sqlite_only
async def test_it_is_off_by_default_and_a_period_must_be_positive(serve, model, clock, after_days):
    model.script, client = obedient, (await serve(clock=clock)).client
    await client.ask("Hello")
    await after_days(10_000)
    assert len(await session_ids(client)) == len([item async for item in client.activity(stop_at_end=True)]) == 1
    for days in ("0", "-1", "nan"):
        with pytest.raises(ConfigError, match=r"retention\.audit_days: Input should be greater than 0"):
            await serve(f"[retention]\naudit_days = {days}")


@sqlite_only
@pytest.mark.parametrize("begun_as", ["new", "format 1"])
async def test_the_file_shrinks(serve, model, db, clock, after_days, begun_as):
    if begun_as == "format 1":
        with closing(sqlite3.connect(db)) as connection:
            connection.executescript((Path(__file__).parents[1] / "promises/formats/format-1.sql").read_text())
    model.script, client = obedient, (await serve("[retention]\nsessions_days = 1e4", clock=clock)).client
    earlier = await session_ids(client)
    for seed in range(3):
        await client.ask([Image(b"\x89PNG\r\n\x1a\n" + random.Random(seed).randbytes(2 << 20), "image/png")])
    await after_days(1)
    assert db.stat().st_size > 6 << 20 and earlier < await session_ids(client)
    await after_days(1e4)
    assert sum(file.stat().st_size for file in db.parent.glob("turnwire.db*")) < 1 << 20
    assert bool(earlier - await session_ids(client)) == (begun_as == "format 1")
