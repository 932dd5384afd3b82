"""The changes that open and end a run. Every run begins in `open_run`, and ends in `give_receipt`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.session import bound_tools, receipt
from turnwire_server.session.changes.calls import close_unanswered_call, end_step, skip_call
from turnwire_server.session.compacted import SCHEDULED_LABEL
from turnwire_server.session.content import clip
from turnwire_server.session.record_pb2 import Plan, Record
from turnwire_server.session.state import Run
from turnwire_server.session.transaction import Transaction
from turnwire_server.util.ids import new_id
from turnwire_server.util.wording import short_name

MAX_FINAL_TEXT_BYTES = 1 << 20
MAX_SCHEDULED_RUNS = 1000
SCHEDULED_TURN = "This is the turn that you scheduled. The user has not asked for it, and may be away. Your note was:"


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
    retry_of: pb.RunInfo | None = None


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
    info = _describe(tx, session, new)
    if earlier := tx.state.scheduled.get(info.run_id):
        info.start_time.CopyFrom(earlier.info.start_time)
        info.create_time.CopyFrom(earlier.info.create_time)
        info.after_sequence = earlier.info.after_sequence
    envelope = envelope or Record()
    envelope.plan.CopyFrom(new.plan)
    if tx.state.run is None:
        _begin(tx, info, envelope)
    else:
        info.state = pb.RUN_STATE_QUEUED
        tx.add(pb.Event(run_queued=info), envelope, info.run_id)
    return info.run_id


def schedule_run(tx: Transaction, session: pb.Session, new: NewRun, at: float) -> str:
    """Store a run that `open_run` will open at this time, and return its id. Its plan is a `later_plan`."""
    info = _describe(tx, session, new._replace(source=pb.RUN_SOURCE_SCHEDULE))
    info.state = pb.RUN_STATE_SCHEDULED
    info.start_time.FromMicroseconds(int(at * 1e6))
    tx.add(pb.Event(run_scheduled=info), Record(plan=new.plan), info.run_id)
    return info.run_id


def move_scheduled(tx: Transaction, run: Run, fork: Transaction, fork_id: str) -> None:
    """Move a later start that has not begun to a fork. It keeps its id, by which its caller can still abort it."""
    moved = pb.Event(run_scheduled=run.info)
    moved.run_scheduled.session_id = fork_id
    moved.run_scheduled.state = pb.RUN_STATE_SCHEDULED
    moved.run_scheduled.after_sequence = fork.state.sequence
    tx.add(moved, run_id=run.id)
    plan = later_plan(run.plan, run.plan.asked, run.plan.input, withholds_grants=run.plan.withholds_grants)
    plan.MergeFrom(Plan(message_id=run.plan.message_id, scheduling_call_id=run.plan.scheduling_call_id))
    fork.add(moved, Record(plan=plan), run.id)


def later_plan(like: Plan, asked: pb.Agent, content: Sequence[pb.Block], *, withholds_grants: bool) -> Plan:
    """What is needed to plan a run later, for the caller of another plan."""
    kept = ("user_key", "signals", "merge_deltas_ms", "redact", "for_end_user", "by_end_user", "from_page")
    plan = Plan(**{name: getattr(like, name) for name in kept}, asked=asked, input=content)
    plan.agent.name = like.agent.name
    plan.unattended = True
    plan.withholds_grants = withholds_grants
    return plan


def _describe(tx: Transaction, session: pb.Session, new: NewRun) -> pb.RunInfo:
    if not tx.committed.sequence:
        tx.store_new_session(session)
    agent = new.plan.agent
    info = pb.RunInfo(
        run_id=new.run_id or new_id("run"),
        session_id=session.session_id,
        kind=new.kind,
        source=new.source,
        name=new.name or ("" if new.kind == pb.RUN_KIND_COMPACT else agent.name),
        agent_version=new.plan.agent_version if new.kind in (pb.RUN_KIND_AGENT, pb.RUN_KIND_MEMORY_REVIEW) else 0,
        model=_model_of(new),
        principal=new.principal,
        metadata=new.metadata,
        after_sequence=tx.state.sequence,
        private_toolsets=() if new.source == pb.RUN_SOURCE_DELEGATION else new.plan.private_toolsets,
        parent_run_id=new.parent_run_id,
        retry_of_run_id=new.retry_of.run_id if new.retry_of else "",
        start_time=new.retry_of.start_time if new.retry_of and new.retry_of.HasField("start_time") else None,
        aside_of_session_id=session.parent_session_id if new.source == pb.RUN_SOURCE_ASIDE else "",
    )
    info.create_time.FromMicroseconds(int(tx.now * 1e6))
    return info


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
        envelope.says_nothing_new = not user_input and tx.state.user_spoke_at > 0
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
        if plan.scheduling_call_id:
            tx.add_message(pb.ROLE_NOTE, [pb.Block(text=SCHEDULED_TURN), *user_input], SCHEDULED_LABEL)
        else:
            tx.add_message(pb.ROLE_USER, user_input, message_id=plan.message_id)


def apply_input(tx: Transaction, queued: pb.InputQueued) -> None:
    tx.add(pb.Event(input_applied=pb.InputSettled(input_id=queued.input_id)))
    tx.add_message(pb.ROLE_USER, queued.content)


def close_model_call(tx: Transaction, unreported: pb.Estimate | None = None) -> None:
    """Account for a model call whose worker never saw it end."""
    if started := tx.run.open_model_call:
        ended = pb.ModelCallEnded(model_call=started.model_call, stop=pb.MODEL_STOP_INTERRUPTED, unreported=unreported)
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
    left_behind = []
    for call in run.open_calls():
        if tx.child_totals and call.id in tx.child_totals:
            left_behind.append(tx.child_totals[call.id])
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
    give_receipt(tx, run, ending, left_behind)
    if tx.state.queue:
        _begin(tx, tx.state.queue[0].info)


def give_receipt(tx: Transaction, run: Run, ending: Ending, left_behind: Sequence[pb.Receipt] = ()) -> None:
    reason, failure, output_json = ending
    available = (tool.name for tool in bound_tools.listed(run.plan, run.tools, run.receipt.tools_by_name))
    final = receipt.finish(run.receipt, available, tx.now - (run.started_at or tx.now), left_behind)
    final.stop_reason = reason
    if failure is not None:
        final.error.CopyFrom(failure)
    ended = pb.RunEnded(receipt=final, text=clip(run.text, MAX_FINAL_TEXT_BYTES), output_json=output_json)
    tx.add(pb.Event(run_ended=ended), run_id=run.id)
