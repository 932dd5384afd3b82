"""What a worker does between steps about calls that ended unknown: asks their tools, and tells the model the truth."""

from contextlib import suppress
from copy import copy
from functools import partial

from turnwire import v1 as pb
from turnwire_server.calls.hooks import ToolHooks
from turnwire_server.calls.ordering import Action
from turnwire_server.calls.services import Services
from turnwire_server.live.attempt import Attempt
from turnwire_server.session.call_messages import status_of
from turnwire_server.session.changes.results import RECONCILE, resolve
from turnwire_server.session.record_pb2 import Plan, Record, ResolvableCall
from turnwire_server.session.state import LateResult
from turnwire_server.session.transaction import Transaction


class UnknownOutcomes:
    """Settles the unknown outcomes of an attempt's session, whichever run left them."""

    def __init__(self, attempt: Attempt, services: Services) -> None:
        self._attempt = attempt
        self._services = services

    def next_action(self, tx: Transaction) -> Action | None:
        state = tx.state
        if late := next(iter(state.late_results.values()), None):
            return partial(self._tell, late)
        for call_id, call in state.unknown_calls.items():
            if call.tool.definition.has_reconcile and call_id not in state.reconciled and not self._attempt.draining:
                return partial(self._reconcile, call)
        return None

    async def _reconcile(self, call: ResolvableCall) -> None:
        with suppress(TimeoutError):
            async with self._attempt.until_aborted():
                found = await self._hooks(call).reconcile(call.tool, call.call)
                self._attempt.stage(partial(_record_lookup, call, found))

    async def _tell(self, late: LateResult) -> None:
        output = await self._hooks(late.call).after(copy(late.call.call), late.answer.returned.output)
        self._attempt.stage(partial(_add_note, late, output))

    def _hooks(self, call: ResolvableCall) -> ToolHooks:
        plan = Plan(hooks=call.hooks, tools=[call.tool])
        return ToolHooks(self._services.plugins, self._services.hosts, self._attempt.tenant, plan)


def _record_lookup(call: ResolvableCall, found: pb.ToolOutput | None, tx: Transaction) -> None:
    info = call.info
    if info.call_id not in tx.state.unknown_calls:
        return
    if found is not None:
        resolve(tx, call, found, RECONCILE)
    else:
        message = f"{info.tool_name} could not confirm its call {info.call_id}, so the outcome stays unknown"
        tx.warn(message, Record(call_id=info.call_id))


def _add_note(late: LateResult, output: pb.ToolOutput, tx: Transaction) -> None:
    """The call already has its one result, so what came afterwards is a note."""
    info = late.call.info
    if tx.state.late_results.get(info.call_id) != late:
        return  # A contradiction has come meanwhile, and is told instead.
    outcome = "failed" if output.is_error else "succeeded"
    outcome += ", and may have taken effect first" if output.in_doubt else ""
    heading = f"The earlier call of {info.tool_name} ({info.call_id}), whose outcome was unknown, {outcome}:\n"
    if late.contradicts:
        heading = f"Against what you were told, {info.tool_name} now says that the call {info.call_id} {outcome}:\n"
    note = pb.Message(role=pb.ROLE_NOTE, label="late_result", content=[pb.Block(text=heading), *output.content])
    truth = pb.ToolResult(call_id=info.call_id, tool_name=info.tool_name, status=status_of(output))
    truth.details_json = output.details_json
    truth.truncated = output.truncated
    truth.in_doubt = output.in_doubt
    note.late_result.CopyFrom(truth)
    tx.add(pb.Event(message_added=note), Record(call_id=info.call_id, effect_id=late.call.call.call_id))
