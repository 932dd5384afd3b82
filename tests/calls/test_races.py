"""Each wait and each command that ends one: through a crash at every append, and raced against the others."""

import asyncio
import itertools
from collections import Counter
from contextlib import suppress

import pytest

from tests.support.clock import ManualClock
from tests.support.events import kind, of, replay, results, until
from tests.support.faults import QUICK_STOP, Crash, RawHost
from tests.support.promises import check
from tests.support.servers import Service, write_config
from turnwire import Deferred, OutcomeUnknown, ToolContext, TurnwireError, tool
from turnwire import v1 as pb
from turnwire.content import text_of
from turnwire.testing import Call, Reply

pytestmark = pytest.mark.slow


STEPS = [
    [Call("wire"), Call("ask_user", {"question": "Sure?"}), Call("refund", {"cents": 90})],
    [Call("charge"), Call("ship")],
    [Call("ship")],
    [],
]


async def play_every_wait(client, model):
    """A deferred call, a question, an edited approval, an aside, a reconciliation, and a resolution of a repeat."""
    effects = []

    async def act(context: ToolContext, cents: int = 0):
        effects.append((context.tool_name, cents))
        if context.tool_name in ("charge", "ship"):
            raise OutcomeUnknown("no answer")
        return Deferred() if context.tool_name == "wire" else "refunded"

    tools = [
        tool(act, name="wire"),
        tool(act, name="refund", needs_approval=lambda cents: cents > 50),
        tool(act, name="charge", reconcile=lambda _: "charge 7"),
        tool(act, name="ship"),
    ]
    await client.host("desk", tools).start()
    model.requests.clear()
    model.script = lambda request: Reply("done", STEPS[request.step] if "wire" in request.tools else [])
    run, seen = await client.run("go", toolsets=["desk"], builtin_tools=["ask_user"]), []
    async for event in run:
        seen += [event] * bool(event.sequence)
        approval = event.approval_requested
        if kind(event) == "call_waiting":
            await run.resolve_call(event.call_waiting.call_id, f"{event.call_waiting.tool_name} is done")
        elif approval.cause == pb.APPROVAL_CAUSE_HOOK:
            await client.ask("any news?", session_id=run.session_id, on_busy="aside")
            await run.approve(approval.approval_id, arguments={"cents": 45})
        elif approval.cause == pb.APPROVAL_CAUSE_UNKNOWN_OUTCOME:
            [unknown] = [each async for each in client.list_calls()]
            await run.resolve_call(unknown.call_id, "parcel 8")
    assert seen == [each for each in await replay(client, run.session_id) if each.run_id == run.run_id]
    assert seen[-1].run_ended.receipt.stop_reason == pb.STOP_REASON_COMPLETED
    assert Counter(effects) == Counter([("wire", 0), ("refund", 45), ("charge", 0), ("ship", 0)])
    assert Counter(each.status for each in results(seen)) == {
        1: 3,
        pb.TOOL_STATUS_UNKNOWN: 2,
        pb.TOOL_STATUS_SKIPPED: 1,
    }
    for truth in (
        b"wire is done",
        b"ask_user is done",
        b"any news?",
        b"changed the arguments",
        b"charge 7",
        b"parcel 8",
    ):
        assert model.requests[-1].raw.count(truth) == 1, truth
    assert [each async for each in client.list_calls()] == []


@pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
async def test_every_wait_survives_a_crash_at_each_append(tmp_path, model, caplog, after):
    config = write_config(tmp_path, model, QUICK_STOP)
    for number in itertools.count(1):
        clock, appends = ManualClock(), itertools.count(1)
        with pytest.MonkeyPatch.context() as patch:
            crash = Crash(patch, lambda _, appends=appends, number=number: next(appends) == number, after=after)
            async with asyncio.timeout(30), Service(config, tmp_path / f"{number}.db", clock=clock) as service:
                recovery = asyncio.create_task(crash.recover(service, clock))
                try:
                    await play_every_wait(service.client, model)
                finally:
                    recovery.cancel()
        if not crash.happened.is_set():
            break
    assert number > 20
    assert not [each.getMessage() for each in caplog.records if each.levelname == "ERROR"]


@pytest.mark.parametrize("rival", ["timeout", "abort", "steer", "second result", "host's answer"])
async def test_a_result_races_whatever_else_can_end_its_wait(serve, model, clock, rival):
    """Whichever comes first, the call has one result, and a result that was acknowledged reaches the model once."""
    service = await serve(clock=clock)
    client, host = service.client, await RawHost(service.address).connect()
    model.script = lambda request: "done" if request.results else Call("pay")

    async def attempt(delay, action):
        for _ in range(delay):
            await client.get_run(run.run_id)
        with suppress(TurnwireError):
            return await action()

    async def time_out():
        clock.advance(60)

    async def answer_late():
        await host.answer(call, "other result")
        await host.ack_of(call, times=2)

    for delays in [(0, 0), (0, 1), (1, 0), (0, 3), (3, 0), (8, 0)]:
        run = await client.run("go", toolsets=["bank"])
        call = await host.next("call")
        await host.send(results=[pb.CallResult(token=call.token, cancelled=True, deferred={"timeout_seconds": 60})])
        await until(run, "run_waiting")
        rivals = {
            "timeout": time_out,
            "abort": run.abort,
            "steer": lambda run=run: run.steer("stop"),
            "second result": lambda run=run, call=call: run.resolve_call(call.call_id, "other result"),
            "host's answer": answer_late,
        }
        resolve = lambda run=run, call=call: run.resolve_call(call.call_id, "our result")  # noqa: E731
        accepted, _ = await asyncio.gather(attempt(delays[0], resolve), attempt(delays[1], rivals[rival]))
        await run.result()
        await client.ask("and?", session_id=run.session_id)
        events = await replay(client, run.session_id)
        check(events)
        told = [model.requests[-1].raw.count(each) for each in (b"our result", b"other result")]
        assert told == ([1, 0] if accepted else [0, 1])
        assert accepted or rival in ("second result", "host's answer")
        [result] = results(events)
        notes = [each for each in of(events, "message_added") if each.label == "late_result"]
        assert len(notes) == (result.status == pb.TOOL_STATUS_UNKNOWN), text_of(result.content)
    assert [each async for each in client.list_calls()] == []
    await host.drop()


async def test_a_resolution_races_the_reply_that_repeats_the_call(client, model):
    paid = []

    async def pay() -> str:
        paid.append(1)
        raise OutcomeUnknown("no answer")

    model.script = lambda request: "done" if b"payment 77" in request.raw else Call("pay")
    for delay in range(8):
        run = await client.run("go", tools=[pay])
        unknown = await until(run, "call_unknown")
        for _ in range(delay):
            await client.get_run(run.run_id)
        await run.resolve_call(unknown.call_id, "payment 77")
        assert ((await run.result()).text, len(paid)) == ("done", delay + 1)
        check(await replay(client, run.session_id))
