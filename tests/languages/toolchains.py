"""Builds each example from a copy of it and of proto/. Each builder returns the command that runs it."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DEBIAN = "on Debian 12, run .ci/install-languages as root"
GO_LIBRARIES = Path("/usr/share/gocode")
JARS = [
    Path(f"/usr/share/java/{name}.jar")
    for name in (
        *("grpc-api", "grpc-context", "grpc-core", "grpc-netty", "grpc-protobuf", "grpc-protobuf-lite", "grpc-stub"),
        *("netty-buffer", "netty-codec", "netty-codec-http", "netty-codec-http2", "netty-common", "netty-handler"),
        *("netty-handler-proxy", "netty-resolver", "netty-transport"),
        *("geronimo-annotation-1.3-spec", "gson", "guava", "perfmark-api", "protobuf"),
    )
]


def need(*things, remedy):
    """Programs by name, and libraries by path."""
    missing = [str(each) for each in things if not (each.exists() if isinstance(each, Path) else shutil.which(each))]
    if missing:
        pytest.fail(f"Cannot find {', '.join(missing)}: {remedy}.", pytrace=False)


def copy(language, root):
    shutil.copytree(ROOT / "proto", root / "proto")
    built = shutil.ignore_patterns("node_modules", "package-lock.json", "gen", "build", "target")
    return shutil.copytree(ROOT / "examples" / language, root / "examples" / language, ignore=built)


def call(folder, *command, **env):
    done = subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr


def go(root):
    need(
        "go",
        "protoc",
        "protoc-gen-go",
        "protoc-gen-go-grpc",
        GO_LIBRARIES / "src/google.golang.org/grpc",
        remedy=DEBIAN,
    )
    folder = copy("go", root)
    call(folder, "sh", "generate.sh")
    # Debian's libraries are a GOPATH, where a package's place is its import path.
    package = shutil.copytree(folder, root / "src/example.com/refund")
    unoptimised = "-gcflags=all=-N -l"  # It builds sooner.
    call(package, "go", "build", unoptimised, GO111MODULE="off", CGO_ENABLED="0", GOPATH=f"{root}:{GO_LIBRARIES}")
    return lambda address, model: [package / "refund", "-server", address, "-model", model]


def java(root):
    need("java", "javac", "protoc", "grpc_java_plugin", *JARS, remedy=DEBIAN)
    folder = copy("java", root)
    sources, classes = folder / "src/main/java", folder / "target"
    plugin = f"--plugin=protoc-gen-grpc={shutil.which('grpc_java_plugin')}"
    protos = (root / "proto").rglob("*.proto")
    call(root, "protoc", "-I", root / "proto", plugin, f"--java_out={sources}", f"--grpc_out={sources}", *protos)
    path = ":".join(map(str, [classes, *JARS]))
    quick = "-XX:TieredStopAtLevel=1"  # For a JVM that lives only seconds.
    options = [f"-J{quick}", "-encoding", "UTF-8", "-cp", path, "-sourcepath", sources, "-d", classes]
    call(root, "javac", *options, sources / "com/example/Refund.java")
    return lambda address, model: ["java", quick, "-cp", path, "com.example.Refund", address, model]
