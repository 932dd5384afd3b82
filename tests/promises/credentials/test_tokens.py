"""Tokens that an application sets for its users."""

import asyncio
import socket
import sqlite3
from contextlib import closing

import pytest
from mcp.server.mcpserver import Context, MCPServer
from starlette.responses import PlainTextResponse

from tests.promises.credentials.crm import KEY, config, token_for
from tests.support.events import replay
from tests.support.web import JWT, signed
from tests.tools.mcp.oauth_server import serving
from tests.tools.mcp.test_oauth import browse
from turnwire import Client, TurnwireError, text_of
from turnwire import v1 as pb
from turnwire.testing import Call
from turnwire_server.app import Server
from turnwire_server.cli.doctor.setup_checks import check_services
from turnwire_server.config import load_config
from turnwire_server.store.address import DatabaseAddress
from turnwire_server.tools.mcp import pool
from turnwire_server.tools.mcp.oauth import Login
from turnwire_server.util.errors import ConfigError

NEW_KEY = "fedcba9876543210" * 4
TENANTS = "".join(
    f'[principals.{name}]\ntenant = "{name}"\ntoken = "{name * 8}"\nscopes = ["run", "read", "admin"]\n'
    for name in ("acme", "globex")
)


async def call(client, user, name="whoami", arguments=None):
    result = await client.invoke(name, arguments or {}, mcp_servers=["crm"], user_key=user)
    return text_of(result.tool_result.content)


def rows(db):
    with closing(sqlite3.connect(db)) as connection:
        return connection.execute("SELECT user_key, sealed FROM credentials ORDER BY user_key").fetchall()


@pytest.fixture
async def plain():
    """A server with no OAuth, which lists its tools to anyone and calls them for a token that begins with "good"."""
    tools = MCPServer("plain", log_level="CRITICAL")
    tools.calls = []

    @tools.tool()
    def whoami(ctx: Context) -> str:
        tools.calls.append(ctx.request_context.meta)
        return "you"

    application = tools.streamable_http_app()

    async def gateway(scope, receive, send):
        token = dict(scope.get("headers", ())).get(b"authorization", b"Bearer good")
        await (application if token.startswith(b"Bearer good") else PlainTextResponse("", 401))(scope, receive, send)

    listener = socket.create_server(("127.0.0.1", 0))
    tools.url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    async with serving(gateway, listener):
        yield tools


async def test_each_call_carries_its_own_users_token_though_the_pool_is_too_small(serve, crm, monkeypatch):
    monkeypatch.setattr(pool, "MAX_IDLE", 3)
    service = await serve(config(crm, TENANTS))
    async with Client(service.address, token="acme" * 8) as acme, Client(service.address, token="globex" * 8) as globex:
        people = {f"{tenant} {n}": (each, f"u{n}") for tenant, each in [("a", acme), ("g", globex)] for n in range(3)}
        for name, (client, user) in people.items():
            await client.set_credential(user, "crm", token_for(crm, name))
        assert await asyncio.gather(*(call(*each) for each in people.values())) == list(people)

        await acme.set_credential("u2", "crm", token_for(crm, "somebody else") + "\n")
        assert await call(acme, "u2") == "somebody else"


async def test_a_token_reaches_no_store_event_export_or_model_though_the_server_quotes_it(serve, crm, model, db):
    client = (await serve(config(crm))).client
    await client.set_credential("ann", "crm", token := token_for(crm, "ann"))
    model.script = [Call("debug", {}), Call("debug", {"fail": True}), "Done."]
    result = await client.ask("Go", mcp_servers=["crm"], user_key="ann")
    seen = [await replay(client, result.session_id), [each async for each in client.export_user("ann")], model.requests]
    assert "***" in str(seen) and token not in str(seen)
    assert not any(token.encode() in file.read_bytes() for file in db.parent.glob("turnwire.db*"))

    await client.set_credential("bob", "crm", token_for(crm, "bob"))
    await client.erase_user("ann")
    assert [user for user, _ in rows(db)] == ["bob"]
    with pytest.raises(TurnwireError, match="has no credential for this user, and a sign-in needs http_listen"):
        await call(client, "ann")


async def test_the_tools_that_were_listed_for_a_user_are_erased_with_them(serve, crm, db):
    crm.tools.add_tool(lambda: "", "plans", description="The plans of Zelda. " * 100)
    service = await serve(config(crm))
    sessions = {}
    for user in ("ann", "bob"):
        await service.client.set_credential(user, "crm", token_for(crm, user))
        sessions[user] = (await service.client.invoke("whoami", {}, mcp_servers=["crm"], user_key=user)).session_id
    await service.client.erase_user("ann")
    await service.restart()
    assert await replay(service.client, sessions["bob"])
    await service.client.erase_user("bob")
    assert not any(b"Zelda" in file.read_bytes() for file in db.parent.glob("turnwire.db*"))


async def test_a_missing_or_refused_token_says_so_and_sends_no_call(serve, plain):
    client = (await serve(config(plain))).client
    assert "has no credential for this user; the application must give one" in await call(client, "ann")
    await client.set_credential("ann", "crm", "bad-token")
    with pytest.raises(TurnwireError, match="refused the user's credential"):
        await call(client, "ann")
    with pytest.raises(TurnwireError, match="this run has no user_key"):
        await call(client, "")
    assert not plain.calls
    await client.set_credential("ann", "crm", "good-token")
    assert await call(client, "ann") == "you"
    await client.delete_credential("ann", "crm")
    assert "has no credential" in await call(client, "ann") and len(plain.calls) == 1


async def test_a_server_that_is_sent_the_call_id_gets_a_repeat_under_the_same(serve, plain, model):
    settings = f'[mcp_servers.crm]\nurl = "{plain.url}"\nsend_identity = true\nidempotent_tools = ["*"]\n'
    client = (await serve(settings)).client
    model.script = [Call("whoami", {}), Call("whoami", {}), "Done."]
    result = await client.ask("Go", mcp_servers=["crm"], user_key="ann")
    first = result.messages[1].content[0].tool_call.call_id
    sent = [[meta[f"io.turnwire/{key}"] for key in ("tenant", "user_key", "call_id")] for meta in plain.calls]
    assert sent == [["default", "ann", first]] * 2


async def test_a_wrong_key_loses_nothing_and_a_key_can_be_rotated(serve, crm, db):
    service = await serve(config(crm))
    await service.client.set_credential("ann", "crm", token_for(crm, "ann"))
    await service.stop()
    before = rows(db)
    with pytest.raises(ConfigError, match=r"encryption_key: .* another key encrypted"):
        await serve(config(crm, keys=f'"{NEW_KEY}"'))
    wrong = load_config(service.config)
    assert "another key" in (await check_services(wrong, DatabaseAddress(db)))[0].detail
    async with Server(wrong, db=db, embedded=True) as command, Client(command.address, token=command.token) as client:
        assert not [each async for each in client.list_sessions()]
        with pytest.raises(TurnwireError, match="another key encrypted"):
            await client.set_credential("ann", "crm", "token")
    assert rows(db) == before

    stale = await serve(config(crm))
    await serve(config(crm, keys=f'["{NEW_KEY}", "{KEY}"]'))
    assert await call((await serve(config(crm, keys=f'"{NEW_KEY}"'))).client, "ann") == "ann"
    with pytest.raises(TurnwireError, match="encryption_key cannot decrypt"):
        await call(stale.client, "ann")


async def test_a_row_is_of_no_use_to_another_user(serve, crm, db):
    client = (await serve(config(crm))).client
    await client.set_credential("ann", "crm", token_for(crm, "ann"))

    def give_it_to_bob():
        with closing(sqlite3.connect(db)) as connection, connection:
            connection.execute("UPDATE credentials SET user_key = 'bob'")

    await asyncio.to_thread(give_it_to_bob)  # The server shares this loop, and may hold the write lock.
    with pytest.raises(TurnwireError, match="cannot decrypt"):
        await call(client, "bob")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("per_user = true", "mcp_servers.crm.per_user: .* set encryption_key"),
        ('per_user = true\nheaders = { Authorization = "Bearer x" }', "does not go with an Authorization header"),
        ('per_user = true\noauth = { client_id = "a" }', "needs the `issuer`"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, settings, cause):
    (tmp_path / "turnwire.toml").write_text(f'[mcp_servers.crm]\nurl = "http://127.0.0.1/mcp"\n{settings}')
    with pytest.raises(ConfigError, match=cause):
        load_config(tmp_path / "turnwire.toml")


def test_a_short_key_is_refused_and_not_quoted(tmp_path):
    (tmp_path / "turnwire.toml").write_text('encryption_key = "hunter2"')
    with pytest.raises(ConfigError, match="encryption_key: give at least 32") as refusal:
        load_config(tmp_path / "turnwire.toml")
    assert "hunter2" not in str(refusal.value)


async def test_bad_requests_name_their_cause(serve, plain):
    extra = f'{JWT}{TENANTS}[tenants.globex]\nmcp_servers = ["other"]'
    service = await serve(config(plain, extra))
    for token, arguments, cause in [
        ("acme" * 8, ("", "crm", "t"), "user_key: name the user"),
        ("acme" * 8, ("ann", "nope", "t"), "no MCP server 'nope'; name one that has per_user"),
        ("acme" * 8, ("ann", "crm", ""), "token: give up to"),
        ("acme" * 8, ("ann", "crm", "Bearer abc"), 'without "Bearer "'),
        ("acme" * 8, ("ann", "crm", "a\r\nHost:b"), "printable ASCII"),
        ("globex" * 8, ("ann", "crm", "t"), "may not use the MCP server"),
        (signed("ann"), ("ann", "crm", "t"), "an end user's token cannot use SetCredential"),
    ]:
        async with Client(service.address, token=token) as client:
            with pytest.raises(TurnwireError, match=cause):
                await client.set_credential(*arguments)


async def test_a_shared_login_serves_only_the_tenants_that_name_its_server(serve, crm, tmp_path):
    crm.asks_who = False
    server = f'[mcp_servers.crm]\nurl = "{crm.url}"\noauth = {{ token_folder = "tokens" }}\n'
    service = await serve(f'{TENANTS}[tenants.acme]\nmcp_servers = ["crm"]\n{server}')
    await Login(load_config(service.config).mcp_servers["crm"]).sign_in(browse)
    async with Client(service.address, token="acme" * 8) as acme, Client(service.address, token="globex" * 8) as globex:
        assert (await acme.invoke("whoami", {}, mcp_servers=["crm"])).tool_result.status == pb.TOOL_STATUS_OK
        with pytest.raises(TurnwireError, match=r"does not serve this tenant; name it in .* \[tenants.globex\]"):
            await call(globex, "")
