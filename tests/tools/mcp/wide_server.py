"""An MCP server over stdio with as many tools as its command line says: wide_server.py NAME COUNT"""

import json
import sys

name, count = sys.argv[1], int(sys.argv[2])
tools = [{"name": f"{name}_{each}", "inputSchema": {"type": "object"}} for each in range(count)]
for request in map(json.loads, sys.stdin):
    match request["method"]:
        case "initialize":
            about = {"protocolVersion": "2025-06-18", "serverInfo": {"name": name, "version": "1"}}
            answer = {"result": about | {"capabilities": {"tools": {}}}}
        case "tools/list":
            answer = {"result": {"tools": tools}}
        case "tools/call":
            answer = {"result": {"content": [{"type": "text", "text": f"{request['params']['name']} ran"}]}}
        case _:
            answer = {"error": {"code": -32601, "message": "Method not found"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | answer), flush=True)
