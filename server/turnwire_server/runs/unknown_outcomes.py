"""What a worker does between steps about calls that ended unknown: asks their tools, and tells the model the truth."""

from copy import copy
from functools import partial

from turnwire import v1 as pb
from turnwire_server.calls.hooks import ToolHooks, Unanswered
from turnwire_server.calls.ordering import Action
from turnwire_server.calls.services import Services
from turnwire_server.live.attempt import Attempt
from turnwire_server.session import effects, numbering
from turnwire_server.session.call_messages import status_of
from turnwire_server.session.changes.calls import warn_of_cut
from turnwire_server.session.changes.results import RECONCILE, resolve
from turnwire_server.session.excerpts import excerpt_of
from turnwire_server.session.record_pb2 import Plan, Record, ResolvableCall
from turnwire_server.session.state import LateResult, SessionState
from turnwire_server.session.transaction import Transaction
from turnwire_server.store.ledger import reading
from turnwire_server.store.note_pb2 import Seek


class UnknownOutcomes:
    """Settles the unknown outcomes of an attempt's session, whichever run left them."""

    def __init__(self, attempt: Attempt, services: Services) -> None:
        self._attempt = attempt
        self._services = services
        self._has_asked_ledger = False
        self._tried: set[str] = set()
        """The calls that this attempt has tried to reconcile. One that got no answer is left to the next."""

    def next_action(self, tx: Transaction) -> Action | None:
        state = tx.state
        if late := next(iter(state.late_results.values()), None):
            return partial(self._tell, late)
        for call_id, call in state.unknown_calls.items():
            is_due = call.tool.definition.has_reconcile and not (call_id in state.reconciled or call_id in self._tried)
            if is_due and not self._attempt.draining:
                return partial(self._reconcile, call)
        if state.unseen_call_ids and not self._has_asked_ledger:
            return self._tell_of_copies
        return None

    async def _tell_of_copies(self) -> None:
        """A fork's unknown calls are settled in its original, and it learns of that from the ledger."""
        self._has_asked_ledger = True
        told = _copied_as_unknown(self._attempt.state)
        for effect in await reading.settled(self._services.database, self._attempt.session_id, told):
            output = pb.ToolOutput(is_error=effect.state != effects.DONE, in_doubt=effect.state == effects.IN_DOUBT)
            output.content.extend([pb.Block(text=effect.result_text)] if effect.result_text else [])
            if status_of(output) != told[effect.call_id]:
                contradicts = told[effect.call_id] != pb.TOOL_STATUS_UNKNOWN
                note = pb.Event(message_added=_note(effect.call_id, effect.tool_name, output, contradicts))
                # A failure may yet be contradicted, and a contradiction is for a person to look at.
                envelope = Record(reviewed_ids=[] if output.is_error or contradicts else [effect.call_id])
                self._attempt.stage(partial(Transaction.add, event=note, envelope=envelope))

    async def _reconcile(self, call: ResolvableCall) -> None:
        """Only the call's own run waits for a host, or one that is gone for good would hold up every later turn."""
        info = call.info
        self._tried.add(info.call_id)
        seek = Seek(tool=call.tool, hook=pb.HOOK_KIND_RECONCILE)
        try:
            async with self._attempt.until_aborted():
                is_own = info.run_id == self._attempt.info.run_id
                if is_own or await self._services.hosts.is_there(self._attempt.tenant, seek):
                    found = await self._hooks(call).reconcile(call.tool, call.call)
                    self._attempt.stage(partial(_record_lookup, call, found))
        except Unanswered as silence:
            message = f"{info.tool_name} will be asked about its call {info.call_id} again, since {silence}"
            self._attempt.stage(partial(Transaction.warn, message=message))
        except TimeoutError:
            pass  # The run was aborted.

    async def _tell(self, late: LateResult) -> None:
        output = await self._hooks(late.call).after(copy(late.call.call), late.answer.returned.output)
        self._attempt.stage(partial(_add_note, late, output))

    def _hooks(self, call: ResolvableCall) -> ToolHooks:
        plan = Plan(hooks=call.hooks, tools=[call.tool], redact=call.redact)
        return ToolHooks(self._services.plugins, self._services.hosts, self._attempt.journal, plan)


def _record_lookup(call: ResolvableCall, found: pb.ToolOutput | None, tx: Transaction) -> None:
    info = call.info
    if info.call_id not in tx.state.unknown_calls:
        return
    if found is not None:
        resolve(tx, call, found, RECONCILE)
    else:
        message = f"{info.tool_name} could not confirm its call {info.call_id}, so the outcome stays unknown"
        tx.warn(message, Record(call_id=info.call_id))


def _copied_as_unknown(state: SessionState) -> dict[str, pb.ToolStatus.ValueType]:
    """By call id, what the session was last told of each."""
    told = {}
    for message in state.history:
        if message.HasField("late_result"):
            told[message.late_result.call_id] = message.late_result.status
        for result in (block.tool_result for block in message.content if message.role == pb.ROLE_TOOL):
            if result.status == pb.TOOL_STATUS_UNKNOWN:
                told[result.call_id] = result.status
    return {id_: told[id_] for id_ in (told.keys() & state.unseen_call_ids).difference(state.resolutions)}


def _add_note(late: LateResult, output: pb.ToolOutput, tx: Transaction) -> None:
    info = late.call.info
    if tx.state.late_results.get(info.call_id) != late:
        return  # A contradiction has come meanwhile, and is told instead.
    note = _note(info.call_id, info.tool_name, output, late.contradicts)
    excerpt = excerpt_of(output.content, numbering.count(tx.state) + 1, tx.run)
    tx.add(
        pb.Event(message_added=note), Record(call_id=info.call_id, effect_id=late.call.call.call_id, excerpt=excerpt)
    )
    if output.truncated:
        warn_of_cut(tx, info.tool_name, info.call_id)


def _note(call_id: str, tool_name: str, output: pb.ToolOutput, contradicts: bool = False) -> pb.Message:
    """The call already has its one result, so what came afterwards is a note."""
    outcome = "failed" if output.is_error else "succeeded"
    outcome += ", and may have taken effect first" if output.in_doubt else ""
    heading = f"The earlier call of {tool_name} ({call_id}), whose outcome was unknown, {outcome}:\n"
    if contradicts:
        heading = f"Against what you were told, {tool_name} now says that the call {call_id} {outcome}:\n"
    truth = pb.ToolResult(call_id=call_id, tool_name=tool_name, status=status_of(output), in_doubt=output.in_doubt)
    truth.details_json = output.details_json
    truth.truncated = output.truncated
    content = [pb.Block(text=heading), *output.content]
    return pb.Message(role=pb.ROLE_NOTE, label="late_result", content=content, late_result=truth)
