import asyncio
import fcntl
import os
import pty
import re
import struct
import sys
import termios
from dataclasses import dataclass

import pytest

from tests.promises.credentials.crm import crm  # noqa: F401
from tests.support.servers import write_config
from tests.tools.mcp.test_questions import shop  # noqa: F401

WAIT_SECONDS = 60
TURNWIRE = (sys.executable, "-m", "turnwire_server")
# The session leader that opens a terminal first gets it as its own, and so gets a signal from Ctrl-C.
ON_OWN_TERMINAL = "import os, sys; os.open(os.ttyname(0), os.O_RDWR); os.execv(sys.argv[1], sys.argv[1:])"


@dataclass
class Finished:
    code: int
    out: str
    err: str


class Programs:
    """Starts real processes in the test's folder, where the config is, with a data folder of their own."""

    def __init__(self, folder, model):
        self.folder, self._model, self.started = folder, model, []
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("TURNWIRE_")}
        self.env |= {"HOME": str(folder / "home"), "XDG_DATA_HOME": str(folder / "home"), "TERM": "xterm"}
        self.env |= {"PROMPT_TOOLKIT_NO_CPR": "1"}

    def configure(self, extra=""):
        write_config(self.folder, self._model, f'db = "turnwire.db"\n{extra}')

    async def start(self, *arguments, program=TURNWIRE, **options):
        options = {"stdin": -1, "stdout": -1, "stderr": -1, "cwd": self.folder, "env": self.env} | options
        self.started.append(await asyncio.create_subprocess_exec(*program, *arguments, **options))
        return self.started[-1]

    async def finish(self, process, stdin=b""):
        out, err = await asyncio.wait_for(process.communicate(stdin), WAIT_SECONDS)
        assert b"Traceback" not in err, err.decode()
        return Finished(process.returncode, (out or b"").decode(), err.decode())

    async def __call__(self, *arguments, stdin=b"", **options):
        return await self.finish(await self.start(*arguments, **options), stdin)

    async def read_until(self, stream, text):
        """Returns the line that holds the text."""
        seen = ""
        while text not in (line := (await asyncio.wait_for(stream.readline(), WAIT_SECONDS)).decode()):
            assert line, f"{text!r} never came in:\n{seen}"
            seen += line
        return line

    async def on_terminal(self, *arguments):
        ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 50, 120, 0, 0))
        program = (sys.executable, "-Sc", ON_OWN_TERMINAL, *TURNWIRE)
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        process = await self.start(*arguments, program=program, start_new_session=True, **ends)
        os.close(theirs)
        return Terminal(process, ours)


class Terminal:
    def __init__(self, process, descriptor):
        self.raw, self._process, self._descriptor = b"", process, descriptor
        self._seen, self._changed, self._closed = 0, asyncio.Event(), False
        asyncio.get_running_loop().add_reader(descriptor, self._read)

    @property
    def text(self):
        return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|\r", "", self.raw.decode(errors="replace"))

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    async def expect(self, text):
        """Waits for text after whatever was last expected."""
        while (at := self.text.find(text, self._seen)) < 0:
            assert not self._closed and await self._more(), f"{text!r} never came in:\n{self.text}"
        self._seen = at + len(text)

    async def exit_code(self):
        while not self._closed:
            assert await self._more(), self.text
        assert "Traceback" not in self.text
        return await self._process.wait()

    async def _more(self):
        self._changed.clear()
        try:
            return await asyncio.wait_for(self._changed.wait(), WAIT_SECONDS)
        except TimeoutError:
            return False

    def _read(self):
        try:
            data = os.read(self._descriptor, 65536)
        except OSError:
            data = b""
        self.raw += data
        if not data:
            self._closed = True
            asyncio.get_running_loop().remove_reader(self._descriptor)
            os.close(self._descriptor)
        self._changed.set()


@pytest.fixture
async def cli(tmp_path, model):
    """`await cli("run", "hi")` gives the finished process. With no --server it uses the `db` fixture's file."""
    programs = Programs(tmp_path, model)
    programs.configure()
    yield programs
    for process in programs.started:
        if process.returncode is None:
            process.kill()
        await process.wait()


@pytest.fixture
def remote(cli, serve):
    """`await remote(extra_toml)` starts a server that later commands use, and gives a client of it."""

    async def start(extra="", **options):
        service = await serve(extra, **options)
        cli.env["TURNWIRE_SERVER"] = service.address
        return service.client

    return start
