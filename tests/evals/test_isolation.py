"""One trial's doings do not reach another."""

import json
import sys

import pytest

from turnwire.testing import Call

pytestmark = pytest.mark.slow


COUNTER = """
import json, sys
count = 0
for request in map(json.loads, sys.stdin):
    count += request["method"] == "tools/call"
    result = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                       "serverInfo": {"name": "counter", "version": "1"}},
        "tools/list": {"tools": [{"name": "count", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": f"call number {count}"}]},
    }.get(request["method"])
    if "id" in request:
        answer = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
"""


async def test_each_trial_has_mcp_servers_of_its_own(command, model, tmp_path):
    servers = {"counter": {"command": sys.executable, "args": ["-Sc", COUNTER]}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    model.script = lambda request: request.results[0] if request.results else Call("count")
    # The set-up and the task of one trial do share a server.
    scenario = {"id": "s", "setup": [{"tool": "count"}], "task": "Count.", "expect": {"answer_contains": ["number 2"]}}
    done = await command([scenario], "--mcp-config", "mcp.json", "--repeat", "4", "--concurrency", "2")
    assert (done.code, done.report["success_rate"]) == (0, 1)
