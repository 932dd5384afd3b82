"""Runs programs and servers with one version of Turnwire: a released one, or today's."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple


class Release(NamedTuple):
    """A released commit, the format of its stores, and the program that uses all that it can store."""

    commit: str
    format: int
    program: str

    def __str__(self):
        return f"format-{self.format}"


RELEASES = (
    Release("17e27328a502fdae5d53491bcf80e2e0719f8d74", 1, "user_program.py"),
    Release("51e372b8e54f182337b270366984308ad79120b7", 2, "user_program_2.py"),
)
HERE = Path(__file__).parent
ROOT = HERE.parents[2]
UV = (sys.executable, "-m", "uv")


def run(*command, cwd):
    """Runs a command that must succeed, and returns its stdout."""
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Version:
    """A Python environment that has Turnwire installed. Its programs import no other copy."""

    def __init__(self, python, source):
        self.python = python
        self.source = source

    def run(self, program, *arguments):
        """Runs a program of this folder, and returns its stdout."""
        return run(self.python, "-E", "-s", HERE / program, *arguments, cwd=HERE)

    @contextmanager
    def serve(self, config, db, listen="127.0.0.1:0"):
        """Runs `turnwire serve` and gives its address. On leaving, stops it as a redeploy would."""
        flags = ["--config", config, "--db", db, "--listen", listen]
        command = [self.python, "-I", "-m", "turnwire_server", "serve", *map(os.fspath, flags)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                line = server.stdout.readline()
                assert "listening on" in line, "the server did not start: see its stderr"
                yield line.split()[-1]
                server.terminate()
                server.wait(60)
            finally:
                server.kill()


def install(release, folder):
    """Installs a release into `folder`, with the dependencies that it pinned."""
    run("git", "archive", "--output", folder / "source.tar", release.commit, cwd=ROOT)
    run("tar", "--extract", "--file", "source.tar", cwd=folder)
    run(*UV, "venv", "--python", sys.executable, "venv", cwd=folder)
    run(*UV, "pip", "install", "--python", "venv", "--constraint", "constraints.txt", ".[fleet]", cwd=folder)
    return Version(folder / "venv/bin/python", folder)
