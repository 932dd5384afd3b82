"""Which failures of an MCP server are certain, and that its tools get the digits that were approved."""

import asyncio
import json
from decimal import Decimal

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.mcp_servers import as_toml, odd_server
from turnwire import v1 as pb
from turnwire_server.tools.source import Unreachable, Unsure

PATHS = ["json", "events", "session", "newest", "sse"]
REFUSALS = [-32700, -32600, -32601, -32602]
FAULTS = [-32001, -32603, -32000, 7]
EXACT = '{"amount":90071992547409.93,"more":[{"fee":1.10},1.5,1e-7,"1.10"]}'


class Bank:
    """An MCP server over each kind of HTTP. The arguments of `pay` say how it answers."""

    def __init__(self):
        self.calls = []
        self.outbox = asyncio.Queue()

    async def post(self, request):
        path, message = request.path[1:], await request.json()
        if "id" not in message:
            return web.Response(status=202)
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
            "tools/list": {"tools": [{"name": "pay", "inputSchema": {"type": "object"}}]},
            "tools/call": how.get("result", {"content": []}),
        }[message["method"]]
        if "code" in how or not result:
            return {"error": {"code": how.get("code", -32601), "message": "it went wrong"}}
        return {"result": newest | result}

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


def may_have_paid(path):
    yield from ({"code": code} for code in FAULTS)
    yield from ({"status": status, "code": code} for status in (408, 500, 503) for code in (-32602, -32603))
    yield {"status": 504, "body": "", "type": "text/plain"}
    yield {"result": {"paid": True}}
    if path == "newest":
        yield {"in_two_rounds": True, "code": -32602}
        yield {"in_two_rounds": True, "status": 403, "body": ""}
    if path != "sse":  # The SDK reports each of these with the code of a refusal.
        yield {"body": '{"jsonrpc": "2.0", "res'}
        yield {"status": 200, "body": "Paid!", "type": "text/html"}
        yield {"status": 202}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("idempotent", "expected"), [([], "unknown"), (["pay"], "in doubt")])
async def test_an_error_that_may_follow_a_payment_is_never_certain(bank, connect, path, idempotent, expected):
    server = await connect(bank=bank.at(path) | {"idempotent_tools": idempotent})
    for how in may_have_paid(path):
        bank.calls.clear()
        assert fate(await server.call("pay", **how)) == expected, how
        assert len(bank.calls) == 1 + ("in_two_rounds" in how), how


@pytest.mark.parametrize("path", PATHS)
async def test_a_refusal_is_certain_and_a_tools_own_error_is_in_doubt(bank, connect, path):
    server = await connect(bank=bank.at(path))
    refusals = [{"code": code} for code in REFUSALS]
    for how in (*refusals, {"status": 400, "code": -32602}, {"status": 429, "code": 7}, {"status": 403, "body": ""}):
        assert fate(await server.call("pay", **how)) == "certain", how
    assert fate(await server.call("pay", result={"content": [], "isError": True})) == "in doubt"
    assert await server.call("pay") == pb.ToolOutput()


async def test_over_stdio_only_a_refusal_is_certain(connect):
    odd = await connect(odd=odd_server())
    assert {fate(await odd.call("fail", code=code)) for code in REFUSALS} == {"certain"}
    assert {fate(await odd.call("fail", code=code)) for code in FAULTS} == {"unknown"}
    assert fate(await odd.call("reply", paid=True)) == "unknown"
    assert fate(await odd.call("reply", content=[], isError=True)) == "in doubt"


@pytest.mark.parametrize("path", PATHS)
async def test_over_http_a_number_keeps_its_digits(bank, connect, path):
    assert fate(await (await connect(bank=bank.at(path))).call("pay", arguments_json=EXACT)) == "ok"
    assert f'"arguments":{EXACT}' in bank.calls[0]


async def test_over_stdio_a_number_keeps_its_digits(connect):
    odd = await connect(odd=odd_server("verbatim"))
    assert f'"arguments":{EXACT}' in await odd.text("echo", arguments_json=EXACT)


async def test_the_tool_gets_what_was_approved_and_a_proxys_timeout_ends_unknown(bank, serve):
    rule = '[[tool_rules]]\nmatch = "pay"\ntier = "always_confirm"\n'
    client = (await serve(rule + as_toml(bank=bank.at("json")))).client
    waiting = await client.invoke("pay", {"amount": Decimal("90071992547409.93"), "code": -32001}, mcp_servers=["bank"])
    await client.approve(waiting.pending_approvals[0].approval_id)
    assert (await client.wait(waiting)).tool_result.status == pb.TOOL_STATUS_UNKNOWN
    [sent] = bank.calls
    assert '"amount":90071992547409.93,' in sent
