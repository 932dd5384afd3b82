"""Sub-agents. A child's ids derive from the call that makes it, so a resumed call rejoins the same child."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from copy import copy
from decimal import Decimal
from functools import partial
from itertools import islice

from turnwire import v1 as pb
from turnwire_server.live.feeds import Feed
from turnwire_server.live.journal import Journal, Journals
from turnwire_server.policy import agents
from turnwire_server.runs import mirroring
from turnwire_server.session import receipt, run_states
from turnwire_server.session.bound_tools import DELEGATE, delegating_names
from turnwire_server.session.changes.runs import child_of, child_session, open_run
from turnwire_server.session.record_pb2 import Plan
from turnwire_server.session.state import Run
from turnwire_server.session.transaction import Change, Decision, Transaction
from turnwire_server.session.waits import ANSWER_ID_FIELDS, WAIT_KINDS
from turnwire_server.store.log import SessionRef
from turnwire_server.tools.source import Answered, ChildWaits, Delivery, Outcome, Source, Unreachable
from turnwire_server.util.errors import Refused, SessionTooNew, StoreUnavailable
from turnwire_server.util.ids import derived_id
from turnwire_server.util.wording import short_name

MAX_CHILDREN_AT_ONCE = 3
_EVENTS_FOR_PARENT = {"tool_ended", "run_suspended", "run_waiting", "run_ended", *WAIT_KINDS, *ANSWER_ID_FIELDS}
"""The child's events that its parent may have to act on."""


class SubAgents(Source):
    """The source for calls that delegate: each runs an agent in a child session."""

    has_own_deadlines = True  # And a parent must commit after its child.
    max_open_calls = MAX_CHILDREN_AT_ONCE

    def __init__(self, journals: Journals, plan_child: Callable[[Delivery], Awaitable[Plan]]) -> None:
        self._journals = journals
        self._plan_child = plan_child

    async def execute(self, delivery: Delivery) -> Outcome:
        parent = delivery.attempt
        journal = self._journals.create(SessionRef(parent.tenant, derived_id("ses", delivery.call.call_id)))
        await journal.catch_up()
        if not journal.state.sequence and (refusal := await self._create(journal, delivery)):
            return refusal
        with self._journals.feeds.open(journal.key, journal.state.sequence) as feed:
            parent_changed: list[object] = []

            def note_change(*_: object) -> None:
                parent_changed.append(True)
                feed.wake()

            parent.journal.listeners.add(note_change)
            delivery.interrupted.add_done_callback(note_change)
            try:
                while True:
                    parent_changed.clear()
                    child = await self._exchange(journal, delivery)
                    if child.info.state not in run_states.LIVE:
                        return _answer(child)
                    if (self._waits_for_outside(child) and not parent_changed) or parent.draining:
                        return ChildWaits([wait.id for wait in child.pending_waits()])
                    await _wait_for_change(feed, parent_changed)
            finally:
                parent.journal.listeners.discard(note_change)

    async def abandon(self, tenant: str, call_id: str) -> None:
        """Stop the child of a call that was closed without it, as in a dead letter."""
        journal = await self._journals.open(SessionRef(tenant, derived_id("ses", call_id)))
        await journal.update(mirroring.interrupt)

    async def _create(self, journal: Journal, delivery: Delivery) -> Unreachable | None:
        parent = delivery.attempt
        try:
            plan = await self._plan_child(delivery)
        except StoreUnavailable:
            raise
        except Refused as refusal:
            return Unreachable(str(refusal))
        plan.unattended = parent.plan.unattended
        plan.withholds_grants = parent.run.withholds_grants
        plan.root_session_id = parent.root_session_id
        if parent.plan.agent.HasField("risk_ceiling"):
            agents.lower_ceiling(plan.agent, parent.plan.agent.risk_ceiling)
            if plan.HasField("asked"):  # So that it holds after a hand-off too.
                agents.lower_ceiling(plan.asked, parent.plan.agent.risk_ceiling)
        agents.tighten(plan.agent.budget, _share_of_budget(parent.run, self._journals.clock.now()))
        plan.trace_context.clear()
        plan.trace_context.update(delivery.call.trace_context)
        session = child_session(parent.run, "Sub-agent of", journal.key.session_id)
        new = child_of(parent.run, pb.RUN_KIND_AGENT, plan)._replace(run_id=derived_id("run", delivery.call.call_id))

        def create(tx: Transaction) -> None:
            if not tx.state.sequence:
                open_run(tx, session, new, parent.state.inheritance())

        await self._journals.update(journal, create)
        return None

    async def _exchange(self, journal: Journal, delivery: Delivery) -> Run:
        """Bring parent and child up to date with each other, and return the child's run."""
        parent = delivery.attempt
        call_id = delivery.call.call_id
        await journal.catch_up()
        pass_down = partial(mirroring.pass_down, parent.run, parent.state, delivery.interrupted.done())
        child = await self._journals.update(journal, pass_down)
        await parent.journal.update(partial(mirroring.pass_up, call_id, child), parent.fence)
        assert child.last_run is not None
        return child.last_run

    def _waits_for_outside(self, child: Run) -> bool:
        """Whether only someone outside can move the child on. One whose wait has run out is about to move by itself."""
        return child.info.state in run_states.SUSPENDED and (child.due_at() or 0) > self._journals.clock.now()


async def with_child_totals(journals: Journals, parent: Journal, change: Change[Decision]) -> Change[Decision]:
    """For a change that may give a run up, and so leave its sub-agents behind with their spending unreported."""
    if (run := parent.state.run) is None or not run.calls:
        return change
    totals = await _totals_of_children(journals, parent.key.tenant, run)

    def informed(tx: Transaction) -> Decision:
        tx.child_totals = totals
        return change(tx)

    return informed


async def _totals_of_children(journals: Journals, tenant: str, parent: Run) -> dict[str, pb.Receipt]:
    """By call id, what each has spent so far. A request in flight will be aborted, and then reports no usage."""
    by_call = {}
    for call in parent.open_calls():
        if not call.token or parent.tools[call.tool_name].source != DELEGATE:
            continue
        journal = journals.create(SessionRef(tenant, derived_id("ses", call.id)))
        with suppress(SessionTooNew):
            await journal.catch_up()
        if child := journal.state.last_run:
            totals = by_call[call.id] = copy(child.info.receipt if child.info.HasField("receipt") else child.receipt)
            if started := child.open_model_call:
                receipt.count_model_call(totals, started.model, pb.ModelCallEnded(stop=pb.MODEL_STOP_INTERRUPTED))
            for grandchild in (await _totals_of_children(journals, tenant, child)).values():
                receipt.count_child(totals, grandchild)
    return by_call


def _share_of_budget(parent: Run, now: float) -> pb.Budget:
    """What the parent has left, split among the children that may spend it at once."""
    budget = parent.plan.agent.budget
    share = pb.Budget()
    delegating = delegating_names(parent.tools)
    children = (call for call in parent.open_calls() if call.tool_name in delegating)
    ways = len(list(islice(children, MAX_CHILDREN_AT_ONCE)))
    if budget.HasField("max_tokens"):
        share.max_tokens = max(0, budget.max_tokens - receipt.spent_tokens(parent.receipt)) // ways
    if budget.HasField("max_cost_usd"):
        share.max_cost_usd = (
            f"{max(Decimal(), Decimal(budget.max_cost_usd) - receipt.spent_usd(parent.receipt)) / ways:f}"
        )
    if (left := parent.seconds_left(now)) is not None:
        share.max_seconds = left
    return share


async def _wait_for_change(feed: Feed, parent_changed: Sequence[object]) -> None:
    while not parent_changed and not any(event.WhichOneof("kind") in _EVENTS_FOR_PARENT for event in await feed.next()):
        pass


def _answer(run: Run) -> Answered:
    final = run.info.receipt
    text = run.output_json or run.text
    output = pb.ToolOutput(is_error=final.stop_reason != pb.STOP_REASON_COMPLETED)
    if output.is_error:
        reason = short_name(pb.StopReason, final.stop_reason)
        why = f"{reason}: {final.error.message}" if final.error.message else reason
        text = f"The sub-agent did not finish ({why})." + (f" Its last words: {text}" if text else "")
    output.content.add(text=text)
    return Answered(output, child_run=run.info)
