"""The processes that a benchmark measures, and the standard workload."""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from turnwire import Client
from turnwire import v1 as pb

HERE = Path(__file__).parent
BUILD = HERE.parent / "build" / "bench"
STEPS = 10
CHARACTERS_PER_STEP = 250


def environment() -> dict[str, str]:
    """Ours, but with modules compiled once and not at every start, as they are for users."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}


@contextmanager
def started(*arguments: str) -> Iterator[tuple[psutil.Process, str]]:
    """A Python program, and the last word of its first line: its address."""
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            yield psutil.Process(process.pid), process.stdout.readline().split()[-1]
        finally:
            process.kill()


@contextmanager
def model_server(*flags: str) -> Iterator[str]:
    with started("-m", "bench.model_server", *flags) as (_, url):
        yield url


@contextmanager
def folder() -> Iterator[Path]:
    """Beside the checkout, since a temporary folder may be in memory, where a sync costs nothing."""
    BUILD.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUILD) as name:
        yield Path(name)


class Turnwire:
    def __init__(self, process: psutil.Process, address: str) -> None:
        self.process = process
        self.address = address

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def megabytes(self) -> float:
        return self.process.memory_info().rss / 1e6

    def peak_megabytes(self) -> float:
        """The kernel's own high-water mark, which misses no spike. Only on Linux."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def write_config(
    home: Path, window: int = 10_000_000, api: str = "openai-chat", extra: str = "", **providers: str
) -> None:
    """Each provider is given as its name and its address."""
    settings = f'api = "{api}"\ncontext_window = {window}\n'
    sections = [f'[providers.{name}]\nbase_url = "{url}"\n{settings}' for name, url in providers.items()]
    (home / "turnwire.toml").write_text(extra + "".join(sections))


@contextmanager
def turnwire(
    home: Path, window: int = 10_000_000, api: str = "openai-chat", extra: str = "", **providers: str
) -> Iterator[Turnwire]:
    """`turnwire serve` with its defaults: SQLite, synced, and every check on."""
    write_config(home, window, api, extra, **providers)
    flags = ("--config", str(home / "turnwire.toml"), "--db", str(home / "turnwire.db"), "--listen", "127.0.0.1:0")
    with started("-m", "turnwire_server", "serve", "--log-level", "error", *flags) as (process, address):
        yield Turnwire(process, address)


async def lookup(key: str) -> str:
    """Look a key up."""
    return "v" * 1024


@dataclass
class Conversations:
    """What came of some runs."""

    steps: int = 0
    heard: list[tuple[float, str]] = field(default_factory=list)
    """Each piece of text, and when it came."""
    run_seconds: list[float] = field(default_factory=list)


async def converse(
    client: Client | Sequence[Client],
    runs: int,
    concurrency: int,
    options: Sequence[dict[str, Any]] = (),
    spread_seconds: float = 0,
) -> Conversations:
    """The standard conversation, many times. `options` may give each run some of its own."""
    slots = asyncio.Semaphore(concurrency)
    done = Conversations()

    clients = [client] if isinstance(client, Client) else client

    async def one(number: int, own: dict[str, Any]) -> None:
        await asyncio.sleep(spread_seconds * number / runs)
        caller = clients[number % len(clients)]
        async with slots:
            began = time.perf_counter()
            async for event in await caller.run("go", model="bench:bench", **{"tools": [lookup]} | own):
                kind = event.WhichOneof("kind")
                if kind == "text_delta":
                    done.heard.append((time.time(), event.text_delta.text))
                elif kind == "run_ended":
                    receipt = event.run_ended.receipt
                    if (
                        receipt.stop_reason != pb.STOP_REASON_COMPLETED
                        or receipt.attempts != 1
                        or receipt.tools.ok != receipt.tools.total
                    ):
                        raise SystemExit(f"a run went wrong: {receipt}")
                    done.steps += receipt.tools.ok + 1
            done.run_seconds.append(time.perf_counter() - began)

    await asyncio.gather(*(one(*each) for each in enumerate(options or [{}] * runs)))
    return done
