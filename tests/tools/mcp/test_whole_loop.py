import asyncio
import json
import signal

import psutil
import pytest

from tests.support.events import of, results, statuses, until
from tests.support.mcp_servers import as_toml, odd_server
from turnwire import Client, text_of
from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply

pytestmark = pytest.mark.slow


async def follow(run, on_progress=None):
    """All of a run's events. It approves whatever asks."""
    events = []
    async for event in run:
        events.append(event)
        if event.HasField("approval_requested"):
            await run.approve(event.approval_requested.approval_id)
        elif event.HasField("tool_progress") and on_progress:
            await on_progress()
            on_progress = None
    return events


def texts(events):
    return [text_of(result.content) for result in results(events)]


def asked(events):
    return [approval.tool_name for approval in of(events, "approval_requested")]


async def test_the_official_servers_one_on_each_transport(serve, model, filesystem_server, everything_server, tmp_path):
    rule = '[[tool_rules]]\nmatch = "write_*"\ntier = "always_confirm"\n'
    client = (await serve(rule + as_toml(files=filesystem_server, everything={"url": everything_server.url}))).client
    note = str(tmp_path / "files/note.txt")
    restarted = Gate()
    model.script = [
        Call("write_file", {"path": note, "content": "환불 완료"}),
        Call("trigger-long-running-operation", {"duration": 100, "steps": 1000}),
        Reply(calls=[Call("echo", {"message": "again"})], hold=restarted),
        Call("read_text_file", {"path": note}),
        "Done.",
    ]

    async def restart():
        everything_server.kill()
        await asyncio.to_thread(everything_server.start)
        restarted.open()

    run = await client.run("Go", mcp_servers=["files", "everything"])
    events = await follow(run, restart)
    assert statuses(events) == ["ok", "unknown", "ok", "ok"]
    assert texts(events)[2:] == ["Echo: again", "환불 완료"]
    assert (asked(events), of(events, "warning")) == (["write_file"], [])
    assert (await run.result()).text == "Done."


async def test_shared_names_a_root_any_of_and_a_missing_command(serve, model):
    service = await serve(as_toml(odd=odd_server("any-of"), twin=odd_server(), missing={"command": "no-such-server"}))
    big = 2**70 + 1
    model.script = [Call("twin_echo", {"n": big}), Call("find.user", {"id": "7"}), Call("find.user"), "Done."]
    events = await follow(await service.client.run("Go", mcp_servers=["odd", "twin", "missing"]))
    assert statuses(events) == ["ok", "ok", "error"]
    assert [json.loads(text) for text in texts(events)[:2]] == [{"n": big}, {"id": "7"}]
    assert {"odd_echo", "twin_echo"} < set(model.requests[0].tools) and len(model.requests[0].tools) == 21
    assert [warning.message for warning in of(events, "warning")] == [
        "MCP server 'missing' (no-such-server) is unavailable: the command was not found"
    ]


async def test_a_call_that_kills_its_server_is_sent_again_only_if_idempotent(serve, model):
    client = (await serve(as_toml(odd=odd_server(), safe=odd_server(idempotent_tools=["die"])))).client
    model.script = [Call("die"), Call("echo", {"a": 1}), Call("die"), "Done."]
    events = await follow(await client.run("Go", mcp_servers=["odd"]))
    assert (statuses(events), asked(events)) == (["unknown", "ok", "unknown"], ["die"])

    model.script = [Call("die"), "Done."]
    events = await follow(await client.run("Go", mcp_servers=["safe"]))
    assert statuses(events) == ["error"] and "4 tries" in texts(events)[0]


async def test_deploys_of_the_server_use_up_no_delivery_of_an_idempotent_call(serve, model):
    service = await serve("[timeouts]\ndrain = 0.001\n" + as_toml(odd=odd_server(idempotent_tools=["hold"])))
    model.script = [Call("hold"), "Done."]
    run = await service.client.run("Go", mcp_servers=["odd"])
    for _ in range(5):
        await until(run, "tool_dispatched")
        await service.restart()
    assert (await until(run, "tool_dispatched")).delivery == 6


@pytest.mark.parametrize(
    ("idempotent", "aborted", "overdue"), [([], "unknown", "unknown"), (["*"], "aborted", "timeout")]
)
async def test_an_abort_or_a_deadline_in_mid_call(serve, model, idempotent, aborted, overdue):
    odd = odd_server(idempotent_tools=idempotent)
    servers = as_toml(odd=odd, hasty={**odd, "call_timeout_seconds": 0.1})
    client = (await serve("[timeouts]\ncancel = 0.1\n" + servers)).client
    model.script = [Call("hold"), Call("cancelled"), "Done.", Call("hold"), "Done."]
    run = await client.run("Go", mcp_servers=["odd"])
    assert statuses(await follow(run, run.abort)) == [aborted]
    result = await run.result()
    assert result.receipt.stop_reason == pb.STOP_REASON_ABORTED
    assert texts(await follow(await client.run("Well?", mcp_servers=["odd"], session_id=result.session_id))) == ["1"]
    assert statuses(await follow(await client.run("Go", mcp_servers=["hasty"]))) == [overdue]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
async def test_no_process_outlives_the_server(spawn, how):
    server = await spawn(as_toml(odd=odd_server("noisy")))
    async with Client(server.address) as client:
        result = await client.invoke("pid", {}, mcp_servers=["odd"])
    child = psutil.Process(int(text_of(result.tool_result.content)))
    await server.kill(how)
    async with asyncio.timeout(20):
        while is_running(child):
            await asyncio.sleep(0.01)
    assert "xxx" not in server.log.read_text() and "Traceback" not in server.log.read_text()


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
