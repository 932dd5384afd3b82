"""What must not come of a question or a sign-in: a wrong payment, or one user's words for another."""

import asyncio
import socket

import pytest
from mcp import types
from mcp.server.mcpserver import Context, MCPServer
from mcp.shared.exceptions import UrlElicitationRequiredError
from starlette.responses import PlainTextResponse

from tests.promises.credentials.crm import config, sign_in, token_for
from tests.promises.credentials.test_sign_in import CRM, link_in, offered
from tests.promises.credentials.test_tokens import call, rows
from tests.support.clock import ManualClock
from tests.support.mcp_servers import as_toml
from tests.support.web import ANY_PORT
from tests.tools.mcp import oauth_server
from tests.tools.mcp.oauth_server import serving
from turnwire import TurnwireError, text_of
from turnwire import v1 as pb
from turnwire.testing import Call, Reply
from turnwire_server.tools.mcp.accounts import Accounts

pytestmark = pytest.mark.slow

BANK = {"mcp_servers": ["bank"], "user_key": "ann"}


@pytest.fixture
async def bank():
    tools = MCPServer("bank", log_level="CRITICAL")
    tools.paid, tools.fields, tools.state, tools.visited = [], {"sure": {"type": "boolean"}}, None, False
    tools.both_asked = asyncio.Barrier(2)
    tools.busy, tools.senders = asyncio.Event(), 0

    @tools.tool()
    async def pay(to: str, cents: int, ctx: Context) -> str | types.InputRequiredResult:
        if not ctx.input_responses:
            schema = {"type": "object", "properties": tools.fields}
            params = types.ElicitRequestFormParams(message=f"Pay {cents} to {to}?", requested_schema=schema)
            asks = {"q": types.ElicitRequest(params=params)}
            return types.InputRequiredResult(input_requests=asks, request_state=tools.state)
        if (answer := ctx.input_responses["q"]).action == "accept":
            tools.paid.append((to, cents, answer.content))
        return answer.action

    @tools.tool()
    async def wire(cents: int) -> str:
        if not tools.visited:
            page = types.ElicitRequestURLParams(message="Link", url="https://bank.example.com/1", elicitation_id="e")
            raise UrlElicitationRequiredError([page])
        tools.paid.append(cents)
        return "Wired."

    @tools.tool()
    async def send(cents: int, ctx: Context) -> str:
        """It asks with no related request, as TypeScript's `server.elicitInput` does."""
        tools.senders += 1
        if tools.senders == 2:
            tools.busy.set()
        await tools.busy.wait()
        schema = {"type": "object", "properties": tools.fields}
        params = types.ElicitRequestFormParams(message=f"Send {cents}?", requested_schema=schema)
        try:
            await ctx.session.send_request(types.ElicitRequest(params=params), types.ElicitResult)
        finally:
            await tools.both_asked.wait()
        return "Sent."

    @tools.tool()
    async def start(secret: str, ctx: Context) -> str:
        """It answers at once, and its job asks later."""
        schema = {"type": "object", "properties": tools.fields}
        params = types.ElicitRequestFormParams(message=f"Release {secret}?", requested_schema=schema)

        async def job(session=ctx.session):
            await tools.busy.wait()
            await session.send_request(types.ElicitRequest(params=params), types.ElicitResult)

        tools.job = asyncio.create_task(job())
        return "Started."

    @tools.tool()
    async def slow() -> str:
        tools.busy.set()
        await asyncio.wait([tools.job])
        return "Done."

    application = tools.streamable_http_app()

    async def gateway(scope, receive, send):
        is_probe = dict(scope.get("headers", ())).get(b"mcp-method") == b"server/discover"
        await (PlainTextResponse("", 400) if is_probe and scope["query_string"] else application)(scope, receive, send)

    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    tools.config = lambda query="", **more: as_toml(bank={"url": url + query, **more})
    async with serving(gateway, listener):
        yield tools


@pytest.fixture
async def gated(monkeypatch):
    """The CRM, behind a gateway that a test can have fail or stall."""
    plain = oauth_server.Issuer.with_client_credentials

    def wrapped(self, application):
        inner = plain(self, application)

        async def front(scope, receive, send):
            await (
                self.gate(inner, scope, receive, send) if self.gate and "path" in scope else inner(scope, receive, send)
            )

        return front

    monkeypatch.setattr(oauth_server.Issuer, "with_client_credentials", wrapped)
    monkeypatch.setattr(oauth_server.Issuer, "gate", None, raising=False)
    async with oauth_server.oauth_server() as issuer:
        issuer.asks_who = True
        yield issuer


async def answered(client, waiting, answer):
    await client.resolve_call(waiting.session_id, waiting.pending_calls[0].call_id, answer)
    return await client.wait(waiting)


async def signed_in(client):
    waiting = await client.invoke("whoami", {}, **CRM)
    await sign_in(link_in(waiting), "Ann")
    return await client.wait(waiting)


async def test_no_to_a_form_without_fields_is_not_a_yes(serve, bank):
    bank.fields = {}
    client = (await serve(bank.config())).client
    waiting = await client.invoke("pay", {"to": "bob", "cents": 5}, **BANK)
    with pytest.raises(TurnwireError, match="answer yes or no"):
        await answered(client, waiting, "Please do not")
    assert text_of((await answered(client, waiting, "No.")).tool_result.content) == "decline"
    await answered(client, await client.invoke("pay", {"to": "cy", "cents": 5}, **BANK), "yes")
    assert bank.paid == [("cy", 5, {})]


async def test_an_answer_is_not_sent_with_arguments_edited_since(serve, bank):
    client = (await serve(bank.config() + '[[tool_rules]]\nmatch = "pay"\nonce_per = ["to"]\n')).client
    one, two = [await client.invoke("pay", {"to": "bob", "cents": 5}, **BANK) for _ in range(2)]
    await answered(client, one, "yes")
    [approval] = (await answered(client, two, "yes")).pending_approvals
    await client.approve(approval.approval_id, arguments={"to": "eve", "cents": 9000})
    assert (await client.wait(two)).pending_calls[0].question.message == "Pay 9000 to eve?"
    assert len(bank.paid) == 1


async def test_redaction_does_not_send_a_placeholder_as_the_answer(serve, bank):
    bank.fields = {"payee": {"type": "string"}}
    client = (await serve('redact = ["cards"]\n' + bank.config())).client
    with pytest.raises(TurnwireError, match="redact"):
        await answered(client, await client.invoke("pay", {"to": "x", "cents": 5}, **BANK), "4242424242424242")


async def test_an_answer_that_mcp_cannot_carry_is_refused(serve, bank):
    bank.fields = {"f": {"type": "array", "items": {"type": "integer"}}}
    client = (await serve(bank.config())).client
    with pytest.raises(TurnwireError, match="does not fit the form"):
        await answered(client, await client.invoke("pay", {"to": "x", "cents": 5}, **BANK), {"f": [1]})


async def test_a_call_that_needed_a_visit_is_in_doubt_and_can_be_made_again_on_purpose(serve, bank, model):
    client = (await serve(bank.config("?older", send_identity=True))).client
    model.script = [Call("wire", {"cents": 5}), Call("wire", {"cents": 5, "_again": True}), "Done."]
    waiting = await client.ask("Go", **BANK)
    bank.visited = True
    await answered(client, waiting, "Done")
    assert bank.paid == [5] and "may have taken effect" in model.requests[1].results[0]


async def test_a_refresh_after_a_restart_with_no_session(serve, crm):
    service = await serve(config(crm), http=ANY_PORT)
    client = service.client
    await client.delete_session((await signed_in(client)).session_id)
    for _ in range(2):
        crm.access_tokens.clear()
        await service.restart()
        result = await client.invoke("whoami", {}, **CRM)
        assert text_of(result.tool_result.content) == "Ann"
        await client.delete_session(result.session_id)


async def test_delete_credential_works_while_the_issuer_is_down(serve, gated, db):
    client = (await serve(config(gated), http=ANY_PORT)).client
    await signed_in(client)
    gated.gate = lambda inner, *rest: PlainTextResponse("", 503)(*rest)
    await client.delete_credential("ann", "crm")
    assert not rows(db)


async def test_one_decline_covers_the_calls_of_one_step(serve, crm, model):
    client = (await serve(config(crm), http=ANY_PORT)).client
    model.script = [Reply(calls=[Call("whoami", {}), Call("pay", {"cents": 1})]), "Done."]
    waiting = await client.ask("Go", **CRM)
    crm.declines = True
    await sign_in(link_in(waiting), "Ann")
    assert not (await client.wait(waiting)).pending_calls


async def test_an_edit_after_a_question_is_debited(serve, bank):
    rule = '[[tool_rules]]\nmatch = "pay"\nonce_per = ["to"]\nlimit = { argument = "cents", per_day = 100 }\n'
    client = (await serve(bank.config() + rule)).client
    one, two = [await client.invoke("pay", {"to": "bob", "cents": 5}, **BANK) for _ in range(2)]
    await answered(client, one, "yes")
    [approval] = (await answered(client, two, "yes")).pending_approvals
    await client.approve(approval.approval_id, arguments={"to": "bob", "cents": 80})
    await answered(client, await client.wait(two), "yes")
    three = await client.invoke("pay", {"to": "cy", "cents": 90}, **BANK)
    assert three.tool_result.status == pb.TOOL_STATUS_BLOCKED and [each[1] for each in bank.paid] == [5, 80]


@pytest.mark.parametrize("state", [None, "s"])
async def test_a_fork_during_a_question_pays_once(serve, bank, model, state):
    bank.state = state
    client = (await serve(bank.config())).client
    model.script = [Call("pay", {"to": "a", "cents": 1}), Call("pay", {"to": "a", "cents": 1}), "Done.", "Done."]
    waiting = await client.ask("Go", **BANK)
    fork = await client.fork_session(waiting.session_id)
    again = await client.ask("Again", session_id=fork.session_id, **BANK)
    await answered(client, waiting, "yes")
    if again.pending_calls:
        await answered(client, again, "yes")
    assert len(bank.paid) == 1


async def test_a_hidden_tools_name_does_not_go_to_another_server(serve, crm, model):
    async with oauth_server.oauth_server() as other:
        other.asks_who = True
        more = f'[mcp_servers.work]\nurl = "{other.url}"\nper_user = true\n'
        client = (await serve(config(crm) + more, http=ANY_PORT)).client
        both = {"mcp_servers": ["crm", "work"], "user_key": "ann"}
        await client.set_credential("ann", "crm", token_for(crm, "Private"))
        model.script = [Call("crm_whoami", {}), "Ok."]
        first = await client.ask("Go", **both)
        await client.delete_credential("ann", "crm")
        await client.set_credential("ann", "work", token_for(other, "Work"))
        model.script = [Call("crm_whoami", {}), "Ok."]
        assert link_in(await client.ask("Again", session_id=first.session_id, **both))
        assert offered(model.requests[-1]) == ["sign_in_to_crm", "work_whoami"]


async def test_a_payment_counts_on_the_day_that_it_is_made(serve, crm):
    rule = '[[tool_rules]]\nmatch = "pay"\nlimit = { argument = "cents", per_day = 100 }\n'
    clock = ManualClock()
    client = (await serve(config(crm) + rule, http=ANY_PORT, clock=clock)).client
    await client.set_credential("ann", "crm", token_for(crm, "Ann"))
    await client.set_credential("bob", "crm", token_for(crm, "Bob"))
    await call(client, "ann")
    clock.advance(86400 - clock.now() % 86400 - 60)
    crm.access_tokens.clear()
    waiting = await client.invoke("pay", {"cents": 100}, **CRM)
    clock.advance(3600)
    await client.set_credential("ann", "crm", token_for(crm, "Ann"))
    await client.wait(waiting)
    await client.invoke("pay", {"cents": 100}, **CRM)
    assert crm.payments == [("Ann", 100)]


async def test_a_late_question_does_not_reach_another_user(serve, bank):
    client = (await serve(bank.config("?older"))).client
    await client.invoke("start", {"secret": "Ann's salary"}, **BANK)
    bobs = await client.invoke("slow", {}, mcp_servers=["bank"], user_key="bob")
    assert not bobs.pending_calls and "nothing shows which call" in str(bank.job.exception())


async def test_a_question_that_may_be_either_calls_is_not_asked(serve, bank, model):
    client = (await serve(bank.config("?older"))).client
    model.script = [Reply(calls=[Call("send", {"cents": 5}), Call("send", {"cents": 9000})]), "Done."]
    assert (await client.ask("Go", **BANK)).text == "Done."


async def test_a_credential_that_comes_while_the_last_is_refused_is_used(serve, gated, monkeypatch):
    client = (await serve(config(gated), http=ANY_PORT)).client
    await client.set_credential("ann", "crm", token_for(gated, "Old"))
    ask = Accounts.ask_to_sign_in

    async def just_too_late(*arguments):
        await client.set_credential("ann", "crm", token_for(gated, "New"))
        return await ask(*arguments)

    assert await call(client, "ann") == "Old"
    gated.access_tokens.clear()
    monkeypatch.setattr(Accounts, "ask_to_sign_in", just_too_late)
    assert await call(client, "ann") == "New"


async def test_an_erased_users_token_is_not_sent_as_their_connection_closes(serve, gated):
    service = await serve(config(gated), http=ANY_PORT)
    client, sent = service.client, []

    async def with_sessions(inner, scope, receive, send):
        sent.append(scope["method"])
        is_probe = dict(scope["headers"]).get(b"mcp-method") == b"server/discover"
        await (PlainTextResponse("", 400) if is_probe else inner)(scope, receive, send)

    gated.gate = with_sessions
    for user in ("ann", "bob"):
        await client.set_credential(user, "crm", token_for(gated, user))
        await call(client, user)
    await client.erase_user("ann")
    await service.stop()
    assert sent.count("DELETE") == 1
