"""Asides: input that is answered while a run waits, and leaves the wait alone.

The answer comes from a run in a child session, which begins with a copy of the conversation. The question and the
answer are also logged in the waiting session, so that it still has one live run and the whole exchange.
"""

from turnwire import v1 as pb
from turnwire_server.commands import live_runs
from turnwire_server.policy import validation
from turnwire_server.policy.settings import Limits
from turnwire_server.session import asides, numbering, run_states
from turnwire_server.session.bound_tools import BUILTIN, HOST, MCP
from turnwire_server.session.calls import Call
from turnwire_server.session.changes.runs import NewRun, child_session, open_run
from turnwire_server.session.compacted import CONTEXT_LABEL, is_note
from turnwire_server.session.content import results_message
from turnwire_server.session.record_pb2 import BoundTool, CopiedResults, Plan, Record
from turnwire_server.session.state import Briefing, Run
from turnwire_server.session.transaction import Transaction
from turnwire_server.util.errors import invalid, over_limit

STILL_WAITING = (
    "These calls are still waiting, and have no result yet: {tools}. You cannot change, cancel, repeat or hasten them, "
    "and you can use only tools that change nothing. Answer the user's next message, and do not say that a waiting "
    "call is done."
)


def is_waiting(run: Run) -> bool:
    """Whether the run needs someone outside before it could answer a follow-up."""
    return run.info.state in run_states.SUSPENDED or any(wait.kind.before_dispatch for wait in run.pending_waits())


def open_aside(new: NewRun, limits: Limits, tx: Transaction) -> pb.Ack:
    """The change that logs the question here, and opens the run that answers it in a child session."""
    if new.plan.blocked:
        raise invalid("input", new.plan.blocked)
    if sum(map(asides.is_from_user, tx.state.held_back)) >= limits.max_queued_inputs:
        raise over_limit(f"one wait takes up to {limits.max_queued_inputs} asides")
    live_runs.pause_queued_messages(tx, new)
    session = child_session(tx.run, "Aside to")
    child = tx.create_session(session)
    _copy_conversation(tx, child)
    plan = _read_only_plan(new.plan, session.parent_session_id)
    run_id = open_run(child, session, new._replace(plan=plan, source=pb.RUN_SOURCE_ASIDE, parent_run_id=tx.run.id))
    log_message(tx, pb.ROLE_USER, list(plan.input), run_id)
    return pb.Ack(run_id=run_id, aside_session_id=session.session_id)


def _copy_conversation(tx: Transaction, child: Transaction) -> None:
    run = tx.run
    results = [results_message(map(_result_so_far, run.calls.values()))] if run.info.kind == pb.RUN_KIND_AGENT else []
    tools = ", ".join(dict.fromkeys(call.tool_name for call in run.open_calls()))
    note = pb.Message(role=pb.ROLE_NOTE, label="waiting", content=[pb.Block(text=STILL_WAITING.format(tools=tools))])
    told = Record(context_note=Briefing().note_for(tx.state.briefing.situation))
    for message in validation.one_result_each([*tx.state.history, *results, *tx.state.held_back]):
        child.add(pb.Event(message_added=message), told if is_note(message, CONTEXT_LABEL) else None, run_id="")
    count = numbering.count(tx.state) + (len(run.calls) if results else 0)
    copied = CopiedResults(count=count, has_shortened=tx.state.has_shortened_result)
    child.add(pb.Event(message_added=note), Record(copied_results=copied), run_id="")
    if tx.state.skills:
        child.add(pb.Event(skills_changed=pb.SkillsChanged(names=tx.state.skills)), run_id="")


def _read_only_plan(asked: Plan, waiting_session_id: str) -> Plan:
    """The start's plan, less every tool that could change something or wait."""
    plan = Plan()
    plan.CopyFrom(asked)
    plan.root_session_id = waiting_session_id
    plan.review_memory = False
    for tool in plan.tools:
        tool.disallowed |= not _only_reads(tool)
    return plan


def log_message(tx: Transaction, role: pb.Role.ValueType, content: list[pb.Block], run_id: str) -> None:
    """Add one half of the exchange to the waiting session, under the id of the run that answers."""
    if content:
        tx.add(pb.Event(message_added=pb.Message(role=role, label=asides.LABEL, content=content)), run_id=run_id)


def _only_reads(tool: BoundTool) -> bool:
    """A sign-in would bring tools of any kind."""
    return tool.definition.tier == pb.TIER_READ_ONLY and tool.source in (HOST, MCP, BUILTIN) and not tool.is_sign_in


def _result_so_far(call: Call) -> pb.ToolResult:
    """Providers want a result for every call, so one that waits gets a placeholder."""
    if call.result is not None:
        return call.result
    text = "No result yet: this call is still waiting."
    return pb.ToolResult(
        call_id=call.id, tool_name=call.tool_name, status=pb.TOOL_STATUS_UNKNOWN, content=[pb.Block(text=text)]
    )
