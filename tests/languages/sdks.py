"""Builds each SDK from a copy of it and of proto/. Each builder returns the command that runs the SDK's adapter."""

import shutil
import sys

from tests.languages.toolchains import ROOT, call, need

QUICK_START = "-XX:TieredStopAtLevel=1"  # For a JVM that lives only seconds.
JAVA = ["java", QUICK_START]
MAVEN_ENV = {"MAVEN_OPTS": QUICK_START}


def copy_sdk(language, checkout, *built):
    """`built` names what a build leaves in the SDK's folder, which is not copied."""
    shutil.copytree(ROOT / "proto", checkout / "proto")
    shutil.copy(ROOT / "buf.yaml", checkout)
    folder = checkout / "client" / language
    return shutil.copytree(ROOT / "client" / language, folder, ignore=shutil.ignore_patterns(*built))


def python(checkout):
    return [sys.executable, "-m", "turnwire.testing.adapter"]


def typescript(checkout):
    need("node", "npm", remedy="install Node.js 20.11 or newer")
    folder = copy_sdk("typescript", checkout, "node_modules", "dist", "gen", "*.tgz")
    call(folder, "npm", "install", "--prefer-offline", "--no-audit", "--no-fund")
    call(folder, "npm", "pack")  # It builds, and so checks the types.
    return ["node", str(folder / "dist/conformance/adapter.js")]


def go(checkout):
    need("go", remedy="install Go 1.26 or newer")
    folder = copy_sdk("go", checkout, "build")
    call(folder, "go", "build", "-o", "build/", "./internal/adapter")
    return [folder / "build/adapter"]


def java(checkout):
    need("mvn", "java", remedy="install Maven and a JDK, 17 or newer")
    folder = copy_sdk("java", checkout, "target")
    call(folder, "mvn", "-B", "-Plint", "-DskipTests", "install", **MAVEN_ENV)
    target = folder / "target"
    return [*JAVA, "-cp", f"{target}/*:{target}/dependency/*:{target}/test-classes", "io.turnwire.conformance.Adapter"]


BUILDERS = {"python": python, "typescript": typescript, "go": go, "java": java}
