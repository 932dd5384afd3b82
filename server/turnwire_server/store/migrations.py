"""The tables. A released migration never changes: a new format is a new entry at the end."""

from turnwire_server.session.record_pb2 import Records
from turnwire_server.store import backfill, hold, waits
from turnwire_server.store.databases.base import Connection, Database
from turnwire_server.store.ledger import old_logs
from turnwire_server.store.reports import audit, run_lists, usage
from turnwire_server.store.runs import IS_LIVE
from turnwire_server.util.errors import ConfigError

# BYTEA and DOUBLE PRECISION are PostgreSQL's names, which SQLite accepts too.
_FIRST = (
    # A deleted session keeps its row, with no `info` and a `sequence` of -1, so that its id is never free.
    """CREATE TABLE sessions (session_id TEXT PRIMARY KEY, tenant TEXT NOT NULL, user_key TEXT NOT NULL,
        parent_id TEXT NOT NULL, sequence BIGINT NOT NULL, info BYTEA)""",
    "CREATE INDEX sessions_by_parent ON sessions (tenant, parent_id, session_id)",
    # One row for each append, under the sequence of its last event.
    """CREATE TABLE log (session_id TEXT NOT NULL, sequence BIGINT NOT NULL, records BYTEA NOT NULL,
        PRIMARY KEY (session_id, sequence))""",
    # `due_at` is when the run next needs a worker: the end of its lease, of its retry wait or of an approval.
    """CREATE TABLE runs (run_id TEXT PRIMARY KEY, tenant TEXT NOT NULL, session_id TEXT NOT NULL,
        parent_id TEXT NOT NULL, state INTEGER NOT NULL, due_at DOUBLE PRECISION, keeper TEXT, info BYTEA NOT NULL)""",
    "CREATE INDEX runs_by_state ON runs (tenant, state, run_id)",
    "CREATE INDEX runs_by_session ON runs (session_id)",
    "CREATE INDEX runs_by_due ON runs (due_at) WHERE due_at IS NOT NULL",
    # `info` is there while it is pending.
    """CREATE TABLE approvals (approval_id TEXT PRIMARY KEY, tenant TEXT NOT NULL, session_id TEXT NOT NULL,
        info BYTEA)""",
    "CREATE INDEX approvals_by_session ON approvals (session_id)",
    "CREATE INDEX approvals_pending ON approvals (tenant, approval_id) WHERE info IS NOT NULL",
    """CREATE TABLE said (said_id TEXT NOT NULL, tenant TEXT NOT NULL, user_key TEXT NOT NULL, session_id TEXT NOT NULL,
        sequence BIGINT NOT NULL, folded TEXT NOT NULL, PRIMARY KEY (tenant, user_key, said_id))""",
    """CREATE TABLE audit (entry_id TEXT NOT NULL, tenant TEXT NOT NULL, run_id TEXT NOT NULL, info BYTEA NOT NULL,
        PRIMARY KEY (tenant, entry_id))""",
    "CREATE INDEX audit_by_run ON audit (tenant, run_id, entry_id)",
    """CREATE TABLE requests (tenant TEXT NOT NULL, request_id TEXT NOT NULL, digest BYTEA NOT NULL, ack BYTEA NOT NULL,
        created_at DOUBLE PRECISION NOT NULL, PRIMARY KEY (tenant, request_id))""",
    # `total` is a decimal, which SQLite could not keep exact as a number.
    """CREATE TABLE counters (tenant TEXT NOT NULL, name TEXT NOT NULL, day INTEGER NOT NULL, total TEXT NOT NULL,
        PRIMARY KEY (tenant, name, day))""",
    """CREATE TABLE switches (tenant TEXT NOT NULL, pattern TEXT NOT NULL, reason TEXT NOT NULL,
        PRIMARY KEY (tenant, pattern))""",
    """CREATE TABLE toolsets (tenant TEXT NOT NULL, name TEXT NOT NULL, owner TEXT NOT NULL, info BYTEA NOT NULL,
        expires_at DOUBLE PRECISION, PRIMARY KEY (tenant, name))""",
    """CREATE TABLE memories (
        tenant TEXT NOT NULL, user_key TEXT NOT NULL, name TEXT NOT NULL, content TEXT NOT NULL,
        PRIMARY KEY (tenant, user_key, name))""",
    """CREATE TABLE proposals (
        tenant TEXT NOT NULL, user_key TEXT NOT NULL, name TEXT NOT NULL, session_id TEXT NOT NULL,
        content TEXT NOT NULL, ordinal BIGINT NOT NULL,
        PRIMARY KEY (tenant, user_key, name, session_id))""",
    "CREATE INDEX proposals_by_session ON proposals (session_id)",
)
_USAGE_COLUMNS = """model TEXT NOT NULL, agent TEXT NOT NULL, model_calls BIGINT NOT NULL,
    unpriced_calls BIGINT NOT NULL, input_tokens BIGINT NOT NULL, output_tokens BIGINT NOT NULL,
    cache_read_tokens BIGINT NOT NULL, cache_write_tokens BIGINT NOT NULL, reasoning_tokens BIGINT NOT NULL,
    unreported_calls BIGINT NOT NULL, web_searches BIGINT NOT NULL,
    usd_e6 BIGINT NOT NULL, usd_e15 BIGINT NOT NULL, usd_e24 BIGINT NOT NULL"""
_SECOND = (
    # A server of format 1 checks the format only when it starts. Each of its transactions uses one of these names,
    # so one that is still running can write nothing.
    "ALTER TABLE log RENAME TO session_log",
    "ALTER TABLE said RENAME TO search_text",
    "ALTER TABLE search_text RENAME COLUMN said_id TO entry_id",
    "ALTER TABLE audit RENAME TO audit_log",
    "ALTER TABLE toolsets RENAME TO registered_toolsets",
    # Revisions put a toolset's deploys in order. Each host instance keeps its own across reconnects.
    "ALTER TABLE registered_toolsets ADD COLUMN revision BIGINT NOT NULL DEFAULT 0",
    """CREATE TABLE toolset_revisions (tenant TEXT NOT NULL, name TEXT NOT NULL, executor TEXT NOT NULL,
        digest BYTEA NOT NULL, revision BIGINT NOT NULL, expires_at DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (tenant, name, executor))""",
    "ALTER TABLE memories RENAME TO user_memories",
    "ALTER TABLE proposals RENAME TO memory_proposals",
    "ALTER TABLE runs RENAME COLUMN due_at TO deliver_at",
    "ALTER TABLE runs RENAME COLUMN keeper TO owning_stream",
    "ALTER TABLE runs ADD COLUMN open_trials INTEGER NOT NULL DEFAULT 0",
    # The readiness check writes a row here, and removes it in the same transaction.
    "CREATE TABLE health_probe (filler BYTEA NOT NULL)",
    "CREATE INDEX sessions_by_user ON sessions (user_key, tenant, parent_id, session_id)",
    # Calls that wait for a result, or whose outcome is unknown. A row goes when its call is settled.
    """CREATE TABLE calls (call_id TEXT PRIMARY KEY, tenant TEXT NOT NULL, session_id TEXT NOT NULL,
        user_key TEXT NOT NULL, state INTEGER NOT NULL, info BYTEA NOT NULL)""",
    "CREATE INDEX calls_by_tenant ON calls (tenant, call_id)",
    "CREATE INDEX calls_by_session ON calls (session_id)",
    """CREATE TABLE session_keys (tenant TEXT NOT NULL, user_key TEXT NOT NULL, session_key TEXT NOT NULL,
        session_id TEXT NOT NULL, PRIMARY KEY (tenant, session_key, user_key))""",
    "CREATE INDEX session_keys_by_session ON session_keys (session_id)",
    # An item is stored under its event's place in the log. `position` is its place in the tenant's stream.
    """CREATE TABLE activity (session_id TEXT NOT NULL, sequence BIGINT NOT NULL, tenant TEXT NOT NULL,
        user_key TEXT NOT NULL, kind TEXT NOT NULL, created_at DOUBLE PRECISION NOT NULL, position BIGINT,
        info BYTEA NOT NULL, PRIMARY KEY (session_id, sequence))""",
    "CREATE INDEX activity_by_position ON activity (tenant, position) WHERE position IS NOT NULL",
    "CREATE INDEX activity_unnumbered ON activity (tenant, created_at) WHERE position IS NULL",
    "CREATE TABLE activity_spans (tenant TEXT PRIMARY KEY, expired_through BIGINT NOT NULL, newest BIGINT NOT NULL)",
    """CREATE TABLE webhooks (webhook_id TEXT PRIMARY KEY, position BIGINT NOT NULL, failures INTEGER NOT NULL,
        last_error TEXT NOT NULL, holder TEXT NOT NULL, lease_end DOUBLE PRECISION NOT NULL)""",
    # The bulky parts of records, which store/shared_content.py keeps once.
    """CREATE TABLE session_files (session_id TEXT NOT NULL, digest BYTEA NOT NULL, data BYTEA NOT NULL,
        PRIMARY KEY (session_id, digest))""",
    """CREATE TABLE tool_definitions (tenant TEXT NOT NULL, digest BYTEA NOT NULL, used_day INTEGER NOT NULL,
        data BYTEA NOT NULL, PRIMARY KEY (tenant, digest))""",
    "CREATE TABLE definition_uses (session_id TEXT NOT NULL, digest BYTEA NOT NULL, PRIMARY KEY (session_id, digest))",
    "CREATE INDEX definition_uses_by_digest ON definition_uses (digest)",
    "CREATE TABLE snapshots (session_id TEXT PRIMARY KEY, version BYTEA NOT NULL, data BYTEA NOT NULL)",
    # What runs are listed by. `sort_key` orders them by time: see store/reports/run_lists.py.
    "ALTER TABLE runs ADD COLUMN sort_key TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE runs ADD COLUMN user_key TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE runs ADD COLUMN name TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE runs ADD COLUMN stop_reason INTEGER",
    "DROP INDEX runs_by_state",
    "DROP INDEX runs_by_session",
    "CREATE INDEX runs_by_state ON runs (tenant, state, sort_key)",
    "CREATE INDEX runs_by_session ON runs (session_id, sort_key)",
    "CREATE INDEX runs_by_time ON runs (tenant, sort_key)",
    "CREATE INDEX runs_by_user ON runs (tenant, user_key, sort_key)",
    "CREATE INDEX runs_by_name ON runs (tenant, name, sort_key)",
    "CREATE INDEX runs_by_stop_reason ON runs (tenant, stop_reason, sort_key) WHERE stop_reason IS NOT NULL",
    """CREATE TABLE run_metadata (tenant TEXT NOT NULL, pair_digest BYTEA NOT NULL, sort_key TEXT NOT NULL,
        session_id TEXT NOT NULL, PRIMARY KEY (tenant, pair_digest, sort_key))""",
    "CREATE INDEX run_metadata_by_session ON run_metadata (session_id)",
    "CREATE INDEX search_text_by_tenant ON search_text (tenant, entry_id)",
    f"""CREATE TABLE usage_totals (tenant TEXT NOT NULL, day INTEGER NOT NULL, stripe INTEGER NOT NULL,
        {_USAGE_COLUMNS}, PRIMARY KEY (tenant, day, stripe, model, agent))""",
    f"""CREATE TABLE usage_by_user (tenant TEXT NOT NULL, day INTEGER NOT NULL, user_key TEXT NOT NULL,
        {_USAGE_COLUMNS}, PRIMARY KEY (tenant, day, user_key, model, agent))""",
    "CREATE INDEX usage_of_user ON usage_by_user (tenant, user_key, day)",
    # What retention goes by: when a session was last written or was deleted. It is NULL while the session has a live
    # run or an unknown outcome, and for a session that has a parent, with which it goes.
    "ALTER TABLE sessions ADD COLUMN idle_since DOUBLE PRECISION",
    "UPDATE sessions SET idle_since = 0 WHERE info IS NULL",
    """CREATE INDEX sessions_idle ON sessions (tenant, idle_since, session_id)
        WHERE idle_since IS NOT NULL AND info IS NOT NULL""",
    "CREATE INDEX sessions_deleted ON sessions (tenant, idle_since) WHERE info IS NULL",
    "CREATE INDEX search_text_by_session ON search_text (session_id)",
    hold.CREATE_TABLE,
)
_THIRD = (
    # A server of format 2 that is still running is shut out as one of format 1 was: by a new name in each transaction.
    "ALTER TABLE sessions RENAME COLUMN idle_since TO idle_at",
    "ALTER TABLE runs RENAME COLUMN deliver_at TO wake_at",
    "ALTER TABLE runs RENAME COLUMN owning_stream TO owning_stream_id",
    "ALTER TABLE runs RENAME COLUMN open_trials TO crashes_in_isolation",
    "ALTER TABLE audit_log RENAME COLUMN entry_id TO audit_id",
    "ALTER TABLE snapshots RENAME COLUMN version TO fold_digest",
    "ALTER TABLE webhooks RENAME COLUMN holder TO leased_by",
    "ALTER TABLE activity_spans RENAME TO activity_positions",
    "ALTER TABLE registered_toolsets RENAME TO hosted_toolsets",
    "ALTER TABLE user_memories RENAME TO memory_entries",
    # `due_key` orders what waits by when it expires: see store/waits.py.
    "ALTER TABLE approvals ADD COLUMN due_key TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE calls ADD COLUMN due_key TEXT NOT NULL DEFAULT ''",
    "CREATE INDEX approvals_by_due ON approvals (tenant, due_key) WHERE info IS NOT NULL",
    "CREATE INDEX calls_by_due ON calls (tenant, state, due_key)",
    # What models cost is in `usage_totals`.
    "DELETE FROM counters WHERE name = 'usd'",
    # A conversation has the id of its first session, and its forks and child sessions share that.
    "ALTER TABLE sessions ADD COLUMN conversation_id TEXT NOT NULL DEFAULT ''",
    "UPDATE sessions SET conversation_id = session_id",
    "CREATE INDEX sessions_by_conversation ON sessions (conversation_id) WHERE info IS NOT NULL",
    # The ledger: see store/ledger/. A `state` of 0 is that of an unknown call that was settled as a failure.
    """CREATE TABLE effects (conversation_id TEXT NOT NULL, call_id TEXT NOT NULL, sort_key TEXT NOT NULL,
        tenant TEXT NOT NULL, session_id TEXT NOT NULL, run_id TEXT NOT NULL, user_key TEXT NOT NULL,
        tool_id TEXT NOT NULL, tool_name TEXT NOT NULL, key_paths TEXT NOT NULL, created_at DOUBLE PRECISION NOT NULL,
        state INTEGER NOT NULL, holds_tool INTEGER NOT NULL, is_repeat INTEGER NOT NULL, arguments_at BIGINT NOT NULL,
        result_session_id TEXT NOT NULL DEFAULT '', result_at BIGINT NOT NULL DEFAULT 0,
        settled_by TEXT NOT NULL DEFAULT '', ran_as BYTEA, PRIMARY KEY (conversation_id, call_id))""",
    "CREATE INDEX effects_unsettled ON effects (conversation_id, tool_id) WHERE state > 2",
    "CREATE INDEX effects_by_session ON effects (conversation_id, session_id, sort_key)",
    "CREATE INDEX effects_by_time ON effects (tenant, sort_key)",
    "CREATE INDEX effects_by_tool ON effects (tenant, tool_name, sort_key)",
    """CREATE TABLE effect_marks (conversation_id TEXT NOT NULL, call_id TEXT NOT NULL, sort_key TEXT NOT NULL,
        digest BYTEA NOT NULL, exact_key BYTEA)""",
    "CREATE INDEX effect_marks_by_digest ON effect_marks (digest, sort_key)",
    "CREATE INDEX effect_marks_by_effect ON effect_marks (conversation_id, call_id)",
    "CREATE TABLE key_secrets (tenant TEXT PRIMARY KEY, secret BYTEA NOT NULL)",
    # A file is kept once for a conversation, or for its session if it is from an earlier format.
    "ALTER TABLE session_files RENAME TO files",
    "ALTER TABLE files RENAME COLUMN session_id TO owner_id",
    """CREATE TABLE file_uses (session_id TEXT NOT NULL, digest BYTEA NOT NULL, owner_id TEXT NOT NULL,
        PRIMARY KEY (session_id, digest))""",
    "CREATE INDEX file_uses_by_file ON file_uses (owner_id, digest)",
    "INSERT INTO file_uses SELECT owner_id, digest, owner_id FROM files",
    # Whose erasure reaches an entry, and whether that user made the decision.
    "ALTER TABLE audit_log ADD COLUMN user_key TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE audit_log ADD COLUMN by_user INTEGER NOT NULL DEFAULT 0",
    "CREATE INDEX audit_by_user ON audit_log (tenant, user_key, audit_id) WHERE user_key <> ''",
    "DELETE FROM memory_entries WHERE name = ''",
    # The agent's version joins the keys of usage, which SQLite can do only in new tables. 0 is no version.
    "ALTER TABLE usage_totals RENAME TO old_usage_totals",
    f"""CREATE TABLE usage_totals (tenant TEXT NOT NULL, day INTEGER NOT NULL, stripe INTEGER NOT NULL,
        {_USAGE_COLUMNS}, unreported_usd_e9 BIGINT NOT NULL, agent_version INTEGER NOT NULL,
        PRIMARY KEY (tenant, day, stripe, model, agent, agent_version))""",
    "INSERT INTO usage_totals SELECT *, 0, 0 FROM old_usage_totals",
    "DROP TABLE old_usage_totals",
    "ALTER TABLE usage_by_user RENAME TO old_usage_by_user",
    f"""CREATE TABLE usage_by_user (tenant TEXT NOT NULL, day INTEGER NOT NULL, user_key TEXT NOT NULL,
        {_USAGE_COLUMNS}, unreported_usd_e9 BIGINT NOT NULL, agent_version INTEGER NOT NULL,
        PRIMARY KEY (tenant, day, user_key, model, agent, agent_version))""",
    "INSERT INTO usage_by_user SELECT *, 0, 0 FROM old_usage_by_user",
    "DROP TABLE old_usage_by_user",
    "CREATE INDEX usage_of_user ON usage_by_user (tenant, user_key, day)",
    # Ratings: see store/reports/ratings.py. `rated` is "up" or "down".
    "ALTER TABLE runs ADD COLUMN rated TEXT",
    "CREATE INDEX runs_by_rating ON runs (tenant, rated, sort_key) WHERE rated IS NOT NULL",
    """CREATE TABLE run_scores (session_id TEXT NOT NULL, run_id TEXT NOT NULL, agent TEXT NOT NULL,
        agent_version INTEGER NOT NULL, tenant TEXT NOT NULL, day INTEGER NOT NULL, user_key TEXT NOT NULL,
        score DOUBLE PRECISION NOT NULL, PRIMARY KEY (session_id, run_id, agent, agent_version))""",
    "CREATE INDEX run_scores_by_day ON run_scores (tenant, day)",
    # Later starts, of which very many may be due at once, are kept from hiding other due runs. Their state is 9.
    "DROP INDEX runs_by_due",
    "CREATE INDEX runs_by_due ON runs (wake_at) WHERE wake_at IS NOT NULL AND state <> 9",
    "CREATE INDEX later_starts_by_due ON runs (wake_at, tenant) WHERE state = 9",
    # `published` is 0 while an agent has only drafts, and while it is archived.
    """CREATE TABLE agents (tenant TEXT NOT NULL, name TEXT NOT NULL, latest INTEGER NOT NULL,
        published INTEGER NOT NULL, archived INTEGER NOT NULL, PRIMARY KEY (tenant, name))""",
    """CREATE TABLE agent_versions (tenant TEXT NOT NULL, name TEXT NOT NULL, version INTEGER NOT NULL,
        request_id TEXT NOT NULL, draft INTEGER NOT NULL DEFAULT 1, info BYTEA NOT NULL,
        PRIMARY KEY (tenant, name, version))""",
    """CREATE TABLE credentials (tenant TEXT NOT NULL, user_key TEXT NOT NULL, server TEXT NOT NULL,
        name TEXT NOT NULL, sealed BYTEA NOT NULL, key_id BYTEA NOT NULL, expires_at DOUBLE PRECISION,
        PRIMARY KEY (tenant, user_key, server, name))""",
    "CREATE INDEX credentials_by_key ON credentials (key_id)",
    "ALTER TABLE tool_definitions ADD COLUMN user_key TEXT NOT NULL DEFAULT ''",
    "CREATE INDEX tool_definitions_by_user ON tool_definitions (tenant, user_key) WHERE user_key <> ''",
    # `end_key` orders runs by when they ended, as `sort_key` does by when they began.
    "ALTER TABLE runs ADD COLUMN end_key TEXT",
    "CREATE INDEX runs_by_end ON runs (tenant, end_key) WHERE end_key IS NOT NULL",
    "CREATE INDEX runs_by_stop_reason_and_end ON runs (tenant, stop_reason, end_key) WHERE end_key IS NOT NULL",
    "ALTER TABLE runs ADD COLUMN retried_as TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE runs ADD COLUMN can_retry INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE search_text ADD COLUMN is_call INTEGER NOT NULL DEFAULT 0",
    # See store/reports/failing_models.py.
    "ALTER TABLE usage_totals ADD COLUMN replied_at DOUBLE PRECISION NOT NULL DEFAULT 0",
    "ALTER TABLE usage_totals ADD COLUMN failed_at DOUBLE PRECISION NOT NULL DEFAULT 0",
    "ALTER TABLE usage_totals ADD COLUMN failure_cause INTEGER NOT NULL DEFAULT 0",
)
MIGRATIONS: tuple[tuple[str, ...], ...] = (_FIRST, _SECOND, _THIRD)
FORMAT = len(MIGRATIONS)


async def stored_format(database: Database) -> int:
    """Zero if it is not a Turnwire database."""
    if database.dialect == "postgresql":
        has_table = "SELECT 1 WHERE to_regclass('turnwire_format') IS NOT NULL"
    else:
        has_table = "SELECT 1 FROM sqlite_master WHERE name = 'turnwire_format'"
    if not await database.query(has_table):
        return 0
    return int((await database.query("SELECT coalesce(max(version), 0) FROM turnwire_format"))[0][0])


async def migrate(database: Database, *, to: int = FORMAT, only_if_empty: bool = False) -> None:
    """Brings a database up to a format, in one transaction. One that is already there, or past it, is left alone."""

    async def upgrade(connection: Connection) -> None:
        text = " TEXT"
        if database.dialect == "postgresql":
            # Ids must sort by their bytes, as in SQLite, whatever the database's locale.
            text = ' TEXT COLLATE "C"'
            if (await connection.execute("SHOW server_encoding"))[0][0] != "UTF8":
                raise ConfigError("the PostgreSQL database's encoding must be UTF8")
            # Replicas that start together take turns.
            await connection.execute("SELECT pg_advisory_xact_lock(hashtext('turnwire migrations'))")
        await connection.execute("CREATE TABLE IF NOT EXISTS turnwire_format (version INTEGER NOT NULL)")
        [(found,)] = await connection.execute("SELECT coalesce(max(version), 0) FROM turnwire_format")
        if found and only_if_empty:
            return
        for version, statements in enumerate(MIGRATIONS[found:to], found + 1):
            for statement in statements:
                await connection.execute(statement.replace(" TEXT", text))
            await connection.execute("INSERT INTO turnwire_format (version) VALUES ($1)", version)
        if found == 1:
            await waits.add_from_format_1(connection)
            await run_lists.add_from_format_1(connection)
            await usage.add_from_format_1(connection)
            await _date_idle_sessions(connection)
        if 0 < found < 3 <= to:
            await old_logs.fill_ledger(connection)
            await audit.add_users(connection)
            await waits.add_due_keys(connection)
            await backfill.from_old_logs(connection)

    await database.transact(upgrade, bulky=True, patient=True)


async def _date_idle_sessions(connection: Connection) -> None:
    """Give each idle session of format 1 the time of its last event."""
    sql = (
        "SELECT session_id, records FROM sessions JOIN session_log USING (session_id, sequence) "
        "WHERE session_id > $1 AND parent_id = '' "
        f"AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.session_id = sessions.session_id AND {IS_LIVE}) "
        "AND NOT EXISTS (SELECT 1 FROM calls WHERE calls.session_id = sessions.session_id) "
        "ORDER BY session_id LIMIT 100"
    )
    after = ""
    while rows := await connection.execute(sql, after):
        after = rows[-1][0]
        for session_id, records in rows:
            time = Records.FromString(records).records[-1].event.time.ToMicroseconds() / 1e6
            await connection.execute("UPDATE sessions SET idle_at = $2 WHERE session_id = $1", session_id, time)
