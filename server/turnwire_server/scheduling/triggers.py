"""Starts workflows: by hand, on an event and on a schedule. A request id makes each start happen once."""

import asyncio
import json
import logging
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from typing import NoReturn

from grpc import StatusCode

from turnwire import v1 as pb
from turnwire_server.commands.admission import Admission, Prepare, Prepared
from turnwire_server.commands.screening import Screen
from turnwire_server.live.journal import Journals
from turnwire_server.planning import workflows
from turnwire_server.planning.planner import Planner
from turnwire_server.policy import validation
from turnwire_server.policy.caller import Caller
from turnwire_server.schemas import digits
from turnwire_server.session.changes.runs import NewRun, end_run, failed, open_run
from turnwire_server.session.record_pb2 import Plan
from turnwire_server.session.transaction import Transaction
from turnwire_server.store import hold
from turnwire_server.store.reports.run_lists import list_runs
from turnwire_server.util.errors import Refused, invalid, not_found
from turnwire_server.workflows import schedule
from turnwire_server.workflows.files import Workflow

CATCH_UP_SECONDS = 600
"""How late a tick may fire. It must stay under the time for which request ids are kept."""
RETRY_SECONDS = 5
MAX_SLEEP_SECONDS = 60
"""Timers do not follow a wall clock that is set, or a machine that sleeps."""
CRON_PRINCIPAL = "trigger:cron"
logger = logging.getLogger(__name__)


class Triggers:
    """Turns requests, events and the ticks of schedules into runs of workflows."""

    def __init__(
        self, admission: Admission, journals: Journals, planner: Planner, workflows: Mapping[str, Workflow]
    ) -> None:
        self._admission = admission
        self._planner = planner
        self._database = journals.database
        self._workflows = workflows
        self._clock = journals.clock

    def describe(self, tenant: str) -> list[pb.Workflow]:
        return [describe(workflow, self._clock.now()) for workflow in self._of_tenant(tenant).values()]

    async def start(self, caller: Caller, request: pb.StartWorkflowRequest) -> pb.Ack:
        """Starts one workflow, by name."""
        screen = self._admission.screen()

        async def prepare() -> Prepared:
            if (workflow := self._of_tenant(caller.tenant).get(request.name)) is None:
                hint = f"the workflows are: {', '.join(self._of_tenant(caller.tenant)) or 'none'}"
                raise not_found("workflow", request.name, "name", hint)
            given = workflows.input_of(request.input_json)
            return await self._prepare_screened_run(
                screen, caller, workflow, pb.RUN_SOURCE_USER, given, request.metadata
            )

        return await self._admission.admit_once(caller, request.request_id, request, prepare, screen=screen)

    async def emit(self, caller: Caller, request: pb.EmitEventRequest) -> list[pb.Ack]:
        """Starts each workflow that lists the event.

        One refusal does not hold back the others, and a repeat of the request starts only what is missing.
        """
        if not validation.label(request.event, "event"):
            raise invalid("event", "name the event")
        given = workflows.input_of(request.input_json)
        metadata = {"event": request.event}
        acks: dict[str, pb.Ack] = {}
        refusals: dict[str, Refused] = {}
        for name, workflow in self._of_tenant(caller.tenant).items():
            if request.event in workflow.events:
                screen = self._admission.screen()
                run = partial(
                    self._prepare_screened_run, screen, caller, workflow, pb.RUN_SOURCE_EVENT, given, metadata
                )
                try:
                    ack = await self._admission.admit_once(
                        caller, request.request_id, request, run, f"event/{name}", screen
                    )
                    acks[name] = ack
                except Refused as refusal:
                    refusals[name] = refusal
        if refusals:
            first = next(iter(refusals.values()))
            message = f"{', '.join(refusals)} did not start" + (f", though {', '.join(acks)} did" if acks else "")
            raise Refused(first.code, first.reason, f"{message}: {first}", first.field)
        return list(acks.values())

    def schedules(self) -> list[str]:
        """The names of the workflows that have a schedule."""
        return [name for name, workflow in self._workflows.items() if workflow.cron]

    async def _fire(self, workflow: Workflow, tick: float) -> None:
        """Starts the run for one tick of a schedule. It is safe to repeat, on any server.

        It raises only if another try may succeed.
        """
        name = workflow.name
        when = _as_text(tick)
        if self._clock.now() - tick > CATCH_UP_SECONDS:
            logger.warning("workflow %s: it is too late for the tick of %s", name, when)
            return
        if tick < await hold.held_until(self._database):
            # It may have fired before the store was restored.
            logger.warning("workflow %s: the tick of %s is skipped, since runs were held", name, when)
            return
        run = partial(self._prepare_run, _cron_caller(workflow), workflow, pb.RUN_SOURCE_SCHEDULE, {}, {"tick": when})
        try:
            await self._admit_tick(workflow, when, run)
        except Refused as refusal:
            if refusal.code == StatusCode.UNAVAILABLE:
                raise
            logger.warning("workflow %s could not start at %s: %s", name, when, refusal)
            run = partial(self._prepare_failed_run, workflow, {"tick": when}, f"the run could not start: {refusal}")
            await self._admit_tick(workflow, when, run)

    async def _admit_tick(self, workflow: Workflow, when: str, prepare: Prepare) -> None:
        request = pb.StartWorkflowRequest(name=workflow.name)
        await self._admission.admit_once(_cron_caller(workflow), when, request, prepare, f"tick/{workflow.name}")

    async def _report_missed(self, workflow: Workflow, after: float, through: float) -> None:
        """Logs the ticks of this span that no server has fired. After an outage they also become one failed run."""
        next_tick = partial(schedule.next_tick, workflow.cron or "", workflow.time_zone)
        if after and next_tick(after) > through:
            return
        if not (after := max(after, await self._last_stored_tick(workflow))):
            logger.info("workflow %s has no earlier run, so it begins after %s", workflow.name, _as_text(through))
        elif (first := next_tick(after)) <= through:
            span = {"tick": _as_text(first), "missed_through": _as_text(through)}
            problem = "the ticks from {tick} to {missed_through} were missed".format_map(span)
            logger.warning("workflow %s: %s", workflow.name, problem)
            # Those before the end of a hold may have fired before the store was restored.
            if await hold.held_until(self._database) <= first <= self._clock.now() - CATCH_UP_SECONDS:
                run = partial(self._prepare_failed_run, workflow, span, problem)
                await self._admit_tick(workflow, span["tick"], run)

    async def _last_stored_tick(self, workflow: Workflow) -> float:
        """How far the schedule's newest run accounts for its ticks. Zero if it has none."""
        request = pb.ListRunsRequest(name=workflow.name)
        while True:
            page = await list_runs(self._database, workflow.tenant, request)
            for run in page.runs:
                if run.kind == pb.RUN_KIND_WORKFLOW and run.source == pb.RUN_SOURCE_SCHEDULE:
                    return datetime.fromisoformat(run.metadata.get("missed_through", run.metadata["tick"])).timestamp()
            if not page.next_page_token:
                return 0
            request.page_token = page.next_page_token

    async def run_locally(self) -> None:
        """Fire every schedule on this server's clock, until cancelled."""
        async with asyncio.TaskGroup() as group:
            for name in self.schedules():
                group.create_task(self._keep_time(name))

    async def _keep_time(self, name: str) -> NoReturn:
        """Fires one schedule's ticks, for ever."""
        fired = 0.0
        while True:
            fired, again_at = await self.advance(name, fired)
            await self._clock.wait(asyncio.Event(), again_at)

    async def advance(self, name: str, fired: float) -> tuple[float, float]:
        """Fire the latest tick that is due after `fired`. Returns the next `fired`, and when to call again."""
        workflow = self._workflows[name]
        next_tick = partial(schedule.next_tick, workflow.cron or "", workflow.time_zone)
        now = self._clock.now()
        due = None
        too_old = max(fired, now - CATCH_UP_SECONDS)
        upcoming = next_tick(too_old)
        while upcoming <= now:
            due = upcoming
            upcoming = next_tick(upcoming)
        try:
            await self._report_missed(workflow, fired, too_old if due is None else due - 1)
            if due is not None:
                await self._fire(workflow, due)
            fired = due or too_old
        except Exception as error:
            bug = not isinstance(error, Refused)
            logger.warning("workflow %s will be tried again: %s", name, error, exc_info=bug)
            upcoming = min(upcoming, now + RETRY_SECONDS)
        return fired, min(upcoming, now + MAX_SLEEP_SECONDS)

    def _of_tenant(self, tenant: str) -> dict[str, Workflow]:
        return {name: workflow for name, workflow in self._workflows.items() if workflow.tenant == tenant}

    async def _prepare_screened_run(
        self,
        screen: Screen,
        caller: Caller,
        workflow: Workflow,
        source: pb.RunSource.ValueType,
        given: dict[str, object],
        metadata: Mapping[str, str],
    ) -> Prepared:
        """The same as `_prepare_run`, for a caller's input."""
        screen.use(await workflows.redact_of(self._planner, workflow))
        if screen.redaction:
            given = digits.marked(await screen.workflow_input(digits.unmarked(json.dumps(given)), "input_json"))
            metadata = await screen.entries(validation.small_map(metadata, "metadata"), "metadata")
        return await self._prepare_run(caller, workflow, source, given, metadata)

    async def _prepare_run(
        self,
        caller: Caller,
        workflow: Workflow,
        source: pb.RunSource.ValueType,
        given: dict[str, object],
        metadata: Mapping[str, str],
    ) -> Prepared:
        """How to admit a run of a workflow, for `Admission.admit_once`."""
        fresh = validation.new_session(workflow.name, "", metadata)
        journal, session = await self._admission.open_session(caller, "", fresh)
        plan = await workflows.for_run(self._planner, caller, workflow, given)
        plan.unattended = source != pb.RUN_SOURCE_USER
        new = NewRun(pb.RUN_KIND_WORKFLOW, plan, caller.principal, metadata, source, workflow.name)
        return journal, partial(self._admission.admit_run, caller.tenant, session, new)

    async def _prepare_failed_run(self, workflow: Workflow, metadata: Mapping[str, str], problem: str) -> Prepared:
        """Records a tick that was refused or missed as a failed run, since no caller is there to be told.

        It skips the limits on runs, which may be the cause.
        """
        caller = _cron_caller(workflow)
        fresh = pb.Session(title=workflow.name, metadata=metadata)
        journal, session = await self._admission.open_session(caller, "", fresh)
        plan = Plan(unattended=True)
        new = NewRun(pb.RUN_KIND_WORKFLOW, plan, caller.principal, metadata, pb.RUN_SOURCE_SCHEDULE, workflow.name)

        def change(tx: Transaction) -> pb.Ack:
            run_id = open_run(tx, session, new)
            end_run(tx, failed(pb.STOP_REASON_FAILED, problem))
            return pb.Ack(run_id=run_id)

        return journal, change


def _cron_caller(workflow: Workflow) -> Caller:
    return Caller(workflow.tenant, CRON_PRINCIPAL)


def _as_text(tick: float) -> str:
    return datetime.fromtimestamp(int(tick), UTC).isoformat()


def describe(workflow: Workflow, now: float) -> pb.Workflow:
    """A workflow as `ListWorkflows` shows it."""
    described = pb.Workflow(name=workflow.name, description=workflow.description, events=workflow.events)
    described.steps.extend(step.id for step in workflow.steps)
    if workflow.cron:
        described.cron = workflow.cron
        described.time_zone = workflow.time_zone
        described.next_time.FromSeconds(int(schedule.next_tick(workflow.cron, workflow.time_zone, now)))
    return described
