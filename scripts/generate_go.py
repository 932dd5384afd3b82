"""Regenerate the Go SDK's code for the protocol. With --check, only fail if it is stale."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
SDK = ROOT / "client/go"
MODULE = "turnwire.io/turnwire"
PACKAGE = "gen/turnwirev1"


def plugin(name: str) -> str:
    """Builds the version that the tools' go.mod pins, and returns its path."""
    command = ["go", "tool", "-n", name]
    return subprocess.check_output(command, cwd=SDK / "internal/tools", text=True).strip()


def generate(out: Path) -> None:
    files = sorted(file.relative_to(ROOT / "proto").as_posix() for file in ROOT.glob("proto/turnwire/v1/*.proto"))
    # The released `go_package` names no module and cannot change, so each file is mapped.
    options = ",".join([f"module={MODULE}", *(f"M{file}={MODULE}/{PACKAGE};turnwirev1" for file in files)])
    command = [sys.executable, "-m", "grpc_tools.protoc", "-Iproto"]
    for name in ("go", "go-grpc"):
        command += [f"--plugin=protoc-gen-{name}={plugin(f'protoc-gen-{name}')}", f"--{name}_out={options}:{out}"]
    subprocess.run([*command, *files], cwd=ROOT, check=True)


def contents(folder: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in folder.iterdir()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    with tempfile.TemporaryDirectory() as folder:
        fresh = Path(folder)
        generate(fresh)
        if not check:
            shutil.rmtree(SDK / PACKAGE, ignore_errors=True)
            shutil.copytree(fresh / PACKAGE, SDK / PACKAGE)
        elif contents(fresh / PACKAGE) != contents(SDK / PACKAGE):
            sys.exit(f"client/go/{PACKAGE} is stale: run `make generate-go`.")
