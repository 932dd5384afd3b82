"""Runs cases against an adapter, many at once."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from turnwire import TurnwireError
from turnwire.testing import Answer, Request, ScriptedModel
from turnwire_server.conformance.adapter import Adapter
from turnwire_server.conformance.harness import DONE, Case, Harness
from turnwire_server.conformance.server import ServerProcess
from turnwire_server.conformance.verdicts import CaseFailed

CASES_AT_ONCE = 8
# A slow machine must not make a host seem lost.
_TIMEOUTS = "[timeouts]\nhost_reconnect = 120\nhook = 60\n"
_QUICK_TAKEOVER = "lease = 1\n"

Report = Callable[[str, str | None], None]
"""Is told a case's name as the case ends, and why it failed if it did."""


async def run_cases(command: Sequence[str], cases: Sequence[Case], report: Report) -> int:
    """Starts a model, servers and the adapter with this command, runs the cases, and returns how many failed."""
    with TemporaryDirectory(prefix="turnwire-conformance-") as folder, ScriptedModel(context_window=128_000) as model:
        shared = ServerProcess(Path(folder, "shared"), model.config() + _TIMEOUTS)
        killable = ServerProcess(Path(folder, "killable"), model.config() + _TIMEOUTS + _QUICK_TAKEOVER)
        try:
            async with Adapter(command) as adapter, asyncio.TaskGroup() as running:
                kit = _Kit(adapter, shared, killable)
                model.script = kit.reply
                outcomes = [running.create_task(kit.passes(case, report)) for case in cases]
        finally:
            await shared.kill()
            await killable.kill()
    return sum(not passed.result() for passed in outcomes)


class _Kit:
    """Gives each case its turn on a server, a harness, and the replies of its script."""

    def __init__(self, adapter: Adapter, shared_server: ServerProcess, killable_server: ServerProcess) -> None:
        self._adapter = adapter
        self._shared_server = shared_server
        self._killable_server = killable_server
        self._shared_server_starting = asyncio.Lock()
        self._killable_server_in_use = asyncio.Lock()
        self._slots = asyncio.Semaphore(CASES_AT_ONCE)
        self._harnesses: dict[str, Harness] = {}

    async def passes(self, case: Case, report: Report) -> bool:
        """A case fails at once when its adapter does."""
        trying = asyncio.create_task(self._try(case))
        try:
            either: list[asyncio.Future[Any]] = [trying, self._adapter.failure]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            failure = trying.result() if trying.done() else self._adapter.failure.result()
            report(case.name, failure)
            return failure is None
        finally:
            trying.cancel()
            await asyncio.wait([trying])

    async def _try(self, case: Case) -> str | None:
        try:
            async with self._server_for(case) as server:
                harness = Harness(len(self._harnesses) + 1, self._adapter, server)
                self._harnesses[harness.name] = harness
                async with harness.connected():
                    await case.check(harness)
                    harness.sdk.check_nothing_else_ran()
        except CaseFailed as failure:
            return str(failure)
        except TurnwireError as error:
            return f"the server refused the kit's own request: {error}"
        except (LookupError, TypeError, ValueError) as error:  # A frame or a field that the case counts on is missing.
            return f"the SDK did something that the case does not foresee: {error!r}"
        return None

    @asynccontextmanager
    async def _server_for(self, case: Case) -> AsyncIterator[ServerProcess]:
        if case.kills_server:
            async with self._killable_server_in_use:
                await self._killable_server.start()
                yield self._killable_server
        else:
            async with self._shared_server_starting:
                await self._shared_server.start()
            async with self._slots:
                yield self._shared_server

    def reply(self, request: Request) -> Answer:
        script = self._harnesses[request.model].script if request.model in self._harnesses else ()
        return script[request.step] if request.step < len(script) else DONE
