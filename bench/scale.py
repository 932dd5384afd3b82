"""Memory and latency under strain: python -m bench.scale [NAME ...]"""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from itertools import count
from pathlib import Path
from statistics import median, quantiles
from typing import TypeVar
from urllib.parse import SplitResult, urlsplit

import uvloop

from bench import rig
from turnwire import Client, Deferred, Tier, Tool, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply, Request, ScriptedModel

Result = TypeVar("Result")
STAMPS: list[float] = []
SUMS = count()
PACED_RUN_SECONDS = 10
"""Ten replies of 50 deltas, 20 ms apart, if the model server's timers were never late."""


def spread(seconds: Sequence[float]) -> str:
    cuts = quantiles(seconds, n=100, method="inclusive")
    return f"median {cuts[49] * 1000:.1f} ms, p99 {cuts[98] * 1000:.1f} ms, worst {max(seconds) * 1000:.1f} ms"


async def meanwhile(work: Awaitable[object], sample: Callable[[], Awaitable[Result]]) -> list[Result]:
    task = asyncio.ensure_future(work)
    samples = []
    while not task.done():
        samples.append(await sample())
    await task
    return samples


async def peak_megabytes(server: rig.Turnwire, work: Awaitable[object]) -> float:
    return max(await meanwhile(work, lambda: asyncio.sleep(0.05, server.megabytes())))


def stamped(request: Request) -> Reply:
    """One token, and then silence. The time is noted just before the token is written."""
    STAMPS.append(time.perf_counter())
    return Reply("first", hold=Gate())


async def probe(client: Client) -> tuple[float, float, float]:
    """Seconds from the first token to the client, from abort to run_ended, and for the whole run."""
    began = time.perf_counter()
    run = await client.run("go", model="probe:m")
    async for event in run:
        if event.HasField("text_delta"):
            heard = time.perf_counter()
            await run.abort()
    return heard - STAMPS.pop(), time.perf_counter() - heard, time.perf_counter() - began


async def _paced_at_once(runs: int) -> tuple[float, float]:
    """The seconds until the last run has ended, and the server's peak memory."""
    with rig.model_server("--gap-ms", "20") as url, rig.folder() as home, rig.turnwire(home, bench=url) as server:
        async with Client(server.address) as client:
            work = asyncio.ensure_future(rig.converse(client, runs, runs))
            peak = await peak_megabytes(server, work)
            assert work.result().steps == runs * rig.STEPS
            return max(work.result().run_seconds), peak


async def _model_alone(runs: int) -> float:
    """The seconds that the model server takes for as many runs' replies, with a caller that does nothing else."""

    async def replies(url: SplitResult) -> float:
        reader, writer = await asyncio.open_connection(url.hostname, url.port)
        began = time.perf_counter()
        for _ in range(rig.STEPS):
            writer.write(b"POST /v1/chat/completions HTTP/1.1\r\ncontent-length: 0\r\n\r\n")
            await reader.readuntil(b"\r\n0\r\n\r\n")
        writer.close()
        return time.perf_counter() - began

    with rig.model_server("--gap-ms", "20") as url:
        return max(await asyncio.gather(*(replies(urlsplit(url)) for _ in range(runs))))


async def keeping_pace() -> str:
    rounds = [((await _paced_at_once(300))[0], await _model_alone(300)) for _ in range(5)]
    ours, alone = map(median, zip(*rounds, strict=True))
    return (
        f"300 paced runs at once: {ours:.1f} s, {ours / alone:.2f} times the {alone:.1f} s of the model server alone, "
        f"and {ours / PACED_RUN_SECONDS:.2f} times its nominal {PACED_RUN_SECONDS} s"
    )


async def concurrent() -> str:
    seconds, peak = await _paced_at_once(1000)
    return f"1,000 paced runs at once: {seconds:.0f} s, no error, peak {peak:.0f} MB"


async def waiting() -> str:
    return f"10,000 runs waiting for approval: {await _growth(tool(rig.lookup, tier=Tier.ALWAYS_CONFIRM))}"


async def deferred() -> str:
    async def lookup(key: str) -> Deferred:
        return Deferred()

    return f"10,000 deferred calls: {await _growth(tool(lookup))}"


async def _growth(lookup: Tool[..., object]) -> str:
    """What the server's memory grows by while 10,000 runs come to wait for this tool."""
    slots = asyncio.Semaphore(16)
    with rig.model_server() as url, rig.folder() as home, rig.turnwire(home, bench=url) as server:
        async with Client(server.address) as client, client.host("waits", [lookup]):

            async def suspend() -> None:
                async with slots:
                    result = await client.ask("go", model="bench:bench", toolsets=["waits"], return_on_wait=True)
                    assert result.pending_approvals or result.pending_calls

            await suspend()
            before = server.megabytes()
            await asyncio.gather(*(suspend() for _ in range(10_000)))
            growth = server.megabytes() - before
            running = [run async for run in client.list_runs(state="running")]
            return f"{growth:+.0f} MB, {len(running)} with a worker"


async def latency() -> str:
    with ScriptedModel(stamped) as model, rig.folder() as home, rig.turnwire(home, probe=model.base_url) as server:
        async with Client(server.address) as client:
            await probe(client)
            tokens, aborts, _ = zip(*[await probe(client) for _ in range(500)], strict=True)
            return f"first token to client: {spread(tokens)}\nabort to run_ended: {spread(aborts)}"


async def history() -> str:
    with (
        rig.model_server("--steps", "21") as short,
        rig.model_server("--steps", "1052") as long,
        rig.folder() as home,
        rig.turnwire(home, bench=short, long=long) as server,
    ):
        marks: dict[str, float] = {}

        async def lookup(key: str) -> str:
            if key in ("k950", "k1050"):
                marks[key] = server.cpu_seconds()
            return await rig.lookup(key)

        async with Client(server.address) as client:
            await rig.converse(client, 1, 1)
            before = server.cpu_seconds()
            steps = (await rig.converse(client, 20, 1)).steps
            early = (server.cpu_seconds() - before) / steps * 1000
            await (await client.run("go", model="long:bench", tools=[lookup], max_steps=2000)).result()
            late = (marks["k1050"] - marks["k950"]) / 100 * 1000
            return (
                f"server CPU for a step: {early:.2f} ms at step 10, {late:.2f} ms at step 1,000 ({late / early:.1f}x)"
            )


def busy(request: Request) -> Reply | str:
    """A hundred different calls at every step, for as long as it has tools."""
    if not request.tools or request.tools_forbidden:
        return "Done."
    return Reply(calls=[Call("calculator", {"expression": f"{next(SUMS)}+1"}) for _ in range(100)])


async def _long_session(client: Client) -> tuple[str, int]:
    """A session of about 100,000 events, and their number."""
    run = await client.run("go", model="busy:m", builtin_tools=["calculator"], max_steps=330)
    await run.result()
    return run.session_id, (await client.get_session(run.session_id)).last_sequence


async def sharing() -> str:
    """A short run's time beside what else its client's one stream may carry."""
    with (
        ScriptedModel(busy) as model,
        ScriptedModel(stamped) as probed,
        rig.folder() as home,
        rig.turnwire(home, 128_000, busy=model.base_url, probe=probed.base_url) as server,
    ):
        async with Client(server.address) as client:
            session_id, events = await _long_session(client)
            model.requests.clear()

            async def short_run() -> float:
                return (await probe(client))[2]

            replay_seconds = []

            async def replay() -> None:
                began = time.perf_counter()
                async for _ in client.watch(session_id, stop_at_end=True):
                    pass
                replay_seconds.append(time.perf_counter() - began)

            await replay()
            alone = [await short_run() for _ in range(201)][1:]
            async with client.watch(session_id) as unread:
                # A `Run` reads its frames whether or not anyone iterates it, so this one is left as a bare stream.
                attach = pb.RunRequest(attach=pb.Attach(run_id=(await anext(unread)).run_id))
                unread_run = await client._connection.listen(attach)
                await unread_run.read()
                beside_unread = [await short_run() for _ in range(200)]
                unread_run.cancel()
            beside_replay = await meanwhile(replay(), short_run)
            afterwards = [await short_run() for _ in range(200)]
    return (
        f"a short run alone: {spread(alone)}\n  beside an unread run and watch: {spread(beside_unread)}\n"
        f"  beside a replay of {events:,} events: {spread(beside_replay)}\n  alone again: {spread(afterwards)}\n"
        f"the replay takes {replay_seconds[0]:.1f} s alone, and {replay_seconds[1]:.1f} s beside runs"
    )


async def opening() -> str:
    with ScriptedModel(busy) as model, ScriptedModel(stamped) as probed, rig.folder() as home:
        with rig.turnwire(home, 128_000, busy=model.base_url) as server:
            async with Client(server.address) as client:
                session_id, events = await _long_session(client)
        model.requests.clear()
        with (
            rig.model_server("--steps", "1") as url,
            rig.turnwire(home, 128_000, bench=url, probe=probed.base_url) as server,
        ):
            async with Client(server.address) as client:
                quiet = [(await probe(client))[2] for _ in range(50)][1:]
                began = time.perf_counter()
                again = client.ask("again", model="bench:bench", session_id=session_id)
                during = [each[2] for each in await meanwhile(again, lambda: probe(client))]
                took = f"a run in a session of {events:,} events, after a restart: {time.perf_counter() - began:.1f} s"
                return f"{took}\n  other runs meanwhile: {spread(during)}\n  and before: {spread(quiet)}"


async def long_sessions() -> str:
    """The time for the next turn of a compacted session, after a restart."""
    costs = []
    for steps in (3, 330):
        with ScriptedModel(busy) as model, rig.folder() as home:
            with rig.turnwire(home, 128_000, busy=model.base_url) as server:
                async with Client(server.address) as client:
                    result = await client.ask("go", model="busy:m", builtin_tools=["calculator"], max_steps=steps)
                    await client.ask("and?", model="busy:m", session_id=result.session_id)
                    # Each leaves about a third, and both sessions must end with about as much to send to the model.
                    for _ in range(5):
                        await client.compact_session(result.session_id)
                    await client.ask("warm up", model="busy:m")
                    events = (await client.get_session(result.session_id)).last_sequence
            model.requests.clear()
            rounds = [await _turn_after_restart(home, model.base_url, result.session_id) for _ in range(5)]
            costs.append((events, median(rounds)))
    figures = ", ".join(f"{cost * 1000:.1f} ms at {events:,} events" for events, cost in costs)
    return f"the next turn after a restart: {figures} ({costs[1][1] / costs[0][1]:.1f}x)"


async def _turn_after_restart(home: Path, url: str, session_id: str) -> float:
    with rig.turnwire(home, 128_000, busy=url) as server:
        async with Client(server.address) as client:
            for _ in range(3):
                await client.ask("warm up", model="busy:m")
            began = time.perf_counter()
            await client.ask("again", model="busy:m", session_id=session_id)
            return time.perf_counter() - began


async def stalled() -> str:
    return "\n".join([await _with_stalled_readers(0), await _with_stalled_readers(20)])


async def _with_stalled_readers(readers: int) -> str:
    """A session logs 60 MB of results, and its readers read none of it."""

    async def fetch() -> str:
        return "v" * 100_000

    with ScriptedModel(stamped) as probed, rig.folder() as home, rig.turnwire(home, probe=probed.base_url) as server:
        async with Client(server.address) as client, Client(server.address) as deaf:
            session_id = (await client.invoke("fetch", tools=[fetch])).session_id
            streams = [deaf.stubs.agent.Watch(pb.WatchRequest(session_id=session_id)) for _ in range(readers)]

            async def flood() -> None:
                for _ in range(300):
                    await client.invoke("fetch", tools=[fetch], session_id=session_id)

            # The first half fills gRPC's own windows.
            await flood()
            work = asyncio.ensure_future(meanwhile(flood(), lambda: probe(client)))
            peak = await peak_megabytes(server, work)
            for stream in streams:
                stream.cancel()
            others = spread([each[2] for each in work.result()])
            return f"{readers:2} stalled readers: peak {peak:.0f} MB; other runs {others}"


MEASURES = {
    each.__name__: each
    for each in (
        keeping_pace,
        concurrent,
        waiting,
        deferred,
        latency,
        history,
        opening,
        long_sessions,
        stalled,
        sharing,
    )
}


def main(names: Sequence[str]) -> None:
    for name in names or MEASURES:
        print(uvloop.run(MEASURES[name]()), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
