"""OAuth against a real issuer and server on loopback. The browser is an HTTP client that follows redirects."""

import asyncio
import json
import socket
import stat

import httpx
import pytest
from mcp.shared.auth import OAuthClientInformationFull

from tests.cli.conftest import cli  # noqa: F401
from tests.support.outcomes import assert_outcome
from tests.tools.mcp.oauth_server import ROBOT, oauth_server
from turnwire_server.config import load_config
from turnwire_server.tools.mcp.editor_file import load_mcp_file
from turnwire_server.tools.mcp.oauth import Login
from turnwire_server.tools.source import Unreachable
from turnwire_server.util.errors import ConfigError

pytestmark = pytest.mark.slow


@pytest.fixture
async def issuer(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    async with oauth_server() as issuer:
        yield issuer


async def browse(url):
    async with httpx.AsyncClient(follow_redirects=True, trust_env=False) as browser:
        (await browser.get(url)).raise_for_status()


async def test_client_credentials_get_a_token_and_then_another(issuer, connect, tmp_path):
    oauth = {**ROBOT, "issuer": issuer.origin, "scopes": ["read"]}
    wrong = {**oauth, "client_secret": "not-the-right-secret"}
    servers = await connect(crm={"url": issuer.url, "oauth": oauth}, wrong={"url": issuer.url, "oauth": wrong})
    assert await servers.text("whoami") == "robot"
    issuer.access_tokens.clear()
    assert await servers.text("whoami") == "robot"
    assert issuer.grants == ["client", "client"] and not (tmp_path / "home").exists()
    [warning] = servers.warnings
    assert "invalid_client" in warning and "not-the-right-secret" not in warning and "login" not in warning


def test_a_secret_is_not_sent_to_an_issuer_that_only_the_server_names(tmp_path):
    config = '[mcp_servers.crm]\nurl = "http://127.0.0.1"\noauth = { client_id = "a", client_secret = "b" }'
    (tmp_path / "turnwire.toml").write_text(config)
    with pytest.raises(ConfigError, match=r"mcp_servers\.crm\.oauth: .* the `issuer` that gave them"):
        load_config(tmp_path / "turnwire.toml")


async def test_a_login_is_kept_private_refreshed_and_revoked(issuer, connect, cli, tmp_path):  # noqa: F811
    cli.configure(f'[mcp_servers.crm]\nurl = "{issuer.url}"')
    [warning] = (await connect(crm={"url": issuer.url})).warnings
    assert warning.endswith("HTTP 401 Unauthorized; run `turnwire mcp login crm`")

    login = await cli.start("mcp", "login", "crm", "--no-browser")
    await browse((await cli.read_until(login.stderr, "Open this")).split()[-1])
    done = await cli.finish(login)
    assert done.code == 0 and done.out.startswith("signed in to crm")
    assert not any(token in done.out + done.err for token in (*issuer.access_tokens, *issuer.refresh_tokens))
    [file] = tmp_path.glob("home/**/mcp-tokens/*")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file.parent, file)] == [0o700, 0o600]

    one, other = [await connect(crm={"url": issuer.url}) for _ in range(2)]
    [client_id] = issuer.clients
    issuer.access_tokens.clear()
    assert await asyncio.gather(one.text("whoami"), other.text("whoami")) == [client_id] * 2
    assert issuer.grants == ["code", "refresh"]

    assert (await cli("mcp", "logout", "crm")).out == "signed out of crm\n"
    assert not issuer.refresh_tokens
    assert_outcome(await one.call("whoami"), Unreachable, "turnwire mcp login crm")


async def test_an_editors_registered_client_signs_in_until_the_issuer_ends_it(issuer, connect, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    issuer.clients["ours"] = OAuthClientInformationFull(
        client_id="ours",
        client_secret="our-own-secret",
        token_endpoint_auth_method="client_secret_post",
        redirect_uris=[f"http://localhost:{port}/callback"],
        scope="read",
    )
    entry = {"url": issuer.url, "auth": {"CLIENT_ID": "ours", "CLIENT_SECRET": "our-own-secret", "callbackPort": port}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"crm": entry}}))
    settings = load_mcp_file(tmp_path / "mcp.json").servers["crm"]
    await Login(settings).sign_in(browse)

    crm = await connect(crm=dict(settings))
    issuer.access_tokens.clear()
    assert await crm.text("whoami") == "ours" and issuer.grants == ["code", "refresh"]
    await issuer.revoke_token(None)
    assert_outcome(await crm.call("whoami"), Unreachable, "turnwire mcp login crm")
    await Login(settings).sign_in(browse)
    assert await crm.text("whoami") == "ours"


async def test_a_login_that_is_declined_says_so(issuer, cli):  # noqa: F811
    cli.configure(f'[mcp_servers.crm]\nurl = "{issuer.url}"')
    issuer.declines = True
    login = await cli.start("mcp", "login", "crm", "--no-browser")
    await browse((await cli.read_until(login.stderr, "Open this")).split()[-1])
    done = await cli.finish(login)
    assert done.code == 1 and "could not sign in to 'crm'" in done.err and "access_denied" in done.err
