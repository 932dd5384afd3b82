"""Tools and hooks, through both clients, on a real server."""

import asyncio
import datetime
import subprocess
import sys
import threading
from functools import partial, wraps

import pytest
from pydantic import BaseModel

from turnwire import (
    Client,
    Deny,
    Image,
    Tier,
    ToolContext,
    ToolError,
    ToolOutput,
    TurnwireError,
    hosting,
    text_of,
    tool,
)
from turnwire import v1 as pb
from turnwire.testing import Call


class Trip(BaseModel):
    day: datetime.date


def echo(text: str) -> str:
    return text


def closure(tier=Tier.READ_ONLY):
    @tool(tier=tier)
    def which():
        return "this one"

    return which


async def test_what_a_tool_returns_or_raises(sdk):
    cases = [
        ("text", False, "text"),
        ([1, "가"], False, '[1,"가"]'),
        (Trip(day="2026-01-02"), False, '{"day":"2026-01-02"}'),
        (ToolOutput("no stock", is_error=True), True, "no stock"),
        (KeyError("kettle"), True, "KeyError: 'kettle'"),
        (SystemExit(2), True, "SystemExit: 2"),
        (StopIteration(), True, "StopIteration"),
        (ToolError("no such order"), True, "no such order"),
        (object(), False, "the tool ran, but its result cannot be sent"),
        ("paid \ud83d", False, "paid \ufffd"),
        ({"note": ["paid \ud83d"]}, False, '{"note":["paid \ufffd"]}'),
        ({"\ud83d": "paid"}, False, '"paid"'),
        (ToolOutput("paid", details=object()), False, "paid"),
        (ToolOutput(object(), is_error=True), True, "cannot be sent"),
        ("x" * 2**25, False, "the limit is 32 MiB"),
        (None, False, ""),
    ]

    def give(index: int):
        if isinstance(value := cases[index][0], BaseException):
            raise value
        return value

    for index, (_, fails, text) in enumerate(cases):
        result = await sdk.invoke("give", {"index": index}, tools=[give])
        assert result.tool_result.status == (pb.TOOL_STATUS_ERROR if fails else pb.TOOL_STATUS_OK), index
        assert text in result.text


async def test_a_cancellation_from_inside_a_tool_leaves_its_outcome_unknown(sdk):
    def pay():
        raise asyncio.CancelledError

    result = await sdk.invoke("pay", tools=[pay])
    assert result.tool_result.status == pb.TOOL_STATUS_UNKNOWN and "CancelledError" in result.text


async def test_images_details_and_declared_types(sdk):
    async def ticket(trip: Trip):
        return ToolOutput([trip.day.strftime("%A"), Image(b"png")], details={"seat": 7})

    result = (await sdk.invoke("ticket", {"trip": {"day": "2026-01-02"}}, tools=[ticket])).tool_result
    assert (result.content[0].text, result.content[1].image.data, result.details_json) == (
        "Friday",
        b"png",
        '{"seat":7}',
    )
    assert "day" in (await sdk.invoke("ticket", {"trip": {"day": "soon"}}, tools=[ticket])).text


async def test_a_lenient_tool_gets_what_came(sdk):
    @tool(lenient=True)
    def count(n: int):
        return repr(n)

    assert (await sdk.invoke("count", {"n": "a few", "extra": 1}, tools=[count])).text == "'a few'"


async def test_the_context_progress_and_cancellation(sdk, model):
    contexts = []

    @tool(tier=Tier.READ_ONLY)
    async def dig(context: ToolContext):
        contexts.append(context)
        context.progress("digging")
        await asyncio.Event().wait()

    model.script = [Call("dig")]
    run = await sdk.run("Dig", tools=[dig], metadata={"user": "7"})
    async for event in run:
        if event.tool_progress.text == "digging":
            await run.abort()
    result = (await run.result()).messages[-1].content[0].tool_result
    (context,) = contexts
    assert result.status == pb.TOOL_STATUS_ABORTED
    assert (context.call_id, context.run_id, context.session_id) == (result.call_id, run.run_id, run.session_id)
    assert (context.source, context.metadata, context.cancelled) == (pb.RUN_SOURCE_USER, {"user": "7"}, True)


async def test_thread_tools_do_not_starve_each_other(server):
    together = threading.Barrier(50)

    def meet():
        return together.wait(20)

    async with Client(server.address) as client:
        results = await asyncio.gather(*(client.invoke("meet", tools=[meet]) for _ in range(50)))
    assert sorted(int(result.text) for result in results) == list(range(50))


async def test_hooks(sdk):
    def before(context):
        verdicts = {"deny": Deny("not that"), "swap": {"text": "swapped"}, "false": False}
        return verdicts.get(context.arguments["text"])

    async def after(context, output):
        if text_of(output.content) == "crash":
            raise OSError("redactor down")
        return "[hidden]" if text_of(output.content) == "secret" else None

    async def invoke(text):
        result = await sdk.invoke("echo", {"text": text}, tools=[echo], before_tool=before, after_tool=after)
        return result.tool_result.status, result.text

    for text, expected in {"plain": "plain", "swap": "swapped", "secret": "[hidden]"}.items():
        assert await invoke(text) == (pb.TOOL_STATUS_OK, expected)
    for text, cause in {"deny": "not that", "false": "must return None"}.items():
        status, shown = await invoke(text)
        assert status == pb.TOOL_STATUS_BLOCKED
        assert cause in shown
    _, withheld = await invoke("crash")
    assert "redactor down" in withheld
    assert "crash" not in withheld


async def test_a_named_toolset_serves_another_client_until_it_is_stopped(sdk, connect, server):
    async with sdk.host("shared", [echo]) as hosted:
        serving = asyncio.create_task(hosted.serve())
        assert (await connect(server.address).invoke("echo", {"text": "hi"}, toolsets=["shared"])).text == "hi"
        assert not serving.done()
    await serving


async def test_a_preview_that_is_the_tools_own_dry_run_stays_dry(sdk):
    paid = []

    def pay(cents: int, dry_run: bool = False) -> str:
        paid.extend([] if dry_run else [cents])
        return f"{cents} cents"

    gated = tool(pay, tier=Tier.ALWAYS_CONFIRM, preview=partial(pay, dry_run=True))
    [approval] = (await sdk.invoke("pay", {"cents": 5, "dry_run": False}, tools=[gated])).pending_approvals
    assert (approval.preview, paid) == ("5 cents", [])


async def test_what_a_partial_binds_is_not_the_models_to_change_under_any_wrapper(sdk):
    def pay(cents: int, customer: str, **more: str) -> str:
        return customer

    bound = tool(partial(pay, customer="own"))
    for wrapped in (bound, tool(bound, timeout=5), wraps(bound)(lambda **arguments: bound(**arguments))):
        assert (await sdk.invoke("pay", {"cents": 5, "customer": "other"}, tools=[wrapped])).text == "own"


async def test_a_refused_request_leaves_no_closure_to_serve_another_with_its_id(sdk, connect, server):
    def paying(account):
        return [tool(lambda: account, name="pay", tier=Tier.ALWAYS_CONFIRM)]

    with pytest.raises(TurnwireError, match="no session"):
        await sdk.invoke("pay", session_id="ses_gone", tools=paying("stale"), request_id="order-7")
    waiting = await sdk.invoke("pay", user_key="own", tools=paying("own"), request_id="order-7")
    with pytest.raises(TurnwireError, match="already used"):
        await connect(server.address).invoke("pay", user_key="other", tools=paying("other"), request_id="order-7")
    await sdk.approve(waiting.pending_approvals[0].approval_id)
    assert (await sdk.wait(waiting)).text == "own"


async def test_a_stopped_toolset_does_not_pretend_to_start_again(sdk):
    async with (hosted := sdk.host("shop", [echo])):
        pass
    with pytest.raises(RuntimeError, match="was stopped"):
        await hosted.start()


async def test_only_a_stream_can_abort_on_disconnect(sdk):
    for verb in (sdk.ask, sdk.start):
        with pytest.raises(TurnwireError, match="only a Run stream"):
            await verb("Hi", on_disconnect="abort")


async def test_a_refused_toolset_leaves_the_stream_working(sdk):
    with pytest.raises(TurnwireError, match="echo"):
        await sdk.run("Hi", tools=[echo, echo])
    assert (await sdk.invoke("echo", {"text": "hi"}, tools=[echo])).text == "hi"


async def test_a_new_client_takes_back_a_runs_tools(sdk, connect, server, model):
    model.script = [Call("which"), "done"]
    waiting = await sdk.ask("Go", tools=[closure(Tier.ALWAYS_CONFIRM)])
    await sdk.close()
    run = await connect(server.address).attach(waiting.run_id, tools=[closure(Tier.ALWAYS_CONFIRM)])
    await run.approve(waiting.pending_approvals[0].approval_id)
    assert (await run.result()).receipt.tools.ok == 1


async def test_private_toolsets_are_reused_and_dropped_unless_a_run_needs_them(server, monkeypatch):
    monkeypatch.setattr(hosting, "SPARE_TOOLSETS", 2)
    async with Client(server.address) as client:
        twice = [await client.invoke("echo", {"text": ""}, tools=[echo]) for _ in range(2)]
        first, second = [(await client.get_run(result.run_id)).private_toolsets for result in twice]
        assert first == second != []

        suspended = await client.invoke("which", tools=[closure(Tier.ALWAYS_CONFIRM)])
        for _ in range(20):
            await client.invoke("which", tools=[closure()])
        assert len(client._host._toolsets) < 10
        await client.approve(suspended.pending_approvals[0].approval_id)
        assert (await client.wait(suspended)).text == "this one"


async def test_closing_delivers_the_result_of_a_running_call(sdk, connect, server, model):
    running = threading.Event()

    async def slow():
        running.set()
        await asyncio.sleep(0.1)
        return "finished"

    model.script = [Call("slow"), "done"]
    ack = await sdk.start("Go", tools=[slow])
    await asyncio.to_thread(running.wait, 20)
    await sdk.close()
    await (await connect(server.address).attach(ack.run_id)).result()
    assert model.requests[-1].results == ["finished"]


PROGRAM = """
import asyncio, sys
from turnwire import Client, SyncClient, Tier, tool

@tool(tier=Tier.ALWAYS_CONFIRM)
def risky(): ...

async def main():
    async with Client(sys.argv[1]) as client:
        await client.attach((await client.invoke("risky", tools=[risky])).run_id)
    for task in asyncio.all_tasks() - {asyncio.current_task()}:  # On a busy machine, gRPC's own are slow to end.
        assert "turnwire" not in repr(task), task
        await asyncio.wait_for(task, 20)

asyncio.run(main())
for close in (True, False):
    client = SyncClient(sys.argv[1])
    client.attach(client.invoke("risky", tools=[risky]).run_id)
    if close:
        client.close()
"""


async def test_a_program_with_live_streams_exits_in_silence(server):
    command = [sys.executable, "-W", "error", "-c", PROGRAM, server.address]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
