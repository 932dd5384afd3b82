"""A real server in a process of its own, so that a case can kill it."""

import asyncio
import os
import sys
from pathlib import Path

from turnwire_server.conformance.verdicts import CaseFailed

START_SECONDS = 120.0


class ServerProcess:
    """`turnwire serve` on a database in `folder`. Its `address` changes at each start."""

    def __init__(self, folder: Path, config: str) -> None:
        self.address = ""
        self._folder = folder
        self._process: asyncio.subprocess.Process | None = None
        folder.mkdir()
        (folder / "turnwire.toml").write_text(config, encoding="utf-8")

    async def start(self) -> None:
        """Returns once it listens, at once if it already does."""
        if self._process:
            return
        log = self._folder / "server.log"
        # The user's collector should not get the kit's traces.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
        command = [sys.executable, "-m", "turnwire_server", "serve", "--listen", "127.0.0.1:0", "--db", "kit.db"]
        with log.open("wb") as errors:
            self._process = await asyncio.create_subprocess_exec(
                *command, cwd=self._folder, env=environment, stdout=asyncio.subprocess.PIPE, stderr=errors
            )
        assert self._process.stdout
        listening = await asyncio.wait_for(self._process.stdout.readline(), START_SECONDS)
        if not listening:
            await self.kill()
            raise CaseFailed(f"the kit's own server did not start: {log.read_text('utf-8')[-1000:]}")
        self.address = listening.decode().split()[-1]

    async def kill(self) -> None:
        if self._process:
            if self._process.returncode is None:
                self._process.kill()
            await self._process.wait()
            self._process = None
