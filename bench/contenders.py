"""Installs what is compared with this checkout, under build/bench, and says how to run each."""

import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from bench import rig

RELEASED_COMMIT = "51e372b"
PYTHON_PEERS = ("openai-agents", "pydantic-ai", "langgraph", "langgraph-sqlite")
DURABLE_PEERS = ("pydantic-ai-dbos", "pydantic-ai-temporal")
NODE_PEERS = ("pi", "ai-sdk")
NEEDED_PROGRAMS = {"pydantic-ai-temporal": "temporal", **dict.fromkeys(NODE_PEERS, "npm")}


def command(name: str) -> list[str]:
    """What measures a contender, given the model's address, the number of runs, how many go at once, and the API."""
    if name == "turnwire":
        return [sys.executable, "-m", "bench.steps"]
    if name == "released":
        return [str(released_python()), "-m", "bench.steps"]
    if name in NODE_PEERS:
        return ["node", str(_node_driver()), name]
    return [str(_peers_python()), "-m", "bench.peers", name]


def source_of(commit: str) -> Path:
    source = rig.BUILD / f"source-{commit}"
    if not source.exists():
        source.mkdir(parents=True)
        archive = subprocess.check_output(["git", "archive", commit], cwd=rig.HERE.parent)
        subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    return source


@cache
def released_python() -> Path:
    source = source_of(RELEASED_COMMIT)
    return _environment("released", "-c", source / "constraints.txt", "-e", source, "psutil")


def agentdojo_python() -> Path:
    source, requirements = rig.HERE.parent, rig.HERE / "injections" / "requirements.txt"
    return _environment("agentdojo", "-c", source / "constraints.txt", "-e", source, "-r", requirements)


@cache
def _peers_python() -> Path:
    return _environment("peers", "-r", rig.HERE / "peers.txt")


@cache
def _node_driver() -> Path:
    rig.BUILD.mkdir(parents=True, exist_ok=True)
    for name in ("package.json", "peers.mjs"):
        shutil.copy(rig.HERE / name, rig.BUILD)
    subprocess.run(["npm", "install", "--silent"], cwd=rig.BUILD, check=True)
    return rig.BUILD / "peers.mjs"


def _environment(name: str, *requirements: str | Path) -> Path:
    python = rig.BUILD / name / "bin" / "python"
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, rig.BUILD / name], check=True)
    subprocess.run([*uv, "pip", "install", "--python", python, *requirements], check=True)
    return python
