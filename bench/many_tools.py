"""What a step, a search and a run's start cost with 10, 1,000 and 5,000 hosted tools: python -m bench.many_tools

All have tool search, and the model makes each call through `call_tool`. The CPU is the server's and the SDK's.
"""

import time
from contextlib import ExitStack
from statistics import median
from typing import Any

import uvloop

from bench import rig
from turnwire import Client, tool

COUNTS = (10, 1000, 5000)
ROUNDS = 5
STEPS = 41
DESCRIPTION = "Looks up the record with this key in register number {}, and says who last changed it, and when. " * 4
WORKLOADS = {"start": (1, "call_tool", 20), "call": (STEPS, "call_tool", 6), "search": (STEPS, "find_tools", 2)}
"""For each: a run's steps, what they call, and the runs in a round."""


async def ms_per_run(server: rig.Turnwire, client: Client, count: int, workload: str) -> float:
    runs = WORKLOADS[workload][2]
    began = server.cpu_seconds() + time.process_time()
    for _ in range(runs):
        result = await client.ask("go", model=f"{workload}:bench", toolsets=[f"set{count}"], tool_search=True)
        if result.receipt.tools.ok != WORKLOADS[workload][0] - 1:
            raise SystemExit(f"a run went wrong: {result.receipt}")
    return 1000 * (server.cpu_seconds() + time.process_time() - began) / runs


async def measure(server: rig.Turnwire) -> None:
    names = [f"register_{number}_get_record" for number in range(1, max(COUNTS))]
    others = [tool(rig.lookup, name=name, description=DESCRIPTION.replace("{}", name)) for name in names]
    async with Client(server.address) as client:
        for count in COUNTS:
            await client.host(f"set{count}", [*others[: count - 1], rig.lookup]).start()
        # In turns, so that a busy spell of the machine falls on all alike.
        cases = [(count, workload) for count in COUNTS for workload in WORKLOADS]
        rounds = [{case: await ms_per_run(server, client, *case) for case in cases} for _ in range(ROUNDS)]
    print("tools  a run of one step  a step with a call  a step with a search  (ms of CPU)")
    for count in COUNTS:
        start, call, search = (median(each[count, workload] for each in rounds) for workload in WORKLOADS)
        print(f"{count:5}  {start:17.1f}  {(call - start) / (STEPS - 1):18.2f}  {(search - start) / (STEPS - 1):20.2f}")


def main() -> None:
    with rig.folder() as home, ExitStack() as stack:
        flags = {name: ("--steps", str(steps), "--tool", called) for name, (steps, called, _) in WORKLOADS.items()}
        urls: dict[str, Any] = {name: stack.enter_context(rig.model_server(*each)) for name, each in flags.items()}
        uvloop.run(measure(stack.enter_context(rig.turnwire(home, **urls))))


if __name__ == "__main__":
    main()
