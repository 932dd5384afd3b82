"""What a burst of starts does: python -m bench.bursts {neighbour,rate-limit} [--store STORE] [--runs N]

`neighbour` starts 2,000 runs at once as one tenant, while another tenant makes one short run after another from a
process of its own. `rate-limit` starts 300 runs against a provider that accepts 20 requests a second.
The stores "postgresql" and "temporal" need those programs, as `make fleet` does.
"""

import argparse
import asyncio
import json
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager

import uvloop

from bench import rig
from scripts.fleet import Postgres, Temporal
from turnwire import Client

REQUESTS_PER_SECOND = 20


def token(tenant: str) -> str:
    return f"{tenant}-token-for-the-benchmark"


@contextmanager
def server(store: str, *model_flags: str) -> Iterator[str]:
    """A server with the default limits and two tenants, and its address."""
    with rig.folder() as home, ExitStack() as running:
        model = running.enter_context(rig.model_server("--steps", "1", "--deltas", "5", *model_flags))
        config = f'default_model = "bench:bench"\n[providers.bench]\nbase_url = "{model}"\ncontext_window = 100_000\n'
        for tenant in ("busy", "quiet"):
            config += f'[principals.{tenant}]\ntenant = "{tenant}"\nscopes = ["run"]\ntoken = "{token(tenant)}"\n'
        db = str(home / "turnwire.db") if store == "sqlite" else running.enter_context(Postgres()).url()
        if store == "temporal":
            config += f'[temporal]\naddress = "{running.enter_context(Temporal()).address}"\n'
        (home / "turnwire.toml").write_text(config)
        flags = ("--config", str(home / "turnwire.toml"), "--db", db, "--listen", "127.0.0.1:0")
        yield running.enter_context(rig.started("-m", "turnwire_server", "serve", "--log-level", "error", *flags))[1]


def burst(address: str, runs: int) -> dict[str, float]:
    """Starts all the runs at once, and waits for them."""

    async def ask_all() -> dict[str, float]:
        async with Client(address, token=token("busy")) as client:
            await client.ask("warm up")
            await asyncio.sleep(1)
            began = time.perf_counter()
            results = await asyncio.gather(*(client.ask("go") for _ in range(runs)))
            return {
                "completed": sum(bool(each.text) for each in results),
                "seconds": time.perf_counter() - began,
                "refused_requests": sum(each.receipt.model_calls - bool(each.text) for each in results),
            }

    return uvloop.run(ask_all())


async def beside_a_burst(address: str, runs: int) -> dict[str, float]:
    seconds = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        async with Client(address, token=token("quiet")) as client:
            await client.ask("warm up")
            bursting = process.submit(burst, address, runs)
            while not bursting.done():
                began = time.perf_counter()
                if not (await client.ask("go")).text:
                    raise SystemExit("a short run went wrong")
                seconds.append(time.perf_counter() - began)
                await asyncio.sleep(0.05)
    short = {"short_runs": len(seconds), "median_seconds": statistics.median(seconds), "worst_seconds": max(seconds)}
    return bursting.result() | short


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["neighbour", "rate-limit"])
    parser.add_argument("--store", choices=["sqlite", "postgresql", "temporal"], default="sqlite")
    parser.add_argument("--runs", type=int)
    options = parser.parse_args()
    if options.case == "neighbour":
        with server(options.store) as address:
            figures = uvloop.run(beside_a_burst(address, options.runs or 2000))
    else:
        runs = options.runs or 300
        with server(options.store, "--per-second", str(REQUESTS_PER_SECOND)) as address:
            figures = burst(address, runs) | {"ideal_seconds": runs / REQUESTS_PER_SECOND}
    print(json.dumps({name: round(value, 3) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
