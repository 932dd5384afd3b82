"""Plays the outside world for a rehearsed run, from a recording: its tools, hooks, approvers and user."""

import asyncio
from collections import defaultdict, deque
from copy import copy
from functools import partial
from typing import Generic, TypeVar

from turnwire import v1 as pb
from turnwire_server.calls.ordering import Action
from turnwire_server.calls.services import Services
from turnwire_server.live.attempt import Attempt
from turnwire_server.redaction.content import Redaction
from turnwire_server.rehearsal.recording import Key, RecordedCall, Recording, key_of
from turnwire_server.runs.agent import AgentWorker
from turnwire_server.session import arguments
from turnwire_server.session.bound_tools import BUILTIN, is_finder
from turnwire_server.session.calls import ASKED, Call
from turnwire_server.session.changes.calls import close_call
from turnwire_server.session.changes.results import resolve
from turnwire_server.session.changes.runs import Ending
from turnwire_server.session.changes.waits import add_answer
from turnwire_server.session.numbering import READING_TOOLS
from turnwire_server.session.record_pb2 import BoundTool, Record
from turnwire_server.session.transaction import Transaction
from turnwire_server.tools.redacting import redacted_output
from turnwire_server.tools.registry import InvalidCall
from turnwire_server.tools.source import Delivery, Later, Outcome, Source, Unreachable
from turnwire_server.util.ids import derived_id

ASSUMED_APPROVER = "rehearsal"
_SELF_CONTAINED = ("activate_skill", "calculator", "read_skill_file", "todo", *READING_TOOLS)
"""The built-ins that touch nothing but their own session, and so can answer any call."""
Item = TypeVar("Item")


class _InOrder(Generic[Item]):
    """Hands out each key's items in order of occurrence. A change may be made twice, so a taker keeps its own."""

    def __init__(self) -> None:
        self.left: defaultdict[Key, deque[Item]] = defaultdict(deque)
        self._taken: dict[str, Item | None] = {}

    def take(self, key: Key, taker_id: str) -> Item | None:
        if taker_id not in self._taken:
            self._taken[taker_id] = self.left[key].popleft() if self.left[key] else None
        return self._taken[taker_id]


class Replay(Source):
    """The source of every tool in a rehearsal. Hooks, approvers and tools each go by the arguments that they saw."""

    has_own_deadlines = True

    def __init__(self, real: Recording, builtins: Source, changed: asyncio.Event) -> None:
        self.real = real
        self.arrivals = deque(real.arrivals)
        self.stops = dict(real.stops)
        self.new_calls: list[tuple[BoundTool, str]] = []
        """Those that the recording has no result for, with their arguments."""
        self.hooked = _InOrder[RecordedCall]()
        self.rehearsed_ids: dict[str, str] = {}
        """By the id of the real call whose result it got."""
        self._decisions = _InOrder[pb.ApprovalDecided]()
        self._results = _InOrder[RecordedCall]()
        self._builtins = builtins
        self._changed = changed
        for call in real.calls.values():
            asked_json = call.started.asked_arguments_json or call.started.event.tool_started.arguments_json
            self.hooked.left[key_of(call.tool, asked_json)].append(call)
            for shown_json, decision in call.approvals:
                self._decisions.left[key_of(call.tool, shown_json)].append(decision)
            was_approved = call.approvals and call.approvals[-1].decision.verdict == pb.VERDICT_APPROVED
            if call.was_sent or (call.was_stopped_outside and was_approved):
                self._results.left[key_of(call.tool, call.arguments_json)].append(call)

    async def execute(self, delivery: Delivery) -> Outcome:
        tool, call_id = delivery.tool, delivery.logged_id
        if is_finder(tool) or (tool.source == BUILTIN and tool.definition.name in _SELF_CONTAINED):
            return await self._builtins.execute(delivery)
        recorded = self._results.take(key_of(tool, delivery.call.arguments_json), call_id)
        if recorded is None or recorded.ended is None:
            self.new_calls.append((tool, delivery.call.arguments_json))
            self._changed.set()
            return Later()
        self.rehearsed_ids[recorded.id] = call_id
        output = _output_of(recorded.ended.event.tool_ended.result)
        if redaction := Redaction(delivery.attempt.plan.redact):
            output = await redacted_output(output, redaction)
        # No outcome can give every status, so the call is closed before the one below is looked at.
        delivery.attempt.stage(partial(_close_as, recorded.ended, call_id, output))
        return Unreachable("")

    def allow_time(self, budget: pb.Budget) -> None:
        """Recorded results come at once, so time runs out where it did, unless the candidate has more of it."""
        if not 0 < budget.max_seconds <= self.real.as_started.plan.agent.budget.max_seconds:
            self.stops = {
                key: stop for key, stop in self.stops.items() if stop.reason != pb.STOP_REASON_BUDGET_EXCEEDED
            }

    def decide_approvals(self, tx: Transaction) -> None:
        """As the real approver did. One that nobody was asked for counts as given."""
        for wait in tx.run.pending_waits():
            if isinstance(approval := wait.request, pb.Approval):
                recorded = self._decisions.take((wait.tool_id, arguments.digest(approval.arguments_json)), wait.id)
                approver = next(iter(approval.approvers), ASSUMED_APPROVER)
                decision = copy(recorded) or pb.ApprovalDecided(verdict=pb.VERDICT_APPROVED, principal=approver)
                decision.approval_id = wait.id
                add_answer(tx, Record(event=pb.Event(approval_decided=decision)))

    async def after_tool(self, call: pb.Call, output: pb.ToolOutput) -> pb.ToolOutput | None:
        """A late result that came before the run is stored as its tool gave it. The real note has it after hooks."""
        notes = (each.record for each in self.real.arrivals if each.record.call_id)
        note = next((each for each in notes if call.call_id in (each.call_id, each.effect_id)), None)
        return note and _late_output(note.event.message_added)


class RehearsalWorker(AgentWorker):
    """An agent's worker, to which things happen at the steps at which they happened to the real run."""

    def __init__(self, replay: Replay, attempt: Attempt, services: Services) -> None:
        super().__init__(attempt, services)
        self._replay = replay
        self._redaction = Redaction(attempt.plan.redact)

    def decide(self, tx: Transaction) -> Action | None:
        if self._replay.new_calls:
            return _never
        for call in tx.run.open_calls():
            if call.phase == ASKED and not tx.state.stopping():
                self._hook_as_recorded(tx, call)
        return super().decide(tx)

    def between_steps(self, tx: Transaction) -> Action | Ending | None:
        arrivals, steps = () if tx.run.traits.is_child else self._replay.arrivals, tx.run.receipt.steps
        if arrivals and arrivals[0].steps <= steps:
            return self._play_arrival
        if (stop := self._replay.stops.get(tx.run.info.session_id)) and steps >= stop.steps:
            return Ending(stop.reason)
        move = super().between_steps(tx)
        is_done = isinstance(move, Ending) and move.reason == pb.STOP_REASON_COMPLETED
        return self._play_arrival if is_done and arrivals else move

    def _hook_as_recorded(self, tx: Transaction, call: Call) -> None:
        try:
            started = self.registry.prepare(call.request)
        except InvalidCall:
            return
        recorded = self._replay.hooked.take(key_of(self.registry[started.tool_name], started.arguments_json), call.id)
        if recorded is None:
            return
        if stop := self._replay.stops.get(derived_id("ses", recorded.id)):
            self._replay.stops[derived_id("ses", call.id)] = stop
        if recorded.started.asked_arguments_json:
            started.arguments_json = recorded.started.event.tool_started.arguments_json
        tx.add(pb.Event(tool_started=started), recorded.started)
        if recorded.ended and recorded.was_stopped_outside and not recorded.approvals:
            output = _output_of(recorded.ended.event.tool_ended.result)
            output.content[0].text = self._redaction.brief_remark(output.content[0].text)
            _close_as(recorded.ended, call.id, output, tx)

    async def _play_arrival(self) -> None:
        record = self._replay.arrivals.popleft().record
        event = copy(record.event)
        said = event.input_queued if event.HasField("input_queued") else event.message_added
        content = await redacted(self._redaction, list(said.content))
        del said.content[:]
        said.content.extend(content)

        def add(tx: Transaction) -> None:
            if not record.call_id:
                tx.add(event, record, None if event.run_id == self._replay.real.run.id else event.run_id)
            elif unknown := tx.state.unknown_calls.get(self._replay.rehearsed_ids.get(record.call_id, record.call_id)):
                resolve(tx, unknown, _late_output(event.message_added), ASSUMED_APPROVER)

        self.attempt.stage(add)


async def _never() -> None:
    """Past a divergence nothing is known, so all waits for the case to be ended."""
    await asyncio.Future[None]()


async def redacted(redaction: Redaction, content: list[pb.Block]) -> list[pb.Block]:
    """The candidate may redact more than the real run did."""
    return await redaction.run(partial(redaction.blocks, content)) if redaction else content


def _output_of(result: pb.ToolResult) -> pb.ToolOutput:
    """Without the warning that closing a call in doubt adds."""
    output = pb.ToolOutput(content=result.content[: -1 if result.in_doubt else None], details_json=result.details_json)
    output.is_error, output.in_doubt = result.status != pb.TOOL_STATUS_OK, result.in_doubt
    output.truncated = result.truncated
    return output


def _late_output(note: pb.Message) -> pb.ToolOutput:
    late = note.late_result
    return pb.ToolOutput(content=note.content[1:], is_error=late.status != pb.TOOL_STATUS_OK, in_doubt=late.in_doubt)


def _close_as(recorded: Record, call_id: str, output: pb.ToolOutput, tx: Transaction) -> None:
    ended = recorded.event.tool_ended
    effect_state = recorded.effect_state if recorded.HasField("effect_state") else None
    call = tx.run.calls[call_id]
    close_call(tx, call, ended.result.status, output, unreachable=ended.unreachable, effect_state=effect_state)
