"""Which runs an embedded server works on, and which of them no other server may.

Tools that its own process hosts are out of every other server's reach, or die with it. So a run that may use them is
bound: only an embedded server that is asked for it, and has its tools, goes on with it.
"""

import logging
from typing import Protocol

from turnwire_server.live.journal import Journal, Journals
from turnwire_server.session.bound_tools import HOST
from turnwire_server.session.changes.runs import NewRun
from turnwire_server.session.record_pb2 import Plan
from turnwire_server.session.state import Run
from turnwire_server.store.log import SessionRef
from turnwire_server.store.runs import BOUND_KEY, RunKey, is_bound
from turnwire_server.tools.hosts.directory import Directory
from turnwire_server.util.errors import Refused, StoreUnavailable

logger = logging.getLogger(__name__)


class OwnRuns(Protocol):
    """The runs that an embedded server's scheduler looks after."""

    def owns(self, key: RunKey) -> bool: ...

    def adopt(self, key: RunKey) -> None: ...


class EmbeddedJournals(Journals):
    """An embedded server's journals, by which the parts that admit and follow runs know that they are in one."""

    directory: Directory
    own_runs: OwnRuns

    def hosts_tools_for(self, plan: Plan) -> bool:
        """Any named toolset counts, since a sub-agent or a hand-off may come to need it."""
        served = (each.toolset for host in self.directory for each in host.registrations.values())
        return bool(plan.private_toolsets) or not all(toolset.private for toolset in served)

    def lacks_tools_of(self, tenant: str, run: Run) -> bool:
        """On PostgreSQL, calls are relayed to the named toolsets of other servers."""
        plan = run.plan
        if is_bound(run) and not self.hosts_tools_for(plan):
            return True
        names = set(plan.private_toolsets)
        if self.database.bus is None:
            names.update(tool.origin for tool in plan.tools if tool.source == HOST)
            names.update(hook.toolset for hook in plan.hooks)
        return not all(self.directory.serving(tenant, name) for name in names)


def may_work_on(journals: Journals, tenant: str, run: Run) -> bool:
    if not is_bound(run):
        return True
    if not isinstance(journals, EmbeddedJournals):
        return False
    return all(journals.directory.serving(tenant, name) for name in run.plan.private_toolsets)


def binds(journals: Journals, plan: Plan) -> bool:
    """Whether a run that is admitted here with this plan is bound."""
    return isinstance(journals, EmbeddedJournals) and journals.hosts_tools_for(plan)


def marked(journals: Journals, new: NewRun) -> NewRun:
    """The run, with `BOUND_KEY` only if it is bound. A dead letter's retry keeps that, as a run's children do."""
    if new.retry_of is not None:
        return new
    metadata = {key: value for key, value in new.metadata.items() if key != BOUND_KEY}
    return new._replace(metadata=metadata | ({BOUND_KEY: "true"} if binds(journals, new.plan) else {}))


async def come_back_to(journals: Journals, key: RunKey) -> None:
    """A caller has attached to a run, or repeated its start."""
    if not isinstance(journals, EmbeddedJournals):
        return
    try:
        journal = await journals.open(SessionRef(key.tenant, key.session_id))
    except StoreUnavailable:
        raise
    except Refused:  # Its session was deleted, and a repeat still gets its first answer.
        return
    take_on(journals, journal, key.run_id)


def take_on(journals: Journals, journal: Journal, run_id: str) -> None:
    """A caller waits for this run, and so for those ahead of it. An embedded server takes each whose tools it has."""
    if not isinstance(journals, EmbeddedJournals):
        return
    in_order = [run for run in (journal.state.run, *journal.state.queue) if run is not None]
    while in_order and in_order[-1].id != run_id:
        in_order.pop()
    for run in in_order:
        key = RunKey(*journal.key, run.id)
        if journals.own_runs.owns(key) and may_work_on(journals, key.tenant, run):
            continue
        if run.abort is None and journals.lacks_tools_of(key.tenant, run):
            logger.warning(
                "run %s needs tools that this process does not host, and is left to one that does; "
                "to go on with it here, attach with its tools",
                run.id,
            )
        else:
            journals.own_runs.adopt(key)
