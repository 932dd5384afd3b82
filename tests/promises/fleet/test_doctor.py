"""Doctor's checks of PostgreSQL and Temporal."""

import asyncpg
import pytest

from tests.promises.fleet.programs import PgBouncer
from tests.support.servers import write_config
from tests.support.stores import address_of
from turnwire_server.cli.doctor.setup_checks import check_services
from turnwire_server.config import load_config

pytestmark = pytest.mark.fleet


async def test_a_new_database_passes_and_stays_empty_and_a_read_only_one_fails(tmp_path, model, db, on_temporal):
    config = load_config(write_config(tmp_path, model, on_temporal))
    assert [finding.verdict for finding in await check_services(config, address_of(db))] == ["ok", "ok"]

    connection = await asyncpg.connect(db)
    try:
        assert not await connection.fetch("SELECT 1 FROM pg_tables WHERE schemaname = 'public'")
        name = await connection.fetchval("SELECT current_database()")
        await connection.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    finally:
        await connection.close()
    database, _ = await check_services(config, address_of(db))
    assert database.verdict == "problem"
    assert "read-only" in database.detail


async def test_a_namespace_that_temporal_lacks_is_a_problem(tmp_path, model, db, on_temporal):
    config = load_config(write_config(tmp_path, model, f'{on_temporal}namespace = "misspelt"'))
    _, temporal = await check_services(config, address_of(db))
    assert (temporal.verdict, "misspelt is not found" in temporal.detail) == ("problem", True)


@pytest.mark.parametrize(("mode", "verdict"), [("session", "ok"), ("transaction", "problem")])
async def test_a_pooler_must_be_in_session_mode(mode, verdict, tmp_path, model, postgres, db):
    with PgBouncer(postgres, mode) as pooler:
        url = db.replace(f":{postgres.port}/", f":{pooler.port}/")
        [database] = await check_services(load_config(write_config(tmp_path, model)), address_of(url))
    assert (database.verdict, "session mode" in database.advice) == (verdict, verdict == "problem"), database
