"""Which of an MCP server's tools are offered, when they are listed again, and what the server is told of us."""

from importlib.metadata import version

import pytest
from opentelemetry.sdk.trace import TracerProvider

from tests.support.events import of, replay, statuses
from tests.support.mcp_servers import as_toml
from tests.tools.mcp.bank import PAY
from turnwire.testing import Call

pytestmark = pytest.mark.parametrize("path", ["session", "newest"])


def named(name, **fields):
    return PAY | {"name": name} | fields


async def test_a_malformed_tool_costs_only_itself(bank, connect, path):
    usable = [
        named("untyped", inputSchema={"properties": {"a": {"default": None}}}),
        named("decorated", outputSchema={"type": 5}, icons="none", annotations={"readOnlyHint": "maybe"}, _meta=1),
    ]
    malformed = [{"name": "bare"}, named("list", inputSchema={"type": "array"}), named("wordy", description=[])]
    malformed += [named(7), None]
    if path == "newest":
        header = {"type": "object", "x-mcp-header": "not a name"}
        malformed.append(named("header", inputSchema={"type": "object", "properties": {"a": header}}))
    bank.pages = {None: {"tools": [*malformed, *usable, {"name": "unwanted"}, PAY]}}
    server = await connect(bank=bank.at(path) | {"trust_annotations": True, "exclude_tools": ["unwanted"]})
    assert list(server.tools) == ["untyped", "decorated", "pay"] and len(server.warnings) == len(malformed)
    assert server.warnings[0] == "MCP server 'bank': 'bare' is left out: inputSchema: Field required"
    assert not server.tools["decorated"].definition.idempotent
    assert await server.text("untyped", a=None) == "" and '"arguments":{"a":null}' in bank.calls[0]


async def test_a_tool_that_is_not_for_models_is_neither_offered_nor_callable(bank, serve, model, path):
    def visible_to(*audience):
        return {"_meta": {"ui": {"visibility": audience}}}

    tools = [named("button", **visible_to("app")), named("nobody", **visible_to())]
    tools += [named("both", **visible_to("app", "model")), named("broken", inputSchema={"properties": 5})]
    tools += [named(support, execution={"taskSupport": support}) for support in ("required", "optional")]
    bank.pages = {None: {"tools": tools}}
    model.script = [Call("button"), Call("required"), "done"]
    client = (await serve(as_toml(bank=bank.at(path)))).client
    events = await replay(client, (await client.ask("go", mcp_servers=["bank"])).session_id)
    assert (list(model.requests[0].tools), statuses(events), bank.calls) == (["both", "optional"], ["error"] * 2, [])
    [warning] = of(events, "warning")
    assert "'broken' is left out" in warning.message


async def test_an_empty_cursor_is_followed(bank, connect, path):
    bank.pages = {None: {"tools": [PAY], "nextCursor": ""}, "": {"tools": [named("refund")]}}
    assert list((await connect(bank=bank.at(path))).tools) == ["pay", "refund"]


async def test_a_server_that_means_the_end_by_an_empty_cursor_keeps_its_tools(bank, connect, path):
    first = {"tools": [PAY], "nextCursor": "2"}
    bank.pages = {None: first, "2": {"tools": [named("refund")], "nextCursor": ""}, "": first}
    assert list((await connect(bank=bank.at(path))).tools) == ["pay", "refund"]
    del bank.pages[""]
    assert list((await connect(bank=bank.at(path))).tools) == ([] if path == "newest" else ["pay", "refund"])


async def test_a_list_is_kept_for_as_long_as_the_newest_protocol_says(bank, connect, path):
    server = await connect(bank=bank.at(path))
    bank.pages = {None: {"tools": [named("refund")], "ttlMs": 10**400}}
    expected = (["refund"], 2) if path == "newest" else (["pay"], 1)
    assert (list((await server.list()).tools), len(bank.asked("tools/list"))) == expected
    bank.pages = {None: {"tools": []}}
    assert (list((await server.list()).tools), len(bank.asked("tools/list"))) == expected


@pytest.mark.parametrize("limits", [[], ["soon"]])
async def test_a_list_that_cannot_be_renewed_stays_in_use(bank, connect, path, limits):
    server = await connect(bank=bank.at(path))
    bank.pages, bank.limits = {}, {"tools/list": list(limits)}
    for _ in range(3):
        assert (list((await server.list()).tools), server.warnings) == (["pay"], [])
    assert await server.text("pay") == "" and len(bank.asked("tools/list")) == (2 if path == "newest" else 1)


async def test_the_server_is_told_our_name_and_each_calls_own_trace(bank, connect, path):
    tracer = TracerProvider().get_tracer("test")
    with tracer.start_as_current_span("the run that connects"):
        server = await connect(bank=bank.at(path))
    with tracer.start_as_current_span("another run") as span:
        await (await server.list()).call("pay")
    [call] = bank.asked("tools/call")
    assert f"-{span.get_span_context().trace_id:032x}-" in call["_meta"]["traceparent"]
    assert "traceparent" not in str(bank.asked("tools/list"))
    told = call["_meta"].get("io.modelcontextprotocol/clientInfo") or bank.asked("initialize")[0]["clientInfo"]
    assert told == {"name": "turnwire", "version": version("turnwire")}
