"""A store that a released server filled opens whole with today's, and its runs go on, with either SDK."""

import asyncio
import json
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import asyncpg
import pytest

from tests.promises.compatibility.versions import RELEASES
from tests.support.drafts import rule
from tests.support.events import replay, results
from tests.support.promises import check
from turnwire import Client, Tier, TurnwireError, text_of, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply, Usage
from turnwire_server.app import Server
from turnwire_server.config import load_config
from turnwire_server.store.migrations import MIGRATIONS

pytestmark = pytest.mark.timeout(300)

PROVIDERS = ("scripted", "missing", "broken", "busy", "slow", "blind")
CONFIG = """
default_model = "scripted:m"
workflows = ["payout.toml", "errand.toml"]
timeouts = { cancel = 0.1, drain = 0.1, find_host = 120, host_reconnect = 120 }
tool_rules = [{ match = "tip", limit = { argument = "cents", per_day = 100 } }]
tenants.default.max_daily_usd = 100
limits.max_running_runs = 4

[models]
"scripted:leaky" = { input_price = 1, output_price = 1, leak_check = true }
"scripted:dear" = { input_price = 1, output_price = 60 }
"""
AGENT = """
[agents.clerk]
builtin_tools = ["memory", "todo", "delegate"]
toolsets = ["bank"]
skills = ["invoices"]
"""
PAYOUT = """
toolsets = ["bank"]
steps = [
  { id = "pay", tool = "refund", args = { cents = "${input.cents}" } },
  { id = "tell", agent = { instructions = "Be brief." }, prompt = "It was ${pay.text}." },
]
"""
ERRAND = 'steps = [{ id = "errand", agent = { toolsets = ["bank"] }, prompt = "${input.task}" }]'
SKILL = "---\ndescription: Handles invoices.\nkeywords: invoice\n---\nCheck the total."
ASK_USER = 'call ask_user {"question": "Which?"}'
LEAK = "Done.\n<|channel|>analysis"


def healthy(request):
    """Makes a call for each line "call NAME ARGUMENTS", and answers "Repeat." with all that it was sent as JSON.

    It answers anything else with "Done.", which from the model "dear" costs 60 dollars.
    """
    if request.model == "dear":
        return Reply("Done.", usage=Usage(output_tokens=1_000_000))
    for message in reversed(request.messages):
        if message.role == "assistant":
            break
        lines = message.text.splitlines() if message.role == "user" else []
        if "Repeat." in lines:
            return json.dumps({"texts": [each.text for each in request.messages], "images": len(request.images)})
        if calls := [line.split(" ", 2) for line in lines if line.startswith("call ")]:
            return Reply(calls=[Call(name, json.loads(arguments)) for _, name, arguments in calls])
    return "Done."


def troubled(request):
    """Fails in the way that the provider's name says. Each provider's key is its name."""
    troubles = {
        "missing": Failure(404),
        "broken": Failure(400),
        "busy": Failure(429, retry_after=900),
        "slow": Reply("Half", hold=Gate()),
        "blind": Failure(400) if request.images else None,
    }
    if request.last_text == "leak":
        return LEAK
    return troubles.get(request.api_key) or healthy(request)


@pytest.fixture
def config(tmp_path, model):
    prices = [f'"{name}:m" = {{ input_price = 1, output_price = 1 }}' for name in PROVIDERS]
    providers = [f'{model.config(name)}api_keys = ["{name}"]\n' for name in PROVIDERS]
    (tmp_path / "invoices").mkdir()
    (tmp_path / "invoices/SKILL.md").write_text(SKILL)
    (tmp_path / "payout.toml").write_text(PAYOUT)
    (tmp_path / "errand.toml").write_text(ERRAND)
    (tmp_path / "turnwire.toml").write_text("\n".join([CONFIG, *prices, AGENT, *providers]))
    return tmp_path / "turnwire.toml"


@pytest.fixture(
    params=[pytest.param("sqlite", marks=pytest.mark.packaging), pytest.param("postgresql", marks=pytest.mark.fleet)]
)
def db(request, tmp_path):
    return tmp_path / "turnwire.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")


async def copy_of(db):
    if isinstance(db, Path):
        copy = db.with_name("copy.db")
        with closing(sqlite3.connect(db)) as source, closing(sqlite3.connect(copy)) as target:
            source.backup(target)
        return copy
    server, _, name = db.rpartition("/")
    connection = await asyncpg.connect(f"{server}/postgres")
    await connection.execute(f"CREATE DATABASE {name}_copy TEMPLATE {name}")
    await connection.close()
    return f"{db}_copy"


async def check_every_log(address):
    """No run is left waiting, and each log keeps the promises across the upgrade, a sub-agent's too."""
    async with Client(address) as client:
        runs = [run async for run in client.list_runs()]
        assert {run.state for run in runs} <= {pb.RUN_STATE_ENDED, pb.RUN_STATE_DEAD_LETTER}
        assert not [approval async for approval in client.list_approvals()]
        assert not [call async for call in client.list_calls(state="waiting")]
        for session_id in {run.session_id for run in runs}:
            events = await replay(client, session_id)
            for event in events:
                if event.message_added.label == "aside":
                    event.run_id = ""  # Its run is in another session.
            check(events, idempotent={"hold", "poll", "delegate"})


async def check_ledger(address):
    """The migration has made an effect of each payment in the logs, a sub-agent's too."""
    paying = ("pay", "cable", "tip")
    async with Client(address) as client:
        unknown = {call.call_id async for call in client.list_calls(state="unknown") if call.tool_name in paying}
        paid = {}
        for session_id in {run.session_id async for run in client.list_runs()}:
            ended = [each for each in results(await replay(client, session_id)) if each.tool_name in paying]
            paid |= {each.call_id: text_of(each.content) for each in ended if each.status == pb.TOOL_STATUS_OK}
        # Last, since the stored runs go on meanwhile.
        effects = {each.call_id: each async for each in client.list_effects()}
    assert paid and {id_: effects[id_].result_text for id_ in paid} == paid
    assert unknown and {effects[id_].state for id_ in unknown} == {pb.EFFECT_STATE_UNKNOWN}
    for effect in map(effects.get, paid):
        # This call was made with no arguments, and is among these only if its stored run has gone on by now.
        is_bare = effect.result_text == "Confirmed early."
        assert effect.arguments_json == "{}" if is_bare else "cents" in effect.arguments_json


async def check_backtest(address):
    """It judges each call in the logs that was dispatched or asked about, once, and with its history."""
    draft = rule("false", "*") + rule("size(results('pay')) == 0", "*") + rule("user_said(tool)", "*")
    async with Client(address) as client:
        report = await client.backtest_rules(draft)
        gated, after_payment = set(), set()
        for session_id in {run.session_id async for run in client.list_runs()}:
            has_paid = False
            for event in await replay(client, session_id):
                result = event.tool_ended.result
                has_paid |= (result.tool_name, result.status) == ("pay", pb.TOOL_STATUS_OK)
                asked = "" if event.approval_requested.child_run_id else event.approval_requested.call_id
                if call_id := event.tool_dispatched.call_id or asked:
                    gated.add((session_id, call_id))
                    after_payment |= {(session_id, call_id)} if has_paid else set()
    every, paid, unsaid = ([(each.call.session_id, each.call.call_id) for each in one.failed] for one in report.rules)
    assert sorted(every) == sorted(gated) and after_payment <= set(paid) < gated
    assert 0 < len(unsaid) < len(gated) and report.approvals_given


async def test_a_released_store_goes_on_with_todays_server(release, released, today, config, db, model, tmp_path):
    notes = tmp_path / "notes.json"
    model.script = troubled
    with released.serve(config, db) as address:
        released.run(release.program, "fill", address, notes)
    notes.write_text(json.dumps(json.loads(notes.read_text()) | {"stopped_at": time.time()}))

    model.script = healthy
    config.write_text(config.read_text().replace("host_reconnect = 120", "host_reconnect = 0.1"))
    for sdk, store in ((released, await copy_of(db)), (today, db)):
        with today.serve(config, store) as address:
            await check_ledger(address)
            sdk.run(release.program, "resume", address, notes)
            await check_every_log(address)
            await check_backtest(address)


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


@pytest.mark.parametrize("release", [each for each in RELEASES if each.format < len(MIGRATIONS)], ids=str)
@pytest.mark.usefixtures("no_shared_stream")
async def test_a_released_server_that_still_runs_writes_nothing_after_the_migration(
    release, released, config, db, model
):
    @tool(tier=Tier.ALWAYS_CONFIRM)
    async def refund() -> str:
        return "refunded"

    gate = Gate()
    model.script = lambda request: Reply("Half", hold=gate) if request.api_key == "slow" else troubled(request)
    with released.serve(config, db) as address:
        async with Client(address, reconnect_timeout=0.1) as client:
            ended = await client.ask("Hello", user_key="u")
            dead_letter = await client.ask("Hello", model="broken:m")
            [approval] = (await client.ask("call refund {}", tools=[refund])).pending_approvals
            if release.format >= 2:
                [question] = (await client.ask(ASK_USER, builtin_tools=["ask_user"])).pending_calls
            streaming = await client.start("Hello", model="slow:m")
            await gate.reached()

            async with Server(load_config(config), db=db, listen="127.0.0.1:0"):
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
            if release.format >= 2:
                writes |= {
                    "resolve": lambda: client.resolve_call(question.session_id, question.call_id, "This one."),
                    "aside": lambda: client.start("Any news?", session_id=approval.session_id, on_busy="aside"),
                    "start by key": lambda: client.start("Hello", session_key="ticket/31"),
                    "erase": lambda: client.erase_user("u"),
                }
            outcomes = await asyncio.gather(*(write() for write in writes.values()), return_exceptions=True)
    for name, outcome in zip(writes, outcomes, strict=True):
        assert isinstance(outcome, TurnwireError | TimeoutError), f"{name} was not refused: {outcome!r}"
    assert await all_rows(db) == migrated
