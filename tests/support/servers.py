"""Real servers for tests: inside the test's process, or as a process that can be killed."""

import asyncio
import os
import resource
import signal
import sys

import psutil

from turnwire import Client
from turnwire_server.app import Server
from turnwire_server.config import load_config

MODEL = "scripted:m"


def write_config(folder, model, extra="", api="openai-chat"):
    """`extra` may begin with top-level keys. The scripted model is the default one."""
    path = folder / "turnwire.toml"
    path.write_text(f'default_model = "{MODEL}"\n{extra}\n{model.config(api=api)}', encoding="utf-8")
    return path


class Service:
    """A server in this process, and a client of it."""

    def __init__(self, config, db, token=None, **options):
        self.config, self.db, self._token, self._options = config, db, token, options
        self.address = "127.0.0.1:0"
        self.server = None

    async def start(self):
        server = Server(load_config(self.config), db=self.db, listen=self.address, **self._options)
        self.server = await server.__aenter__()
        self.address = server.address
        self._options["http"] = self.http_address = server.http_address

    async def stop(self):
        if server := self.server:
            self.server = None
            await server.__aexit__()

    async def restart(self):
        await self.stop()
        await self.start()

    async def __aenter__(self):
        await self.start()
        self.client = Client(self.address, token=self._token)
        return self

    async def __aexit__(self, *_):
        await self.client.close(grace=0)
        await self.stop()


class ServerProcess:
    """`turnwire serve`. It keeps its address across restarts, and its stderr goes to `log`."""

    def __init__(self, config, db, log, env=None, http=None):
        self.config, self.db, self.log, self._env = config, db, log, {**os.environ, **(env or {})}
        self.address = "127.0.0.1:0"
        self.http_address = http
        self.process = None

    async def start(self):
        flags = ["--config", str(self.config), "--listen", self.address]
        flags += ["--db", str(self.db)] if self.db else []
        flags += ["--http", self.http_address] if self.http_address else []
        with self.log.open("ab") as log:
            self.process = await asyncio.create_subprocess_exec(
                sys.executable, "-m", "turnwire_server", "serve", *flags, stdout=-1, stderr=log, env=self._env
            )
        line = (await self.process.stdout.readline()).decode()
        assert "listening on" in line, self.log.read_text()
        self.address = line.split()[-1]
        if self.http_address:
            self.http_address = (await self.process.stdout.readline()).decode().split()[-1]

    def cap_memory(self, more_megabytes):
        """From now on, an allocation that would grow the process by more than this fails. Only on Linux."""
        limit = psutil.Process(self.process.pid).memory_info().data + (more_megabytes << 20)
        resource.prlimit(self.process.pid, resource.RLIMIT_DATA, (limit, limit))

    async def kill(self, how=signal.SIGKILL):
        """Returns its exit code."""
        if self.process.returncode is None:
            self.process.send_signal(how)
        return await self.process.wait()

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.kill()
