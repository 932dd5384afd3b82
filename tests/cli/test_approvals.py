"""What the command line tells an approver, and when it asks them again."""

import json
import re

import pytest

from tests.support.gating import principal
from tests.support.mail import EVIL, READ, RULE, SEND, PreviewedMail
from turnwire import v1 as pb

pytestmark = pytest.mark.slow

AGENT = '[agents.help]\ntoolsets = ["mail"]\n'


async def say(client, text):
    [approval] = [each async for each in client.list_approvals()]
    await client.send(pb.Command(run_id=approval.run_id, follow_up=pb.Input(content=[pb.Block(text=text)])))


async def test_an_approval_is_listed_with_its_grounds(cli, remote, model):
    rule = RULE + 'approvers = ["boss", "shop"]\ndistinct_approver = true\n'
    client = await remote(principal("shop") + principal("boss") + rule, token="shop")
    cli.env["TURNWIRE_TOKEN"], model.script = "boss", [READ, SEND]
    waiting = await client.ask("See to my mail.", tools=PreviewedMail().tools)
    await say(client, "Stop,\ncancel that")
    listed = (await cli("approvals")).out
    assert " the rule 'known': Write only to whom the user names.\n" in listed and listed.count("Write only") == 1
    assert f"\n  origin     to[0]  {EVIL}  first in read_inbox at step 1; the user never typed it\n" in listed
    assert "\n  decider    boss\n" in listed
    assert listed.endswith("\n! The user has since said:\n  >          Stop,\n             cancel that\n")
    assert json.loads((await cli("approvals", "--json")).out)["saidSince"] == ["Stop,\ncancel that"]
    assert "; it breaks known" in (await cli("runs", "show", waiting.run_id)).out


async def test_the_audit_log_names_the_rule_that_flagged_a_call(cli, remote, model):
    client, model.script = await remote(RULE.replace('"ask"', '"log"')), [SEND, "Sent."]
    waiting = await client.ask("See to my mail.", tools=PreviewedMail().tools)
    await client.approve(waiting.pending_approvals[0].approval_id)
    await client.wait(waiting)
    assert re.search(r" flagged +gate:rule +send .* the rule 'known'", (await cli("audit")).out)


@pytest.mark.parametrize("command", ["run", "chat"])
async def test_a_yes_is_asked_again_after_new_words_and_after_a_new_preview(cli, remote, model, command):
    client, mail = await remote(AGENT), PreviewedMail()
    await client.host("mail", mail.tools).start()
    model.script = [SEND, "Sent.", "Too late."]
    terminal = await cli.on_terminal(command, *["PreviewedMail."] * (command == "run"), "--agent", "help")
    if command == "chat":
        await terminal.expect(">")
        terminal.type("PreviewedMail.\r")
    await terminal.expect("[y/n]")
    await say(client, "Stop that")
    terminal.type("y\r")
    await terminal.expect("! The user has since said:\n  >          Stop that")
    await terminal.expect("The user has said more. Allow send")
    assert "approved" not in terminal.text

    mail.preview = "To Eve."
    terminal.type("y\r")
    await terminal.expect("send needs approval again, since its preview has changed")
    await terminal.expect("  was        To Ann.\n  now        To Eve.\n")
    await terminal.expect("Its preview has changed. ")
    assert mail.sent == []
    terminal.type("y\r")
    await terminal.expect("completed")
    assert mail.sent == [EVIL]


async def test_approving_by_id_on_a_terminal_first_shows_what_the_user_has_said(cli, remote, model):
    client, mail, model.script = await remote(), PreviewedMail(), [SEND, "Sent.", "Fine.", "Fine."]
    waiting = await client.ask("PreviewedMail.", tools=mail.tools)
    await say(client, "Stop that")
    command = ("approvals", "approve", waiting.pending_approvals[0].approval_id)
    terminal = await cli.on_terminal(*command)
    await terminal.expect("[y/n]")
    await say(client, "Really")
    terminal.type("y\r")
    await terminal.expect("Stop that\n  >          Really\n")
    await terminal.expect("[y/n]")
    terminal.type("n\r")
    assert (await terminal.exit_code(), mail.sent) == (1, [])

    terminal = await cli.on_terminal(*command)
    await terminal.expect("[y/n]")
    terminal.type("y\r")
    assert await terminal.exit_code() == 0
    await client.wait(waiting)
    assert mail.sent == [EVIL]
