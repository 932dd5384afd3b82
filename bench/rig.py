"""The processes that a benchmark measures, and the standard workload."""

import asyncio
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from turnwire import Client
from turnwire import v1 as pb

HERE = Path(__file__).parent
BUILD = HERE.parent / "build" / "bench"
STEPS = 10
CHARACTERS_PER_STEP = 250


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
    with started(str(HERE / "model_server.py"), *flags) as (_, url):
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


@contextmanager
def turnwire(home: Path, window: int = 10_000_000, **providers: str) -> Iterator[Turnwire]:
    """`turnwire serve` with its defaults: SQLite, synced, and every check on."""
    sections = [
        f'[providers.{name}]\nbase_url = "{url}"\ncontext_window = {window}\n' for name, url in providers.items()
    ]
    (home / "turnwire.toml").write_text("".join(sections))
    flags = ("--config", str(home / "turnwire.toml"), "--db", str(home / "turnwire.db"), "--listen", "127.0.0.1:0")
    with started("-m", "turnwire_server", "serve", "--log-level", "warning", *flags) as (process, address):
        yield Turnwire(process, address)


async def lookup(key: str) -> str:
    """Look a key up."""
    return "v" * 1024


async def converse(client: Client, runs: int, concurrency: int) -> tuple[int, int]:
    """The standard conversation, many times. Returns the steps made and the characters streamed."""
    slots = asyncio.Semaphore(concurrency)

    async def one() -> tuple[int, int]:
        async with slots:
            steps = characters = 0
            async for event in await client.run("go", model="bench:bench", tools=[lookup]):
                kind = event.WhichOneof("kind")
                if kind == "text_delta":
                    characters += len(event.text_delta.text)
                elif kind == "run_ended":
                    receipt = event.run_ended.receipt
                    if receipt.stop_reason != pb.STOP_REASON_COMPLETED or receipt.attempts != 1:
                        raise SystemExit(f"a run went wrong: {receipt}")
                    steps = receipt.tools.ok + 1
            return steps, characters

    counts = await asyncio.gather(*(one() for _ in range(runs)))
    return sum(steps for steps, _ in counts), sum(characters for _, characters in counts)
