"""An MCP server over each kind of HTTP, written without the SDK so that it can misbehave."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from turnwire import v1 as pb
from turnwire_server.tools.source import Unreachable, Unsure

PATHS = ["json", "events", "session", "newest", "sse"]
PAY = {"name": "pay", "inputSchema": {"type": "object"}}


class Bank:
    """The arguments of `pay` say how it answers."""

    def __init__(self):
        self.calls = []
        self.heard = []
        self.pages = {None: {"tools": [PAY]}}
        """By cursor. It refuses any other."""
        self.limits = {}
        """By method: the `Retry-After` of each 429 that it has yet to give. None lets one request through."""
        self.outbox = asyncio.Queue()

    async def post(self, request):
        path, message = request.path[1:], await request.json()
        if "id" not in message:
            return web.Response(status=202)
        self.heard.append(message)
        if (limits := self.limits.get(message["method"])) and (wait := limits.pop(0)):
            return web.Response(status=429, headers={"Retry-After": wait})
        how = {}
        if message["method"] == "tools/call":
            assert request.content_type == "application/json"
            self.calls.append(await request.text())
            how = message["params"]["arguments"]
            if how.get("in_two_rounds") and "requestState" not in message["params"]:
                how = {"result": {"resultType": "input_required", "requestState": "paid"}}
        body = how.get("body", json.dumps({"jsonrpc": "2.0", "id": message["id"], **self.reply(path, message, how)}))
        if "status" in how:
            return web.Response(status=how["status"], text=body, content_type=how.get("type", "application/json"))
        if path == "sse":
            self.outbox.put_nowait(body)
            return web.Response(status=202)
        if path == "events":
            return web.Response(text=f"data: {body}\n\n", content_type="text/event-stream")
        return web.json_response(text=body, headers={"Mcp-Session-Id": "s"} if path == "session" else {})

    def reply(self, path, message, how):
        newest = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"} if path == "newest" else {}
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "bank", "version": "1"}}
        result = {
            "server/discover": newest and {"supportedVersions": ["2026-07-28"], **about},
            "initialize": {"protocolVersion": "2025-06-18", **about},
            "tools/list": self.pages.get(message.get("params", {}).get("cursor")),
            "tools/call": how.get("result", {"content": []}),
        }[message["method"]]
        if "code" in how or not result:
            return {"error": {"code": how.get("code", -32601), "message": "it went wrong"} | how.get("error", {})}
        return {"result": newest | result}

    def asked(self, method):
        return [message.get("params", {}) for message in self.heard if message["method"] == method]

    async def stream(self, request):
        outbox = self.outbox = asyncio.Queue()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"event: endpoint\ndata: /sse\n\n")
        while True:
            await response.write(f"data: {await outbox.get()}\n\n".encode())


@pytest.fixture
async def bank():
    bank = Bank()
    application = web.Application()
    application.add_routes([web.get("/sse", bank.stream), *(web.post(f"/{path}", bank.post) for path in PATHS)])
    async with TestServer(application) as server:
        url = f"http://127.0.0.1:{server.port}"
        bank.at = lambda path: {"url": f"{url}/{path}"} | ({"transport": "sse"} if path == "sse" else {})
        yield bank


def fate(outcome):
    if isinstance(outcome, pb.ToolOutput):
        return "in doubt" if outcome.is_error and outcome.in_doubt else "certain" if outcome.is_error else "ok"
    return {Unsure: "unknown", Unreachable: "certain"}.get(type(outcome), outcome)
