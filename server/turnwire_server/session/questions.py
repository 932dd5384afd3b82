"""Questions: what an MCP server needs from a run's user before a call can go on. Each is a wait of its own."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.session.calls import CHECKED, Call
from turnwire_server.session.content import text_of
from turnwire_server.session.record_pb2 import BoundTool
from turnwire_server.session.state import Run
from turnwire_server.session.waits import Wait

QUESTION_ID_PREFIX = "que"
LINK_SECONDS = 600
"""For how long the link of a sign-in works."""


class Answer(NamedTuple):
    """How a question ended: `OK` with a form's values, `ERROR` if it was declined, or else unanswered."""

    status: pb.ToolStatus.ValueType
    values_json: str = ""


class Answers(NamedTuple):
    """What a call takes back to a server that asked: the answers by its keys, and the state that it gave."""

    by_key: Mapping[str, Answer] = {}
    state: str | None = None


def is_question_id(call_id: str) -> bool:
    """For where its wait is not at hand."""
    return call_id.startswith(f"{QUESTION_ID_PREFIX}_")


def question_of(wait: Wait) -> pb.Question:
    assert isinstance(wait.request, pb.PendingCall)
    return wait.request.question


def asked_for(run: Run, call_id: str) -> list[Wait]:
    """The call's own questions, oldest first. A sub-agent's are not among them."""
    return [wait for wait in run.waits.values() if wait.is_question and question_of(wait).call_id == call_id]


def sign_ins_at(run: Run, server: str) -> list[Wait]:
    """Those of the open step and its sub-agents, answered or not."""
    asked = [(wait, question_of(wait)) for wait in run.waits.values() if wait.is_question]
    return [wait for wait, each in asked if (each.kind, each.mcp_server) == (pb.QUESTION_KIND_SIGN_IN, server)]


def answer_to(wait: Wait) -> Answer | None:
    if wait.answer is None:
        return None
    return Answer(wait.answer.event.tool_returned.status, text_of(wait.answer.returned.output.content))


def latest_answers(run: Run, call_id: str) -> Answers:
    """To the last questions that the server itself sent the call back with."""
    waits = [wait for wait in asked_for(run, call_id) if wait.asked.round]
    last = [wait for wait in waits if wait.asked.round == waits[-1].asked.round]
    by_key = {wait.asked.key: answer for wait in last if (answer := answer_to(wait))}
    return Answers(by_key, next((wait.asked.state for wait in last if wait.asked.HasField("state")), None))


def is_part_way(run: Run, call: Call) -> bool:
    """Whether its server has sent it back with a state, and so may have done some of the work."""
    return call.phase == CHECKED and not call.losses and latest_answers(run, call.id).state is not None


def stand_in_for(tools: Mapping[str, BoundTool], name: str) -> BoundTool | None:
    """The stand-in whose server the user must sign in to before a call of this name can be checked.

    A program, or a model that has used the server before, may name one of the hidden tools. A slip in the name of
    another tool is no reason to trouble the user.
    """
    if tool := tools.get(name):
        return tool if tool.hides_tools and not tool.disallowed else None
    hiding = [each for each in tools.values() if each.hides_tools and not each.disallowed]
    if named := [each for each in hiding if name.startswith(f"{each.origin}_")]:
        return named[0]
    return hiding[0] if len(hiding) == 1 and not get_close_matches(name[:200], tools, 1, 0.85) else None
