import asyncio
import base64
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.mcp_servers import odd_server
from tests.support.outcomes import assert_outcome
from tests.tools.mcp.conftest import CUSTOMER
from turnwire import v1 as pb
from turnwire_server.tools.mcp import endpoint
from turnwire_server.tools.source import Lost, Stopped, Unreachable


async def until(condition):
    async with asyncio.timeout(20):
        while not await condition():
            await asyncio.sleep(0.01)


async def test_every_page_of_tools_is_listed_and_annotations_count_only_when_trusted(connect):
    wary = await connect(odd=odd_server(idempotent_tools=["p?d"], call_timeout_seconds=7))
    assert len(wary.tools) == 10
    echo = wary.tools["echo"]
    assert (echo.source, echo.origin, echo.origin_name, echo.definition.timeout_seconds) == ("mcp", "odd", "echo", 7)
    assert echo.definition.tier == pb.TIER_UNSPECIFIED
    assert [name for name, tool in wary.tools.items() if tool.definition.idempotent] == ["pid"]

    trusting = await connect(odd=odd_server(trust_annotations=True))
    assert [name for name, tool in trusting.tools.items() if tool.definition.tier == pb.TIER_READ_ONLY] == ["echo"]
    assert [name for name, tool in trusting.tools.items() if tool.definition.idempotent] == ["echo", "reply"]


async def test_big_integers_and_korean_come_back_intact(connect):
    arguments = {"id": 9007199254740993, "huge": 10**30 + 1, "text": "환불\u2028완료"}
    output = await (await connect(odd=odd_server())).call("echo", **arguments)
    assert json.loads(output.details_json) == json.loads(output.content[0].text) == arguments


async def test_a_server_that_refuses_the_older_handshake_gets_the_newer(connect):
    odd = await connect(odd=odd_server("newest-only"))
    assert await odd.text("echo", a=1) == '{"a":1}'


async def test_each_kind_of_content_becomes_text_or_an_image(connect):
    data = base64.b64encode(b"abc").decode()
    content = [
        {"type": "image", "mimeType": "image/png", "data": data},
        {"type": "resource", "resource": {"uri": "a://png", "mimeType": "image/png", "blob": data}},
        {"type": "text", "text": "plain"},
        {"type": "image", "mimeType": "image/png", "data": "x"},
        {"type": "audio", "mimeType": "audio/wav", "data": data},
        {"type": "resource", "resource": {"uri": "a://text", "text": "inside"}},
        {"type": "resource", "resource": {"uri": "a://csv", "mimeType": "text/csv", "blob": data}},
        {"type": "resource_link", "uri": "a://far", "name": "report", "description": "of May"},
    ]
    output = await (await connect(odd=odd_server())).call("reply", content=content, structuredContent={"a": 1})
    assert [block.image for block in output.content[:2]] == [pb.Image(media_type="image/png", data=b"abc")] * 2
    assert [block.text for block in output.content[2:]] == [
        "plain",
        "[image left out: it is not valid base64]",
        "[audio left out: 3 bytes of audio/wav]",
        "[resource a://text]\ninside",
        "[resource a://csv]\nabc",
        "[link to a://far] report: of May",
        '{"a":1}',
    ]
    assert output.details_json == '{"a":1}'


async def test_failures_are_results_and_leave_the_connection_alone(connect):
    odd = await connect(odd=odd_server(idempotent_tools=["fail", "reply"]))
    pid = await odd.text("pid")
    for cause, output in {
        "no stock": await odd.call("reply", content=[{"type": "text", "text": "no stock"}], isError=True),
        "the ledger is locked": await odd.call("fail"),
        "its answer is malformed: content": await odd.call("reply", content="not a list"),
        "not valid JSON": await odd.call("echo", text="\ud800"),
    }.items():
        assert output.is_error and cause in output.content[0].text
    assert await odd.text("pid") == pid


async def test_a_server_gets_its_own_environment_and_not_our_keys(connect, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "ours")
    monkeypatch.setenv("FOR_THE_SERVER", "theirs")
    odd = await connect(odd=odd_server(env={"TOKEN": "env:FOR_THE_SERVER"}, cwd=tmp_path))
    seen = json.loads(await odd.text("environment"))
    assert (seen["TOKEN"], seen["cwd"]) == ("theirs", str(tmp_path))
    assert "OPENAI_API_KEY" not in seen


async def test_a_death_loses_every_open_call_and_the_next_call_works(connect):
    odd = await connect(odd=odd_server())
    held = await odd.start("hold")
    for call in (odd.call("die"), held):
        assert_outcome(await call, Lost, r"'odd'.*the process exited")
    assert odd.source.executor(CUSTOMER, odd.tools["pid"], False) is None
    assert len(set(await asyncio.gather(*(odd.text("pid") for _ in range(5))))) == 1


async def test_a_death_between_calls_is_noticed_and_loses_nothing(connect):
    odd = await connect(odd=odd_server())
    pid = int(await odd.text("pid"))
    os.kill(pid, signal.SIGKILL)

    async def noticed():
        return odd.source.executor(CUSTOMER, odd.tools["pid"], False) is None

    await until(noticed)
    assert int(await odd.text("pid")) != pid


async def test_a_resumed_call_is_lost_and_not_sent(connect):
    odd = await connect(odd=odd_server())
    pid = await odd.text("pid")
    assert_outcome(await odd.call("die", resumed=True), Lost)
    assert await odd.text("pid") == pid


async def test_an_interrupt_cancels_an_idempotent_call(connect):
    odd = await connect(odd=odd_server(idempotent_tools=["hold"]))
    held = await odd.start("hold")
    assert odd.first_progress == "held (1)"
    odd.interrupted.set_result(None)
    assert_outcome(await held, Stopped)

    async def told():
        return await odd.text("cancelled") == "1"

    await until(told)


async def test_an_interrupt_leaves_any_other_call_to_answer(connect):
    odd = await connect(odd=odd_server())
    held = await odd.start("hold")
    odd.interrupted.set_result(None)
    assert await odd.text("cancelled") == "0"
    await odd.call("release")
    assert (await held).content[0].text == "released"


async def test_broken_servers_are_named_with_their_causes_and_harm_no_other(connect, tmp_path, capfd, caplog):
    (tmp_path / "plain").touch()
    all_of_them = await connect(
        missing={"command": "no-such-mcp-server", "args": ["--key=hunter2-hunter2"]},
        plain={"command": str(tmp_path / "plain")},
        homeless=odd_server(cwd=tmp_path / "gone"),
        crash=odd_server("crash", env={"API_KEY": "hunter2-hunter2"}),
        mute=odd_server("mute", connect_timeout_seconds=0.3),
        endless=odd_server("endless"),
        noisy=odd_server("noisy"),
    )
    missing, plain, homeless, crash, mute, endless = all_of_them.warnings
    assert missing == "MCP server 'missing' (no-such-mcp-server) is unavailable: the command was not found"
    assert "Permission denied" in plain
    assert "gone, is not a folder" in homeless
    assert "the process exited" in crash and "the key *** was refused" in crash and "\x1b" not in crash
    assert "no answer within 0.3 s" in mute
    assert "200 pages" in endless
    assert await all_of_them.text("echo", a=1) == '{"a":1}'
    assert capfd.readouterr() == ("", "") and not caplog.records


@pytest.mark.parametrize("form", ["KEY", "--key=KEY", "X-Key:KEY", '{"key":"KEY"}', "db://me:KEY@127.0.0.1/shop"])
async def test_a_key_in_the_arguments_is_masked_in_what_a_failing_server_says(connect, form):
    server = odd_server("usage", "--access-token", form.replace("KEY", "hunter2-hunter2"))
    [warning] = (await connect(odd=server)).warnings
    assert "cannot use --access-token: the key *** was refused" in warning


async def test_a_broken_server_is_not_started_for_every_run_but_is_tried_again(connect, tmp_path, monkeypatch):
    starts, mended = tmp_path / "starts", tmp_path / "mended"
    settings = odd_server("count-starts", "crash", env={"STARTS": str(starts), "MARK": str(mended)})
    monkeypatch.setattr(endpoint, "RETRY_PERIOD_SECONDS", 3600)
    odd = await connect(odd=settings)
    assert (await odd.list()).warnings and (await odd.list()).warnings
    assert len(starts.read_text().split()) == 1

    monkeypatch.setattr(endpoint, "RETRY_PERIOD_SECONDS", 0)
    odd = await connect(odd=settings)
    assert odd.warnings
    mended.touch()

    async def is_back():
        return (await odd.list()).tools and not odd.warnings

    await until(is_back)


async def test_a_changed_list_reaches_later_runs(connect):
    odd = await connect(odd=odd_server())
    await odd.call("grow")

    async def has_grown():
        return "grown" in (await odd.list()).tools

    await until(has_grown)


async def test_a_restart_cannot_swap_the_tool_that_was_approved(connect, tmp_path):
    odd = await connect(odd=odd_server("new-schema", env={"MARK": str(tmp_path / "upgraded")}))
    assert odd.source.executor(CUSTOMER, odd.tools["echo"], True) == "odd"
    (tmp_path / "upgraded").touch()
    assert_outcome(await odd.call("die"), Lost)
    assert_outcome(
        await odd.source.find_executor(CUSTOMER, odd.tools["echo"], True, print),
        Unreachable,
        "has changed the schema of 'echo'",
    )
    assert_outcome(await odd.call("reply"), Unreachable, "no longer offers 'reply'")
    assert await odd.text("echo", text="hi")


@pytest.mark.slow
async def test_close_ends_even_a_stubborn_server_and_loses_its_call(connect):
    odd = await connect(odd=odd_server("stubborn"))
    pid = int(await odd.text("pid"))
    held = await odd.start("hold")
    await odd.source.close()
    assert not psutil.pid_exists(pid)
    assert_outcome(await held, Lost)
    assert_outcome(await odd.call("pid"), Unreachable)


def test_the_sdk_is_not_imported_until_a_server_is_used():
    program = """
import asyncio, sys
from turnwire_server.tools.mcp.source import McpSource
assert asyncio.run(McpSource({}).tools(("tenant", ""), [])) == ([], [])
sys.exit("mcp" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
