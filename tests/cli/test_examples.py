import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from runpy import run_path
from types import SimpleNamespace

import pytest

from turnwire.testing import Call, Gate, Reply

pytestmark = pytest.mark.slow


EXAMPLES = Path(__file__).parents[2] / "examples/python"


def example(name):
    return (sys.executable, str(EXAMPLES / name))


def payments(ledger):
    with closing(sqlite3.connect(ledger)) as db:
        return db.execute("SELECT order_id, cents FROM refunds").fetchall()


async def test_the_demo_needs_nothing_and_leaves_nothing(cli):
    (cli.folder / "turnwire.toml").write_text("this is not for the demo")
    done = await cli("demo")
    assert (done.code, done.err) == (0, "")
    story = ["scripted", "→ look_up_order", "steer:", "$42.50 would go back", "approved", "← refund"]
    story += ["← refund (skipped)", "completed"]
    places = [done.out.index(each) for each in story]
    assert places == sorted(places)
    assert [path.name for path in cli.folder.iterdir()] == ["turnwire.toml"]


async def test_quickstart(cli, remote, model):
    await remote()
    model.script = lambda request: request.results[0] if request.results else Call("count_stock", {"item": "teapot"})
    done = await cli("--model", "scripted:other", program=example("quickstart.py"))
    assert done.code == 0 and "37 in stock" in done.out
    assert model.requests[0].model == "other"


async def test_steer_and_abort(cli, remote, model):
    await remote()
    calls = [Call("get_weather", {"city": city}) for city in ("Oslo", "Lisbon")]
    model.script = [*calls, "Sunny.", Reply("Once upon a time " * 5, hold=Gate())]
    done = await cli(program=example("steer_and_abort.py"))
    marks = [line for line in done.out.splitlines() if line.startswith(("[TOOL", "[completed", "[aborted"))]
    assert marks == ["[TOOL_STATUS_ABORTED]", "[TOOL_STATUS_OK]", "[completed]", "[aborted]"]


async def test_a_refund_is_held_to_its_limit_and_paid_by_a_restarted_agent(cli, remote, model):
    await remote((EXAMPLES / "refunds/turnwire.toml").read_text())
    too_much, fair = Call("refund", {"order_id": 8, "cents": 64900}), Call("refund", {"order_id": 7, "cents": 4250})
    model.script = [too_much, fair, "All done."]
    agent = await cli.start(program=example("refunds/agent.py"))
    run_id = (await cli.read_until(agent.stdout, "--attach")).split()[-1]
    assert "$42.50 of the $42.50" in await cli.read_until(agent.stdout, "Waiting for approval")
    approve = (await cli.read_until(agent.stdout, "approvals approve")).split()[1:]
    agent.kill()
    assert "limit" in model.requests[1].results[0]
    assert payments(cli.folder / "ledger.db") == []

    restarted = await cli.start("--attach", run_id, program=example("refunds/agent.py"))
    await cli(*approve, "--arguments", '{"order_id": 7, "cents": 2000}', "--approver", "desk-4")
    done = await cli.finish(restarted)
    assert done.code == 0 and done.out.endswith("All done.\n")

    model.script = [Call("refund", {"order_id": 7, "cents": 500})]  # As a first refund, this would need no approval.
    second = await cli.start(program=example("refunds/agent.py"))
    assert "Refunded 2000 cents" in await cli.read_until(second.stdout, "It may repeat")
    assert payments(cli.folder / "ledger.db") == [(7, 2000)]


def test_the_ledger_pays_once_for_each_call_id(tmp_path):
    ledger = run_path(str(EXAMPLES / "refunds/ledger.py"))["Ledger"](tmp_path / "ledger.db")
    for call_id in ("call_1", "call_1", "call_2"):
        ledger.refund(7, 1000, SimpleNamespace(call_id=call_id))
    assert payments(tmp_path / "ledger.db") == [(7, 1000), (7, 1000)]
    found = [ledger.find_refund(SimpleNamespace(call_id=call_id)) for call_id in ("call_2", "call_3")]
    assert found == ["Refunded 1000 cents on order 7.", None]


REFUND = Call("refund", {"order_id": 7, "cents": 4250})


async def demo_on(cli, model, *replies):
    model.script = [Call("look_up_order", {"order_id": 7}), *replies, "Done."]
    done = await cli("demo", "--model", "scripted:mine", "--config", "turnwire.toml")
    assert "The model is scripted:mine." in done.out
    return done


@pytest.mark.parametrize(
    ("replies", "ending", "code"),
    [([REFUND] * 4, "loop detected", 1), ([Reply(calls=[REFUND] * 4)], "completed", 0)],
    ids=["in turn", "at once"],
)
async def test_the_demo_pays_once_and_asks_once_when_a_model_asks_four_times(cli, model, replies, ending, code):
    done = await demo_on(cli, model, *replies)
    marks = ("→ refund", "\nrefund needs approval", "← refund: Refunded", "← refund (skipped)")
    assert [done.out.count(mark) for mark in marks] == [4, 1, 1, 3]
    assert done.code == code and f"Receipt\n  {ending}" in done.out


async def test_the_demo_approves_no_repeat(cli, model):
    insisting = Call("refund", {"order_id": 7, "cents": 4250, "_again": True})
    done = await demo_on(cli, model, REFUND, insisting, Call("refund", {"order_id": 7, "cents": 100}))
    marks = ("(meant as a repeat)", "may repeat an earlier call", "← refund: Refunded", "← refund (blocked)")
    assert [done.out.count(mark) for mark in marks] == [1, 2, 1, 2] and done.code == 0
