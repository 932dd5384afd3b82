"""CPU per step, in one sitting, for Turnwire, its released commit and its peers.

A contender's name may end in `+tls`, `+responses` or `+messages`. Otherwise it speaks Chat Completions in plain HTTP.
"""

import argparse
import json
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench import chart, contenders, rig
from bench.contenders import DURABLE_PEERS, NODE_PEERS, PYTHON_PEERS


class Workload(NamedTuple):
    """How the model replies, and how the runs come."""

    gap_ms: int
    runs: int
    concurrency: int
    spread_seconds: float = 0
    """Over which the runs start, evenly."""
    clients: int = 1
    """A library has none, so for a peer this changes nothing."""


WORKLOADS = {
    "burst": Workload(0, 64, 16),
    "paced": Workload(20, 50, 50),
    "spread": Workload(20, 50, 50, spread_seconds=1),
    "clients": Workload(20, 50, 50, clients=50),
}
DURABLE_PEER_RUNS = 16
"""One core could not keep more of their paced runs going."""
GROUPS = {
    "targets": ("turnwire", "released", "openai-agents", "pi"),
    "apis": ("turnwire+tls", "turnwire+responses", "turnwire+messages"),
    "peers": (*PYTHON_PEERS[1:], *DURABLE_PEERS, *NODE_PEERS[1:]),
}
CPU = "cpu_ms_per_step"
PARTS = {CPU: "", "server_ms_per_step": " (server)", "sdk_ms_per_step": " (SDK)"}
Figures = dict[str, float]


def measure(name: str, url: str, workload: Workload, authority: Path) -> Figures:
    _, runs, concurrency, spread_seconds, clients = workload
    program, *variants = name.split("+")
    if program in DURABLE_PEERS:
        runs = concurrency = DURABLE_PEER_RUNS
    api = next((variant for variant in variants if variant != "tls"), "chat")
    environment = rig.environment() | ({"SSL_CERT_FILE": str(authority)} if "tls" in variants else {})
    command = [*contenders.command(program), url, *map(str, (runs, concurrency, api, spread_seconds))]
    command += [str(clients)] if program in ("turnwire", "released") else []
    figures = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
    steps = runs * rig.STEPS
    if (figures["steps"], figures["characters"]) != (steps, steps * rig.CHARACTERS_PER_STEP):
        raise SystemExit(f"{name} did not do the whole workload: {figures}")
    del figures["peer"]
    return dict(figures)


def medians(names: list[str], workload: str, rounds: int) -> dict[str, Figures]:
    flags = ("--gap-ms", str(WORKLOADS[workload].gap_ms))
    samples = defaultdict(list)
    with rig.folder() as home:
        authority = home / "authority.pem"
        with rig.model_server(*flags) as plain, rig.model_server(*flags, "--tls", str(authority)) as secure:
            # Round by round, so that a noisy minute falls on everyone.
            for _ in range(rounds):
                for name in names:
                    figures = measure(name, secure if "+tls" in name else plain, WORKLOADS[workload], authority)
                    print(workload, name, figures, file=sys.stderr)
                    samples[name].append(figures)
    return {name: {key: median(each[key] for each in taken) for key in taken[0]} for name, taken in samples.items()}


def report(workload: str, results: dict[str, Figures]) -> None:
    print(f"\n{workload}: CPU ms per step")
    for name, figures in sorted(results.items(), key=lambda each: each[1][CPU]):
        for key, part in PARTS.items():
            if key in figures:
                print(f"  {name + part:34}{figures[key]:8.2f}")
    if (ours := results.get("turnwire")) is None:
        return
    if peers := {name: results[name][CPU] for name in PYTHON_PEERS if name in results}:
        best = min(peers, key=peers.__getitem__)
        print(f"  {peers[best] / ours[CPU]:.2f} times less than {best}, the fastest Python peer that was run")
    if released := results.get("released"):
        print(f"  {ours[CPU] / released[CPU] - 1:+.1%} against the released commit")
        for key in ("text_delay_p99_ms", "step_time_ms"):
            if key in ours:
                print(f"  {key}: {ours[key]:.1f}, and {released[key]:.1f} at the released commit")


def can_run(name: str) -> bool:
    if (program := contenders.NEEDED_PROGRAMS.get(name)) and not shutil.which(program):
        print(f"Leaving out {name}, since {program} is not installed.", file=sys.stderr)
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=GROUPS, help=f"contenders, or the groups {', '.join(GROUPS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workload", choices=WORKLOADS, action="append")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    names = [name for given in options.names for name in GROUPS.get(given, [given]) if can_run(name)]
    workloads = options.workload or WORKLOADS
    results = {workload: medians(names, workload, options.rounds) for workload in workloads}
    for workload, figures in results.items():
        report(workload, figures)
    if options.chart:
        cpu = {workload: {name: each[name][CPU] for name in names} for workload, each in results.items()}
        options.chart.write_text(chart.bars(cpu))


if __name__ == "__main__":
    main()
