"""Search within a tenant, or one of its user keys. It is by substring, so any script works and nothing is syntax."""

import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from turnwire import v1 as pb
from turnwire_server.session.content import clip, late_result_of, text_of
from turnwire_server.session.documents import is_text_file, text_of_documents
from turnwire_server.session.record_pb2 import Record, Records
from turnwire_server.session.transaction import Transaction
from turnwire_server.store import shared_content
from turnwire_server.store.databases.base import Connection, Database
from turnwire_server.store.paging import page_size
from turnwire_server.util.errors import invalid
from turnwire_server.util.ids import new_id

MAX_SEARCHED_LENGTH = 200_000
MAX_CALL_LENGTH = 2000
"""Of a call's arguments, and of its result."""
MAX_WORDS = 16
MAX_QUERY_LENGTH = 1000
SNIPPET_MARGIN = 100
MIN_ROOM = 100
MAX_INDEXED_BYTES = 4 << 20
"""Of one append."""
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
_PIECE = re.compile(r".{1,200}(?:\s|\Z)|.{1,200}", re.DOTALL)
"""Ends at a space where there is one, so that a letter stays with its marks."""


class Entry(NamedTuple):
    """A message in the index, or the arguments or the result of a call."""

    entry_id: str
    sequence: int
    folded: str
    is_call: int = 0


def _searched(message: pb.Message) -> str:
    return "\n".join(filter(None, (text_of(message.content, "\n"), text_of_documents(message.content))))


def _of_call(event: pb.Event) -> tuple[str, str]:
    """The tool's name and the text to search, if the event holds a call's arguments or its result."""
    match event.WhichOneof("kind"):
        case "tool_started" | "approval_decided" as kind:
            call = getattr(event, kind)
            unescaped = _ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), call.arguments_json[:MAX_CALL_LENGTH])
            return call.tool_name, unescaped.encode(errors="replace").decode()  # A surrogate may be alone.
        case "tool_ended":
            result = event.tool_ended.result
        case "message_added" if event.message_added.HasField("late_result"):
            result = late_result_of(event.message_added)
        case _:
            return "", ""
    return result.tool_name, text_of(result.content, "\n")[:MAX_CALL_LENGTH]


def _parts(text: str) -> Iterator[str]:
    return (text[start : start + MAX_SEARCHED_LENGTH] for start in range(0, len(text), MAX_SEARCHED_LENGTH))


def _folded(text: str) -> str:
    return _normalized(text).casefold().replace("\0", " ")


def _normalized(text: str) -> str:
    """The searched part of a text, in NFKC. That form can be 18 times as long, so it is cut at about twice."""
    text = text[:MAX_SEARCHED_LENGTH]
    room = 2 * len(text) + MIN_ROOM
    pieces = []
    # Normalizing also takes quadratic time in a run of combining marks.
    for piece in [text] if text.isascii() else _PIECE.findall(text):
        pieces.append(unicodedata.normalize("NFKC", piece))
        if (room := room - len(pieces[-1])) < 0:
            return "".join(pieces)[:room]
    return "".join(pieces)


def entries(tx: Transaction, appended_bytes: int) -> list[Entry]:
    """What there is to search in the user's and the assistant's new messages, and in new calls."""
    found = []
    # Of a very large history, each message gets an equal share of the index.
    share = appended_bytes if appended_bytes <= MAX_INDEXED_BYTES else MAX_INDEXED_BYTES // len(tx.events)
    for message in [event.message_added for kind, event in tx.events if kind == "message_added"]:
        if message.role in (pb.ROLE_USER, pb.ROLE_ASSISTANT) and (text := _searched(message)):
            text = clip(text[:share], share)
            found.append(Entry(new_id("said"), message.sequence, "".join(map(_folded, _parts(text)))))
    return found + [entry for _, event in tx.events if (entry := entry_of_call(event))]


def entry_of_call(event: pb.Event, entry_id: str = "") -> Entry | None:
    _, text = _of_call(event)
    return Entry(entry_id or new_id("said"), event.sequence, _folded(text), is_call=1) if text.strip("{}") else None


async def index(connection: Connection, tenant: str, user_key: str, session_id: str, new: list[Entry]) -> None:
    await connection.execute_many(
        "INSERT INTO search_text (tenant, user_key, session_id, entry_id, sequence, folded, is_call) "
        "VALUES ($1, $2, $3, $4, $5, $6, $7)",
        [(tenant, user_key, session_id, *entry) for entry in new],
    )


async def search(
    database: Database,
    tenant: str,
    request: pb.SearchSessionsRequest,
    session: tuple[Literal["=", "<>"], str] = ("<>", ""),
) -> pb.SearchSessionsResponse:
    """A page of the entries that hold every word of the query, newest first, in or outside one `session`."""
    words = _folded(request.query[: MAX_QUERY_LENGTH + 1]).split()
    if not 0 < len(words) <= MAX_WORDS or len(request.query) > MAX_QUERY_LENGTH:
        raise invalid("query", f"give 1 to {MAX_WORDS} words, of up to {MAX_QUERY_LENGTH} characters in all")
    size = page_size(request.page_size)
    position = "strpos" if database.dialect == "postgresql" else "instr"
    values = [tenant, session[1], request.page_token or "z", size + 1]
    tests = [f"{position}(folded, ${number}) > 0" for number in range(5, len(words) + 5)]
    values += words
    if not request.include_calls:
        tests.insert(0, "is_call = 0")
    if not request.all_users:
        values.append(request.user_key)
        tests.append(f"user_key = ${len(values)}")
    elif request.user_key:
        raise invalid("all_users", "give it or user_key, not both")
    rows = await database.query(
        f"SELECT entry_id, session_id, sequence FROM search_text WHERE tenant = $1 AND session_id {session[0]} $2 "
        f"AND entry_id < $3 AND {' AND '.join(tests)} ORDER BY entry_id DESC LIMIT $4",
        *values,
    )
    response = pb.SearchSessionsResponse(next_page_token=rows[size - 1][0] if len(rows) > size else "")
    for _, session_id, sequence in rows[:size]:
        for info, stored in await database.query(
            "SELECT info, records FROM sessions JOIN session_log USING (session_id) "
            "WHERE session_id = $1 AND session_log.sequence >= $2 ORDER BY session_log.sequence LIMIT 1",
            *(session_id, sequence),
        ):
            [record] = (each for each in Records.FromString(stored).records if each.event.sequence == sequence)
            tool_name, text = await _text_in(database, tenant, session_id, record)
            holder = pb.Session.FromString(info)
            hit = response.hits.add(session_id=session_id, title=holder.title, user_key=holder.user_key)
            hit.MergeFrom(pb.SearchHit(sequence=sequence, time=record.event.time, tool_name=tool_name))
            hit.snippet = _snippet(text, words[0])
    return response


async def _text_in(database: Database, tenant: str, session_id: str, record: Record) -> tuple[str, str]:
    """The name of a stored record's tool, if it has one, and the text that was indexed."""
    if record.text_digests or any(map(is_text_file, record.event.message_added.content)):
        with suppress(LookupError):  # It is being erased.
            await shared_content.put_back(database.query, tenant, session_id, record)
    tool_name, text = _of_call(record.event)
    return tool_name, text or _searched(record.event.message_added)


def _snippet(text: str, word: str) -> str:
    for part in map(_normalized, _parts(text[:MAX_INDEXED_BYTES])):
        if found := re.search(re.escape(word), part, re.IGNORECASE):
            start = max(0, found.start() - SNIPPET_MARGIN)
            return part[start : start + 3 * SNIPPET_MARGIN]
    return _normalized(text)[: 3 * SNIPPET_MARGIN]
