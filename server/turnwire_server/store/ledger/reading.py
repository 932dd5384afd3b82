"""Reads effects out of the ledger. Their arguments and results come from the log, for as long as that exists."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from turnwire import v1 as pb
from turnwire_server.session.arguments import MAX_KEY_PARTS, key_value
from turnwire_server.session.bound_tools import names_of
from turnwire_server.session.content import calls_of, clip, text_of
from turnwire_server.session.passages import quoted
from turnwire_server.session.record_pb2 import Passage, Record, Records
from turnwire_server.store import shared_content
from turnwire_server.store.databases.base import Database, Query, for_ids
from turnwire_server.store.ledger.marks import key_secret, keyed_digest
from turnwire_server.store.paging import bad_page_token, page_size
from turnwire_server.store.reports.run_lists import sort_key_at
from turnwire_server.util.errors import invalid
from turnwire_server.util.ids import derived_id

MAX_TEXT_BYTES = 4096
MAX_PAGE = 100


class StoredEffect(NamedTuple):
    """A row of the ledger."""

    conversation_id: str
    call_id: str
    sort_key: str
    session_id: str
    run_id: str
    user_key: str
    tool_id: str
    tool_name: str
    key_paths: str
    state: pb.EffectState.ValueType
    created_at: float
    arguments_at: int
    result_session_id: str
    result_at: int
    settled_by: str
    ran_as: bytes | None
    """The mark of the arguments that its tool got."""

    def reference(self) -> pb.Effect:
        """The effect, with nothing that a user said or was told."""
        effect = pb.Effect(call_id=self.call_id, session_id=self.session_id, run_id=self.run_id, state=self.state)
        effect.tool_name = self.tool_name
        effect.settled_by = self.settled_by
        effect.create_time.FromMicroseconds(int(self.created_at * 1e6))
        return effect


COLUMNS = ", ".join(StoredEffect._fields)
_HAS_KEY = "(conversation_id, call_id) IN (SELECT conversation_id, call_id FROM effect_marks WHERE digest = ?)"
_OF_SESSION = "conversation_id = (SELECT conversation_id FROM sessions WHERE session_id = ?)"
_IN_CONVERSATION = f"SELECT {COLUMNS} FROM effects WHERE {_OF_SESSION.replace('?', '$1')}"


async def read(query: Query, row: StoredEffect, *, before_hooks: bool = False) -> pb.Effect:
    """`before_hooks` leaves out what a hook put into the arguments, which no model has seen."""
    effect = row.reference()
    effect.user_key = row.user_key
    asked_json, ran_json, result = await _from_log(query, row, whole=False)
    effect.arguments_json = clip(asked_json if before_hooks else ran_json, MAX_TEXT_BYTES)
    effect.result_text = excerpt(result)
    return effect


async def passage_of(query: Query, row: StoredEffect, *, whole: bool) -> Passage:
    """Rules read the call as it ran, however little of it a note quotes."""
    _, ran_json, result = await _from_log(query, row, whole=whole)
    return quoted(row.call_id, names_of(row.tool_id), ran_json, [block.text for block in result if block.text])


async def _from_log(query: Query, row: StoredEffect, *, whole: bool) -> tuple[str, str, Sequence[pb.Block]]:
    """Its arguments before hooks and as they ran, and its result: `whole`, or else only the start of a long one."""
    record = await record_at(query, row.session_id, row.arguments_at)
    asked = record.event
    supplied = (call.arguments_json for call in calls_of(asked.message_added.content) if call.call_id == row.call_id)
    ran_json = asked.tool_started.arguments_json or asked.approval_decided.arguments_json or next(supplied, "")
    ended = await record_at(query, row.result_session_id, row.result_at, whole=whole)
    # A late result is a note, whose first block is its heading.
    result = ended.event.tool_ended.result.content or ended.event.message_added.content[1:]
    if ended.HasField("excerpt") and not any(block.text for block in result):
        result = [pb.Block(text=ended.excerpt.start)]
    return record.asked_arguments_json or ran_json, ran_json, result


def excerpt(result: Iterable[pb.Block]) -> str:
    return clip(text_of(result, "\n"), MAX_TEXT_BYTES)


async def record_at(query: Query, session_id: str, sequence: int, *, whole: bool = False) -> Record:
    """An empty one if there is none."""
    sql = "SELECT records FROM session_log WHERE session_id = $1 AND sequence >= $2 ORDER BY sequence LIMIT 1"
    for (stored,) in await query(sql, session_id, sequence) if sequence else ():
        for record in Records.FromString(stored).records:
            if record.event.sequence == sequence:
                with suppress(LookupError):  # It is being erased, or this is a rehearsal's copy.
                    await shared_content.put_back_texts(query, session_id, record, whole=whole)
                return record
    return Record()


async def list_effects(database: Database, tenant: str, request: pb.ListEffectsRequest) -> pb.ListEffectsResponse:
    if request.page_token and not (request.page_token.isascii() and request.page_token.isidentifier()):
        raise bad_page_token()
    if request.state not in pb.EffectState.values():
        raise invalid("state", f"{request.state} is not a state of an effect")
    size = min(page_size(request.page_size), MAX_PAGE)
    tests = {
        _HAS_KEY: await _mark_of_key(database, tenant, request.key) if request.key else None,
        _OF_SESSION: request.session_id,
        # With a key or a session, this keeps SQLite from going by the index of all the tenant's effects.
        "tenant || '' = ?" if request.key or request.session_id else "tenant = ?": tenant,
        "tool_name = ?": request.tool_name,
        "user_key = ?": request.user_key,
        "state = ?": request.state,
        "sort_key >= ?": _bound(request, "since_time"),
        "sort_key < ?": min(filter(None, (request.page_token, _bound(request, "before_time"))), default=""),
    }
    tests = {test: value for test, value in tests.items() if value}
    where = " AND ".join(tests).replace("?", "${}").format(*range(1, len(tests) + 1))
    sql = f"SELECT {COLUMNS} FROM effects WHERE state > 0 AND run_id <> '' AND {where} ORDER BY sort_key DESC"
    rows = await database.query(f"{sql} LIMIT {size + 1}", *tests.values())
    stored = [StoredEffect(*row) for row in rows[:size]]
    effects = [await read(database.query, row) for row in stored]
    return pb.ListEffectsResponse(effects=effects, next_page_token=stored[-1].sort_key if rows[size:] else "")


def _bound(request: pb.ListEffectsRequest, field: Literal["since_time", "before_time"]) -> str:
    time = getattr(request, field)
    return sort_key_at(time.seconds * 10**6 + time.nanos // 1000) if request.HasField(field) else ""


async def _mark_of_key(database: Database, tenant: str, values: Sequence[str]) -> bytes:
    if len(values) > MAX_KEY_PARTS:
        raise invalid("key", f"give up to {MAX_KEY_PARTS} values")
    try:
        return keyed_digest(await key_secret(database.query, tenant) or b"", [key_value(each) for each in values])
    except ValueError as problem:
        raise invalid("key", f"a value {problem}") from None


async def out_of_view(database: Database, session_id: str, in_view: Collection[str]) -> list[StoredEffect]:
    """The other effects of a session's conversation, oldest first."""
    sql = f"{_IN_CONVERSATION} AND state > 0 AND tool_id <> ''"
    stored = (StoredEffect(*row) for row in await database.query(sql, session_id))
    return sorted((row for row in stored if row.call_id not in in_view), key=lambda row: row.sort_key)


async def of_other_branches(database: Database, session_id: str, call_ids: Collection[str]) -> set[str]:
    """The effects of a session's conversation that none of these calls made, by itself or through a sub-agent."""
    sub_agents = {derived_id("ses", each) for each in call_ids}
    stored = (StoredEffect(*row) for row in await database.query(f"{_IN_CONVERSATION} AND state > 0", session_id))
    return {
        row.call_id for row in stored if row.run_id and row.call_id not in call_ids and row.session_id not in sub_agents
    }


async def settled(database: Database, session_id: str, call_ids: Collection[str]) -> list[pb.Effect]:
    """Those of these unknown calls of a session's conversation that have been settled. A failure has no state."""
    sql = f"{_IN_CONVERSATION} AND settled_by <> '' AND call_id IN (?)"
    return [
        await read(database.query, StoredEffect(*row))
        for row in await for_ids(database.query, sql, call_ids, session_id)
    ]


async def fill_in(database: Database, approvals: Iterable[pb.Approval]) -> None:
    """Give these approvals their earlier effects as they now stand, with what the log leaves out of other users'."""
    sql = f"{_IN_CONVERSATION} AND call_id = $2"
    for approval in approvals:
        for effect in approval.earlier_effects:
            if rows := await database.query(sql, effect.session_id, effect.call_id):
                now = await read(database.query, StoredEffect(*rows[0]))
                if now.state != effect.state:
                    effect.result_text = ""
                effect.state = now.state  # A merge would leave it, where the call has since failed.
                effect.MergeFrom(now)
