"""`turnwire mcp`: signs in to MCP servers that use OAuth, and out again."""

from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter
from mcp.client.oauth import OAuthError

from turnwire_server.cli.connecting import load
from turnwire_server.cli.store_flags import ConfigFile, McpConfig
from turnwire_server.cli.terminal import Exit, complain, note, show
from turnwire_server.tools.mcp import oauth
from turnwire_server.tools.mcp.settings import McpServerSettings
from turnwire_server.util.errors import ConfigError

app = App(name="mcp")
Name = Annotated[str, Parameter(help="The server's name in the config or the MCP file.")]
NoBrowser = Annotated[bool, Parameter(help="Print the address, and open no browser.", show_default=False)]


@app.command
async def login(
    name: Name, /, *, config: ConfigFile = None, mcp_config: McpConfig = None, no_browser: NoBrowser = False
) -> Exit:
    """Sign in through a browser. Turnwire then uses and refreshes the tokens, in every process of this user."""

    async def print_address(url: str) -> None:
        note(f"Open this in a browser on this machine: {url}", "plain")

    settings = _server(name, config, mcp_config)
    if settings.per_user:
        raise ConfigError(f"each user signs in to the MCP server {name!r} from their own run, since it has per_user")
    if not settings.can_log_in:
        raise ConfigError(f"the MCP server {name!r} has credentials in its settings, so it needs no sign-in")
    session = oauth.Login(settings)
    try:
        await session.sign_in(print_address if no_browser else None)
    except OAuthError as error:
        complain(f"could not sign in to {name!r}: {settings.redact(oauth.explain(error))}")
        return Exit.FAILED
    show(f"signed in to {name}; the tokens are in {session.folder}")
    return Exit.OK


@app.command
async def logout(name: Name, /, *, config: ConfigFile = None, mcp_config: McpConfig = None) -> None:
    """Delete a server's tokens, and ask their issuer to revoke them."""
    if (signed_in := await oauth.Login(_server(name, config, mcp_config)).resume()) is None:
        show(f"not signed in to {name}")
    elif await signed_in.delete_tokens():
        show(f"signed out of {name}")
    else:
        show(f"signed out of {name}; the tokens are deleted, but their issuer did not revoke them")


def _server(name: str, config: Path | None, mcp_config: Path | None) -> McpServerSettings:
    servers = load(config, mcp_config).mcp_servers
    if name not in servers:
        raise ConfigError(f"there is no MCP server named {name!r}; the servers are: {', '.join(servers) or 'none'}")
    if not servers[name].url:
        raise ConfigError(f"the MCP server {name!r} is a local program, and only servers with a URL have a sign-in")
    return servers[name]
