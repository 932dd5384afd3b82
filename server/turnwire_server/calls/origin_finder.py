"""Reads a conversation's log for the origins of the values of calls that are about to be asked about."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from turnwire import v1 as pb
from turnwire_server.calls.services import Services
from turnwire_server.live.attempt import Attempt
from turnwire_server.policy.origins import OriginSearch
from turnwire_server.session.calls import Call
from turnwire_server.session.record_pb2 import Passage
from turnwire_server.session.state import Run
from turnwire_server.store import sessions
from turnwire_server.store.passages import Conversations
from turnwire_server.util import long_work

MAX_SEARCH_SECONDS = 10
MAX_ALIKE = 16
SMALL_LENGTH = 10_000
BATCH_BYTES = 1 << 20


class OriginFinder:
    """Searches one attempt's conversation, and keeps what it finds for the open step."""

    def __init__(self, attempt: Attempt, services: Services) -> None:
        self._attempt = attempt
        self._services = services
        self._origins: dict[tuple[int, str], list[pb.ValueOrigin]] = {}
        """By the step and the arguments of each call that was last searched for."""

    def found(self, run: Run, call: Call) -> list[pb.ValueOrigin] | None:
        """None until `find` has run."""
        return self._origins.get((run.receipt.steps, call.started.arguments_json))

    async def find(self, call: Call) -> None:
        """Searches for the values of the tool's next calls too, which are likely to be asked about."""
        run = self._attempt.run
        alike = [each for each in run.open_calls() if each.tool_name == call.tool_name and not each.wait_id]
        written = [each.started.arguments_json or each.request.arguments_json for each in [call, *alike[:MAX_ALIKE]]]
        search = await long_work.run(partial(OriginSearch, written), on_thread=sum(map(len, written)) > SMALL_LENGTH)
        is_complete = False
        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_SEARCH_SECONDS):
                async for batch in self._passages():
                    await asyncio.to_thread(search.add, batch)
            is_complete = True
        step = run.receipt.steps
        self._origins = {key: origins for key, origins in self._origins.items() if key[0] == step}
        self._origins |= {(step, each): origins for each, origins in search.origins(is_complete=is_complete).items()}

    async def _passages(self) -> AsyncIterator[list[Passage]]:
        key = self._attempt.journal.key
        session = await sessions.get(self._services.database, key)
        batch: list[Passage] = []
        size = 0
        async for passage in Conversations(self._services.log, key.tenant).read(session):
            assert isinstance(passage, Passage)
            batch.append(passage)
            if (size := size + passage.ByteSize()) > BATCH_BYTES:
                yield batch
                batch, size = [], 0
        yield batch
