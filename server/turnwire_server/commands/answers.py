"""Admits the answer to a question: from `resolve_call`, or from a credential that has come."""

import json
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any

from turnwire import v1 as pb
from turnwire_server import schemas
from turnwire_server.live.journal import Journals
from turnwire_server.schemas.mending import mended
from turnwire_server.session.call_messages import result_record
from turnwire_server.session.changes.waits import add_answer
from turnwire_server.session.content import text_of
from turnwire_server.session.questions import question_of, sign_ins_at
from turnwire_server.session.state import SessionState
from turnwire_server.session.transaction import Transaction
from turnwire_server.session.waits import Wait
from turnwire_server.store import waits
from turnwire_server.store.credentials import Account
from turnwire_server.store.log import SessionRef
from turnwire_server.util.errors import Refused, StoreUnavailable, conflict, invalid, over_limit

MAX_ANSWER_CHARACTERS = 32_000
_FIELD = "resolve_call.content"
_FLAT = """{"additionalProperties": {
    "type": ["string", "number", "boolean", "null", "array"], "items": {"type": "string"}, "maxItems": 1000
}}"""
"""All that MCP lets an answer hold, whatever its form says."""
_YES_OR_NO = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}


def find_question(state: SessionState, question_id: str) -> Wait | None:
    wait = state.run.waits.get(question_id) if state.run else None
    return wait if wait and wait.is_question else None


def answer(question_id: str, principal: str, given: pb.ToolOutput, tx: Transaction) -> pb.Ack:
    """The change that logs an answer. The same one is safe to send again."""
    if (wait := find_question(tx.state, question_id)) is None:
        raise conflict("CALL_SETTLED", f"question {question_id} is no longer open")
    question = question_of(wait)
    output = _as_logged(question, given)
    record = result_record(wait.id, output, principal)
    if wait.answer is None and wait.expires_at > tx.now:
        add_answer(tx, record)
        if question.kind == pb.QUESTION_KIND_SIGN_IN:  # The step's other calls need not ask again.
            for other in sign_ins_at(tx.run, question.mcp_server):
                if other.answer is None:
                    add_answer(tx, result_record(other.id, output, principal))
        tx.audit("declined" if output.is_error else "answered", principal, _about_call(wait), question.mcp_server)
    elif (
        wait.answer is None
        or not wait.answer.event.tool_returned.resolved_by
        or wait.answer.returned != record.returned
    ):
        raise conflict("CALL_SETTLED", f"question {question_id} is no longer open")
    return pb.Ack(run_id=wait.request.run_id)


async def answer_sign_ins(journals: Journals, account: Account, principal: str, given: pb.ToolOutput) -> None:
    """Answers for every run that waits for this account's credential."""
    for call in await waits.sign_ins(journals.database, account):
        try:
            journal = await journals.open(SessionRef(account.tenant, call.session_id))
            await journals.update(journal, partial(answer, call.call_id, principal, given))
        except StoreUnavailable:
            raise
        except Refused:
            continue  # It has ended meanwhile.


def _about_call(wait: Wait) -> pb.PendingCall:
    call = copy(wait.request)
    assert isinstance(call, pb.PendingCall)
    call.call_id = call.question.call_id
    return call


def _as_logged(question: pb.Question, given: pb.ToolOutput) -> pb.ToolOutput:
    """With no fields to fill in, the answer itself is the consent, so a no must not count as one."""
    text = text_of(given.content)
    if len(text) > MAX_ANSWER_CHARACTERS:
        raise over_limit(f"an answer holds up to {MAX_ANSWER_CHARACTERS:,} characters", _FIELD)
    is_yes = _yes_or_no(text)
    if given.is_error or question.kind != pb.QUESTION_KIND_FORM:
        return pb.ToolOutput(is_error=given.is_error or is_yes is False)
    if fields := schemas.plain_object(question.schema_json)["properties"]:
        return pb.ToolOutput(content=[pb.Block(text=_values_json(question.schema_json, fields, text))])
    if is_yes is None and text.strip() != "{}":
        raise invalid(_FIELD, "answer yes or no")
    return pb.ToolOutput(is_error=True) if is_yes is False else pb.ToolOutput(content=[pb.Block(text="{}")])


def _yes_or_no(text: str) -> bool | None:
    return _YES_OR_NO.get(text.strip(" \n.!").lower())


def _values_json(schema_json: str, fields: dict[str, Any], text: str) -> str:
    """The form's values with its defaults, from a JSON object or from the value of its only field."""
    values = None
    with suppress(ValueError):
        values = schemas.parse(text)
    if not isinstance(values, dict):
        if len(fields) > 1:
            raise invalid(_FIELD, f"answer with a JSON object, whose fields are: {', '.join(fields)}")
        values = dict.fromkeys(fields, text)
    if unknown := values.keys() - fields.keys():
        raise invalid(_FIELD, f"the form has no field {min(unknown)[:200]!r}; its fields are: {', '.join(fields)}")
    for name, value in values.items():
        if fields[name].get("type") == "boolean" and isinstance(value, str) and _yes_or_no(value) is not None:
            values[name] = _yes_or_no(value)
    defaults = {name: field["default"] for name, field in fields.items() if field.get("default") is not None}
    values_json = json.dumps(defaults | values)
    if schemas.violations(schema_json, defaults | values):
        values_json = mended(schema_json, values_json)
    values = schemas.parse(values_json)
    if problems := schemas.violations(schema_json, values) or schemas.violations(_FLAT, values):
        raise invalid(_FIELD, f"the answer does not fit the form: {problems}")
    return values_json
