"""The project that `turnwire init` writes works as its README says."""

import json
import re
import shlex
import sys

import pytest

from turnwire.testing import Call

pytestmark = pytest.mark.slow


def play_the_agent(request):
    order = re.search(r"(?i)order ([\w-]+)", request.messages[0].text)[1]
    if not request.results:
        return Call("look_up_order", {"order_id": order})
    if "broken" in request.messages[0].text and len(request.results) == 1:
        return Call("refund", {"order_id": order, "cents": 4250})
    return request.results[-1]


async def test_its_tests_pass_with_no_key_and_its_commands_run(cli, model):
    assert (await cli("init", "my shop")).code == 0
    project = cli.folder / "my shop"
    cli.env = {name: value for name, value in cli.env.items() if not name.endswith("_API_KEY")}
    tested = await cli(program=(sys.executable, "-Pm", "pytest"), cwd=project)
    assert "3 passed" in tested.out and "warning" not in tested.out, tested.out

    model.api_keys = ["key"]
    config = project / "turnwire.toml"
    config.write_text(config.read_text() + model.config("anthropic", "anthropic"))
    model.script = play_the_agent
    server = await cli.start("serve", "--listen", "127.0.0.1:0", cwd=project)
    address = cli.env["TURNWIRE_SERVER"] = (await cli.read_until(server.stdout, "listening")).split()[-1]
    readme = (project / "README.md").read_text().replace("127.0.0.1:7420", address)
    commands = {words[0]: words for words in map(shlex.split, re.findall(r"(?m)^turnwire ([^>\n]+)", readme))}
    host = await cli.start(*commands["host"], cwd=project)
    await cli.read_until(host.stdout, "Hosting")
    asked = await cli(*commands["run"], cwd=project)
    assert asked.code == 3 and "waits for approval" in asked.err
    for _ in range(2):  # The first one's refund does not hold the second's.
        report = json.loads((await cli(*commands["eval"], cwd=project)).out)
        assert report["success_rate"] == 1, report

    session = re.search(r"ses_\w+", json.dumps(report["scenarios"][0]))[0]
    exported = await cli(*(word.replace("SESSION", session) for word in commands["sessions"]), cwd=project)
    assert "from tools import shop" in exported.out


async def test_it_replaces_nothing(cli):
    before = (cli.folder / "turnwire.toml").read_text()
    finished = await cli("init", ".")
    assert finished.code == 2 and "already has turnwire.toml" in finished.err
    assert (cli.folder / "turnwire.toml").read_text() == before and not (cli.folder / "tools.py").exists()
