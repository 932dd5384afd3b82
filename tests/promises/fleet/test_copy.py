import asyncio
import sqlite3
import sys
import time
from contextlib import closing

import pytest

from tests.support.events import replay, until
from tests.support.servers import Service, write_config
from tests.support.stores import address_of, opened, rows_by_table
from turnwire import Tier, tool
from turnwire import v1 as pb
from turnwire.testing import Call
from turnwire_server.admin.backup import back_up
from turnwire_server.admin.copy import copy_store
from turnwire_server.store import hold
from turnwire_server.util.errors import ConfigError

pytestmark = pytest.mark.fleet


@tool(tier=Tier.ALWAYS_CONFIRM)
async def refund() -> str:
    return "paid"


@tool(once_per=["order_id"])
async def ship(order_id: int) -> str:
    return "shipped"


async def copy_db(path, db):
    """The command's stdout and stderr."""
    arguments = ("-m", "turnwire_server", "copy-db", path, db)
    command = await asyncio.create_subprocess_exec(sys.executable, *arguments, stdout=-1, stderr=-1)
    return [each.decode() for each in await command.communicate()]


async def assert_order_is_held(client):
    """Its key is a digest under a secret, which must have come along."""
    [approval] = (await client.invoke("ship", {"order_id": 7}, tools=[ship], return_on_wait=True)).pending_approvals
    assert approval.cause == pb.APPROVAL_CAUSE_REPEAT
    assert [(each.user_key, each.result_text) async for each in client.list_effects(key=7)] == [("bob", "shipped")]


async def test_a_copy_has_every_row_and_its_runs_go_on(serve, model, db, on_temporal, tmp_path):
    path = tmp_path / "old #1?.db"
    model.script = ["hello", Call("refund", {}), "refunded"]
    async with Service(write_config(tmp_path, model), path) as old, old.client.host("bank", [refund]):
        chat = await old.client.ask("Grüße", request_id="greeting")
        run = await old.client.run("refund", toolsets=["bank"])
        asked = await until(run, "approval_requested")
        await old.client.invoke("ship", {"order_id": 7}, tools=[ship], user_key="bob")
        await old.client.set_kill_switch("wire*")
        events = await replay(old.client, chat.session_id)

    with closing(sqlite3.connect(path)) as source:
        tables = source.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name <> 'turnwire_format'")
        rows = sum(source.execute(f"SELECT count(*) FROM {name}").fetchone()[0] for (name,) in tables.fetchall())
    said, _ = await copy_db(path, db)
    assert said == f"Copied 3 sessions and 3 runs ({rows} rows in all).\n"

    client = (await serve(on_temporal)).client
    assert await replay(client, chat.session_id) == events
    assert (await client.ask("Grüße", request_id="greeting")).run_id == chat.run_id
    assert [hit.session_id async for hit in client.search_sessions("grüsse")] == [chat.session_id]
    assert [switch.tool_pattern for switch in await client.list_kill_switches()] == ["wire*"]
    async with client.host("bank", [refund]):
        await client.approve(asked.approval_id)
        assert (await (await client.attach(run.run_id)).result()).text == "refunded"
    await assert_order_is_held(client)
    with pytest.raises(ConfigError, match="not empty"):
        await copy_store(address_of(path), address_of(db))


async def test_a_server_that_is_started_on_the_old_file_holds_its_runs(model, db, tmp_path):
    path, model.script = tmp_path / "old.db", [Call("refund", {})]
    async with Service(write_config(tmp_path, model), path) as old, old.client.host("bank", [refund]):
        await old.client.ask("refund", toolsets=["bank"])

    _, notes = await copy_db(path, db)

    assert "are held" in notes and "held too" not in notes
    async with Service(write_config(tmp_path, model), path) as old:
        assert "gone on in a copy" in str(await old.client.get_health())
    async with opened(db) as database:
        assert await hold.held_until(database) == 0
        for sql in ("DROP SCHEMA public CASCADE", "CREATE SCHEMA public"):
            await database.query(sql)
    assert "held too, because they may have gone on in a copy" in (await copy_db(path, db))[1]


async def test_a_source_that_is_missing_foreign_or_in_use_is_refused(model, db, tmp_path):
    path = tmp_path / "old.db"
    with pytest.raises(ConfigError, match="no database at"):
        await copy_store(address_of(path), address_of(db))
    with pytest.raises(ConfigError, match="not a database"):
        await copy_store(address_of(write_config(tmp_path, model)), address_of(db))
    async with Service(write_config(tmp_path, model), path):
        with pytest.raises(ConfigError, match="is in use"):
            await copy_store(address_of(path), address_of(db))


async def test_a_backup_of_postgres_is_restored_with_every_row_and_is_held(serve, model, db, tmp_path):
    model.script, service = [Call("refund", {})], await serve()
    await service.client.ask("Grüße", user_key="ann", tools=[refund])
    await service.client.invoke("ship", {"order_id": 7}, tools=[ship], user_key="bob")
    await service.stop()
    rows = await rows_by_table(db)
    await back_up(address_of(db), tmp_path / "backup.db")
    async with opened(db) as database:
        for sql in ("DROP SCHEMA public CASCADE", "CREATE SCHEMA public"):
            await database.query(sql)
        await copy_store(address_of(tmp_path / "backup.db"), address_of(db))
        assert "a backup from" in await hold.reason(database)
    restored = await rows_by_table(db)
    assert [table for table in rows if set(rows[table]) != set(restored[table])] == ["dispatch_hold"]
    async with opened(db) as database:
        await hold.release(database, time.time())
    await service.start()
    await assert_order_is_held(service.client)
