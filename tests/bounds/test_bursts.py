import asyncio

from tests.support.stores import open_database
from turnwire_server.admission import backlog, bursts
from turnwire_server.tasks import Tasks


async def test_a_burst_that_pauses_and_goes_on_is_held_again_with_its_starts_that_wait(db, monkeypatch):
    monkeypatch.setattr(backlog, "TURN_SECONDS", 60)
    monkeypatch.setattr(bursts, "MAX_HOLD_SECONDS", 60)
    monkeypatch.setattr(bursts, "BURST_SECONDS", 60)
    database, tasks = await open_database(str(db)), Tasks()
    starts = backlog.Backlog(database, limit=1_000_000)
    admitted, may_finish = asyncio.Queue(), asyncio.Event()

    async def start():
        async with starts.turn("busy"):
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
