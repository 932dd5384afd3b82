"""The changes that put a call's questions to the user, and that give a run the tools which a sign-in has opened."""

from collections.abc import Mapping

from turnwire import v1 as pb
from turnwire_server.session.call_messages import shared_fields
from turnwire_server.session.calls import Call
from turnwire_server.session.changes.waits import open_wait
from turnwire_server.session.questions import QUESTION_ID_PREFIX, answer_to, asked_for, question_of, sign_ins_at
from turnwire_server.session.record_pb2 import Asked, Plan, Record
from turnwire_server.session.transaction import Transaction
from turnwire_server.util.ids import new_id

MAX_QUESTIONS = 16
MAX_SIGN_INS = 2
"""For one call. A server that refuses each new credential must not ask for ever."""


def why_not_asked(tx: Transaction, call: Call, questions: Mapping[str, pb.Question]) -> str:
    """Why these questions cannot be put to the user. Empty if they can."""
    all_asked = [*map(question_of, asked_for(tx.run, call.id)), *questions.values()]
    server = f"MCP server {all_asked[-1].mcp_server!r}"
    if not tx.run.traits.may_wait:
        return f"{server} needs something from the user, and {tx.run.traits.name} cannot wait"
    ended = [each for wait in sign_ins_at(tx.run, all_asked[-1].mcp_server) if (each := answer_to(wait))]
    if all_asked[-1].kind == pb.QUESTION_KIND_SIGN_IN and any(each.status != pb.TOOL_STATUS_OK for each in ended):
        return f"the user did not sign in to {server}"
    if sum(each.kind == pb.QUESTION_KIND_SIGN_IN for each in all_asked) > MAX_SIGN_INS:
        return f"{server} has still not accepted a credential of the user's"
    if len(all_asked) > MAX_QUESTIONS:
        return f"{server} asks over {MAX_QUESTIONS} questions for one call"
    return "the run was stopped" if tx.state.stopping() else ""


def ask(
    tx: Transaction, call: Call, questions: Mapping[str, pb.Question], seconds: float, state: str | None = None
) -> list[str]:
    """Opens a wait for each, and returns their ids. The call keeps its phase."""
    round_number = len(asked_for(tx.run, call.id)) + 1
    ids: list[str] = []
    for key, question in questions.items():
        request = pb.PendingCall(question=question, state=pb.CALL_STATE_WAITING, caller_may_resolve=True)
        request.question.call_id = call.id
        request.create_time.FromMilliseconds(int(tx.now * 1000))
        request.MergeFrom(pb.PendingCall(**shared_fields(tx.run, call)))
        request.call_id = new_id(QUESTION_ID_PREFIX)
        goes_back = question.kind != pb.QUESTION_KIND_SIGN_IN and not question.in_flight
        asked = Asked(key=key, state=None if ids else state, round=round_number) if goes_back else None
        open_wait(tx, Record(event=pb.Event(call_waiting=request), call_id=call.id, asked=asked), seconds)
        ids.append(request.call_id)
    return ids


def add_tools(call_id: str, server: str, plan: Plan, tx: Transaction) -> None:
    """Give the run a plan with the server's tools. It ends the attempt, so the call must run alone."""
    if all(call.id != call_id for call in tx.run.open_calls()):
        return
    tx.add(pb.Event(tools_added=pb.ToolsAdded(mcp_server=server)), Record(plan=plan))
    for message in plan.warnings:
        tx.warn(message)
