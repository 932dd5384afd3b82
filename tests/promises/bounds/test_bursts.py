import asyncio
import itertools

import pytest

from tests.support.gating import principal
from tests.support.stores import open_database
from turnwire_server.commands import backlog, bursts
from turnwire_server.util.tasks import Tasks


async def test_a_burst_that_pauses_and_goes_on_is_held_again_with_its_starts_that_wait(db, monkeypatch):
    monkeypatch.setattr(backlog, "SLOT_SECONDS", 60)
    monkeypatch.setattr(bursts, "MAX_BURST_SECONDS", 60)
    monkeypatch.setattr(bursts, "BURST_SECONDS", 60)
    database, tasks = await open_database(str(db)), Tasks()
    starts = backlog.Backlog(database, limit=1_000_000, has_neighbours=lambda: True)
    admitted, may_finish = asyncio.Queue(), asyncio.Event()

    async def start():
        async with starts.slot("busy"):
            admitted.put_nowait(None)
            await may_finish.wait()

    async def pour(count):
        """One for each pass of the loop, as gRPC hands them over."""
        for _ in range(count):
            tasks.spawn(start())
            await asyncio.sleep(0)

    await pour(bursts.BURST_STARTS - 1)
    for _ in range(backlog.STARTS_AT_ONCE):
        await admitted.get()

    await pour(bursts.BURST_STARTS)
    pouring = tasks.spawn(pour(500_000))
    may_finish.set()
    for _ in range(5):  # An admission needs only one query.
        await database.query("SELECT 1")
    assert admitted.empty()

    pouring.cancel()
    await admitted.get()
    await tasks.close()
    await database.close()


async def test_another_tenants_starts_do_not_prolong_a_burst(monkeypatch):
    monkeypatch.setattr(bursts, "MAX_BURST_SECONDS", 600)
    arrivals, tasks = bursts.Bursts(), Tasks()

    async def pour():
        for number in itertools.count():
            await arrivals.arrive(f"tenant {number}")
            await asyncio.sleep(0)

    pouring = tasks.spawn(pour())
    for _ in range(bursts.BURST_STARTS):
        await arrivals.arrive("busy")
    assert not pouring.done()
    await tasks.close()


@pytest.mark.parametrize(("others", "watched"), [("", False), (principal("bob", "other"), True)])
async def test_bursts_are_looked_for_only_where_there_is_another_tenant(serve, model, monkeypatch, others, watched):
    tenants, model.script = [], ["Done."]
    monkeypatch.setattr(bursts.Bursts, "arrive", lambda _, tenant: asyncio.sleep(0, tenants.append(tenant)))
    await (await serve(principal("ann") + others, token="ann")).client.ask("go")
    assert tenants == ["default"] * watched
