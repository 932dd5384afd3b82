"""Admits the answer to a question: from `resolve_call`, or from a credential that has come."""

import json
from contextlib import suppress
from functools import partial

from turnwire import v1 as pb
from turnwire_server import schemas
from turnwire_server.live.journal import Journals
from turnwire_server.schemas.mending import mended
from turnwire_server.session.call_messages import result_record
from turnwire_server.session.changes.waits import add_answer
from turnwire_server.session.content import text_of
from turnwire_server.session.questions import question_of
from turnwire_server.session.state import SessionState
from turnwire_server.session.transaction import Transaction
from turnwire_server.session.waits import Wait
from turnwire_server.store import waits
from turnwire_server.store.credentials import Account
from turnwire_server.store.log import SessionRef
from turnwire_server.util.errors import Refused, StoreUnavailable, conflict, invalid, over_limit

MAX_ANSWER_CHARACTERS = 32_000
_FIELD = "resolve_call.content"
_YES_OR_NO = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}


def find_question(state: SessionState, question_id: str) -> Wait | None:
    wait = state.run.waits.get(question_id) if state.run else None
    return wait if wait and wait.is_question else None


def answer(question_id: str, principal: str, given: pb.ToolOutput, tx: Transaction) -> pb.Ack:
    """The change that logs an answer. The same one is safe to send again."""
    if (wait := find_question(tx.state, question_id)) is None:
        raise conflict("CALL_SETTLED", f"question {question_id} is no longer open")
    output = pb.ToolOutput(is_error=given.is_error)
    if (question := question_of(wait)).kind == pb.QUESTION_KIND_FORM and not given.is_error:
        output.content.add(text=_values_json(question.schema_json, text_of(given.content)))
    record = result_record(wait.id, output, principal)
    if wait.answer is None and wait.expires_at > tx.now:
        add_answer(tx, record)
        tx.audit("declined" if given.is_error else "answered", principal, _about_call(wait), question.mcp_server)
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
    call = pb.PendingCall.FromString(wait.request.SerializeToString())
    call.call_id = call.question.call_id
    return call


def _values_json(schema_json: str, text: str) -> str:
    """The form's values with its defaults, from a JSON object or from the value of its only field."""
    if len(text) > MAX_ANSWER_CHARACTERS:
        raise over_limit(f"an answer holds up to {MAX_ANSWER_CHARACTERS:,} characters", _FIELD)
    fields = schemas.plain_object(schema_json)["properties"]
    values = None
    with suppress(ValueError):
        values = schemas.parse(text) if fields else {}
    if not isinstance(values, dict):
        if len(fields) > 1:
            raise invalid(_FIELD, f"answer with a JSON object, whose fields are: {', '.join(fields)}")
        [(name, field)] = fields.items()
        values = {name: _YES_OR_NO.get(text.strip().lower(), text) if field.get("type") == "boolean" else text}
    if unknown := values.keys() - fields.keys():
        raise invalid(_FIELD, f"the form has no field {min(unknown)[:200]!r}; its fields are: {', '.join(fields)}")
    defaults = {name: field["default"] for name, field in fields.items() if field.get("default") is not None}
    values_json = json.dumps(defaults | values)
    if schemas.violations(schema_json, defaults | values):
        values_json = mended(schema_json, values_json)
    if problems := schemas.violations(schema_json, schemas.parse(values_json)):
        raise invalid(_FIELD, f"the answer does not fit the form: {problems}")
    return values_json
