"""Follows a page of the manual as its reader would, in a real shell."""

import asyncio
import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

WAIT_SECONDS = 60
FILE_NAME = re.compile(r"# (\w+\.py)\n")
"""A Python block that begins so is a file for the page's commands to use."""
ID_PREFIXES = {"RUN_ID": "run_", "SESSION_ID": "ses_", "APPROVAL_ID": "apr_", "CALL_ID": "call_"}
LEFT_WAITING = 3


class Reader:
    """Saves named Python blocks, types the lines of `sh` blocks, and looks for `text` blocks in the output."""

    def __init__(self, folder, variables, replacements):
        self.folder, self.transcript = folder, ""
        self._replacements = replacements
        self._env = {name: value for name, value in os.environ.items() if not re.search("^TURNWIRE_|_API_KEY$", name)}
        self._env |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", **variables}
        self._command = self._output = ""

    async def __aenter__(self):
        self._shell = await asyncio.create_subprocess_exec(
            "bash", stdin=-1, stdout=-1, stderr=-2, cwd=self.folder, env=self._env, start_new_session=True
        )
        return self

    async def __aexit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self._shell.pid, signal.SIGKILL)
        await self._shell.wait()
        print(self.transcript)

    async def follow(self, text):
        for language, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", text):
            if language == "sh":
                for command in block.splitlines():
                    await self.type(command)
            elif language == "text":
                await self._expect(block.strip())
            elif named := FILE_NAME.match(block):
                (self.folder / named[1]).write_text(block)

    async def type(self, command):
        """Runs a command to its end or, if it is in the background, until it prints that it is ready."""
        for old, new in self._replacements.items():
            command = command.replace(old, new)
        for placeholder, prefix in ID_PREFIXES.items():
            if placeholder in command:
                command = command.replace(placeholder, re.findall(rf"\b{prefix}[0-9a-f]{{8}}\w*", self.transcript)[-1])
        self.transcript += f"$ {command}\n"
        self._command = command
        if " & " in command:
            self._shell.stdin.write(f"{command}\n".encode())
            await self._read_until("is ready|is listening|Hosting")
            return
        self._shell.stdin.write(f'{{ {command}\n}} </dev/null; echo "exit $? in $PWD"\n'.encode())
        ended = await self._read_until(r"exit (\d+) in (.*)")
        assert int(ended[1]) == (LEFT_WAITING if "</dev/null" in command else 0), self._output
        self.folder = Path(ended[2])

    async def _read_until(self, pattern):
        self._output = ""
        while True:
            line = (await asyncio.wait_for(self._shell.stdout.readline(), WAIT_SECONDS)).decode()
            assert line, "the shell ended"
            self.transcript += line
            if found := re.search(pattern, line):
                return found
            self._output += line

    async def _expect(self, shown):
        pattern = re.compile(".*".join(re.escape(part) for part in shown.split("…") if part), re.S)
        async with asyncio.timeout(WAIT_SECONDS):
            # A run goes on in the background, and a reader who is too quick looks again.
            while "runs show" in self._command and not pattern.search(self._output):
                await self.type(self._command)
        assert pattern.search(self._output), f"{shown!r} is not in:\n{self._output}"
