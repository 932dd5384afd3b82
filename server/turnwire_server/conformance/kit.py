"""Runs cases against an adapter, many at once."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Outcome:
    """How a case went."""

    case: str
    failure: str | None


class Kit:
    """The model and the servers, which any number of adapters can be checked against. `open_kit` makes one."""

    def __init__(self, folder: Path, model: ScriptedModel) -> None:
        model.script = self._reply
        self._shared_server = ServerProcess(folder / "shared", model.config() + _TIMEOUTS)
        self._killable_server = ServerProcess(folder / "killable", model.config() + _TIMEOUTS + _QUICK_TAKEOVER)
        self._shared_server_starting = asyncio.Lock()
        self._killable_server_in_use = asyncio.Lock()
        self._slots = asyncio.Semaphore(CASES_AT_ONCE)
        self._harnesses: dict[str, Harness] = {}
        self._numbers = itertools.count(1)

    async def check(self, command: Sequence[str], cases: Sequence[Case]) -> AsyncGenerator[Outcome, None]:
        """Starts the adapter, and gives each case's outcome as it comes."""
        async with Adapter(command) as adapter:
            running = [asyncio.create_task(self._outcome(case, adapter)) for case in cases]
            try:
                for finished in asyncio.as_completed(running):
                    yield await finished
            finally:
                for task in running:
                    task.cancel()
                await asyncio.gather(*running, return_exceptions=True)

    async def close(self) -> None:
        await self._shared_server.kill()
        await self._killable_server.kill()

    async def _outcome(self, case: Case, adapter: Adapter) -> Outcome:
        """A case fails at once when its adapter does."""
        trying = asyncio.create_task(self._try(case, adapter))
        try:
            either: list[asyncio.Future[Any]] = [trying, adapter.failure]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            return Outcome(case.name, trying.result() if trying.done() else adapter.failure.result())
        finally:
            trying.cancel()
            await asyncio.wait([trying])

    async def _try(self, case: Case, adapter: Adapter) -> str | None:
        try:
            async with self._server_for(case) as server:
                harness = Harness(f"case-{next(self._numbers)}", adapter, server)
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

    def _reply(self, request: Request) -> Answer:
        script = self._harnesses[request.model].script if request.model in self._harnesses else ()
        return script[request.step] if request.step < len(script) else DONE


@asynccontextmanager
async def open_kit() -> AsyncIterator[Kit]:
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="turnwire-conformance-")))
        kit = Kit(folder, stack.enter_context(ScriptedModel(context_window=128_000)))
        stack.push_async_callback(kit.close)
        yield kit
