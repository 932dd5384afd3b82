"""CPU per step, for Turnwire and its peers, in one sitting: python -m bench.compare [--rounds N] [--chart FILE]"""

import argparse
import json
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

from bench import chart, rig

WORKLOADS = {"burst": ((), 64, 16), "paced": (("--gap-ms", "20"), 50, 50)}
PYTHON_PEERS = ("pydantic-ai", "openai-agents", "langgraph", "langgraph-sqlite")
NODE_PEERS = ("pi", "ai-sdk")
PARTS = {"cpu_ms_per_step": "", "server_ms_per_step": " (server)", "sdk_ms_per_step": " (SDK)"}


def commands() -> dict[str, list[str]]:
    """How to run each contender, having installed it."""
    python = rig.BUILD / "peers" / "bin" / "python"
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, python.parent.parent], check=True)
    subprocess.run([*uv, "pip", "install", "--python", python, "-r", rig.HERE / "peers.txt"], check=True)
    found = {"turnwire": [sys.executable, "-m", "bench.steps"]}
    found |= {peer: [str(python), str(rig.HERE / "peers.py"), peer] for peer in PYTHON_PEERS}
    if not shutil.which("npm"):
        print("Leaving out the Node peers, since npm is not installed.", file=sys.stderr)
        return found
    for name in ("package.json", "peers.mjs"):
        shutil.copy(rig.HERE / name, rig.BUILD)
    subprocess.run(["npm", "install", "--silent"], cwd=rig.BUILD, check=True)
    return found | {peer: ["node", str(rig.BUILD / "peers.mjs"), peer] for peer in NODE_PEERS}


def medians(contenders: dict[str, list[str]], workload: str, rounds: int) -> dict[str, float]:
    flags, runs, concurrency = WORKLOADS[workload]
    samples = defaultdict(list)
    with rig.model_server(*flags) as url:
        # Round by round, so that a noisy minute falls on everyone.
        for _ in range(rounds):
            for name, command in contenders.items():
                figures = json.loads(subprocess.check_output([*command, url, str(runs), str(concurrency)]))
                steps = runs * rig.STEPS
                if (figures["steps"], figures["characters"]) != (steps, steps * rig.CHARACTERS_PER_STEP):
                    raise SystemExit(f"{name} did not do the whole workload: {figures}")
                print(workload, figures, file=sys.stderr)
                for key in PARTS.keys() & figures.keys():
                    samples[name + PARTS[key]].append(figures[key])
    return {name: median(values) for name, values in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    contenders = commands()
    results = {workload: medians(contenders, workload, options.rounds) for workload in WORKLOADS}
    print(f"\n{'CPU ms per step':24}{'burst':>8}{'paced':>8}")
    for name in sorted(results["burst"], key=results["burst"].__getitem__):
        print(f"{name:24}{results['burst'][name]:8.2f}{results['paced'][name]:8.2f}")
    for workload, figures in results.items():
        best = min(PYTHON_PEERS, key=figures.__getitem__)
        print(f"{workload}: {figures[best] / figures['turnwire']:.1f} times less than {best}, the best Python peer")
    if options.chart:
        options.chart.write_text(chart.bars(results))


if __name__ == "__main__":
    main()
