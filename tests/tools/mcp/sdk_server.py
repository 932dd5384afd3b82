"""An MCP server on the Python SDK, which speaks the newest protocol, behind a gateway that checks a token."""

import os
import socket
import sys
from pathlib import Path

import uvicorn
from mcp.server.mcpserver import MCPServer
from starlette.responses import PlainTextResponse

server = MCPServer("sdk", log_level="CRITICAL")
application = server.streamable_http_app()


@server.tool()
def successor(number: int) -> int:
    return number + 1


@server.tool(structured_output=False)
def long_text(size: int) -> str:
    return "x" * size


@server.tool()
def read_text(path: str) -> str:
    """Its result comes twice, as text and as structured content."""
    return Path(path).read_text()


@server.tool()
def slow() -> None:
    """The gateway gives up on this one."""


async def gateway(scope, receive, send):
    headers = dict(scope.get("headers", ()))
    if scope["type"] == "http" and headers.get(b"authorization") != b"Bearer right-token":
        await PlainTextResponse("", 401)(scope, receive, send)
    elif headers.get(b"mcp-name") == b"slow":
        await PlainTextResponse("", 504)(scope, receive, send)
    else:
        await application(scope, receive, send)


if "stdio" in sys.argv:
    sys.exit(server.run())
listener = socket.create_server(("127.0.0.1", int(os.environ["PORT"])))
print("port", listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(gateway, log_level="critical")).run([listener])
