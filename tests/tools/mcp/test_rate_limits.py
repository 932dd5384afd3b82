"""An MCP server that answers 429 is left alone for as long as it asks."""

import time
from email.utils import formatdate

import pytest

from tests.support.events import of, replay, statuses, until
from tests.support.mcp_servers import as_toml
from tests.support.promises import check
from tests.tools.mcp.bank import fate
from turnwire import text_of
from turnwire import v1 as pb
from turnwire.testing import Call


@pytest.mark.parametrize("path", ["session", "newest", "sse"])
async def test_a_short_wait_is_waited_out_a_few_times(bank, serve, path):
    client = (await serve(as_toml(bank=bank.at(path)))).client
    bank.limits = {"tools/call": ["0.2"]}
    paid = await client.invoke("pay", {}, mcp_servers=["bank"])
    assert (paid.tool_result.status, len(bank.calls)) == (pb.TOOL_STATUS_OK, 1)
    check(await replay(client, paid.session_id))

    bank.limits = {"tools/call": ["0.2"] * 4}
    refused = (await client.invoke("pay", {}, mcp_servers=["bank"])).tool_result
    assert text_of(refused.content).startswith("Not run") and not refused.in_doubt
    assert (len(bank.calls), bank.limits["tools/call"]) == (1, ["0.2"])
    assert path == "sse" or len(bank.asked("server/discover")) == 1


@pytest.mark.parametrize("path", ["session", "newest", "sse"])
@pytest.mark.parametrize("as_date", [False, True])
async def test_a_long_wait_is_told_at_once_and_kept(bank, serve, path, as_date):
    client = (await serve(as_toml(bank=bank.at(path)))).client
    bank.limits = {"tools/call": [formatdate(time.time() + 9000, usegmt=True) if as_date else "9000"]}
    refused = (await client.invoke("pay", {}, mcp_servers=["bank"])).tool_result
    assert "Not run" in text_of(refused.content) and "asks for a wait of 3" in text_of(refused.content)
    heard = len(bank.heard)
    await client.list_tools(mcp_servers=["bank"])
    assert bank.heard[heard - 1]["method"] == "tools/call" and len(bank.heard) == heard


async def test_an_abort_during_the_wait_sends_nothing_and_leaves_nothing_unknown(bank, serve, model):
    rule = '[[tool_rules]]\nmatch = "pay"\nlimit = { argument = "cents", ask_above = 50 }\n'
    client = (await serve(rule + as_toml(bank=bank.at("newest")))).client
    bank.limits = {"tools/call": ["25"]}
    model.script = [Call("pay", {"cents": 5})]
    run = await client.run("go", mcp_servers=["bank"])
    await until(run, "tool_handed_back")
    await run.abort()
    events = await replay(client, (await run.result()).session_id)
    assert (statuses(events), bank.calls, of(events, "warning")) == (["aborted"], [], [])


async def test_a_limit_in_a_later_round_of_a_call_is_not_waited_out(bank, connect):
    server = await connect(bank=bank.at("newest"))
    bank.limits = {"tools/call": [None, "0.2"]}
    assert fate(await server.call("pay", in_two_rounds=True)) == "unknown"


async def test_a_limit_with_no_time_is_an_error_and_nothing_is_sent_again(bank, connect):
    server = await connect(bank=bank.at("session"))
    assert fate(await server.call("pay", status=429, body="")) == "certain"
    assert len(bank.calls) == len(bank.asked("initialize")) == 1


async def test_a_wait_that_cannot_be_read_is_none(bank, connect):
    server = await connect(bank=bank.at("session"))
    bank.limits = {"tools/call": ["soon"]}
    assert (fate(await server.call("pay")), bank.calls) == ("certain", [])


async def test_a_run_that_starts_during_a_short_wait_gets_the_servers_tools(bank, serve):
    client = (await serve(as_toml(bank=bank.at("newest")))).client
    bank.limits = {"server/discover": ["1"]}
    listed = [await client.list_tools(mcp_servers=["bank"]) for _ in range(2)]
    assert ["pay" in str(each) for each in listed] == [False, True]


async def test_a_limit_on_connecting_is_told_and_kept(bank, connect):
    bank.limits = {"server/discover": ["9000"]}
    server = await connect(bank=bank.at("newest"))
    assert "asks for a wait of 3" in server.warnings[0] and len(bank.heard) == 1
