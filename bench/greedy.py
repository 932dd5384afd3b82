"""One greedy end user, beside others of the same tenant: python -m bench.greedy [NAME ...]

Each way of being greedy gets a fresh server with the default limits, and `all` plays them together. In a process of its
own, other users make short runs one after another, and ask whether the server is ready. It exits with 1 if a short run
takes a second, the server and its file readers pass 600 MB, or it is ever not ready.
"""

import asyncio
import json
import socket
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from itertools import count
from typing import Any

import aiohttp
import grpc
import psutil
import uvloop

from bench import rig
from tests.support.greedy import MIB, bulky_png, chat_body, slow_pdf, vast_png
from tests.support.web import JWT, signed
from turnwire import Client, TurnwireError
from turnwire import v1 as pb

MAX_SECONDS = 1
MAX_MEGABYTES = 600
AGENTS = """
[tenants.default]
max_concurrent_runs = 50
[limits]
max_http_requests = 500
[agents.quick]
model = "quick:m"
[agents.slow]
model = "slow:m"
[agents.waiting]
model = "calling:m"
deferred_tools = [{ name = "lookup" }]
"""


class Greedy:
    """One user's requests. `answers` counts how they ended."""

    def __init__(self, client: Client, http: aiohttp.ClientSession) -> None:
        self.client = client
        self.http = http
        self.answers: Counter[str] = Counter()
        self._chat_ids = (f"chat{number}" for number in count())

    async def at_once(self, requests: Iterable[Awaitable[Any]]) -> list[Any]:
        async def one(request: Awaitable[Any]) -> Any:
            try:
                answer = await request
            except (TurnwireError, grpc.RpcError) as error:
                refusal = error if isinstance(error, TurnwireError) else TurnwireError.from_rpc(error)
                self.answers[refusal.reason or refusal.code.name] += 1
                return None
            self.answers[answer if isinstance(answer, str) else "served"] += 1
            return answer

        return [each for each in await asyncio.gather(*map(one, requests)) if each is not None]

    async def post(self, path: str, body: bytes) -> str:
        try:
            async with self.http.post(path, data=body, headers={"content-type": "application/json"}) as response:
                await response.read()
                return response.headers.get("turnwire-reason", "served")
        except aiohttp.ClientOSError:
            return "closed while sending"

    def chat(self, agent: str = "slow", **message: Any) -> Awaitable[str]:
        return self.post(f"/chat/{agent}", json.dumps(chat_body(next(self._chat_ids), **message)).encode())

    async def pdfs(self) -> None:
        await self.at_once(self.chat(file=slow_pdf()) for _ in range(10))

    async def images(self) -> None:
        await self.at_once([self.chat(file=vast_png(number)) for number in range(10)])

    async def uploads(self) -> None:
        await self.at_once([self.chat(file=bulky_png(23 * MIB, seed)) for seed in range(16)])

    async def texts(self) -> None:
        await self.at_once([self.chat(text="word " * (24 * MIB // 5)) for _ in range(16)])

    async def grpc_uploads(self) -> None:
        await self.at_once([self.client.ask(bulky_png(24 * MIB, seed), agent="slow") for seed in range(16)])

    async def steers(self) -> None:
        """A large one on each of as many Run streams as it can open, and then small ones behind those."""
        runs = await self.at_once(self.client.run("hello", agent="waiting") for _ in range(16))
        await self.at_once([run.follow_up(bulky_png(24 * MIB, seed)) for seed, run in enumerate(runs)])
        await self.at_once([run.follow_up("more") for run in runs[:2] for _ in range(10)])

    async def forks(self) -> None:
        """Then it talks in each fork, and reads each back."""
        for original in await self.at_once([self.client.ask(bulky_png(19_000_000), agent="quick")]):
            forks = await self.at_once(self.client.fork_session(original.session_id) for _ in range(20))
            await self.at_once(self.client.ask("more", agent="slow", session_id=each.session_id) for each in forks)
            await self.at_once(self.client.blob(each.session_id, pb.Blob(blob_id="1.0")) for each in forks)

    async def waiting_chats(self) -> None:
        await self.at_once(self.chat("waiting") for _ in range(50))

    async def streams(self) -> None:
        """Over HTTP and over gRPC, and never read."""
        for result in await self.at_once([self.client.ask("hello", agent="quick")]):
            watch = pb.WatchRequest(session_id=result.session_id)
            data = watch.SerializeToString()
            framed = {
                "data": b"\0" + len(data).to_bytes(4) + data,
                "headers": {"content-type": "application/connect+proto"},
            }
            async with AsyncExitStack() as streams:
                for _ in range(500):
                    await streams.enter_async_context(self.http.post("/turnwire.v1.AgentService/Watch", **framed))
                    streams.callback(self.client.stubs.agent.Watch(watch).cancel)
                await asyncio.sleep(2)
                await self.at_once([self.chat("quick")])

    async def all(self) -> None:
        """Waiting chats and streams come last, since they would only shut out the rest."""
        await asyncio.gather(*(getattr(self, name)() for name in NAMES[:-3]))
        await self.streams()
        await self.waiting_chats()


NAMES = ("pdfs", "images", "forks", "uploads", "texts", "grpc_uploads", "steers", "waiting_chats", "streams", "all")


async def neighbours(url: str) -> None:
    """Runs until its stdin closes, and then prints how its runs and its probes went."""
    async with aiohttp.ClientSession(url) as http:

        async def short_run(number: int) -> float:
            started = time.perf_counter()
            headers = {"authorization": f"Bearer {signed(f'neighbour{number // 50}')}"}
            async with http.post("/chat/quick", json=chat_body(str(number)), headers=headers) as response:
                if b'"type":"finish"' not in (reply := await response.read()):
                    raise SystemExit(f"a neighbour's run failed: {reply!r}")
            return time.perf_counter() - started

        await short_run(0)
        print("ready", flush=True)
        closed = asyncio.ensure_future(asyncio.to_thread(sys.stdin.read))
        seconds, not_ready = [await short_run(1)], 0
        while not closed.done():
            seconds.append(await short_run(len(seconds) + 1))
            async with http.get("/readyz") as response:
                not_ready += response.status != 200
            await asyncio.sleep(0.02)
        print(json.dumps({"runs": len(seconds), "worst": max(seconds), "not_ready": not_ready}))


def peak_with_readers(server: rig.Turnwire, is_over: asyncio.Event) -> float:
    """Sampled, and never less than the server's own high-water mark."""
    peak = 0.0
    while not is_over.is_set():
        with suppress(psutil.Error):
            # A reader shares the server's memory for the moment before it begins.
            readers = [each for each in server.process.children() if "serve" not in each.cmdline()]
            peak = max(peak, server.megabytes() + sum(each.memory_info().rss for each in readers) / 1e6)
        time.sleep(0.02)
    return max(peak, server.peak_megabytes())


async def measure(name: str, **providers: str) -> bool:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        listen = f"127.0.0.1:{spare.getsockname()[1]}"
    extra = f'http_listen = "{listen}"\n{JWT}{AGENTS}'
    with rig.folder() as home, rig.turnwire(home, 128_000, extra=extra, **providers) as server:
        arguments = ("-m", "bench.greedy", "--neighbours", f"http://{listen}")
        prober = await asyncio.create_subprocess_exec(sys.executable, *arguments, stdin=-1, stdout=-1)
        assert prober.stdout is not None
        await prober.stdout.readline()
        is_over = asyncio.Event()
        peak = asyncio.create_task(asyncio.to_thread(peak_with_readers, server, is_over))
        token = signed("greedy")
        http = aiohttp.ClientSession(
            f"http://{listen}", headers={"authorization": f"Bearer {token}"}, connector=aiohttp.TCPConnector(limit=0)
        )
        started = time.perf_counter()
        try:
            async with http, Client(server.address, token=token) as client:
                greedy = Greedy(client, http)
                await getattr(greedy, name)()
        finally:
            is_over.set()
        others = json.loads((await prober.communicate(b"stop"))[0])
        disk = (home / "turnwire.db").stat().st_size / 1e6
        print(
            f"{name:13} {time.perf_counter() - started:4.0f} s; peak {await peak:3.0f} MB; disk {disk:3.0f} MB; "
            f"worst of {others['runs']:4} short runs {others['worst']:.2f} s; not ready {others['not_ready']} times; "
            f"{dict(greedy.answers)}",
            flush=True,
        )
        return others["worst"] < MAX_SECONDS and await peak < MAX_MEGABYTES and not others["not_ready"]


def main(names: Sequence[str]) -> None:
    with (
        rig.model_server("--steps", "1", "--deltas", "1") as quick,
        rig.model_server("--steps", "1", "--gap-ms", "20") as slow,
        rig.model_server("--steps", "2", "--deltas", "1") as calling,
    ):
        held = [uvloop.run(measure(name, quick=quick, slow=slow, calling=calling)) for name in names or NAMES]
    sys.exit(not all(held))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--neighbours"]:
        uvloop.run(neighbours(sys.argv[2]))
    else:
        main(sys.argv[1:])
