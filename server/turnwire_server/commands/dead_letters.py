"""What an operator can do with a dead letter: retry it as a new run, or dismiss it."""

from turnwire import v1 as pb
from turnwire_server.commands.admission import Admission, Prepared
from turnwire_server.live.journal import Journals
from turnwire_server.models.routing.catalog import Models
from turnwire_server.planning.planner import Planner
from turnwire_server.policy import agents
from turnwire_server.policy.caller import Caller
from turnwire_server.session.changes.runs import NewRun, schedule_retry
from turnwire_server.session.record_pb2 import Plan, Record
from turnwire_server.session.state import Run
from turnwire_server.session.transaction import Transaction
from turnwire_server.store import runs, sessions
from turnwire_server.store.databases.base import Connection
from turnwire_server.store.log import SessionRef
from turnwire_server.store.reports import audit, run_lists
from turnwire_server.util.errors import Refused, StoreUnavailable, conflict
from turnwire_server.util.ids import new_id


class DeadLetters:
    """Retries and dismisses the runs that were given up."""

    def __init__(self, admission: Admission, journals: Journals, planner: Planner, models: Models) -> None:
        self._admission = admission
        self._journals = journals
        self._database = journals.database
        self._clock = journals.clock
        self._planner = planner
        self._models = models

    async def retry(self, caller: Caller, request: pb.RetryRunRequest) -> pb.Ack:
        """Continues a dead letter as a new run, or ends the wait of a run that awaits a retry."""

        async def prepare() -> Prepared:
            dead = await runs.get(self._database, caller.tenant, request.run_id)
            key = SessionRef(caller.tenant, dead.session_id)
            journal = await self._journals.open(key)
            session = await sessions.get(self._database, key)
            plan = Plan()
            if dead.state == pb.RUN_STATE_DEAD_LETTER and (last := journal.state.last_run):
                # A retry continues from the history as it stands, so nothing that the dead letter did is done again.
                plan.CopyFrom(last.plan)
                del plan.input[:], plan.warnings[:]
                plan.withholds_grants = last.withholds_grants
                await self._planner.apply_current_policy(caller.tenant, plan)
                self._models.end_cooldowns(agents.models_of(plan.agent))
            elif dead.state == pb.RUN_STATE_AWAITING_RETRY and (waiting := journal.state.run):
                self._models.end_cooldowns(agents.models_of(waiting.plan.agent))

            def change(tx: Transaction) -> pb.Ack:
                run = tx.state.find_run(dead.run_id)
                if run is not None and run.info.state == pb.RUN_STATE_AWAITING_RETRY:
                    schedule_retry(tx, 0)
                    ack = pb.Ack(run_id=run.id)
                else:
                    unread = _dead_letter(tx, dead).discarded_inputs
                    new = NewRun(dead.kind, plan, dead.principal, dead.metadata, retry_of=dead)
                    ack = self._admission.admit_run(caller.tenant, session, new, tx)
                    # A steer that was acknowledged may be the one that says not to pay.
                    for each in unread:
                        queued = pb.InputQueued(input_id=new_id("inp"), steer=each.steer)
                        tx.add(pb.Event(input_queued=queued), Record(says_nothing_new=True), content=each.content)
                tx.audit("retried", caller.principal, reason=dead.run_id)
                return ack

            return journal, change

        return await self._admission.admit_once(caller, "", request, prepare)

    async def retry_page(self, caller: Caller, request: pb.RetryDeadLettersRequest) -> pb.RetryDeadLettersResponse:
        """Retries a page of dead letters. A retry that dies too is newer than the page, so later pages skip it."""
        listing = pb.ListRunsRequest(state=pb.RUN_STATE_DEAD_LETTER, page_token=request.page_token)
        page = await run_lists.list_runs(self._database, caller.tenant, listing)
        response = pb.RetryDeadLettersResponse(next_page_token=page.next_page_token)
        for dead in reversed(page.runs):
            cause = dead.receipt.error.cause
            if not (cause in request.causes if request.causes else cause != pb.FAILURE_CAUSE_WORKER_LOST):
                continue
            outcome = response.retries.add(dead_run_id=dead.run_id)
            try:
                outcome.run_id = (await self.retry(caller, pb.RetryRunRequest(run_id=dead.run_id))).run_id
            except StoreUnavailable:
                raise
            except Refused as refusal:
                outcome.error.CopyFrom(
                    pb.Refusal(code=refusal.code.value[0], reason=refusal.reason, message=str(refusal))
                )
        return response

    async def dismiss(self, caller: Caller, run_id: str) -> None:
        dead = await runs.get(self._database, caller.tenant, run_id)
        entry = pb.AuditEntry(
            decision="dismissed", decided_by=caller.principal, session_id=dead.session_id, run_id=run_id
        )

        async def write(connection: Connection) -> None:
            await runs.close_dead_letter(connection, caller.tenant, run_id)
            await audit.write(connection, caller.tenant, entry, self._clock.now())

        await self._database.transact(write)


def _dead_letter(tx: Transaction, dead: pb.RunInfo) -> Run:
    """Refuses one that cannot be continued."""
    last = tx.state.last_run
    if dead.state != pb.RUN_STATE_DEAD_LETTER:
        raise conflict("NOT_A_DEAD_LETTER", f"run {dead.run_id} is not an open dead letter, and awaits no retry")
    if last is None or runs.retryable_id(tx.state) != dead.run_id:
        problem = "it is not an agent's run" if dead.kind != pb.RUN_KIND_AGENT else "its session has moved on"
        raise conflict("CANNOT_RETRY", f"run {dead.run_id} cannot be continued, since {problem}; dismiss it")
    return last
