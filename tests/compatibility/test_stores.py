"""A store that the released server filled opens whole with today's, and its runs go on, with either SDK."""

import asyncio
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import asyncpg
import pytest

from turnwire import Client, Tier, TurnwireError, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply
from turnwire_server.app import Server
from turnwire_server.config import load_config

pytestmark = pytest.mark.timeout(300)

CONFIG = """
default_model = "scripted:m"
workflows = ["payout.toml"]
timeouts = { cancel = 0.1, drain = 0.1 }
tool_rules = [{ match = "tip", limit = { argument = "cents", per_day = 100 } }]

[models."scripted:leaky"]
leak_check = true

[agents.clerk]
builtin_tools = ["memory", "todo", "delegate"]
toolsets = ["bank"]
skills = ["invoices"]
"""
WORKFLOW = """
toolsets = ["bank"]
steps = [
  { id = "pay", tool = "refund", args = { cents = "${input.cents}" } },
  { id = "tell", agent = { instructions = "Be brief." }, prompt = "It was ${pay.text}." },
]
"""
SKILL = "---\ndescription: Handles invoices.\nkeywords: invoice\n---\nCheck the total."
LEAK = "Done.\n<|channel|>analysis"


def healthy(request):
    """Told "call NAME ARGUMENTS", calls that tool. Answers anything else with "Done."."""
    for message in reversed(request.messages):
        if message.role == "assistant":
            break
        if message.role == "user" and message.text.startswith("call "):
            _, name, arguments = message.text.splitlines()[0].split(" ", 2)
            return Call(name, json.loads(arguments))
    return "Done."


def troubled(request):
    """Fails in the way that the provider's name says. Each provider's key is its name."""
    troubles = {
        "missing": Failure(404),
        "broken": Failure(400),
        "busy": Failure(429, retry_after=900),
        "slow": Reply("Half", hold=Gate()),
    }
    if request.last_text == "leak":
        return LEAK
    return troubles.get(request.api_key) or healthy(request)


@pytest.fixture
def config(tmp_path, model):
    providers = [
        f'{model.config(name)}api_keys = ["{name}"]\n' for name in ("scripted", "missing", "broken", "busy", "slow")
    ]
    (tmp_path / "invoices").mkdir()
    (tmp_path / "invoices/SKILL.md").write_text(SKILL)
    (tmp_path / "payout.toml").write_text(WORKFLOW)
    (tmp_path / "turnwire.toml").write_text("\n".join([CONFIG, *providers]))
    return tmp_path / "turnwire.toml"


@pytest.fixture(
    params=[pytest.param("sqlite", marks=pytest.mark.packaging), pytest.param("postgresql", marks=pytest.mark.fleet)]
)
def db(request, tmp_path):
    return tmp_path / "turnwire.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.mark.parametrize("sdk", ["released", "today"])
def test_a_released_store_goes_on_with_todays_server(sdk, released, today, config, db, model, tmp_path, request):
    notes = tmp_path / "notes.json"
    model.script = troubled
    with released.serve(config, db) as address:
        released.run("user_program.py", "fill", address, notes)

    model.script = healthy
    with today.serve(config, db) as address:
        request.getfixturevalue(sdk).run("user_program.py", "resume", address, notes)


async def all_rows(db):
    """Everything in the store, in a form that can be compared."""
    if isinstance(db, Path):
        with closing(sqlite3.connect(db)) as connection:
            return list(connection.iterdump())
    connection = await asyncpg.connect(db)
    tables = await connection.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    rows = {name: await connection.fetch(f"SELECT t::text FROM {name} t ORDER BY 1") for (name,) in tables}
    await connection.close()
    return rows


async def test_a_released_server_that_still_runs_writes_nothing_after_the_migration(released, config, db, model):
    @tool(tier=Tier.ALWAYS_CONFIRM)
    async def refund() -> str:
        return "refunded"

    gate = Gate()
    model.script = lambda request: Reply("Half", hold=gate) if request.api_key == "slow" else troubled(request)
    with released.serve(config, db) as address:
        async with Client(address, reconnect_timeout=0.1) as client:
            ended = await client.ask("Hello")
            dead_letter = await client.ask("Hello", model="broken:m")
            [approval] = (await client.ask("call refund {}", tools=[refund])).pending_approvals
            streaming = await client.start("Hello", model="slow:m")
            await gate.reached()

            async with Server(load_config(config), db=db, embedded=True):
                pass
            migrated = await all_rows(db)

            gate.open()
            writes = {
                "start": lambda: client.start("Hello"),
                "next turn": lambda: client.start("Hello", session_id=ended.session_id),
                "abort": lambda: client.send(pb.Command(run_id=streaming.run_id, abort={})),
                "approve": lambda: client.approve(approval.approval_id),
                "fork": lambda: client.fork_session(ended.session_id),
                "delete": lambda: client.delete_session(ended.session_id),
                "retry": lambda: client.retry_run(dead_letter.run_id),
                "dismiss": lambda: client.dismiss_run(dead_letter.run_id),
                "kill switch": lambda: client.set_kill_switch("*"),
                "register": lambda: asyncio.wait_for(client.host("late", [refund]).start(), 1),  # It keeps trying.
            }
            outcomes = await asyncio.gather(*(write() for write in writes.values()), return_exceptions=True)
    for name, outcome in zip(writes, outcomes, strict=True):
        assert isinstance(outcome, TurnwireError | TimeoutError), f"{name} was not refused: {outcome!r}"
    assert await all_rows(db) == migrated
