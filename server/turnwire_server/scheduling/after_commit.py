"""What follows a commit: waking the scheduler, stopping abandoned sub-agents, and the hooks that observe."""

from turnwire import v1 as pb
from turnwire_server.calls.services import Services
from turnwire_server.runs.sub_agents import SubAgents
from turnwire_server.scheduling.scheduler import Scheduler
from turnwire_server.session.bound_tools import delegating_names
from turnwire_server.session.content import message_of
from turnwire_server.session.excerpts import shown_event
from turnwire_server.session.state import Run
from turnwire_server.session.transaction import Transaction
from turnwire_server.store.log import Log, SessionRef
from turnwire_server.store.runs import RunKey
from turnwire_server.util.tasks import Tasks


class AfterCommit:
    """An observer of this server's commits, which starts the work that each one calls for."""

    def __init__(self, scheduler: Scheduler, sub_agents: SubAgents, log: Log, services: Services, tasks: Tasks) -> None:
        self._scheduler = scheduler
        self._sub_agents = sub_agents
        self._log = log
        self._plugins = services.plugins
        self._tasks = tasks

    def __call__(self, key: SessionRef, tx: Transaction) -> None:
        if tx.new_session is not None and self._plugins.hooks["on_session_start"]:
            self._tasks.spawn(self._plugins.observe("on_session_start", tx.new_session))
        for run in tx.changed_runs.values():
            asked_here = run.info.after_sequence >= tx.appended.records[0].event.sequence - 1 or run.abort is not None
            self._scheduler.wake(RunKey(*key, run.id), run.info.state, asked_here)
            if run.info.HasField("receipt"):
                self._stop_abandoned_sub_agents(key, run, tx)
                if self._plugins.hooks["on_run_end"]:
                    self._tasks.spawn(self._report_end(key, run.info))

    def _stop_abandoned_sub_agents(self, key: SessionRef, run: Run, tx: Transaction) -> None:
        delegating = delegating_names(run.tools)
        for record in tx.appended.records if delegating else ():
            result = record.event.tool_ended.result
            if result.tool_name in delegating and result.status == pb.TOOL_STATUS_UNKNOWN:
                self._tasks.spawn(self._sub_agents.abandon(key.tenant, result.call_id))

    async def _report_end(self, key: SessionRef, run: pb.RunInfo) -> None:
        records = self._log.records(key, run.after_sequence, whole=False)
        events = [shown_event(record) async for record in records if record.event.run_id == run.run_id]
        transcript = [message for event in events if (message := message_of(event))]
        await self._plugins.observe("on_run_end", run, transcript)
