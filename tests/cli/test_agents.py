"""Stored agents and later starts, from the command line."""

import json
import re
import tomllib

import pytest

from turnwire import v1 as pb
from turnwire.testing import Call
from turnwire_server.cli.agent_file import agent_toml, read_agent
from turnwire_server.util.errors import ConfigError

BASE = '[agents.base]\nbuiltin_tools = ["calculator"]\ninterrupt_mode = "wait"\n'
WHOLE = r"""
extends = "base"
end_users = false
description = "Caf\u00e9 \u202e \u0085 \u001b[31m"
instructions = "Say \"\"\"no\"\"\".\nC:\\orders\n"
builtin_tools = []
allowed_tools = []
handoffs = []
tool_search = false
pinned_tools = []
risk_ceiling = "undeclared"
interrupt_mode = "immediate"
temperature = 0.0
trace_intent = false
output_schema = '{"type": "object", "default": null}'
budget = { max_tokens = 9007199254740993 }
deferred_tools = [{ name = "locate", tier = "read_only", input_schema = { type = "object" } }]
"""


def read(tmp_path, text):
    (tmp_path / "agent.toml").write_text(text, encoding="utf-8")
    return read_agent(tmp_path / "agent.toml")


@pytest.mark.slow
async def test_a_draft_is_tried_published_rolled_back_and_archived(cli, remote, model, tmp_path):
    client = await remote()
    await client.put_agent("billing", instructions="billing")
    await client.put_agent("support", instructions="first", description="Answers.\nMore.")
    model.script = lambda request: (
        Call("hand_off", {"agent": "billing", "note": "Order 7"}) if request.tools else request.system.split()[0]
    )
    (tmp_path / "support.toml").write_text('handoffs = ["billing"]\n')
    put = ("agents", "put", "support", "support.toml", "--draft", "--expected-version", "1")
    assert (await cli(*put)).out == "stored the draft support@2\n"
    stale = await cli(*put)
    assert (stale.code, "the newest version of 'support' is 2" in stale.err) == (1, True)
    assert (await cli("chat", "--agent", "support", stdin=b"Hi\n")).out == "first\n"
    tried = await cli("run", "Hi", "--agent", "support@2")
    assert (tried.out, "handed off to billing@1: Order 7\n" in tried.err) == ("billing\n", True)
    exported = await cli("sessions", "export", re.search(r"ses_\w+", tried.err)[0])
    assert "a hand-off is not replayed" in exported.err

    assert (await cli("agents", "publish", "support", "2")).out == "published support@2\n"
    rows = [row.split("  ") for row in (await cli("agents", "versions", "support")).out.splitlines()[1:]]
    assert [(row[0], row[-1].strip()) for row in rows] == [("2", "published"), ("1", "published before")]
    assert (await cli("agents", "archive", "billing")).out == "archived billing\n"
    assert (await cli("agents")).out.splitlines()[1].split() == ["support", "2", "store", "scripted:m"]


@pytest.mark.slow
async def test_put_takes_back_what_show_prints(cli, tmp_path):
    cli.configure(BASE)
    given = read(tmp_path, WHOLE)
    assert (await cli("agents", "put", "support", "agent.toml")).out == "published support@1\n"
    cli.env["PYTHONIOENCODING"] = "ascii"
    assert read(tmp_path, (await cli("agents", "show", "support@1")).out) == given
    (tmp_path / "agent.toml").write_text('extends = "base"\nmax_steps = 91\n')
    refused = await cli("agents", "put", "support", "agent.toml")
    assert (refused.code, "agent.toml: max_steps: an override can only narrow" in refused.err) == (1, True)


def test_a_file_sets_only_what_it_says(tmp_path):
    assert read(tmp_path, 'extends = "base"') == pb.PutAgentRequest(extends="base", agent=pb.Agent())
    assert read(tmp_path, "toolsets = []\nallowed_tools = []").agent == pb.Agent(allowed_tools=[""])
    assert read(tmp_path, "budget.max_cost_usd = 0.10").agent.budget == pb.Budget(max_cost_usd="0.1")
    agent = read(tmp_path, WHOLE).agent
    assert (agent.builtin_tools, agent.handoffs, agent.sub_agents) == ([""], [""], [])
    assert json.loads(agent.output_schema_json) == {"type": "object", "default": None}


def test_what_a_program_stored_is_shown_whole(tmp_path):
    tool = pb.ToolDefinition(name="pay", once_per=["order"], truncatable_arguments={"a": "b"})
    shown = agent_toml(pb.AgentVersion(agent=pb.Agent(instructions="a\r\nb\n", deferred_tools=[tool]), end_users=True))
    assert tomllib.loads(shown)["instructions"] == "a\r\nb\n"
    with pytest.raises(ConfigError, match=r"deferred_tools\.0\.once_per: unknown key"):
        read(tmp_path, shown)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "has no settings"),
        ('workspace = "/"', "workspace: only the server's config may say this"),
        ("caller_tools = true", "caller_tools: only the server's config may say this"),
        ('[agents.support]\nmodel = "a:b"', "leave out the heading"),
        ('instruction = "Hi"', "instruction: unknown key"),
        ('handoffs = "billing"', "handoffs: Input should be a valid list"),
        ('output_schema = "{"', "output_schema: Input should be a valid dictionary"),
        ("deferred_tools = [1]", "deferred_tools.0: Input should be"),
        ("budget.max_tokens = 9223372036854775808", "out of range"),
    ],
)
def test_a_mistake_in_a_file_is_named(tmp_path, text, problem):
    with pytest.raises(ConfigError, match=f"agent.toml: .*{problem}"):
        read(tmp_path, text)


@pytest.mark.slow
async def test_a_later_start_is_stored_for_a_server_to_begin(cli, remote):
    stored = await cli("run", "Hi", "--start-after", "3d")
    client = await remote()
    [run] = [each async for each in client.list_runs(state="scheduled")]
    assert (stored.out, "only while `turnwire serve`" in stored.err) == (f"{run.run_id}\n", True)
    assert run.start_time.seconds - run.create_time.seconds == pytest.approx(3 * 86400, abs=1)
    assert "scheduled for 20" in (await cli("runs", "show", run.run_id)).out
    time = run.start_time.ToDatetime().replace(microsecond=0)
    served = await cli("run", "Hi", "--start-at", f"{time.isoformat()}+01:00", "--json")
    earlier = await client.get_run(json.loads(served.out)["runId"])
    assert (earlier.start_time.seconds, "turnwire serve" in served.err) == (run.start_time.seconds - 3600, False)

    for delay, problem in {"3": "write --start-after as a number and a unit", "53w": "--start-after: it must"}.items():
        refused = await cli("run", "Hi", "--start-after", delay)
        assert (refused.code, problem in refused.err) == (2, True)
