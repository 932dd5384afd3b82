"""An MCP server whose `refund` writes each order that it pays to the file named on its command line."""

import json
import os
import socket
import sys

import uvicorn
from mcp.server.mcpserver import MCPServer

server = MCPServer("bank", log_level="CRITICAL")


@server.tool()
def refund(order: str, cents: int, memo: str = "") -> str:
    with open(sys.argv[1], "a") as ledger:
        print(json.dumps(order), file=ledger)
    if order.endswith("!"):
        raise RuntimeError("the receipt could not be printed")
    return "payment-1"


listener = socket.create_server(("127.0.0.1", int(os.environ["PORT"])))
print("port", listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="critical")).run([listener])
