"""The same measurement as peers.py, for Turnwire.

    python -m bench.steps BASE_URL RUNS CONCURRENCY [API [SPREAD_SECONDS [CLIENTS]]]

It uses only what the released commit has, so it measures whichever Turnwire this Python has installed.
"""

import json
import sys
import time
from contextlib import AsyncExitStack
from statistics import fmean, quantiles

import uvloop

from bench import rig
from bench.model_replies import WORD
from bench.model_server import STAMP_RANGE
from turnwire import Client

API_SETTINGS = {"chat": "openai-chat", "responses": "openai-responses", "messages": "anthropic"}


def text_delays_ms(heard: list[tuple[float, str]]) -> list[float]:
    """For each delta of a paced model, from its write to the caller's loop. A burst has no stamps, and so none."""
    stamps = ((at, text[start : start + len(WORD)]) for at, text in heard for start in range(0, len(text), len(WORD)))
    return [(at * 1000 - int(stamp)) % STAMP_RANGE for at, stamp in stamps if stamp != WORD]


async def measure(server: rig.Turnwire, runs: int, concurrency: int, spread_seconds: float, clients: int) -> None:
    async with AsyncExitStack() as cleanup:
        callers = [await cleanup.enter_async_context(Client(server.address)) for _ in range(clients)]
        await rig.converse(callers, clients, clients)
        server_cpu = server.cpu_seconds()
        sdk_cpu = time.process_time()
        wall = time.perf_counter()
        done = await rig.converse(callers, runs, concurrency, spread_seconds=spread_seconds)
        server_cpu = server.cpu_seconds() - server_cpu
        sdk_cpu = time.process_time() - sdk_cpu
        figures = {
            "peer": "turnwire",
            "steps": done.steps,
            "characters": sum(len(text) for _, text in done.heard),
            "cpu_ms_per_step": round(1000 * (server_cpu + sdk_cpu) / done.steps, 3),
            "server_ms_per_step": round(1000 * server_cpu / done.steps, 3),
            "sdk_ms_per_step": round(1000 * sdk_cpu / done.steps, 3),
            "wall_s": round(time.perf_counter() - wall, 2),
        }
        if delays := text_delays_ms(done.heard):
            figures["text_delay_p99_ms"] = round(quantiles(delays, n=100)[98], 1)
            figures["step_time_ms"] = round(1000 * fmean(done.run_seconds) / rig.STEPS, 1)
        print(json.dumps(figures))


def main(url: str, runs: str, concurrency: str, api: str = "chat", spread: str = "0", clients: str = "1") -> None:
    with rig.folder() as home, rig.turnwire(home, api=API_SETTINGS[api], bench=url) as server:
        uvloop.run(measure(server, int(runs), int(concurrency), float(spread), int(clients)))


if __name__ == "__main__":
    main(*sys.argv[1:])
