"""Sign-ins and an MCP server's questions, on the command line."""

import re
import shlex

import pytest

from tests.promises.credentials.crm import config, sign_in, token_for
from tests.support.web import ANY_PORT
from turnwire.testing import Call, Reply

pytestmark = pytest.mark.slow

AS_ANN = ("--agent", "help", "--user-key", "ann")
WITH_BOTH = '[agents.help]\nmcp_servers = ["crm", "shop"]\n'
WITH_SHOP = '[agents.help]\nmcp_servers = ["shop"]\n'


async def test_with_no_terminal_an_embedded_run_stays_for_a_sign_in_and_a_question_in_flight(cli, crm, shop, model):
    cli.configure(config(crm, WITH_BOTH) + shop.config("older"))
    model.script = [Call("sign_in_to_crm"), Call("whoami"), Call("order", {"item": "tea"}), "No tea."]
    process = await cli.start("run", "Tea", *AS_ANN)
    link = await cli.read_until(process.stderr, "/sign-in")
    assert "Signed in" in (await sign_in(link.removesuffix("\n"), "Ann")).text
    await cli.read_until(process.stderr, "now has the tools of crm")
    assert (await cli(*shlex.split(await cli.read_until(process.stderr, "--error"))[1:])).code == 0
    done = await cli.finish(process)
    assert (done.code, done.out) == (0, "No tea.\n")
    assert [each.last_text for each in model.requests[2:]] == ["Ann", "decline"]


async def test_a_chat_declines_a_sign_in_renews_its_link_and_fills_in_a_form(cli, remote, crm, shop, model):
    await remote(config(crm, WITH_BOTH) + shop.config("newest"), http=ANY_PORT)
    model.script = [Call("sign_in_to_crm"), Call("sign_in_to_crm"), Call("order", {"item": "tea"}), "Ordered."]
    terminal = await cli.on_terminal("chat", *AS_ANN)
    for shown, typed in [(">", "Tea"), ("n to decline", "n"), ("was declined", None), ("\nhttp://", None)]:
        await terminal.expect(shown)
        if typed:
            terminal.type(f"{typed}\r")
    await terminal.expect("n to decline")
    terminal.type("\r")
    await terminal.expect("http://")
    await terminal.expect("n to decline")
    await sign_in(re.findall(r"http://\S+", terminal.text)[2], "Ann")
    await terminal.expect("boxes (integer)>")
    terminal.type("many\r\r")
    await terminal.expect("does not fit the form")
    terminal.type("3\rfast\r")
    await terminal.expect("completed")
    assert shop.orders == [("tea", {"boxes": 3, "speed": "fast"})]
    assert "chose not to sign in" in model.requests[1].last_text


async def test_a_run_asks_each_question_in_flight_and_again_if_it_is_refused(cli, shop, model):
    rule = '[[tool_rules]]\nmatch = "order"\ntier = "read_only"\n'
    cli.configure(WITH_SHOP + rule + shop.config("older", send_identity=True))
    page = "https://pay.example.com/" + "x" * 300
    model.script = [
        Reply(calls=[Call("order", {"item": item, "form": "consent"}) for item in ("tea", "jam")]),
        Call("order", {"item": "\x1b[2Jtea"}),
        Call("order", {"item": page, "form": "page"}),
        "Done.",
    ]
    terminal = await cli.on_terminal("run", "Tea", *AS_ANN)
    for _ in range(2):
        await terminal.expect("asks for an answer")
    for shown, typed in [
        ("sure (y/n)> ", "n"),
        ("sure (y/n)> ", "/decline"),
        ("boxes (integer)> ", "many"),
        ('speed (slow/fast, default "slow")> ', ""),
        ("boxes (integer)> ", "2"),
        ('"slow")> ', ""),
        ("Done? [y/n] ", "y"),
    ]:
        await terminal.expect(shown)
        terminal.type(f"{typed}\n")
    assert await terminal.exit_code() == 0
    assert [values for _, values in shop.orders] == [{"sure": False}, {"boxes": 2, "speed": "slow"}, None]
    assert f"\n{page}\n" in terminal.text and "does not fit" in terminal.text and b"\x1b[2J" not in terminal.raw


async def test_with_no_terminal_a_form_is_answered_by_a_command(cli, remote, shop, model):
    client = await remote(WITH_SHOP + shop.config("older"))
    model.script = [Call("order", {"item": "tea"}), "Ordered."]
    done = await cli("run", "Tea", "--json", *AS_ANN)
    [call] = [each async for each in client.list_calls()]
    assert done.code == 3 and "About tea?" in done.err and f"calls resolve {call.call_id} --error" in done.err
    assert "boxes (integer)" in (await cli("calls")).out
    assert (await cli("calls", "resolve", call.call_id, '{"boxes": 1}')).code == 0
    assert (await (await client.attach(call.run_id)).result()).text == "Ordered."
    assert "question is not replayed" in (await cli("sessions", "export", call.session_id)).err


async def test_a_token_is_set_from_stdin_or_a_hidden_prompt_and_deleted(cli, remote, crm):
    client, token = await remote(config(crm), http=ANY_PORT), token_for(crm, "Ann")
    waiting = await client.invoke("whoami", {}, mcp_servers=["crm"], user_key="ann")
    assert (await cli("users", "set-credential", "ann", "crm", stdin=f"{token}\n".encode())).code == 0
    assert (await client.wait(waiting)).text == "Ann"
    assert (await cli("users", "delete-credential", "ann", "crm")).code == 0
    assert (waiting := await client.invoke("whoami", {}, mcp_servers=["crm"], user_key="ann")).pending_calls
    terminal = await cli.on_terminal("users", "set-credential", "ann", "crm")
    await terminal.expect("Token: ")
    terminal.type(f"{token}\n")
    assert (await terminal.exit_code(), token in terminal.text, (await client.wait(waiting)).text) == (0, False, "Ann")
