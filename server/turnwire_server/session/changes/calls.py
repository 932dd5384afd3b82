"""The changes that open and close a step, and that end its calls. Every call ends in `close_call`."""

from collections.abc import Sequence

from turnwire import v1 as pb
from turnwire_server.session import bound_tools, effects, excerpts, numbering
from turnwire_server.session.calls import ASKED, DONE, SENT, Call
from turnwire_server.session.changes.waits import mirror_unknown, withdraw
from turnwire_server.session.questions import is_part_way
from turnwire_server.session.record_pb2 import Passage, Record
from turnwire_server.session.transaction import Transaction

UNKNOWN_OUTCOME = (
    "The outcome is unknown: {why}. The call may or may not have taken effect. "
    "Do not assume either; check if you can, and tell the user."
)
IN_DOUBT = "\nThe tool may have taken effect before it failed. Check before you try again."


def start_step(tx: Transaction, name: str = "", call: pb.ToolCall | None = None) -> None:
    step = pb.Step(number=tx.run.receipt.steps + 1, name=name)
    tx.add(pb.Event(step_started=step), None if call is None else Record(call=call))


def end_step(tx: Transaction) -> None:
    tx.add(pb.Event(step_ended=tx.run.open_step))


def close_call(
    tx: Transaction,
    call: Call,
    status: pb.ToolStatus.ValueType,
    output: str | pb.ToolOutput,
    *,
    invalid: bool = False,
    unreachable: bool = False,
    child_run: pb.RunInfo | None = None,
    repeat_of_call_id: str = "",
    effect_state: effects.State | None = None,
    relayed: Sequence[Passage] = (),
) -> None:
    """Give a call its one result. The step ends with its last. Without an `effect_state`, the status decides that."""
    run = tx.run
    request = call.request
    if run.calls[call.id].phase == ASKED:
        started = pb.ToolStarted(call_id=call.id, tool_name=request.tool_name, arguments_json=request.arguments_json)
        tx.add(pb.Event(tool_started=started))
    for wait in run.pending_waits():
        if wait.call_id == call.id and wait.kind.before_dispatch:
            withdraw(tx, [wait], "the call ended")
        elif wait.delegating_call_id == call.id and wait.resolvable:
            mirror_unknown(tx, call.id, wait.resolvable)  # Its sub-agent is left behind, as by a dead letter.
    if isinstance(output, str):
        output = pb.ToolOutput(content=[pb.Block(text=output)])
    tool_name = run.calls[call.id].tool_name
    result = pb.ToolResult(call_id=call.id, tool_name=tool_name, status=status)
    result.details_json = output.details_json
    result.truncated = output.truncated
    if (tool := run.tools.get(tool_name)) and tool.source == bound_tools.BUILTIN:
        result.internal = tool_name in numbering.READING_TOOLS or bound_tools.is_finder(tool)
    result.repeat_of_call_id = repeat_of_call_id or call.sent_as
    content = list(output.content)
    if output.in_doubt and output.is_error and call.is_write:
        result.in_doubt = True
        content.append(pb.Block(text=IN_DOUBT))
    ended = pb.ToolEnded(result=result, invalid=invalid, unreachable=unreachable, child_run=child_run)
    excerpt = excerpts.excerpt_of(content, numbering.number_of_call(tx.state, run, call.id), run)
    envelope = Record(effect_state=effect_state, excerpt=excerpt)
    if relayed:
        envelope.passages.passages.extend(relayed)
    tx.add(pb.Event(tool_ended=ended), envelope, content=content)
    if output.truncated:
        warn_of_cut(tx, tool_name, call.id)
    if unknown := tx.state.unknown_calls.get(call.id):
        tx.add(pb.Event(call_unknown=unknown.info))
    if all(each.phase == DONE for each in reversed(run.calls.values())):
        end_step(tx)


def warn_of_cut(tx: Transaction, tool_name: str, call_id: str) -> None:
    tx.warn(f"a part of the result of {tool_name} ({call_id}) is lost, since it was too large or malformed")


def skip_call(tx: Transaction, call: Call, why: str = "new input from the user came first") -> None:
    """Close a call that never ran."""
    if tx.run.abort is not None:
        close_call(tx, call, pb.TOOL_STATUS_ABORTED, "Not run: the run was aborted.")
    elif tx.run.stopped_child is not None:
        close_call(tx, call, pb.TOOL_STATUS_SKIPPED, "Not run: the provider stopped a sub-agent of this run.")
    else:
        close_call(tx, call, pb.TOOL_STATUS_SKIPPED, f"Not run: {why}.")


def close_unanswered_call(tx: Transaction, call: Call, status: pb.ToolStatus.ValueType, why: str) -> None:
    """Close a call that was sent and never answered. Unless its tool is idempotent, its status is `unknown`."""
    if is_part_way(tx.run, call):
        close_unfinished_call(tx, call, why)
    elif status == pb.TOOL_STATUS_UNKNOWN or not bound_tools.is_idempotent(tx.run.tools[call.tool_name].definition):
        close_call(tx, call, pb.TOOL_STATUS_UNKNOWN, UNKNOWN_OUTCOME.format(why=why))
    else:
        text = f"No result: {why}. The call was sent, and may have run."
        close_call(tx, call, status, text, effect_state=effects.IN_DOUBT)


def close_unfinished_call(tx: Transaction, call: Call, why: str) -> None:
    """Close a call whose server has stopped part way, for an answer that it will not get."""
    text = f"Not finished: its server had stopped to ask the user a question, and {why}."
    output = pb.ToolOutput(content=[pb.Block(text=text)], is_error=True, in_doubt=True)
    close_call(tx, call, pb.TOOL_STATUS_ERROR, output, effect_state=effects.IN_DOUBT)


def close_unsent_call(tx: Transaction, call: Call, why: str, *, unreachable: bool = True) -> None:
    """Close a call that no tool would take this time."""
    earlier_deliveries = call.deliveries - (call.phase == SENT)
    if earlier_deliveries:
        close_unanswered_call(tx, call, pb.TOOL_STATUS_ERROR, why)
    elif tx.state.stopping():
        skip_call(tx, call)
    else:
        is_hidden = call.tool_name not in tx.run.tools  # Its server lists nothing until the user has signed in.
        close_call(tx, call, pb.TOOL_STATUS_ERROR, f"Not run: {why}.", invalid=is_hidden, unreachable=unreachable)
