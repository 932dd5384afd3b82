"""Cases on following a run: requests whose acks are lost, and streams that break."""

import asyncio

import grpc

from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply
from turnwire_server.conformance.adapter import Request
from turnwire_server.conformance.exchange import Exchange
from turnwire_server.conformance.harness import DONE, Cases, Harness
from turnwire_server.conformance.verdicts import expect, require, wait_for

REFUND = Call("refund", {"order": 7})

cases = Cases()


@cases.add("acks")
async def start_ack_lost(harness: Harness) -> None:
    lost = harness.proxy.lose(pb.RunResponse, lambda frame: frame.acks)
    run_id = await harness.sdk_runs()
    require(lost.done(), "the SDK did not start its run on a Run stream")
    expect("the run after the repeated start", run_id, lost.result().acks[0].run_id)
    await _expect_all_events(harness, run_id, harness.sdk.begin("follow", run_id=run_id))


@cases.add("acks")
async def ask_answer_lost(harness: Harness) -> None:
    lost = harness.proxy.lose(pb.AskResponse, lambda _: True)
    answer = await harness.sdk.do("ask", **harness.start_fields())
    require(lost.done(), "the SDK's ask did not call Ask")
    expect("the run after the repeated ask", answer["run_id"], lost.result().run_id)
    expect("the answer's text", answer["text"], DONE)


@cases.add("acks")
async def command_ack_lost(harness: Harness) -> None:
    gate = Gate()
    run_id = await harness.sdk_runs(Reply("Thinking.", hold=gate))
    await wait_for("the model to be asked", gate.reached())
    harness.proxy.lose(pb.SendResponse, lambda _: True)
    harness.proxy.lose(pb.RunResponse, lambda frame: any(ack.input_id for ack in frame.acks))
    await harness.sdk.do("steer", run_id=run_id, text="Be brief.")
    gate.open()
    steers = [event for event in await harness.log_of(run_id) if event.HasField("input_queued")]
    expect("how many steers the run got", len(steers), 1)


@cases.add("acks")
async def events_before_their_ack(harness: Harness) -> None:
    gate = Gate()
    run_id = await harness.sdk_runs(Reply("Thinking.", hold=gate))
    following = harness.sdk.begin("follow", run_id=run_id)
    await wait_for("the model to be asked", gate.reached())
    events_given = asyncio.Event()
    held: list[pb.Ack] = []

    async def delay_the_answer(frame: pb.SendResponse, exchange: Exchange) -> bool:
        await events_given.wait()
        return True

    async def take_out_the_ack(frame: pb.RunResponse, exchange: Exchange) -> bool:
        if any(ack.input_id for ack in frame.acks) and not events_given.is_set():
            held.append(frame.acks.pop())
        return True

    harness.proxy.add_filter(pb.SendResponse, delay_the_answer)
    harness.proxy.add_filter(pb.RunResponse, take_out_the_ack)
    steering = harness.sdk.begin("steer", run_id=run_id, text="Be brief.")
    await following.event("input_queued")
    events_given.set()
    # The ack's after_sequence is now behind the cursor. An SDK that takes it repeats events after the cut.
    stream = harness.proxy.calls("Run")[-1]
    stream.send(pb.RunResponse(acks=held))
    await steering.result()
    stream.end()
    gate.open()
    await _expect_all_events(harness, run_id, following)


@cases.add("acks")
async def command_after_the_end(harness: Harness) -> None:
    gate = Gate()
    run_id = await harness.sdk_runs(Reply("Thinking.", hold=gate))
    await wait_for("the model to be asked", gate.reached())
    await harness.sdk.do("abort", run_id=run_id)
    expect("the stop reason", (await harness.sdk.do("follow", run_id=run_id))["stop_reason"], pb.STOP_REASON_ABORTED)
    await harness.sdk.begin("steer", run_id=run_id, text="Too late.").expect_error("RUN_ENDED")


@cases.add("cursor", kills_server=True)
async def server_killed_while_approval_waits(harness: Harness) -> None:
    run_id = await harness.sdk_runs(REFUND, tools=True)
    following = harness.sdk.begin("follow", run_id=run_id)
    await harness.previewed()
    approval = await following.event("approval_requested")
    async with harness.server_killed():
        approving = harness.sdk.begin("approve", run_id=run_id, approval_id=approval.approval_id)
    await approving.result()
    await harness.previewed()
    (await harness.sdk.invoked("refund")).answer("return", "Refunded.")
    await _expect_all_events(harness, run_id, following)
    await harness.expect_results(run_id, (pb.TOOL_STATUS_OK, "Refunded."))


@cases.add(
    "cursor",
    cancelled_by_a_proxy={"code": grpc.StatusCode.CANCELLED},
    internal_from_a_proxy={"code": grpc.StatusCode.INTERNAL},
)
async def goes_on_after(harness: Harness, code: grpc.StatusCode) -> None:
    harness.cut_after("model_call_started", code)
    harness.cut_after("step_ended", code)
    run_id = await harness.sdk_runs()
    await _expect_all_events(harness, run_id, harness.sdk.begin("follow", run_id=run_id))


@cases.add("cursor")
async def error_with_a_reason_is_final(harness: Harness) -> None:
    gate = Gate()
    run_id = await harness.sdk_runs(Reply("Thinking.", hold=gate))
    harness.cut_after("model_call_ended", grpc.StatusCode.INTERNAL, reason="INTERNAL")
    gate.open()
    await harness.sdk.begin("follow", run_id=run_id).expect_error("INTERNAL")


@cases.add("cursor")
async def heartbeats(harness: Harness) -> None:
    async def add_an_empty_frame(frame: pb.RunResponse, exchange: Exchange) -> bool:
        exchange.send(frame)
        exchange.send(pb.RunResponse())
        return False

    harness.proxy.add_filter(pb.RunResponse, add_an_empty_frame)
    run_id = await harness.sdk_runs()
    await _expect_all_events(harness, run_id, harness.sdk.begin("follow", run_id=run_id))


@cases.add("cursor")
async def attach_to_an_ended_run(harness: Harness) -> None:
    run_id = (await harness.observer.ask("Go.", model=harness.model)).run_id
    last = (await harness.log_of(run_id))[-1].sequence
    for after_sequence in (3, last):
        await harness.sdk.do("attach", run_id=run_id, after_sequence=after_sequence)
        await _expect_all_events(harness, run_id, harness.sdk.begin("follow", run_id=run_id), after_sequence)


@cases.add("cursor")
async def replayed_suspension(harness: Harness) -> None:
    harness.script = [REFUND]
    asking = harness.sdk.begin("ask", **harness.start_fields(tools=True))
    await harness.previewed()
    answer = await asking.result()
    run_id = answer["run_id"]
    approval = await harness.observe(run_id, "approval_requested")
    expect("the pending approvals", answer["pending_approvals"], [approval.approval_id])
    await harness.observer.approve(approval.approval_id)
    await harness.previewed()
    refund = await harness.sdk.invoked("refund")
    await harness.sdk.do("attach", run_id=run_id, after_sequence=0)
    following = harness.sdk.begin("follow", run_id=run_id)
    await following.event("tool_dispatched")
    refund.answer("return", "Refunded.")
    await _expect_all_events(harness, run_id, following)


@cases.add("cursor")
async def watch_from_a_cursor(harness: Harness) -> None:
    gate = Gate()
    harness.script = [Reply(DONE, hold=gate)]
    ack = await harness.observer.start("Go.", model=harness.model)
    await wait_for("the model to be asked", gate.reached())
    harness.cut_after("model_call_started", grpc.StatusCode.INTERNAL)
    watching = harness.sdk.begin("watch", session_id=ack.session_id, after_sequence=2)
    await watching.event("model_call_started")
    gate.open()
    await watching.result()
    await harness.expect_whole_log(ack.run_id, watching.events, after_sequence=2)


async def _expect_all_events(harness: Harness, run_id: str, following: Request, after_sequence: int = 0) -> None:
    result = await following.result()
    await harness.expect_whole_log(run_id, following.events, after_sequence)
    expect("the run's text and stop reason", (result["text"], result["stop_reason"]), (DONE, pb.STOP_REASON_COMPLETED))
