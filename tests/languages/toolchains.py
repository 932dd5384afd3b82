"""Finds and runs the other languages' programs."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def need(*programs, remedy):
    if missing := [each for each in programs if not shutil.which(each)]:
        pytest.fail(f"Cannot find {', '.join(missing)}: {remedy}.", pytrace=False)


def copy(example, root):
    """Copies an example, less what a build left in it."""
    built = shutil.ignore_patterns("node_modules", "package-lock.json", "build")
    return shutil.copytree(ROOT / "examples" / example, root / "examples" / example, ignore=built)


def call(folder, *command, **env):
    """Runs a command that must succeed, and returns its output."""
    done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True, timeout=480)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
