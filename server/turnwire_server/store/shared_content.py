"""Keeps the bulky parts of records once, under their digests: files for each conversation, definitions for a tenant.

A long result's texts are kept as a file. `Log` gives back whole records, unless a reader needs only excerpts.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import accumulate

from turnwire import v1 as pb
from turnwire_server.session.documents import is_text_file
from turnwire_server.session.excerpts import MAX_SHOWN_LENGTH
from turnwire_server.session.file_types import PDF
from turnwire_server.session.record_pb2 import Plan, Record, Records
from turnwire_server.store import long_texts, packed_tools
from turnwire_server.store.databases.base import Connection, Query, for_ids
from turnwire_server.store.locks import lock_user
from turnwire_server.store.packed_tools import DefinitionSet
from turnwire_server.util.clock import utc_day
from turnwire_server.util.errors import not_found

MIN_BYTES = 1024
"""Anything smaller stays in its record."""
LARGE_SET_BYTES = 64 << 10
"""Sending a set of this size to the database costs more than asking whether it is there."""


@dataclass(slots=True)
class Parts:
    """What has been taken out of an append's records, by digest."""

    files: dict[bytes, bytes] = field(default_factory=dict)
    """Empty for one that is given only by its digest, and that the conversation already has."""
    definitions: dict[bytes, DefinitionSet] = field(default_factory=dict)


def take_out(appended: Records, size: int) -> tuple[Records, Parts] | None:
    """A copy of the records without their bulky parts, and those parts. None if they have none."""
    has_long_text = size > MAX_SHOWN_LENGTH and any(map(long_texts.has_any, appended.records))
    if size < MIN_BYTES or not (has_long_text or any(map(_has_parts, appended.records))):
        return None
    slim = Records()
    slim.CopyFrom(appended)
    parts = Parts()
    for record in slim.records:
        for digest in (*record.text_digests.values(), *record.file_digests.values()):
            parts.files.setdefault(digest, b"")
        for place, data in long_texts.of(record) if has_long_text else ():
            long_texts.replace(record, place, digest := sha256(data).digest())
            parts.files[digest] = data
        for place, file in enumerate(_files(record)):
            if len(data := file.data) >= MIN_BYTES:
                record.file_digests[place] = digest = sha256(data).digest()
                parts.files[digest] = data
                file.ClearField("data")
        take_out_tools(record.plan, parts)
    return slim, parts


def take_out_tools(plan: Plan, parts: Parts) -> None:
    if _has_bulky_tools(plan):
        plan.packed_tools.bindings, sets = packed_tools.pack(plan)
        for each in sets:
            plan.packed_tools.set_digests.append(digest := sha256(each.data).digest())
            parts.definitions[digest] = each


def by_reference(record: Record, stored: set[bytes]) -> Record:
    """A fork's record, without the long results that the original has stored. It adds to their digests in `stored`."""
    for place, file in enumerate(_files(record)):
        if _is_in_excerpt(record, file) and len(data := file.data) >= MIN_BYTES:
            record.file_digests[place] = digest = sha256(data).digest()
            stored.add(digest)
            file.ClearField("data")
    for place, data in long_texts.of(record):
        digest = sha256(data).digest()
        if place == long_texts.IN_EVENT and record.HasField("excerpt"):
            stored.add(digest)
        if digest in stored:
            long_texts.replace(record, place, digest)
    # A fresh message, since this one's memory still holds what was replaced.
    return Record.FromString(record.SerializeToString()) if record.text_digests or record.file_digests else record


async def save(
    connection: Connection, tenant: str, session_id: str, conversation_id: str, parts: Parts, now: float
) -> None:
    if parts.files:
        await _lock_files(connection, [conversation_id])
    for digest, data in parts.files.items():
        await _save_file(connection, session_id, conversation_id, digest, data)
    for user_key in sorted({each.user_key for each in parts.definitions.values()} - {""}):
        await lock_user(connection, tenant, user_key)  # Or an erasure could take a set that is about to be used.
    for digest, definitions in sorted(parts.definitions.items()):  # In one order, so that two writers cannot deadlock.
        sql = "INSERT INTO definition_uses (session_id, digest) VALUES ($1, $2) ON CONFLICT DO NOTHING RETURNING 1"
        if await connection.execute(sql, session_id, digest):
            await _save_definitions(connection, tenant, digest, definitions, utc_day(now))


async def _save_definitions(
    connection: Connection, tenant: str, digest: bytes, definitions: DefinitionSet, day: int
) -> None:
    """The day keeps `forget_unused` away from a set whose new use is not committed yet."""
    sql = "SELECT 1 FROM tool_definitions WHERE tenant = $1 AND digest = $2 AND used_day >= $3"
    if len(definitions.data) < LARGE_SET_BYTES or not await connection.execute(sql, tenant, digest, day):
        await connection.execute(
            "INSERT INTO tool_definitions (tenant, digest, data, used_day, user_key) VALUES ($1, $2, $3, $4, $5) "
            "ON CONFLICT (tenant, digest) DO UPDATE SET used_day = $4 WHERE tool_definitions.used_day < $4",
            *(tenant, digest, definitions.data, day, definitions.user_key),
        )


async def _save_file(connection: Connection, session_id: str, conversation_id: str, digest: bytes, data: bytes) -> None:
    sql = "INSERT INTO file_uses (session_id, digest, owner_id) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING RETURNING 1"
    if not await connection.execute(sql, session_id, digest, conversation_id):
        return
    if not await connection.execute("SELECT 1 FROM files WHERE owner_id = $1 AND digest = $2", conversation_id, digest):
        if not data:
            raise not_found("session", conversation_id, "session_id", "it was deleted while it was being copied")
        sql = "INSERT INTO files (owner_id, digest, data) VALUES ($1, $2, $3)"
        await connection.execute(sql, conversation_id, digest, data)


async def forget_files(connection: Connection, session_ids: Collection[str]) -> None:
    """Deletes the files that only these sessions have."""
    sql = "DELETE FROM file_uses WHERE session_id IN (?) RETURNING owner_id"
    owner_ids = {owner_id for (owner_id,) in await for_ids(connection.execute, sql, session_ids)}
    await _lock_files(connection, owner_ids)
    in_use = "SELECT 1 FROM file_uses WHERE (owner_id, digest) = (files.owner_id, files.digest)"
    await for_ids(connection.execute, f"DELETE FROM files WHERE owner_id IN (?) AND NOT EXISTS ({in_use})", owner_ids)


async def _lock_files(connection: Connection, owner_ids: Iterable[str]) -> None:
    await connection.lock([f"files/{each}".encode() for each in owner_ids])


async def put_back(query: Query, tenant: str, session_id: str, record: Record, *, whole: bool = True) -> int:
    """Make a stored record whole again, and return how many bytes that added. Raises LookupError if a part is gone.

    Unless it must be `whole`, it stays without what its excerpt stands for, and without its passages' long texts.
    """
    added = await put_back_texts(query, session_id, record, whole=whole)
    for place, file in enumerate(_files(record) if record.file_digests else ()):
        if (digest := record.file_digests.get(place)) and (whole or not _is_in_excerpt(record, file)):
            file.data = data = await _file(query, session_id, digest)
            added += len(data)
    if record.definitions_digest:
        data = await _definitions(query, tenant, record.definitions_digest)
        for tool, definition in zip(record.plan.tools, pb.Toolset.FromString(data).tools, strict=True):
            tool.definition.CopyFrom(definition)
        added += len(data)
    record.ClearField("file_digests")
    record.ClearField("definitions_digest")
    return added + await put_back_tools(query, tenant, record.plan)


async def put_back_tools(query: Query, tenant: str, plan: Plan) -> int:
    if not plan.HasField("packed_tools"):
        return 0
    sets = [await _definitions(query, tenant, digest) for digest in plan.packed_tools.set_digests]
    packed_tools.unpack(plan, plan.packed_tools.bindings, sets)
    plan.ClearField("packed_tools")
    return sum(map(len, sets))


def forgo_tools(record: Record) -> None:
    if record.HasField("plan"):
        record.plan.ClearField("packed_tools")


def lacks_parts(record: Record) -> bool:
    is_packed = record.HasField("plan") and record.plan.HasField("packed_tools")
    return is_packed or bool(record.definitions_digest or record.file_digests or record.text_digests)


async def _definitions(query: Query, tenant: str, digest: bytes) -> bytes:
    rows = await query("SELECT data FROM tool_definitions WHERE tenant = $1 AND digest = $2", tenant, digest)
    return bytes(rows[0][0])


async def put_back_texts(query: Query, session_id: str, record: Record, *, whole: bool) -> int:
    added = 0
    for place, digest in list(record.text_digests.items()):
        if whole or long_texts.is_folded(record, place):
            long_texts.restore(record, place, data := await _file(query, session_id, digest))
            added += len(data)
    return added


async def _file(query: Query, session_id: str, digest: bytes) -> bytes:
    sql = "SELECT data FROM file_uses JOIN files USING (owner_id, digest) WHERE session_id = $1 AND digest = $2"
    data: bytes = (await query(sql, session_id, digest))[0][0]
    return data


def _is_in_excerpt(record: Record, file: pb.Image | pb.Document) -> bool:
    return record.HasField("excerpt") and isinstance(file, pb.Document) and file.media_type != PDF


async def forget_unused(connection: Connection, now: float) -> None:
    """Delete the sets of definitions whose sessions are all gone."""
    await connection.execute(
        "DELETE FROM tool_definitions WHERE used_day < $1 AND NOT EXISTS "
        "(SELECT 1 FROM definition_uses WHERE definition_uses.digest = tool_definitions.digest)",
        utc_day(now) - 1,
    )


async def forget_user(connection: Connection, tenant: str, user_key: str) -> None:
    sql = "DELETE FROM tool_definitions WHERE tenant = $1 AND user_key = $2 AND user_key <> ''"
    await connection.execute(sql, tenant, user_key)


def size_of_files(event: pb.Event) -> int:
    """What a fork's copy of the event adds nothing for. A message's text files add their rows for search."""
    searched = [len(block.document.data) for block in event.message_added.content if is_text_file(block)]
    shared = [len(file.data) for file in _files_of(event)]
    return sum(size for size in shared if size >= MIN_BYTES) - sum(size for size in searched if size >= MIN_BYTES)


def _has_parts(record: Record) -> bool:
    return bool(record.text_digests) or any(_files(record)) or _has_bulky_tools(record.plan)


def _has_bulky_tools(plan: Plan) -> bool:
    return any(size >= MIN_BYTES for size in accumulate(tool.ByteSize() for tool in plan.tools))


def _files(record: Record) -> Iterator[pb.Image | pb.Document]:
    """A record's images and documents. Stored rows rely on this order, so a new place for files goes last."""
    if record.HasField("plan"):
        yield from _files_in(record.plan.input)
    yield from _files_of(record.event)
    if record.HasField("returned"):
        yield from _files_in(record.returned.output.content)


def _files_of(event: pb.Event) -> Iterator[pb.Image | pb.Document]:
    match event.WhichOneof("kind"):
        case "message_added":
            yield from _files_in(event.message_added.content)
        case "input_queued":
            yield from _files_in(event.input_queued.content)
        case "tool_ended":
            yield from _files_in(event.tool_ended.result.content)


def _files_in(blocks: Iterable[pb.Block]) -> Iterator[pb.Image | pb.Document]:
    for block in blocks:
        match block.WhichOneof("kind"):
            case "image":
                yield block.image
            case "document":
                yield block.document
            case "tool_result":
                yield from _files_in(block.tool_result.content)
