import socket
from xml.etree import ElementTree

import pytest

from turnwire.testing import Call

pytestmark = pytest.mark.slow


SUITE = [{"id": name, "task": name, "expect": {"answer_contains": ["42"]}} for name in ("steady", "東京", "weak")]
SHOP = """
print("importing")
def stock(item: str) -> int:
    print("looking")
    return 42
TOOLS = [stock]
"""


async def test_breaking_one_scenario_makes_the_baseline_name_it(command, model, tmp_path):
    model.script = lambda request: "41" if request.last_text == "weak" else "42"
    first = await command(SUITE)
    assert (first.code, first.report["success_rate"]) == (0, 2 / 3)
    assert "answer_contains: '42' is not in '41'" in first.err and "[3/3]" in first.err
    assert not (tmp_path / "users-own.db").exists()
    (tmp_path / "before.json").write_text(first.out, encoding="utf-16")

    model.script = lambda request: "\x1b[2J" if request.last_text == "東京" else "42"
    broken = await command(SUITE, "--baseline", "before.json", "--junit", "junit.xml")
    assert (broken.code, broken.report["regressions"], broken.report["improvements"]) == (1, ["東京"], ["weak"])
    assert "regressions: 東京" in broken.err and "\x1b" not in broken.err + broken.out
    assert [case.get("name") for case in ElementTree.parse(tmp_path / "junit.xml").findall(".//failure/..")] == ["東京"]


async def test_hosted_tools_on_a_running_server(command, serve, model, tmp_path):
    service = await serve('[agents.clerk]\ninstructions = "You are a clerk."')
    (tmp_path / "shop.py").write_text(SHOP)
    (tmp_path / "before.json").write_text('{"scenarios": [{"id": "steady", "pass_rate": 1}]}')
    model.script = lambda request: request.results[0] if request.results else Call("stock", {"item": "pen"})
    flags = ["--server", service.address, "--agent", "clerk", "--tools", "shop:TOOLS", "--repeat", "2"]
    done = await command(SUITE[:1], *flags, "--baseline", "before.json", "--min-success-rate", "1")
    assert (done.code, done.report["success_rate"], done.report["regressions"]) == (0, 1, [])
    assert "You are a clerk." in model.requests[0].system
    assert len([session async for session in service.client.list_sessions()]) == 2


async def test_a_missed_threshold_exits_with_1(command, serve, model):
    model.script = ["41"]
    done = await command(SUITE[:1], "--server", (await serve()).address, "--min-success-rate", "0.5")
    assert (done.code, done.report["success_rate"]) == (1, 0)


@pytest.mark.parametrize(
    ("scenarios", "flags", "cause"),
    [
        ([SUITE[0], {**SUITE[1], "tool": []}], [], "suite.jsonl: line 2: tool: unknown key"),
        (SUITE, ["--baseline", "other.json"], "other.json: it has none of the ids"),
        (SUITE, ["--junit", "nowhere/junit.xml"], "nowhere/junit.xml: No such file"),
        (SUITE, ["--tools", "nowhere:TOOLS"], "No module named 'nowhere'"),
        (SUITE, ["--tools", "quits:TOOLS"], "SystemExit"),
        (SUITE, ["--model", "nowhere:m"], "nowhere"),
    ],
)
async def test_bad_input_exits_with_2_before_anything_runs(command, model, tmp_path, scenarios, flags, cause):
    (tmp_path / "other.json").write_text('{"scenarios": [{"id": "other", "pass_rate": 1}]}')
    (tmp_path / "quits.py").write_text("raise SystemExit")
    done = await command(scenarios, *flags)
    assert (done.code, done.out, model.requests) == (2, "", [])
    assert cause in done.err


async def test_a_server_that_is_down_is_no_regression(command):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        done = await command(SUITE, "--server", address := f"127.0.0.1:{deaf.getsockname()[1]}")
    assert done.code == 2 and address in done.err
