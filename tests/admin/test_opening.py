"""Which commands create a store, and which migrate one. They are found by walking the command line."""

import asyncio
import io
import os
import shlex
import sys
from pathlib import Path

import pytest

from tests.admin.test_erasure import sqlite_only
from tests.support.servers import write_config
from tests.support.stores import address_of, open_database, opened, rows_by_table
from turnwire import Client
from turnwire import v1 as pb
from turnwire_server.admin.backup import back_up
from turnwire_server.admin.copy import copy_store
from turnwire_server.app import Server
from turnwire_server.cli import app
from turnwire_server.config import Config
from turnwire_server.session.record_pb2 import Records
from turnwire_server.store.migrations import FORMAT, migrate
from turnwire_server.util.errors import ConfigError

pytestmark = pytest.mark.slow

TAKE_NO_DB = {"demo", "init", "host", "conformance", "copy-db", "workflows check", "mcp login", "mcp logout"}
RUN_AGENTS = {"run", "chat", "workflows run", "workflows emit"}
HOLD = {"hold", "hold status", "hold engage", "hold release"}
ARGUMENTS = {
    "rules backtest": [os.devnull],
    "agents publish": ["x", "1"],
    "calls resolve": ["x", "x"],
    "runs rate": ["x", "1"],
    "rehearse": ["--agent", "x"],
    "agents put": ["x", "agent.toml"],
}
OLDER_FORMATS = range(1, FORMAT)


def commands(parent=app, path=()):
    """Each command's name, the words that run it, and whether it takes `--db`."""
    if parent.default_command:
        arguments = [each for each in parent.assemble_argument_collection() if not each.children]
        takes_db = any("--db" in each.names and each.parse for each in arguments)
        given = ARGUMENTS.get(name := " ".join(path)) or ["x" for each in arguments if each.required]
        yield name, [*path, *given], takes_db
    for name in parent:
        if not name.startswith("-"):
            yield from commands(parent[name], (*path, name))


def all_but(*names):
    """`health` takes only a server, `doctor` reports in place of refusing, and `eval` has a store of its own."""
    return [words for name, words, _ in commands() if name not in {*TAKE_NO_DB, "health", "doctor", "eval", *names}]


async def refusal(*words):
    with pytest.raises(ConfigError) as refused:
        await asyncio.to_thread(app, list(map(str, words)))
    return str(refused.value)


async def store_of_format(db, version):
    async with opened(db) as database:
        await migrate(database, to=version)
    return await rows_by_table(db)


async def format_of(db):
    return max((await rows_by_table(db))["turnwire_format"])[0]


@pytest.fixture(autouse=True)
def in_the_tests_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("TURNWIRE_SERVER", raising=False)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a-token")))


def test_every_command_that_uses_a_store_takes_the_same_flag():
    assert {name for name, _, takes_db in commands() if not takes_db} == TAKE_NO_DB


async def test_no_other_command_creates_the_default_store(tmp_path):
    others = all_but("serve", "agents put", "users set-credential", *RUN_AGENTS)
    assert ["kill-switch", "engage"] in others
    for words in others:
        assert (await refusal(*words)).startswith(f"there is no database at {tmp_path / 'home'}"), words
    assert list(tmp_path.iterdir()) == []


async def test_no_other_command_fills_an_empty_database(db):
    if isinstance(db, Path):
        db.touch()
    for words in all_but("serve", "agents put", "users set-credential", *RUN_AGENTS):
        assert (await refusal(*words, "--db", db)).endswith("is not a Turnwire database"), words
    assert await rows_by_table(db) == {}


@pytest.mark.parametrize("version", OLDER_FORMATS)
async def test_no_other_command_migrates(db, version):
    Path("agent.toml").write_text('instructions = "Help."')
    before = await store_of_format(db, version)
    for words in all_but("serve", "migrate", "backup", *RUN_AGENTS, *(HOLD if version > 1 else ())):
        assert f"has the older format {version}; stop any server" in await refusal(*words, "--db", db), words
    assert await rows_by_table(db) == before


@sqlite_only
async def test_one_who_only_runs_agents_is_told_the_command_that_migrates(db, tmp_path, model, turnwire):
    write_config(tmp_path, model, 'db = "turnwire.db"')
    before, model.script = await store_of_format(db, FORMAT - 1), ["Hello."]
    for name in RUN_AGENTS:
        refused = await turnwire(*name.split(), *([] if name == "chat" else ["x"]))
        assert (refused.code, "run `turnwire migrate --db turnwire.db`" in refused.err) == (2, True), refused.err
    assert await rows_by_table(db) == before

    migrated = await turnwire(*shlex.split(refused.err.split("`")[1])[1:])
    assert (migrated.code, migrated.out) == (0, f"the database has format {FORMAT}\n")
    assert (await turnwire("run", "Hi")).out == "Hello.\n"


@pytest.mark.parametrize("version", OLDER_FORMATS)
async def test_a_backup_keeps_an_older_format_and_is_held_once_it_is_served(serve, db, version, tmp_path):
    before, backup = await store_of_format(db, version), tmp_path / "backup.db"
    await back_up(address_of(db), backup)
    assert (await rows_by_table(db), await format_of(backup)) == (before, version)
    service = await serve()
    service.db = backup
    await service.restart()
    assert "this database is a backup from" in (await service.client.get_health()).hold_reason


async def test_a_store_of_format_2_can_be_held_before_it_is_migrated(serve, db, turnwire):
    await store_of_format(db, 2)
    assert (await turnwire("hold", "engage", "--db", db)).out == "runs are held\n"
    assert await format_of(db) == 2
    assert "an operator" in (await (await serve()).client.get_health()).hold_reason


@pytest.mark.fleet
@pytest.mark.parametrize("is_older", ["source", "target"])
async def test_a_copy_migrates_neither_side(is_older, tmp_path, postgres_url):
    sides = {"source": tmp_path / "source.db", "target": postgres_url}
    before = {name: await store_of_format(db, FORMAT - (name == is_older)) for name, db in sides.items()}
    with pytest.raises(ConfigError, match="has the older format"):
        await copy_store(*map(address_of, sides.values()))
    assert {name: await rows_by_table(db) for name, db in sides.items()} == before


async def test_format_3_drops_the_spending_counters_and_keeps_those_of_tools(db):
    await store_of_format(db, 2)
    async with opened(db) as database:
        sql = "INSERT INTO counters VALUES ('t', 'usd', 1, '5'), ('t', 'pay:usd', 1, '70')"
        await database.transact(lambda connection: connection.execute(sql))
    await (await open_database(db)).close()
    assert (await rows_by_table(db))["counters"] == [("t", "pay:usd", 1, "70")]


@pytest.mark.parametrize("words", [("hold", "engage"), ("hold",), ("migrate",), ("backup", "copy.db")])
async def test_a_command_on_the_database_does_not_pass_for_one_on_the_named_server(words, monkeypatch):
    monkeypatch.setenv("TURNWIRE_SERVER", "127.0.0.1:1")
    assert "TURNWIRE_SERVER" in await refusal(*words)
    assert (await refusal(*words, "--db", "a.db")).startswith("there is no database at")


async def test_a_file_of_format_2_is_read_shared_with_forks_and_deleted(db):
    picture = pb.Event(
        sequence=1, message_added={"role": "ROLE_USER", "content": [{"image": {"media_type": "image/png"}}]}
    )
    picture.message_added.sequence = 1
    records = Records(records=[{"event": picture, "file_digests": {0: b"digest"}}]).SerializeToString()
    async with opened(db) as database:
        await migrate(database, to=2)
        info = pb.Session(session_id="ses_1").SerializeToString()
        await database.execute("INSERT INTO sessions VALUES ('ses_1', 'default', '', '', 1, $1, 0)", info)
        await database.execute("INSERT INTO session_log VALUES ('ses_1', 1, $1)", records)
        await database.execute("INSERT INTO session_files VALUES ('ses_1', $1, $2)", b"digest", b"x" * 2000)
    async with Server(Config(), db=db, listen="127.0.0.1:0") as server, Client(server.address) as client:
        fork = await client.fork_session("ses_1")
        await client.delete_session("ses_1")
        assert [each.content[0].image.data async for each in client.list_messages(fork.session_id)] == [b"x" * 2000]
        await client.delete_session(fork.session_id)
    assert (await rows_by_table(db))["files"] == []
