"""Takes a backtest through a tenant's sessions, in the time that runs leave free, and sends its report as it grows."""

import time
from collections.abc import Awaitable, Callable, Collection

from grpc import StatusCode

from turnwire import v1 as pb
from turnwire_server.backtest.drafts import Draft, read_draft
from turnwire_server.backtest.judging import Judge, Selection
from turnwire_server.backtest.report import GrowingReport
from turnwire_server.backtest.spare_time import Slots, SpareTimeReader
from turnwire_server.policy import validation
from turnwire_server.session.passages import BlockedByRule, Gated
from turnwire_server.store import runs, sessions
from turnwire_server.store.log import Log
from turnwire_server.util.errors import Refused
from turnwire_server.util.ids import derived_id

FRAME_CALLS = 500
FRAME_SECONDS = 0.25

Send = Callable[[pb.BacktestRulesResponse], Awaitable[None]]


class Backtests:
    """Runs one server's backtests, a few at once."""

    def __init__(self, log: Log, config_keys: Collection[str]) -> None:
        self._log = log
        self._config_keys = config_keys
        self._slots = Slots("backtests")

    async def run(self, tenant: str, request: pb.BacktestRulesRequest, send: Send) -> None:
        with self._slots.take(tenant):
            validation.label(request.agent, "agent")
            draft = await read_draft(request.draft_toml, tenant, self._config_keys)
            await _Backtest(self._log, tenant, draft, request, send).run()


class _Backtest(SpareTimeReader):
    """A read of all of a tenant's conversations."""

    def __init__(self, log: Log, tenant: str, draft: Draft, request: pb.BacktestRulesRequest, send: Send) -> None:
        super().__init__(log, tenant)
        self._selection = Selection(draft, request.since_time.seconds + request.since_time.nanos / 1e9, request.agent)
        self._report = GrowingReport(draft)
        self._progress = pb.BacktestProgress()
        self._send = send
        self._sent_at = 0.0

    async def run(self) -> None:
        database, since = self._log.database, self._selection.since
        self._progress.sessions = await sessions.count_written_since(database, self._tenant, since)
        await self._send_part(self._report.next_part())
        async for session in sessions.written_since(database, self._tenant, since):
            try:
                await self._judge(session)
            except Refused as refusal:
                is_missing = refusal.code is StatusCode.NOT_FOUND
                if not (is_missing and await self._was_deleted(session.session_id)):
                    raise
            self._progress.sessions_read += 1
            await self.give_way()
        self._progress.sessions = self._progress.sessions_read
        await self._send_part(self._report.last_part())

    async def give_way(self) -> None:
        if self._report.unsent >= FRAME_CALLS or time.monotonic() - self._sent_at > FRAME_SECONDS:
            await self._send_part(self._report.next_part())
        await super().give_way()

    async def _judge(self, session: pb.Session) -> None:
        if session.parent_session_id and not await self._is_aside_with_calls(session.session_id):
            return
        judge = Judge(self._selection, self._report, self.give_way)
        async for entry in self.read(session, self._selection.takes_turns):
            await judge.take(entry)
            await self.give_way()

    async def _is_aside_with_calls(self, session_id: str) -> bool:
        """A sub-agent is judged with its parent. An aside needs its parent read again, which few are worth."""
        if derived_id("run", session_id) in await runs.ids_in(self._log.database, session_id):
            return False
        entries = self.own(session_id, True, self._selection.takes_turns)
        gates = [each.at if isinstance(each, BlockedByRule) else each async for each in entries]
        return any(isinstance(each, Gated) and each.time >= self._selection.since for each in gates)

    async def _was_deleted(self, session_id: str) -> bool:
        heads = await sessions.heads(self._log.database, [session_id])
        return heads.get(session_id, sessions.DELETED) == sessions.DELETED

    async def _send_part(self, part: pb.BacktestReport) -> None:
        self._progress.sessions = max(self._progress.sessions, self._progress.sessions_read)
        await self._send(pb.BacktestRulesResponse(progress=self._progress, report=part))
        self._sent_at = time.monotonic()
