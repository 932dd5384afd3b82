"""Which failures of an MCP server are certain, and that its tools get the digits that were approved."""

from decimal import Decimal

import pytest

from tests.support.events import of, replay
from tests.support.mcp_servers import as_toml, odd_server
from tests.tools.mcp.bank import PATHS, fate
from turnwire import v1 as pb
from turnwire.testing import Call

BAD_REQUEST = [-32700, -32600, -32601, -32602]
BEFORE_THE_TOOL = [
    "MCP error -32602: Invalid arguments for tool pay: cents is required",
    "Input validation error: Invalid arguments for tool pay: cents is required",
    "MCP error -32602: Tool pay not found",
    "Unknown tool: pay",
]
AFTER_THE_TOOL = [
    "MCP error -32602: Tool pay has an output schema but no structured content was provided",
    "MCP error -32602: Invalid structured content for tool pay: id is required",
    "Output validation error: Invalid structured content for tool pay: id is required",
    "MCP error -32602: Invalid tools/call result: content is not an array",
]
FAULTS = [-32001, -32603, -32000, 7]
EXACT = '{"amount":90071992547409.93,"more":[{"fee":1.10},1.5,1e-7,"1.10"]}'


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
    refusals = [{"code": -32602, "error": {"message": text}} for text in BEFORE_THE_TOOL]
    refusals += [{"code": code} for code in BAD_REQUEST]
    for how in (*refusals, refusals[0] | {"status": 400}, {"status": 429, "code": 7}, {"status": 403, "body": ""}):
        assert fate(await server.call("pay", **how)) == "certain", how
    assert fate(await server.call("pay", result={"content": [], "isError": True})) == "in doubt"
    assert await server.call("pay") == pb.ToolOutput()


@pytest.mark.parametrize("path", PATHS)
async def test_a_bad_request_that_is_reported_from_after_or_inside_the_tool_may_have_paid(bank, connect, path):
    server = await connect(bank=bank.at(path))
    status = {"status": 400} if path == "newest" else {}
    for text in AFTER_THE_TOOL:
        assert fate(await server.call("pay", code=-32602, error={"message": text}, **status)) == "unknown", text
    for code in BAD_REQUEST:
        passed_on = {"message": "Unknown tool: payee_lookup"}
        assert fate(await server.call("pay", code=code, error=passed_on, **status)) == "in doubt", code
    assert len(bank.calls) == len(AFTER_THE_TOOL) + len(BAD_REQUEST)


async def test_an_address_to_open_reaches_the_operator_and_not_the_model(bank, serve, model):
    url = "https://bank.example/connect?token=abcdefgh12345678"
    visit = {"mode": "url", "url": url, "message": "Link your account", "elicitationId": "1"}
    model.script = [Call("pay", {"code": -32042, "error": {"data": {"elicitations": [visit]}}}), "done"]
    client = (await serve(as_toml(bank=bank.at("session")))).client
    events = await replay(client, (await client.ask("go", mcp_servers=["bank"])).session_id)
    [warning], [ended] = of(events, "warning"), of(events, "tool_ended")
    assert warning.message.endswith(f"asks you to open {url} (Link your account)")
    assert (ended.result.status, ended.result.in_doubt, len(bank.calls)) == (pb.TOOL_STATUS_ERROR, True, 1)
    assert "open a web page" in model.requests[1].results[0] and "bank.example" not in model.requests[1].results[0]


async def test_over_stdio_only_a_refusal_is_certain(connect):
    odd = await connect(odd=odd_server())
    assert fate(await odd.call("fail", code=-32602, message="Unknown tool: fail")) == "certain"
    assert {fate(await odd.call("fail", code=code)) for code in BAD_REQUEST} == {"certain"}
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
