"""MCP servers for tests: the official ones from npm, and an odd one of our own.

Import the fixtures that a test needs into its folder's conftest.py; the last two need `official_servers` too.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent.parent / "tools/mcp"

# The everything server listens on every interface, and does not say which port it was given.
ON_LOOPBACK = """
import net from "node:net";
const listen = net.Server.prototype.listen;
net.Server.prototype.listen = function (port) {
  return listen.call(this, Number(port), "127.0.0.1", () => console.log(`port ${this.address().port}`));
};
await import(process.argv[1]);
"""


@pytest.fixture(scope="session")
def official_servers():
    """The folder of the npm packages, which are installed on first use."""
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("the official MCP servers need Node.js and npm")
    installed = FOLDER / "node_modules" / "installed.json"
    with open(FOLDER / "package.json") as manifest:
        fcntl.flock(manifest, fcntl.LOCK_EX)  # Test processes may start together.
        wanted = manifest.read()
        if not installed.exists() or installed.read_text() != wanted:
            flags = ["--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts"]
            subprocess.run(["npm", "install", *flags], cwd=FOLDER, check=True, timeout=100)
            installed.write_text(wanted)
    return installed.parent / "@modelcontextprotocol"


@pytest.fixture
def filesystem_server(official_servers, tmp_path):
    """Settings for the filesystem server over stdio. It can reach `tmp_path / "files"`."""
    (tmp_path / "files").mkdir()
    script = official_servers / "server-filesystem/dist/index.js"
    return {"command": "node", "args": [str(script), str(tmp_path / "files")]}


@pytest.fixture
def everything_server(official_servers):
    """The everything server, running over streamable HTTP."""
    script = official_servers / "server-everything/dist/transports/streamableHttp.js"
    with HttpServer([shutil.which("node"), "--input-type=module", "-e", ON_LOOPBACK, script.as_uri()]) as server:
        yield server


class HttpServer:
    """A process that listens on $PORT and prints "port N". Started again, it takes the same port."""

    def __init__(self, command):
        self.command = command
        self.port = 0

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/mcp"

    def start(self):
        environment = {"PATH": os.environ["PATH"], "PORT": str(self.port)}
        self.process = subprocess.Popen(self.command, env=environment, stdout=subprocess.PIPE, text=True)
        self.port = next(int(line.split()[1]) for line in self.process.stdout if line.startswith("port "))

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()


def odd_server(*quirks, **settings):
    """Settings for tests/tools/mcp/odd_server.py, which starts quickly and needs no Node.js."""
    return {"command": sys.executable, "args": ["-S", str(FOLDER / "odd_server.py"), *quirks], **settings}


def as_toml(**servers):
    """Config sections for settings whose values are strings, numbers and lists."""
    return "".join(
        f"[mcp_servers.{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
        for name, settings in servers.items()
    )
