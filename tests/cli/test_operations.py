import json
from asyncio import gather

import pytest

from tests.support.stores import open_database
from turnwire import Tier, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply

pytestmark = pytest.mark.slow


async def test_sessions(cli, remote, model):
    client = await remote()
    model.script = lambda request: "Teapots pour."
    doomed = (await client.ask("Forget this")).session_id
    session = (await client.ask("About \x1b[31mkettles")).session_id
    listed, shown, found, compacted = await gather(
        cli("sessions", "--limit", "1"),
        cli("sessions", "show", session),
        cli("sessions", "search", "kettles", "--json"),
        cli("sessions", "compact", doomed),
    )
    assert session in listed.out and doomed not in listed.out and "--limit 0" in listed.err
    assert shown.out == "user\n  About \\x1b[31mkettles\nassistant (scripted:m)\n  Teapots pour.\n"
    assert "\x1b" not in listed.out
    assert json.loads(found.out)["sessionId"] == session
    assert (compacted.code, compacted.out) == (0, "there was nothing to shorten\n")
    forked, _ = await gather(cli("sessions", "fork", session), cli("sessions", "delete", doomed))
    assert {each.session_id async for each in client.list_sessions()} == {session, forked.out.strip()}


async def test_dead_letters_and_live_runs(cli, remote, model):
    client = await remote()
    gate = Gate()
    model.script = [Failure(400, "bad luck"), Failure(400), Reply("Slow", hold=gate), "Better."]
    failed = await cli("run", "Hi")
    assert (failed.code, failed.out) == (1, "") and "dead letter" in failed.err and "bad luck" in failed.err
    dead = failed.err.split()[-1]
    unwanted, live = (await client.ask("Hi")).run_id, (await client.start("Hi")).run_id
    await gate.reached()
    listed, aborted = await gather(cli("runs", "--state", "dead_letter"), cli("runs", "abort", live))
    assert [line.split()[0] for line in listed.out.splitlines()] == ["RUN", unwanted, dead]
    assert aborted.out == f"aborted {live}\n"

    await cli("runs", "dismiss", unwanted)
    del cli.env["TURNWIRE_SERVER"]
    retried = await cli("runs", "retry", dead, "--db", "turnwire.db")
    assert (retried.code, retried.out) == (0, "Better.\n")
    assert not [run async for run in client.list_runs(state="dead_letter")]


async def test_dead_letters_are_retried_in_bulk(cli, remote, model):
    client = await remote()
    model.script = [Failure(404), Failure(401), "Better."]
    missing, refused = [(await client.ask("Hi")).run_id for _ in range(2)]
    del cli.env["TURNWIRE_SERVER"]
    retried = await cli("runs", "retry-all", "--cause", "auth", "--cause", "quota", "--db", "turnwire.db")
    assert retried.code == 0
    assert retried.out.startswith(f"{refused} retrying as run_") and retried.out.endswith("Better.\n")
    assert [run.run_id async for run in client.list_runs(state="dead_letter")] == [missing]


async def test_approvals_the_kill_switch_and_the_audit_log(cli, remote, model):
    @tool(tier=Tier.ALWAYS_CONFIRM, preview=lambda cents: f"would pay {cents}")
    def pay(cents: int) -> str:
        return "paid"

    client = await remote()
    model.script = [Call("pay", {"cents": 5}), "Sorry."]
    waiting = await client.ask("Pay", tools=[pay], user_key="c-1", metadata={"shop": "north"})
    approval = waiting.pending_approvals[0].approval_id
    listed = await cli("approvals")
    assert approval in listed.out and "would pay 5" in listed.out
    assert """  user       c-1\n  metadata   {"shop": "north"}\n""" in listed.out
    await gather(cli("approvals", "deny", approval, "--reason", "not today"), cli("kill-switch", "engage", "p*"))
    await client.wait(waiting)
    assert "not today" in model.requests[-1].results[0]
    assert (await client.invoke("pay", {"cents": 1}, tools=[pay])).tool_result.status == pb.TOOL_STATUS_BLOCKED

    audit, timeline, mistaken = await gather(
        cli("audit"), cli("runs", "show", waiting.run_id), cli("kill-switch", "release")
    )
    story = ["user: Pay", "→ pay", "needs approval", "denied by local", "← pay (blocked)", "step 1 ended", "Sorry."]
    places = [timeline.out.index(each) for each in story]
    assert places == sorted(places)
    assert any("denied" in line and "not today" in line for line in audit.out.splitlines())
    assert mistaken.code == 2 and "engaged: p*" in mistaken.err
    await cli("kill-switch", "release", "P* ")
    assert not await client.list_kill_switches()
    known, unknown = await gather(cli("kill-switch", "engage", "Pay"), cli("kill-switch", "engage", "pya"))
    assert known.out == "engaged Pay, which blocks: pay\n"
    assert "blocks" not in unknown.out and "'pya' matches no tool" in unknown.err


async def test_a_command_with_no_server_never_guesses_the_tenant(cli, db):
    principal = '[principals.{0}]\ntenant = "{0}"\ntoken = "{0}-token"\nscopes = ["admin"]\n'
    cli.configure(principal.format("acme"))
    await (await open_database(db)).close()
    await cli("kill-switch", "engage", "refund")
    cli.configure(principal.format("acme") + principal.format("bolt"))
    unsure, acme, bolt = await gather(
        cli("kill-switch"), cli("kill-switch", "--tenant", "acme"), cli("kill-switch", "--tenant", "bolt")
    )
    assert (unsure.code, "acme, bolt" in unsure.err) == (2, True)
    assert ("refund" in acme.out, "refund" in bolt.out) == (True, False)
    (cli.folder / "nightly.toml").write_text('steps = [{ id = "a", fail = "no" }]')
    cli.configure('workflows = ["nightly.toml"]\n' + principal.format("acme"))
    assert "acme, default" in (await cli("kill-switch", "engage")).err


async def test_the_database_can_come_from_the_environment(cli):
    cli.env["ELSEWHERE"] = str(cli.folder / "elsewhere.db")
    server = await cli.start("serve", "--listen", "127.0.0.1:0", "--db", "env:ELSEWHERE")
    await cli.read_until(server.stdout, "listening on")
    assert (cli.folder / "elsewhere.db").exists()
    assert "UNSET is not set" in (await cli("serve", "--db", "env:UNSET")).err


async def test_session_keys_rewinds_and_activity(cli, remote, model):
    client = await remote()
    model.script = lambda request: "Hello."
    await cli("run", "Hi", "--session-key", "ticket/31")
    old = await client.get_session(session_key="ticket/31")
    question = await anext(client.list_messages(old.session_id))
    forked, activity, webhooks = await gather(
        cli("sessions", "fork", old.session_id, "--before", str(question.sequence), "--take-session-key"),
        cli("activity"),
        cli("webhooks", "--resume"),
    )
    cursor, *_, kind, how = activity.out.split()
    listed, later = await gather(cli("sessions", "--session-key", "ticket/31"), cli("activity", "--after", cursor))
    assert forked.out.strip() in listed.out and old.session_id not in listed.out
    assert (kind, how, later.code, later.out) == ("run_ended", "completed", 0, "")
    assert "no webhooks" in webhooks.err
