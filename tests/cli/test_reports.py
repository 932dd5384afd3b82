import json
from asyncio import gather

import pytest

from tests.support.stores import open_database
from turnwire.testing import Call, Failure, Reply, Usage

CONFIG = '[models."scripted:m"]\ninput_price = 0.1\noutput_price = 0.2\n[agents.help]\ntoolsets = ["shop"]\n'


@pytest.mark.slow
async def test_usage_runs_requests_and_health(cli, remote, model):
    client = await remote(CONFIG)
    model.script = lambda request: Reply("Hello.", usage=Usage(1, 1))
    first = await client.ask("\x1b[31mhi", user_key="ann", metadata={"a": "b=c"}, instructions="Be brief.")
    await client.ask("hi")
    usage, found, request, health, bad, said = await gather(
        cli("usage", "--by", "user", "--json", "--first-day", "2020-01-01"),
        cli("runs", "--metadata", "a=b=c", "--since", "2020-01-01T10:30", "--stop-reason", "completed", "--json"),
        cli("runs", "show", first.run_id, "--request", "1"),
        cli("health"),
        cli("runs", "--metadata", "a"),
        cli("sessions", "search", "31mhi", "--all-users"),
    )
    rows = [json.loads(line) for line in usage.out.splitlines()]
    assert [(row.get("key"), row["costUsd"]) for row in rows] == [(None, "0.0000003"), ("ann", "0.0000003")]
    assert json.loads(found.out)["runId"] == first.run_id
    assert "matches the digest" in request.out
    assert request.out.endswith("[system]\n  Be brief.\n\n[user]\n  \\x1b[31mhi\n")
    assert (health.code, health.out) == (1, "no host serves the toolset shop\n")
    assert (bad.code, "KEY=VALUE" in bad.err) == (2, True)
    assert first.session_id in said.out


@pytest.mark.slow
async def test_a_run_is_rated_and_found_by_its_rating(cli, remote, model):
    client, model.script = await remote("[agents.help]"), ["Hello.", "Hello."]
    run_id, other_id = [(await client.ask("hi", agent="help")).run_id for _ in range(2)]
    assert (await cli("runs", "rate", run_id, "-0.5", "--comment", "\x1b[31mrude")).code == 0
    found, shown, usage, activity, bad = await gather(
        cli("runs", "list", "--rated", "down"),
        cli("runs", "show", run_id),
        cli("usage", "--by", "agent_version"),
        cli("activity"),
        cli("runs", "rate", run_id, "nan"),
    )
    assert (run_id in found.out, "rated -0.5" in found.out, other_id in found.out) == (True, True, False)
    for out in (shown.out, activity.out):
        assert "-0.5 by " in out and "\\x1b[31mrude" in out
    name, *_, ratings, mean = usage.out.splitlines()[1].split()
    assert (name in shown.out, ratings, mean) == (True, "1", "-0.50")
    assert bad.code and "from -1 to 1" in bad.err


async def test_a_runs_heading_has_its_versions_and_its_start_time(cli, remote, model):
    client, model.script = await remote(), [Call("hand_off", {"agent": "billing", "note": "Yours."}), "Done."]
    await client.put_agent("billing")
    await client.put_agent("desk", handoffs=["billing"])
    runs = [await client.ask("hi", agent="desk"), await client.start("hi", agent="desk", start_after=3600)]
    handed, later, listed = await gather(
        *(cli("runs", "show", each.run_id) for each in runs), cli("runs", "--state", "scheduled")
    )
    assert "agent desk@1" in handed.out and "handed to billing@1" in handed.out and "\ndue " not in handed.out
    assert "\ndue " in later.out and runs[1].run_id in listed.out


async def test_health_names_the_hold_and_each_kill_switch(cli, remote, db):
    client = await remote()
    assert (await cli("health")).code == 0
    await client.set_kill_switch("pay", reason="fraud")
    await cli("hold", "engage", "--db", str(db))
    health = await cli("health")
    held, switched_off = health.out.splitlines()
    assert (health.code, held.startswith("runs are held, because ")) == (1, True)
    assert switched_off == "a kill switch blocks calls of pay: fraud"


@pytest.mark.slow
async def test_a_command_with_no_server_names_the_database(cli, db):
    await (await open_database(db)).close()
    for command in (("kill-switch", "engage"), ("users", "erase", "ann"), ("hold",)):
        done = await cli(*command)
        assert (done.code, done.err) == (0, "Using turnwire.db.\n")


async def test_a_timeline_has_the_asides_of_its_wait(cli, remote, model):
    client = await remote(CONFIG)
    model.script = [Call("ask_user", {"question": "Which?"}), "Not yet."]
    waiting = await client.ask("Go.", builtin_tools=["ask_user"])
    await client.ask("Any news?", session_id=waiting.session_id, on_busy="aside")
    shown = await cli("runs", "show", waiting.run_id)
    assert "user (aside): Any news?" in shown.out
    assert "assistant (aside): Not yet." in shown.out


async def test_an_unknown_cost_a_failing_model_a_call_and_a_pending_turn_are_named(cli, remote, model):
    client = await remote('[agents.help]\nbuiltin_tools = ["calculator", "ask_user"]')
    model.script = [
        Failure(503),
        Reply(calls=[Call("calculator", {"expression": "7001 + 1"})], usage=Usage(9000, 1, cache_read_tokens=7654)),
        Call("ask_user", {"question": "Which?"}),
        "Hello.",
    ]
    waiting = await client.ask("Go.", agent="help", model="scripted:down", fallback_models=["scripted:m"])
    ended = await client.ask("Hi.")
    usage, health, hits, shown, listed = await gather(
        cli("usage", "--by", "model"),
        cli("health"),
        cli("sessions", "search", "7001"),
        cli("sessions", "show", waiting.session_id),
        cli("runs", "--ended-since", "2020-01-01"),
    )
    assert "7,654" in usage.out and [line.split()[-1] for line in usage.out.splitlines()] == ["USD", *["unknown"] * 3]
    assert health.code == 1 and health.out.startswith("scripted:down failed at ")
    assert 'calculator: {"expression": "7001 + 1"}' in hits.out
    first, *_, last = shown.out.splitlines()
    assert first.startswith("agent help@") and last == f"pending: {waiting.run_id} is awaiting result"
    assert [line.split()[0] for line in listed.out.splitlines()] == ["RUN", ended.run_id]
