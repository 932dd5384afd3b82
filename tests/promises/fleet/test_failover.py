"""Under load, the database fails over, or a replica is cut off from it. Nothing is lost, and no call repeats."""

import asyncio
import signal
from collections import Counter
from contextlib import asynccontextmanager, suppress

import psutil
import pytest

from scripts.fleet import Postgres
from tests.promises.fleet.programs import Standby, psql
from tests.promises.fleet.test_processes import any_of
from tests.support.events import statuses
from tests.support.promises import check_session
from tests.support.servers import ServerProcess, write_config
from tests.support.stores import eventually
from turnwire import Client, ToolContext, tool
from turnwire.testing import Call

pytestmark = [pytest.mark.fleet, pytest.mark.timeout(240)]
STEPS = 3
CALLERS = 8


class Load:
    """Callers that each start one run after another. Every run pays three times, and `pay` is not idempotent."""

    def __init__(self, model):
        model.script = lambda request: Call("pay", {"step": request.step}) if request.step < STEPS else "done"
        self.paid = []
        self.runs = []
        self.seen = {}
        """By session: each durable event that a caller was given."""
        self._callers = []
        self._stopping = False

        @tool
        async def pay(step: int, context: ToolContext) -> str:
            self.paid.append(context.call_id)
            await asyncio.sleep(0.02)
            return "paid"

        self.tools = [pay]

    def start(self, client):
        self._callers += [asyncio.create_task(self._call(client)) for _ in range(CALLERS)]

    async def _call(self, client):
        while not self._stopping:
            run = await client.run("go", toolsets=["bank"])
            self.runs.append(run)
            self.seen[run.session_id] = [event async for event in run if event.sequence]

    async def until_more_are_paid(self, count=40):
        goal = len(self.paid) + count

        async def is_reached():
            assert not [caller.result() for caller in self._callers if caller.done()]
            return len(self.paid) >= goal

        await eventually(is_reached)

    async def stop_and_check(self, client):
        self._stopping = True
        await asyncio.gather(*self._callers)
        outcomes = Counter()
        for run in self.runs:
            events = await check_session(client, run.session_id)
            assert (self.seen[run.session_id], events[-1].run_ended.text) == (events, "done")
            outcomes.update(statuses(events))
        assert {run.run_id async for run in client.list_runs()} == {run.run_id for run in self.runs}
        assert len(set(self.paid)) == len(self.paid) == STEPS * len(self.runs)
        assert outcomes == {"ok": len(self.paid)}


def kill_outright(postgres):
    """Every process at once, as when its machine loses power."""
    main = psutil.Process(postgres.process.pid)
    main.suspend()
    for process in [*main.children(), main]:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGKILL)


async def test_the_primary_is_killed_and_its_synchronous_standby_promoted(model, tmp_path, on_temporal):
    load, config, log = Load(model), write_config(tmp_path, model, on_temporal), tmp_path / "server.log"

    async def is_synchronous():
        return await asyncio.to_thread(psql, primary, "SELECT sync_state FROM pg_stat_replication") == "sync"

    with Postgres() as primary, Standby(primary) as standby:
        await eventually(is_synchronous)
        # The standby comes first, so the replicas must choose the one that takes writes.
        url = primary.url().replace("@", f"@127.0.0.1:{standby.port},")
        async with (
            ServerProcess(config, url, log) as one,
            ServerProcess(config, url, log) as other,
            Client(any_of([one, other])) as client,
            Client(other.address) as host,
            host.host("bank", load.tools),
        ):
            load.start(client)
            await load.until_more_are_paid()
            kill_outright(primary)
            await asyncio.to_thread(standby.promote)
            await load.until_more_are_paid()
            await load.stop_and_check(client)
    assert "Traceback" not in log.read_text()


@asynccontextmanager
async def link_to(port, connected):
    """Gives a port that relays to another. While `connected` is clear, bytes wait, as TCP's do in a partition."""

    async def carry(source, sink):
        with suppress(ConnectionError):
            while data := await source.read(1 << 16):
                await connected.wait()
                sink.write(data)
        await connected.wait()
        sink.close()

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            connected.set()


async def test_a_replica_is_cut_off_from_the_database_and_comes_back(postgres, db, model, tmp_path):
    load, log = Load(model), tmp_path / "server.log"
    config = write_config(tmp_path, model, "[timeouts]\nlease = 2")
    connected = asyncio.Event()
    connected.set()
    async with (
        link_to(postgres.port, connected) as port,
        ServerProcess(config, db.replace(f":{postgres.port}/", f":{port}/"), log) as cut_off,
        ServerProcess(config, db, log) as healthy,
        Client(cut_off.address) as stranded,
        Client(healthy.address) as client,
        client.host("bank", load.tools),
    ):

        async def has_taken_over():
            return any([run.receipt.attempts > 1 async for run in client.list_runs(state="ended")])

        load.start(stranded)
        await load.until_more_are_paid()
        connected.clear()
        await eventually(has_taken_over)
        connected.set()
        await load.until_more_are_paid()
        await load.stop_and_check(client)
    assert "Traceback" not in log.read_text()
