"""Lists runs by their filters. Each filter has an index in the order of the list, so a page reads only its own rows."""

from collections.abc import Sequence
from hashlib import sha256

from google.protobuf.timestamp_pb2 import Timestamp

from turnwire import v1 as pb
from turnwire_server.store.databases.base import Connection, Database
from turnwire_server.store.paging import page
from turnwire_server.util.errors import invalid

MAX_INDEXED_PAIRS = 100
"""Of the metadata that a child run inherits, in the order of their keys. One run can have very many children."""
MAX_FILTER_PAIRS = 8
DESCRIBING = ("state", "user_key", "end_key", "retried_as", "can_retry")
_BATCH_ROWS = 500


def sort_key(info: pb.RunInfo) -> str:
    """A run's place in a list: by its time, and then by its id."""
    return sort_key_at(info.create_time.ToMicroseconds()) + info.run_id.partition("_")[2]


def end_key(run_id: str, microseconds: int) -> str:
    """Its place in a list that goes by when runs ended."""
    return sort_key_at(microseconds) + run_id.partition("_")[2]


def sort_key_at(microseconds: int) -> str:
    """Greater than the key of every run that was accepted before this time, and less than all others."""
    return f"t{min(max(microseconds, 0), 16**14 - 1):014x}_"


def described(
    state: pb.RunState.ValueType, user_key: str, ended: str | None, retried_as: str, can_retry: int, stored: bytes
) -> pb.RunInfo:
    """A run from the columns `DESCRIBING` and `info`."""
    info = pb.RunInfo.FromString(stored)
    info.state = state
    info.user_key = user_key
    if ended:
        info.end_time.FromMicroseconds(int(ended[1:].partition("_")[0], 16))
    info.retried_as_run_id = retried_as
    info.can_retry = bool(can_retry) and state == pb.RUN_STATE_DEAD_LETTER
    return info


async def index_metadata(connection: Connection, new_runs: Sequence[tuple[str, pb.RunInfo]]) -> None:
    """Lets these runs, each given with its tenant, be found by their metadata."""
    rows = [
        (tenant, _digest(key, info.metadata[key]), sort_key(info), info.session_id)
        for tenant, info in new_runs
        for key in sorted(info.metadata)[: MAX_INDEXED_PAIRS if info.parent_run_id else None]
    ]
    sql = (
        "INSERT INTO run_metadata (tenant, pair_digest, sort_key, session_id) VALUES ($1, $2, $3, $4) "
        "ON CONFLICT (tenant, pair_digest, sort_key) DO UPDATE SET session_id = $4"  # A later start moves to a fork.
    )
    await connection.execute_many(sql, rows)


def _digest(key: str, value: str) -> bytes:
    """A pair may be longer than an index allows."""
    return sha256(f"{len(key)}:{key}{value}".encode()).digest()[:16]


async def list_runs(database: Database, tenant: str, request: pb.ListRunsRequest) -> pb.ListRunsResponse:
    if len(request.metadata) > MAX_FILTER_PAIRS:
        raise invalid("metadata", f"give up to {MAX_FILTER_PAIRS} pairs")
    if request.rated not in ("", "up", "down"):
        raise invalid("rated", 'give "up" or "down"')
    where: dict[str, object] = {
        "tenant": tenant,
        "session_id": request.session_id or None,
        "state": request.state or None,
        "user_key": request.user_key if request.HasField("user_key") else None,
        "name": request.name if request.HasField("name") else None,
        "stop_reason": _stop_reasons(request.stop_reasons) or None,
        "rated": request.rated or None,
        "sort_key >= ?": _bound(request, "since_time"),
        "sort_key < ?": _bound(request, "before_time"),
        "end_key >= ?": _bound(request, "ended_since_time"),
        "end_key < ?": _bound(request, "ended_before_time"),
    }
    by_end = request.HasField("ended_since_time") or request.HasField("ended_before_time")
    # SQLite keeps no statistics here, and so could not tell which filter leaves the fewest rows.
    table = f"runs INDEXED BY {_narrowest_index(request, by_end)}" if database.dialect == "sqlite" else "runs"
    pairs = [_digest(*pair) for pair in sorted(request.metadata.items())]
    if pairs and not (request.session_id or by_end):
        table = f"run_metadata JOIN {table} USING (tenant, sort_key, session_id)"
        where["pair_digest"] = pairs.pop()
    for number, digest in enumerate(pairs):
        pair = f"pair_{number}"
        same_run = f"{pair}.tenant = runs.tenant AND {pair}.sort_key = runs.sort_key"
        where[f"EXISTS (SELECT 1 FROM run_metadata AS {pair} WHERE {same_run} AND {pair}.pair_digest = ?)"] = digest
    columns = ("end_key" if by_end else "sort_key", *DESCRIBING)
    rows, token = await page(database, table, columns, where, request.page_size, request.page_token)
    return pb.ListRunsResponse(runs=[described(*row[1:]) for row in rows], next_page_token=token)


def _narrowest_index(request: pb.ListRunsRequest, by_end: bool) -> str:
    if request.session_id or (request.metadata and not by_end):
        return "runs_by_session"
    if request.state not in (pb.RUN_STATE_UNSPECIFIED, pb.RUN_STATE_ENDED):
        return "runs_by_state"
    if request.user_key:
        return "runs_by_user"
    if request.rated:
        return "runs_by_rating"
    if by_end:
        return "runs_by_stop_reason_and_end" if request.stop_reasons else "runs_by_end"
    if request.stop_reasons and not (request.HasField("name") and pb.STOP_REASON_COMPLETED in request.stop_reasons):
        return "runs_by_stop_reason"
    if request.HasField("name"):
        return "runs_by_name"
    return "runs_by_user" if request.HasField("user_key") else "runs_by_time"


def _stop_reasons(asked: Sequence[int]) -> tuple[int, ...]:
    if unknown := set(asked).difference(pb.StopReason.values()[1:]):
        raise invalid("stop_reasons", f"{min(unknown)} is not a stop reason")
    return tuple(sorted(set(asked)))


def _bound(request: pb.ListRunsRequest, field: str) -> str | None:
    if not request.HasField(field):  # type: ignore[arg-type]
        return None
    time: Timestamp = getattr(request, field)
    try:
        return sort_key_at(time.ToMicroseconds())
    except ValueError:
        raise invalid(field, "it is not a valid time") from None


async def add_from_format_1(connection: Connection) -> None:
    """Fills in what runs are listed by, in a store that was written before those columns existed."""
    after = ""
    sql = "SELECT run_id, tenant, info FROM runs WHERE run_id > $1 ORDER BY run_id LIMIT $2"
    while rows := await connection.execute(sql, after, _BATCH_ROWS):
        after = rows[-1][0]
        runs = [(tenant, pb.RunInfo.FromString(info)) for _, tenant, info in rows]
        await connection.execute_many(
            "UPDATE runs SET sort_key = $2, name = $3, stop_reason = $4, "
            "user_key = (SELECT user_key FROM sessions WHERE sessions.session_id = runs.session_id) WHERE run_id = $1",
            [(info.run_id, sort_key(info), info.name, info.receipt.stop_reason or None) for _, info in runs],
        )
        await index_metadata(connection, runs)
