"""The same measurement as peers.py, for Turnwire: python -m bench.steps BASE_URL RUNS CONCURRENCY"""

import json
import sys
import time

import uvloop

from bench import rig
from turnwire import Client


async def measure(server: rig.Turnwire, runs: int, concurrency: int) -> None:
    async with Client(server.address) as client:
        await rig.converse(client, 1, 1)
        server_cpu = server.cpu_seconds()
        sdk_cpu = time.process_time()
        wall = time.perf_counter()
        steps, characters = await rig.converse(client, runs, concurrency)
        server_cpu = server.cpu_seconds() - server_cpu
        sdk_cpu = time.process_time() - sdk_cpu
        figures = {
            "peer": "turnwire",
            "steps": steps,
            "characters": characters,
            "cpu_ms_per_step": round(1000 * (server_cpu + sdk_cpu) / steps, 3),
            "server_ms_per_step": round(1000 * server_cpu / steps, 3),
            "sdk_ms_per_step": round(1000 * sdk_cpu / steps, 3),
            "wall_s": round(time.perf_counter() - wall, 2),
        }
        print(json.dumps(figures))


if __name__ == "__main__":
    with rig.folder() as home, rig.turnwire(home, bench=sys.argv[1]) as running:
        uvloop.run(measure(running, int(sys.argv[2]), int(sys.argv[3])))
