"""Asides: input that is answered while a run waits, and leaves the wait alone.

The answer comes from a run in a child session, which begins with a copy of the conversation. The question and the
answer are also logged in the waiting session, so that it still has one live run and the whole exchange.
"""

from functools import partial

from turnwire import v1 as pb
from turnwire_server.admission import validation
from turnwire_server.admission.settings import Limits
from turnwire_server.errors import Refused, StoreUnavailable, over_limit
from turnwire_server.ids import new_id
from turnwire_server.loop.agent import AgentWorker
from turnwire_server.loop.calls.ordering import Action
from turnwire_server.loop.services import Services
from turnwire_server.session import asides, run_states
from turnwire_server.session.changes import Ending
from turnwire_server.session.content import results_message
from turnwire_server.session.record_pb2 import BoundTool, Plan
from turnwire_server.session.state import Call, Run
from turnwire_server.session.transaction import Request, Transaction
from turnwire_server.store.attempt import Attempt
from turnwire_server.store.journal import Journals
from turnwire_server.store.log import SessionRef
from turnwire_server.tools.source import BUILTIN, HOST, MCP

STILL_WAITING = (
    "These calls are still waiting, and have no result yet: {tools}. You cannot change, cancel, repeat or hasten them, "
    "and you can use only tools that change nothing. Answer the user's next message, and do not say that a waiting "
    "call is done."
)


def is_waiting(run: Run) -> bool:
    """Whether the run needs someone outside before it could answer a follow-up."""
    return run.info.state in run_states.SUSPENDED or bool(run.pending_approvals())


def create_session(tx: Transaction, waiting: pb.Session, limits: Limits) -> tuple[Transaction, pb.Session]:
    """Begin the child session with the conversation as it stands, and return it with its transaction."""
    run = tx.run
    asked = sum(asides.is_question(message) for message in tx.state.held_back)
    if asked >= limits.max_queued_inputs:
        raise over_limit(f"one wait takes up to {limits.max_queued_inputs} asides")
    session = pb.Session(session_id=new_id("ses"), parent_session_id=waiting.session_id, user_key=waiting.user_key)
    session.title = f"Aside to {run.id}"
    child = tx.create_session(session)
    results = [results_message(map(_result_so_far, run.calls.values()))] if run.info.kind == pb.RUN_KIND_AGENT else []
    tools = ", ".join(dict.fromkeys(call.tool_name for call in run.open_calls()))
    note = pb.Message(role=pb.ROLE_NOTE, label="waiting", content=[pb.Block(text=STILL_WAITING.format(tools=tools))])
    for message in validation.one_result_each([*tx.state.history, *results, *tx.state.held_back, note]):
        child.add(pb.Event(message_added=message), run_id="")
    if tx.state.skills:
        child.add(pb.Event(skills_changed=pb.SkillsChanged(names=tx.state.skills)), run_id="")
    return child, session


def read_only_plan(asked: Plan, waiting_session_id: str) -> Plan:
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
    return tool.definition.tier == pb.TIER_READ_ONLY and tool.source in (HOST, MCP, BUILTIN)


def _result_so_far(call: Call) -> pb.ToolResult:
    """Providers want a result for every call, so one that waits gets a stand-in."""
    if call.result is not None:
        return call.result
    text = "No result yet: this call is still waiting."
    return pb.ToolResult(
        call_id=call.id, tool_name=call.tool_name, status=pb.TOOL_STATUS_UNKNOWN, content=[pb.Block(text=text)]
    )


class AsideWorker(AgentWorker):
    """An agent's worker that also logs its answer in the waiting session."""

    def __init__(self, journals: Journals, attempt: Attempt, services: Services) -> None:
        super().__init__(attempt, services)
        self._journals = journals
        self._answer_logged = False

    async def work(self) -> None:
        await super().work()
        # A reply that is cut off, or an abort, ends the run without passing through `between_steps`.
        run = self.attempt.state.last_run
        if run is not None and run.info.HasField("receipt") and not self._answer_logged:
            await self._log_answer(run.text)

    def between_steps(self, tx: Transaction) -> Action | Ending | None:
        move = super().between_steps(tx)
        if isinstance(move, Ending) and not self._answer_logged:
            # Before the end, so that a crash cannot lose the answer, and whoever hears of the end finds it there.
            return partial(self._log_answer, tx.run.text)
        return move

    async def _log_answer(self, text: str) -> None:
        run_id = self.attempt.info.run_id

        def log_once(tx: Transaction) -> None:
            log_message(tx, pb.ROLE_ASSISTANT, [pb.Block(text=text)] if text.strip() else [], run_id)
            tx.request = Request(f"aside:{run_id}", b"", pb.Ack())

        try:
            journal = await self._journals.open(SessionRef(self.attempt.tenant, self.attempt.root_session_id))
            await self._journals.update(journal, log_once)
        except StoreUnavailable:
            raise
        except Refused:
            pass  # An earlier attempt logged it, or the session has been deleted.
        self._answer_logged = True


def agent_worker(journals: Journals, attempt: Attempt, services: Services) -> AgentWorker:
    """The worker for any agent's run."""
    if attempt.info.source == pb.RUN_SOURCE_ASIDE:
        return AsideWorker(journals, attempt, services)
    return AgentWorker(attempt, services)
