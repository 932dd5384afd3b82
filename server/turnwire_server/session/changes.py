"""The changes that both workers and callers' commands make. Every call ends in `close_call`, every run in `end_run`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.ids import new_id
from turnwire_server.session import receipt, tiers
from turnwire_server.session.approvals import mirror_unknown, withdraw
from turnwire_server.session.calls import ASKED, DONE, Call
from turnwire_server.session.content import clip
from turnwire_server.session.record_pb2 import Plan, Record
from turnwire_server.session.state import Run
from turnwire_server.session.transaction import Transaction
from turnwire_server.wording import short_name

MAX_FINAL_TEXT_BYTES = 1 << 20
UNKNOWN_OUTCOME = (
    "The outcome is unknown: {why}. The call may or may not have taken effect. "
    "Do not assume either; check if you can, and tell the user."
)


class Ending(NamedTuple):
    """How a run ends: what its receipt and its last event will say."""

    reason: pb.StopReason.ValueType
    failure: pb.Failure | None = None
    output_json: str = ""


ABORTED = Ending(pb.STOP_REASON_ABORTED)


def failed(reason: pb.StopReason.ValueType, message: str) -> Ending:
    return Ending(reason, pb.Failure(message=message))


class NewRun(NamedTuple):
    """What a run of any kind is opened from."""

    kind: pb.RunKind.ValueType
    plan: Plan
    principal: str
    metadata: Mapping[str, str] = {}
    source: pb.RunSource.ValueType = pb.RUN_SOURCE_USER
    name: str = ""
    """Left out, it is the name of the plan's agent."""
    run_id: str = ""
    """Left out, it is a new one."""
    parent_run_id: str = ""
    retry_of_run_id: str = ""


def child_of(parent: Run, kind: pb.RunKind.ValueType, plan: Plan) -> NewRun:
    """A run that another starts for itself."""
    info = parent.info
    return NewRun(kind, plan, info.principal, info.metadata, pb.RUN_SOURCE_DELEGATION, parent_run_id=parent.id)


def child_session(parent: Run, title: str, session_id: str = "") -> pb.Session:
    """The session for a child of this run. `title` says how the two are related."""
    return pb.Session(
        session_id=session_id or new_id("ses"),
        parent_session_id=parent.info.session_id,
        user_key=parent.plan.user_key,
        title=f"{title} {parent.id}",
    )


def open_run(tx: Transaction, session: pb.Session, new: NewRun, envelope: Record | None = None) -> str:
    """Start a run, or queue it behind the live one, and return its id. A session that is new is stored with it."""
    if not tx.committed.sequence:
        tx.store_new_session(session)
    agent = new.plan.agent
    info = pb.RunInfo(
        run_id=new.run_id or new_id("run"),
        session_id=session.session_id,
        kind=new.kind,
        source=new.source,
        name=new.name or ("" if new.kind == pb.RUN_KIND_COMPACT else agent.name),
        model=_model_of(new),
        principal=new.principal,
        metadata=new.metadata,
        after_sequence=tx.state.sequence,
        private_toolsets=() if new.source == pb.RUN_SOURCE_DELEGATION else new.plan.private_toolsets,
        parent_run_id=new.parent_run_id,
        retry_of_run_id=new.retry_of_run_id,
        aside_of_session_id=session.parent_session_id if new.source == pb.RUN_SOURCE_ASIDE else "",
    )
    info.create_time.FromMicroseconds(int(tx.now * 1e6))
    envelope = envelope or Record()
    envelope.plan.CopyFrom(new.plan)
    if tx.state.run is None:
        _begin(tx, info, envelope)
    else:
        info.state = pb.RUN_STATE_QUEUED
        tx.add(pb.Event(run_queued=info), envelope, info.run_id)
    return info.run_id


def _model_of(new: NewRun) -> str:
    if new.kind in (pb.RUN_KIND_COMPACT, pb.RUN_KIND_MEMORY_REVIEW):
        return new.plan.agent.auxiliary_model
    return new.plan.agent.model if new.kind == pb.RUN_KIND_AGENT else ""


def _begin(tx: Transaction, info: pb.RunInfo, envelope: Record | None = None) -> None:
    event = pb.Event(run_started=info)
    event.run_started.state = pb.RUN_STATE_READY
    user_input = []
    if envelope is not None:
        user_input = list(envelope.plan.input)
        envelope.plan.ClearField("input")  # It is logged below as a message, and may be large.
    tx.add(event, envelope, info.run_id)
    plan = tx.run.plan
    user_input = user_input or list(plan.input)
    for message in plan.warnings:
        tx.warn(message)
    if plan.blocked:
        end_run(tx, failed(pb.STOP_REASON_BLOCKED, plan.blocked))
        return
    skills = set(plan.skills) if plan.replaces_skills and user_input else {*tx.state.skills, *plan.skills}
    if skills != set(tx.state.skills):
        tx.add(pb.Event(skills_changed=pb.SkillsChanged(names=sorted(skills))))
    if user_input:
        for queued in [each for each in tx.state.inputs.values() if each.steer]:
            apply_input(tx, queued)
        tx.add_message(pb.ROLE_USER, user_input, message_id=plan.message_id)


def apply_input(tx: Transaction, queued: pb.InputQueued) -> None:
    tx.add(pb.Event(input_applied=pb.InputSettled(input_id=queued.input_id)))
    tx.add_message(pb.ROLE_USER, queued.content)


def start_step(tx: Transaction, name: str = "", call: pb.ToolCall | None = None) -> None:
    step = pb.Step(number=tx.run.receipt.steps + 1, name=name)
    tx.add(pb.Event(step_started=step), None if call is None else Record(call=call))


def end_step(tx: Transaction) -> None:
    tx.add(pb.Event(step_ended=tx.run.open_step))


def close_call(
    tx: Transaction,
    call: Call,
    status: pb.ToolStatus.ValueType,
    content: str | Sequence[pb.Block],
    *,
    details_json: str = "",
    truncated: bool = False,
    invalid: bool = False,
    unreachable: bool = False,
    child_run: pb.RunInfo | None = None,
) -> None:
    """Give a call its one result. The step ends with its last."""
    run = tx.run
    request = call.request
    if run.calls[call.id].phase == ASKED:
        started = pb.ToolStarted(call_id=call.id, tool_name=request.tool_name, arguments_json=request.arguments_json)
        tx.add(pb.Event(tool_started=started))
    for wait in run.pending_waits():
        if wait.call_id == call.id and wait.before_dispatch:
            withdraw(tx, [wait], "the call ended")
        elif wait.call_id == call.id and wait.is_mirrored and wait.resolvable:
            mirror_unknown(tx, call.id, wait.resolvable)  # Its sub-agent is left behind, as by a dead letter.
    blocks = [pb.Block(text=content)] if isinstance(content, str) else list(content)
    result = pb.ToolResult(call_id=call.id, tool_name=run.calls[call.id].tool_name, status=status, content=blocks)
    result.details_json = details_json
    result.truncated = truncated
    ended = pb.ToolEnded(result=result, invalid=invalid, unreachable=unreachable, child_run=child_run)
    tx.add(pb.Event(tool_ended=ended))
    if unknown := tx.state.unknown_calls.get(call.id):
        tx.add(pb.Event(call_unknown=unknown.info))
    if all(each.phase == DONE for each in reversed(run.calls.values())):
        end_step(tx)


def skip_call(tx: Transaction, call: Call, why: str = "new input from the user came first") -> None:
    """Close a call that never ran."""
    if tx.run.abort is not None:
        close_call(tx, call, pb.TOOL_STATUS_ABORTED, "Not run: the run was aborted.")
    else:
        close_call(tx, call, pb.TOOL_STATUS_SKIPPED, f"Not run: {why}.")


def close_unanswered_call(tx: Transaction, call: Call, status: pb.ToolStatus.ValueType, why: str) -> None:
    """Close a call that was sent and never answered. Unless its tool is idempotent, its status is `unknown`."""
    if status == pb.TOOL_STATUS_UNKNOWN or not tiers.is_idempotent(tx.run.tools[call.tool_name].definition):
        close_call(tx, call, pb.TOOL_STATUS_UNKNOWN, UNKNOWN_OUTCOME.format(why=why))
    else:
        close_call(tx, call, status, f"No result: {why}. The call was sent, and may have run.")


def close_model_call(tx: Transaction) -> None:
    """Account for a model call whose worker never saw it end."""
    if started := tx.run.open_model_call:
        ended = pb.ModelCallEnded(model_call=started.model_call, stop=pb.MODEL_STOP_INTERRUPTED)
        tx.add(pb.Event(model_call_ended=ended))


def schedule_retry(tx: Transaction, wait: float, failure: pb.Failure | None = None) -> None:
    close_model_call(tx)
    retry = pb.RetryScheduled(error=failure)
    retry.retry_time.FromMicroseconds(int((tx.now + wait) * 1e6))
    tx.add(pb.Event(retry_scheduled=retry))


def end_run(tx: Transaction, ending: Ending) -> None:
    """End the live run: close all that is open, settle queued input, give the receipt, and begin the next run."""
    reason, failure, _ = ending
    run = tx.run
    why = f"the run ended ({short_name(pb.StopReason, reason)})"
    close_model_call(tx)
    _guard_tools_of_sub_agents(tx)
    for call in run.open_calls():
        if call.token:
            close_unanswered_call(tx, call, pb.TOOL_STATUS_UNKNOWN, why)
        else:
            skip_call(tx, call, why)
    if run.open_step is not None:
        end_step(tx)
    if run.info.kind == pb.RUN_KIND_AGENT and reason != pb.STOP_REASON_PAUSED:
        assert reason != pb.STOP_REASON_COMPLETED or not tx.state.inputs
        for input_id in list(tx.state.inputs):
            tx.add(pb.Event(input_discarded=pb.InputSettled(input_id=input_id, reason=why)))
    if failure is not None and reason == pb.STOP_REASON_DEAD_LETTER:
        tx.add_message(
            pb.ROLE_APP, [pb.Block(text=f"This run could not be finished: {failure.message}")], "dead_letter"
        )
    give_receipt(tx, run, ending)
    if tx.state.queue:
        _begin(tx, tx.state.queue[0].info)


def _guard_tools_of_sub_agents(tx: Transaction) -> None:
    """A sub-agent that outlives its parent's run may be in any call, and nothing will report how that ends."""
    tools = tx.run.tools
    left_at_work = any(call.token and tools[call.tool_name].source == tiers.DELEGATE for call in tx.run.open_calls())
    if left_at_work and (risky := [name for name, tool in tools.items() if not tiers.is_idempotent(tool.definition)]):
        message = "a sub-agent was left at work, so the next call of each tool that it could repeat needs approval"
        tx.warn(message, Record(guarded_tools=risky))


def give_receipt(tx: Transaction, run: Run, ending: Ending) -> None:
    reason, failure, output_json = ending
    available = (tool.name for tool in tiers.offered(run.plan))
    final = receipt.finish(run.receipt, available, tx.now - (run.started_at or tx.now))
    final.stop_reason = reason
    if failure is not None:
        final.error.CopyFrom(failure)
    ended = pb.RunEnded(receipt=final, text=clip(run.text, MAX_FINAL_TEXT_BYTES), output_json=output_json)
    tx.add(pb.Event(run_ended=ended), run_id=run.id)
