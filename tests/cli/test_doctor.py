"""`turnwire doctor`."""

import json
import socket
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.models.harness import answer, refusal, serving
from tests.support.gating import Till, principal
from tests.support.mcp_servers import as_toml, odd_server
from turnwire.testing import Call, Failure
from turnwire_server.cli.doctor import model_checks
from turnwire_server.config import Config

pytestmark = pytest.mark.slow


SERVER = Path(__file__).parents[1] / "tools/mcp" / "odd_server.py"
FORMAT_1 = Path(__file__).parents[1] / "promises/formats" / "format-1.sql"


def behave(request):
    if request.model == "typo":
        return Failure(404, "The model `typo` does not exist.")
    if request.model == "chatty" or request.results or not request.tools:
        return "Sunny."
    return Call(request.tools[0], {"city": "Paris"})


async def test_a_sound_set_up_passes_and_nothing_is_changed(cli, model, db):
    with closing(sqlite3.connect(db)) as released:
        released.executescript(FORMAT_1.read_text())
        before = list(released.iterdump())
    model.script = behave
    cli.configure(f"[mcp_servers.odd]\ncommand = {json.dumps(sys.executable)}\nargs = [{json.dumps(str(SERVER))}]")
    done = await cli("doctor")

    assert done.code == 0, done.out
    assert "has the older format 1" in done.out
    assert "ok      MCP server odd: it offers" in done.out
    assert "ok      model scripted:m: it called a tool and took the result" in done.out
    assert model.requests[1].results == ["Sunny, 21 degrees."]
    with closing(sqlite3.connect(db)) as released:
        assert list(released.iterdump()) == before


async def test_it_says_why_an_mcp_tool_is_left_out(cli, model):
    model.script = behave
    cli.configure(as_toml(odd=odd_server("unusable")))
    out = (await cli("doctor")).out
    assert "warning MCP server odd: it offers 10 tools" in out
    assert "'bare' is left out: inputSchema" in out and "'button' is left out: it is only for the server's own" in out


async def test_every_problem_is_told_with_what_to_do(cli, model, db):
    db.write_text("This is not a database. " * 100)
    model.script = behave
    model.api_keys = ["right-key"]
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        cli.configure(f"""
            [agents.a]
            model = "scripted:typo"
            fallback_models = ["scripted:chatty", "down:m", "keys:m", "nobody:m"]
            mcp_servers = ["absent"]
            [mcp_servers.broken]
            command = "no-such-program"
            [providers.down]
            base_url = "http://127.0.0.1:{unused.getsockname()[1]}/v1"
            [providers.keys]
            base_url = "{model.base_url}"
            api_keys = ["right-key", "wrong-key"]
        """)
        done = await cli("doctor")
    model.rejections.remove("Incorrect API key provided: wrong-key.")

    assert done.code == 1
    for expected in (
        "problem agent a: there is no MCP server named 'absent'",
        "problem database: cannot open",
        "problem MCP server broken:",
        "problem model scripted:typo: HTTP 404: The model `typo` does not exist.\n        Check the model's name",
        "problem model scripted:chatty: it answered without calling the tool",
        "the address in providers.down.base_url",
        "problem model keys:m, key 2: HTTP 401",
        "problem model nobody:m: ",
        "Found 8 problems",
    ):
        assert expected in done.out
    assert "wrong-key" not in done.out + done.err


async def test_a_config_that_does_not_load_is_a_problem(cli):
    cli.configure("lisen = 1")
    done = await cli("doctor")
    assert done.code == 1
    assert "problem config: turnwire.toml: lisen: unknown key" in done.out


async def test_a_wrong_name_shows_on_a_server_that_answers_to_any():
    listing = refusal(200, json.dumps({"data": [{"id": "smollm2"}]}))
    async with serving(answer(), listing, answer()) as server:
        config = Config(providers={"p": {"base_url": f"{server.url}/v1"}})
        [finding] = await model_checks.check_models(config, ["p:smolm2"])
    assert finding.verdict == "problem"
    assert finding.advice == "Name one that it lists, as in p:smollm2."


async def test_it_says_what_serves_each_tenant_and_checks_its_rules_against_that(cli, serve, model):
    config = principal("ann", "shop") + principal("eve", "other") + principal("ops") + 'serves_tenants = ["shop"]\n'
    config += '[[tenants.shop.tool_rules]]\nmatch = "refnud"\ntier = "always_confirm"\n'
    await (await serve(config, token="ops")).client.host("bank", [Till("refund").tool]).start()
    model.script = behave
    cli.configure(config)
    done = await cli("doctor")

    assert "ok      tenant shop: it is served bank from ops" in done.out and "tenant other" not in done.out
    assert "'refnud'" in done.out and "'refund'" in done.out
