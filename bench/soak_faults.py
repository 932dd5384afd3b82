"""The processes of the soak, and what is done to them: tool hosts and servers are killed, terminated and frozen."""

import asyncio
import math
import multiprocessing
import os
import random
import signal
import sys
from collections import Counter
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from tests.support.servers import ServerProcess
from turnwire import Client, Tier, Tool, ToolContext, TurnwireError, tool

HOST_UPTIME_SECONDS = (0.1, 1.2)
SERVER_UPTIME_SECONDS = (0.5, 4.0)
FREEZE_SECONDS = (0.1, 2.5)
TOOL_SECONDS = (0.0, 0.3)
DRAIN_SECONDS = 60
ORDERS_FILE = "orders"

# Forked from a process that has imported the SDK, a host starts in a few milliseconds.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__, "turnwire.testing"])


def any_of(servers: list[ServerProcess]) -> str:
    """An address that gRPC resolves to the first of these that answers."""
    return "ipv4:" + ",".join(server.address for server in servers)


def executions(ledger: Path, session_id: str) -> Counter[str]:
    """By call id: how often a tool really began."""
    file = ledger / session_id
    return Counter(file.read_text().split() if file.exists() else ())


def refunds(ledger: Path) -> Counter[str]:
    """By order id: how often it was really refunded."""
    return executions(ledger, ORDERS_FILE)


def _enter(file: Path, line: str) -> None:
    with file.open("a") as opened:
        opened.write(f"{line}\n")


def bank_tools(ledger: Path, version: int, orderly: bool) -> list[Tool[..., object]]:
    async def act(context: ToolContext, cents: int = 1) -> str:
        _enter(ledger / context.session_id, context.call_id)
        await asyncio.sleep(random.Random(context.call_id).uniform(*TOOL_SECONDS))
        return "ok"

    async def refund_order(context: ToolContext, order_id: str) -> str:
        _enter(ledger / ORDERS_FILE, order_id)
        return await act(context)

    def find(context: ToolContext) -> str | None:
        return "ok" if executions(ledger, context.session_id)[context.call_id] else None

    wording = f"Version {version}."
    return [
        tool(act, name="look", description=wording, tier=Tier.READ_ONLY),
        # A steer that cancels a payment makes it unknown, which would hide those that a deploy made so.
        tool(act, name="pay", description=wording, abortable=not orderly),
        tool(act, name="refund", description=wording, tier=Tier.ALWAYS_CONFIRM, reconcile=find),
        tool(refund_order, description=wording, once_per=["order_id"], abortable=not orderly),
    ]


def run_host(address: str, ledger: Path, version: int, orderly: bool, ready: Connection) -> None:
    """The main function of a host process. It drains on SIGTERM."""

    async def serve() -> None:
        terminated = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
        while not terminated.is_set():
            with suppress(TurnwireError):  # No server is up just now.
                async with Client(address, reconnect_timeout=math.inf) as client:
                    bank = client.host("bank", bank_tools(ledger, version, orderly))
                    await bank.start()
                    ready.close()
                    await terminated.wait()
                    await bank.drain(DRAIN_SECONDS)
            await asyncio.sleep(0 if terminated.is_set() else 0.2)

    asyncio.run(serve())


async def _readable(descriptor: int) -> None:
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)


class HostProcess:
    """One instance of the toolset "bank"."""

    def __init__(self, address: str, ledger: Path, version: int, orderly: bool) -> None:
        self._ready, theirs = PROCESSES.Pipe(duplex=False)
        self.process = PROCESSES.Process(target=run_host, args=(address, ledger, version, orderly, theirs), daemon=True)
        self.process.start()
        theirs.close()

    async def registered(self) -> None:
        with self._ready:
            await _readable(self._ready.fileno())

    async def kill(self, how: signal.Signals = signal.SIGKILL) -> int | None:
        """Returns its exit code."""
        (self.process.terminate if how == signal.SIGTERM else self.process.kill)()
        await _readable(self.process.sentinel)
        return self.process.exitcode


class Faults:
    """Strikes each process again and again, until enough faults have been dealt."""

    def __init__(self, servers: list[ServerProcess], ledger: Path, wanted: int, seed: int, orderly: bool) -> None:
        self.dealt = Counter[str]()
        self.bad_exits = 0
        self._servers = servers
        self._ledger = ledger
        self._wanted = wanted
        self._random = random.Random(seed)
        self._orderly = orderly
        self._hosts: list[HostProcess] = []
        self._one_server_at_a_time = asyncio.Semaphore(1 if orderly else len(servers))

    @property
    def going_on(self) -> bool:
        return self.dealt.total() < self._wanted

    async def start_host(self) -> HostProcess:
        servers = self._random.sample(self._servers, len(self._servers))
        host = HostProcess(any_of(servers), self._ledger, self.dealt.total(), self._orderly)
        self._hosts.append(host)
        await host.registered()
        return host

    async def strike_host(self, host: HostProcess) -> None:
        while how := await self._next_signal("host", HOST_UPTIME_SECONDS):
            if how == signal.SIGSTOP:
                await self._freeze(host.process.pid)
                continue
            # An orderly deploy starts the successor first.
            successor = await self.start_host() if self._orderly else None
            self._count_exit(how, await host.kill(how))
            self._hosts.remove(host)
            host = successor or await self.start_host()

    async def strike_server(self, server: ServerProcess) -> None:
        while how := await self._next_signal("server", SERVER_UPTIME_SECONDS):
            async with self._one_server_at_a_time:
                if how == signal.SIGSTOP:
                    await self._freeze(server.process.pid)
                else:
                    self._count_exit(how, await server.kill(how))
                    await server.start()

    async def stop_hosts(self) -> None:
        await asyncio.gather(*(host.kill() for host in self._hosts))

    async def _next_signal(self, victim: str, uptime: tuple[float, float]) -> signal.Signals | None:
        await asyncio.sleep(self._random.uniform(*uptime))
        if not self.going_on:
            return None
        choices = [signal.SIGTERM] if self._orderly else [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP]
        how = self._random.choice(choices)
        self.dealt[f"{how.name} to a {victim}"] += 1
        if self.dealt.total() % 50 == 0:
            print(f"fault {self.dealt.total()} of {self._wanted}", file=sys.stderr)
        return how

    async def _freeze(self, pid: int | None) -> None:
        assert pid is not None
        os.kill(pid, signal.SIGSTOP)
        try:
            await asyncio.sleep(self._random.uniform(*FREEZE_SECONDS))
        finally:
            os.kill(pid, signal.SIGCONT)

    def _count_exit(self, how: signal.Signals, code: int | None) -> None:
        self.bad_exits += code != (0 if how == signal.SIGTERM else -how)
