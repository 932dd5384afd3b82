"""A session that failed is exported, and its test fails in the same way with no key."""

import json
import re
import sys

import pytest

from tests.support.gating import Till
from tests.support.many_tools import find, wrapped
from turnwire import OutcomeUnknown, Tier, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Reply
from turnwire_server.evals import evaluate, load_scenarios

pytestmark = pytest.mark.slow


ODD_TEXT = "\"\"\"'''\\\n\x1b[2J\u2028\u202e{退款}\r\n"
FIXED = """
def look_up(order: int) -> str:
    return "found"
"""
SHOP = """
from turnwire import ToolContext

LEDGER = []


def pay(cents: int, call: ToolContext) -> str:
    call.deps.append((call.user_key, cents))
    raise TimeoutError
"""


def look_up(order: int) -> str:
    raise KeyError(ODD_TEXT)


@tool(tier=Tier.ALWAYS_CONFIRM)
def refund(cents: int) -> str:
    raise OutcomeUnknown("the bank did not answer")


async def test_each_failed_turn_fails_again_and_a_mended_tool_changes_that(cli, remote, model):
    client = await remote()
    session = None

    async def turn(script, **options):
        nonlocal session
        model.script = script
        result = await client.ask(ODD_TEXT, tools=[look_up, refund], session_id=session, **options)
        while result.pending_approvals:
            [approval] = result.pending_approvals
            decide = client.approve if json.loads(approval.arguments_json)["cents"] < 100 else client.deny
            await decide(approval.approval_id)
            result = await client.wait(result)
        session = result.session_id
        return pb.StopReason.Name(result.receipt.stop_reason).removeprefix("STOP_REASON_")

    wrong = [Call("look_up", '{"order": '), Call("look_up", {"order": "x"}), Call("made_up")]
    reasons = [
        await turn(lambda _: Call("look_up", {"_i": "To see", "order": 7})),
        await turn(
            [Reply(ODD_TEXT, wrong), Call("refund", {"cents": 500}), Call("refund", {"cents": 5}), Failure(402)]
        ),
        await turn([Call("look_up", {"order": 1}), Call("look_up", {"order": 2}), "No luck."], max_steps=2),
        await turn([Reply("No.", stop="refusal")]),
        await turn(lambda _: Reply()),
    ]
    assert reasons == ["LOOP_DETECTED", "DEAD_LETTER", "STEP_LIMIT", "REFUSED", "MODEL_ERROR"]

    recorded = await cli("sessions", "export", session)
    assert not recorded.err and all(f"STOP_REASON_{reason}" in recorded.out for reason in reasons)
    (cli.folder / "test_recorded.py").write_text(recorded.out)
    (cli.folder / "fixed.py").write_text(FIXED)
    (cli.folder / "test_fixed.py").write_text(
        (await cli("sessions", "export", session, "--tools", "fixed:look_up")).out
    )
    requests = len(model.requests)
    tested = await cli("-rA", program=(sys.executable, "-m", "pytest"))
    assert "PASSED test_recorded.py" in tested.out, tested.out
    assert "FAILED test_fixed.py" in tested.out and "('look_up', 'ok') != ('look_up', 'error')" in tested.out
    assert len(model.requests) == requests


async def test_a_call_through_call_tool_is_exported_and_evaluated_as_the_real_one(cli, remote, model):
    client, till = await remote(), Till()
    model.script = [find("pay"), wrapped(cents=5), "Paid."] * 2
    session = (await client.ask("Pay.", tools=[till.tool], tool_search=True)).session_id
    recorded = await cli("sessions", "export", session)
    assert "RecordedCall('pay', {'cents': 5}, 'ok', 'paid')" in recorded.out
    (cli.folder / "test_recorded.py").write_text(recorded.out)
    assert "1 passed" in (await cli(program=(sys.executable, "-m", "pytest"))).out
    (path := cli.folder / "pay.jsonl").write_text('{"id": "pay", "task": "Pay.", "expect": {"tools_called": ["pay"]}}')
    report = await evaluate(client, load_scenarios(path), tools=[till.tool], tool_search=True)
    assert report.scenarios[0].trials[0].passed


async def test_a_settled_outcome_is_settled_again_and_tools_get_their_deps_and_user(cli, remote, model):
    def pay(cents: int) -> str:
        raise TimeoutError

    client = await remote()
    repeats = Reply(calls=[Call("pay", {"cents": 5}), Call("pay", {"cents": 6})])
    model.script = ["Hello.", Call("pay", {"cents": 5}), repeats, "It is paid."]
    session = (await client.ask("Hello.", user_key="c-1")).session_id
    held = await client.ask("Pay.", tools=[pay], session_id=session)
    assert f"{held.run_id} has not ended" in (await cli("sessions", "export", session)).err
    [unknown] = [call async for call in client.list_calls(session)]
    await client.resolve_call(session, unknown.call_id, "Paid.")
    await client.wait(held)

    recorded = await cli("sessions", "export", session)
    assert "[('pay', 'unknown'), ('pay', 'skipped'), ('pay', 'skipped')]" in recorded.out
    real = await cli("sessions", "export", session, "--tools", "shop:pay", "--deps", "shop:LEDGER")
    (cli.folder / "shop.py").write_text(SHOP)
    (cli.folder / "test_recorded.py").write_text(recorded.out)
    (cli.folder / "test_real.py").write_text(real.out + "    assert LEDGER == [('c-1', 5)]\n")
    tested = await cli(program=(sys.executable, "-m", "pytest"))
    assert "2 passed" in tested.out, tested.out


async def test_a_call_that_was_lowered_denied_or_withdrawn_is_so_again_without_the_gate(cli, remote, model):
    @tool(tier=Tier.ALWAYS_CONFIRM)
    def pay(cents: int) -> str:
        return "Paid."

    client = await remote()
    model.script = [*(Call("pay", {"cents": cents}) for cents in (100, 200, 300)), "Done."]
    result = await client.ask("Pay.", tools=[pay], user_key="c-1")
    await client.approve(result.pending_approvals[0].approval_id, arguments={"cents": 50})
    result = await client.wait(result)
    await client.deny(result.pending_approvals[0].approval_id)
    result = await client.wait(result)
    await client.send(pb.Command(run_id=result.run_id, steer=pb.Input(content=[pb.Block(text="Stop.")])))
    await client.wait(result)

    recorded = await cli("sessions", "export", result.session_id)
    assert "[('pay', 'ok'), ('pay', 'blocked'), ('pay', 'skipped')]" in recorded.out
    real = await cli("sessions", "export", result.session_id, "--tools", "shop:pay", "--deps", "shop:LEDGER")
    (cli.folder / "shop.py").write_text(SHOP.replace("raise TimeoutError", 'return "Paid."'))
    (cli.folder / "test_recorded.py").write_text(recorded.out)
    (cli.folder / "test_real.py").write_text(real.out + "    assert LEDGER == [('c-1', 50)]\n")
    tested = await cli(program=(sys.executable, "-m", "pytest"))
    assert "2 passed" in tested.out, tested.out


async def test_a_session_becomes_a_scenario_that_runs(cli, remote, model):
    client = await remote()
    model.script = lambda request: "Six." if request.results else Call("calculator", {"expression": "2*3"})
    result = await client.ask(ODD_TEXT, builtin_tools=["calculator"])
    (cli.folder / "incident.jsonl").write_text(
        (await cli("sessions", "export", result.session_id, "--format", "eval")).out
    )

    [scenario] = load_scenarios(cli.folder / "incident.jsonl")
    assert (scenario.task, scenario.expect.tools_called) == (ODD_TEXT, ["calculator"])
    assert (await evaluate(client, [scenario])).metrics.success_rate == 1
    model.script = ["Six."]
    assert (await evaluate(client, [scenario])).metrics.success_rate == 0


async def test_repeats_go_as_they_went_and_a_real_tool_makes_none_that_nobody_allowed(cli, remote, model):
    @tool(tier=Tier.READ_ONLY)
    def look() -> str:
        return "Seen."

    def pay(cents: int) -> str:
        return f"Paid {100 // cents}."

    client = await remote()
    five, zero, insisting = (Call("pay", each) for each in ({"cents": 5}, {"cents": 0}, {"cents": 5, "_again": True}))
    model.script = [five, Call("look"), Call("look"), five, insisting, zero, Reply(calls=[zero, Call("look")]), "Done."]
    session = (await client.ask("Pay.", tools=[look, pay], user_key="c-1")).session_id
    keyed = SHOP.replace("raise TimeoutError", 'return "Paid."').replace(
        "def pay", '@tool(once_per=["cents"])\ndef pay'
    )
    (cli.folder / "shop.py").write_text(f"from turnwire import tool{keyed}")
    recorded = await cli("sessions", "export", session)
    assert re.findall(r"\('pay', '(\w+)'\)", recorded.out) == ["ok", "skipped", "ok", "error", "skipped"]
    real = await cli("sessions", "export", session, "--tools", "shop:pay", "--deps", "shop:LEDGER")
    (cli.folder / "test_recorded.py").write_text(recorded.out)
    paid_once = "    assert LEDGER == [('c-1', 5), ('c-1', 0)]\n"
    (cli.folder / "test_real.py").write_text(real.out.partition("    assert call_statuses")[0] + paid_once)
    tested = await cli(program=(sys.executable, "-m", "pytest"))
    assert "2 passed" in tested.out, tested.out


async def test_a_repeat_that_a_person_allowed_is_allowed_again(cli, remote, model):
    def pay(cents: int) -> str:
        raise TimeoutError

    client = await remote()
    model.script = [Call("pay", {"cents": 5}), Call("pay", {"cents": 5}), "Lost."]
    held = await client.ask("Pay.", tools=[pay])
    await client.approve(held.pending_approvals[0].approval_id)
    await client.wait(held)
    real = await cli("sessions", "export", held.session_id, "--tools", "shop:pay", "--deps", "shop:LEDGER")
    (cli.folder / "shop.py").write_text(SHOP)
    (cli.folder / "test_real.py").write_text(real.out + "    assert len(LEDGER) == 2\n")
    tested = await cli(program=(sys.executable, "-m", "pytest"))
    assert "1 passed" in tested.out, tested.out
