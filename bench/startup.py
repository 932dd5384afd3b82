"""How long `turnwire run` takes for a one-word reply, against the released commit: python -m bench.startup [ROUNDS]"""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from bench import contenders, rig


def seconds_to_answer(python: Path, home: Path) -> float:
    """The whole process, with its embedded server."""
    flags = ["--model", "bench:bench", "--config", "turnwire.toml", "--db", "turnwire.db"]
    command = [python.with_name("turnwire"), "run", "go", *flags]
    began = time.perf_counter()
    done = subprocess.run(command, cwd=home, env=rig.environment(), stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode or b"word" not in done.stdout:
        raise SystemExit(f"the run went wrong: {done}")
    return time.perf_counter() - began


def main(rounds: int = 5) -> None:
    with rig.model_server("--steps", "1", "--deltas", "1") as url, rig.folder() as ours, rig.folder() as theirs:
        installs = [(Path(sys.executable), ours), (contenders.released_python(), theirs)]
        for python, home in installs:
            rig.write_config(home, bench=url)
            seconds_to_answer(python, home)  # It makes the database, and compiles the modules.
        samples = [[seconds_to_answer(*install) for install in installs] for _ in range(rounds)]
    today, released = map(median, zip(*samples, strict=True))
    print(f"turnwire run: {today * 1000:.0f} ms, and {released * 1000:.0f} ms at the released commit")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
