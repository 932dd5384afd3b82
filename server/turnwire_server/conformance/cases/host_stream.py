"""Cases on the life of a Host stream: its breaks, its registrations and its end."""

import grpc

from turnwire import v1 as pb
from turnwire_server.conformance.adapter import Adapter, Request, SdkClient
from turnwire_server.conformance.exchange import Exchange
from turnwire_server.conformance.harness import PAID, Cases, Harness
from turnwire_server.conformance.verdicts import expect, require, wait_for

UNKNOWN_FIELD = b"\xba\x3e\x00"  # Field 999, empty: a kind from a later version of the protocol.

cases = Cases()


@cases.add("host-stream")
async def frozen_server(harness: Harness) -> None:
    run_id, pay = await harness.call_running()
    harness.network.freeze()
    pay.answer("return", "Paid.")
    await harness.next_hello()
    await harness.expect_results(run_id, PAID)


@cases.add(
    "host-stream",
    ends_with_ok={"code": grpc.StatusCode.OK},
    cancelled_by_a_proxy={"code": grpc.StatusCode.CANCELLED},
    internal_from_a_proxy={"code": grpc.StatusCode.INTERNAL},
)
async def survives_its_end(harness: Harness, code: grpc.StatusCode) -> None:
    run_id, pay = await harness.call_running()
    [first] = harness.host_streams
    first.end(code)
    hello = await harness.next_hello()
    expect("the instance_id on the second stream", hello.instance_id, first.requests[0].hello.instance_id)
    expect("the held tokens", list(hello.held_tokens), [harness.deliveries[0].token])
    require(not pay.cancelled.is_set(), "the SDK cancelled a running tool because its stream ended")
    pay.answer("return", "Paid.")
    await harness.expect_results(run_id, PAID)
    await _still_serves(harness)


@cases.add("host-stream")
async def fresh_instance_id(harness: Harness) -> None:
    await harness.host()
    async with Adapter(harness.adapter.command) as second_process:
        # The same names, since an id must not be made from them.
        other = SdkClient(second_process, harness.name)
        await other.do("connect", address=harness.network.address)
        await other.do("host", toolset=harness.name, hooks=False)
    ids = {each.requests[0].hello.instance_id for each in harness.host_streams}
    require(len(ids) == 2, "two processes said hello with the same instance_id")


@cases.add("host-stream")
async def refused_registration(harness: Harness) -> None:
    await harness.host()
    too_long = "x" * 150
    await harness.sdk.begin("host", toolset=too_long, hooks=False).expect_error("INVALID_FIELD")
    harness.host_streams[-1].end()
    await _still_serves(harness, after_streams=len(harness.host_streams))
    names = [frame.register.name for frame in harness.proxy.frames(pb.HostRequest)]
    expect("how often the refused toolset was registered", names.count(too_long), 1)


@cases.add("host-stream")
async def registration_unavailable(harness: Harness) -> None:
    async def refuse_the_first(frame: pb.HostResponse, exchange: Exchange) -> bool:
        if frame.HasField("toolset_ack") and frame is harness.proxy.frames(pb.HostResponse)[0]:
            code = grpc.StatusCode.UNAVAILABLE.value[0]
            frame.toolset_ack.error.CopyFrom(pb.Refusal(code=code, reason="STORE_UNAVAILABLE", message="Try again."))
        return True

    harness.proxy.add_filter(pb.HostResponse, refuse_the_first)
    await harness.host()
    registrations = [frame for frame in harness.proxy.frames(pb.HostRequest) if frame.HasField("register")]
    require(len(registrations) > 1, "the SDK took an ack with UNAVAILABLE for an acceptance")
    await _still_serves(harness)


@cases.add("host-stream")
async def empty_and_unknown_frames(harness: Harness) -> None:
    run_id, pay = await harness.call_running()
    ack = harness.proxy.lose(pb.HostResponse, lambda frame: frame.acked_tokens, cut=False)
    pay.answer("return", "Paid.")
    await harness.expect_results(run_id, PAID)
    unknown = pb.HostResponse.FromString(UNKNOWN_FIELD)
    unknown.acked_tokens.extend((await wait_for("the server's ack", ack)).acked_tokens)
    [first] = harness.host_streams
    for frame in (pb.HostResponse(), pb.HostResponse(error=pb.Refusal(code=3, message="Never mind.")), unknown):
        first.send(frame)
    first.end()
    expect("the tokens held after their ack", list((await harness.next_hello()).held_tokens), [])


async def _still_serves(harness: Harness, after_streams: int = 0) -> None:
    await harness.next_hello(after_streams)
    run_id = await harness.model_calls("lookup")
    (await harness.sdk.invoked("lookup")).answer("return", "Found.")
    await harness.expect_results(run_id, (pb.TOOL_STATUS_OK, "Found."))


@cases.add("drain")
async def finishes_running_calls(harness: Harness) -> None:
    run_id, pay = await harness.call_running()
    closing = await _begin_to_close(harness)
    pay.answer("return", "Paid.")
    await closing.result()
    require(not pay.cancelled.is_set(), "the SDK cancelled a tool before its grace was over")
    await harness.expect_results(run_id, PAID)


@cases.add("drain")
async def outlasts_a_broken_stream(harness: Harness) -> None:
    run_id, pay = await harness.call_running()
    closing = await _begin_to_close(harness)
    harness.proxy.lose(pb.HostRequest, lambda frame: frame.results)
    pay.answer("return", "Paid.")
    await closing.result()
    require(len(harness.host_streams) > 1, "the client closed although its result had no ack")
    again = [frame for frame in harness.host_streams[-1].requests if frame.HasField("register")]
    require(not again, "the SDK registered a toolset again that it had withdrawn")
    await harness.expect_results(run_id, PAID)


@cases.add("drain")
async def abandons_what_takes_too_long(harness: Harness) -> None:
    run_id, pay = await harness.call_running()
    await harness.sdk.do("close", grace_ms=100)
    require((await harness.result_sent()).abandoned, "the result lacks `abandoned`")
    await wait_for("the abandoned tool to be cancelled", pay.cancelled.wait())
    await harness.expect_results(run_id, (pb.TOOL_STATUS_UNKNOWN, ""))


async def _begin_to_close(harness: Harness) -> Request:
    closing = harness.sdk.begin("close", grace_ms=120_000)
    await harness.proxy.first("the SDK to unregister its toolset", pb.HostRequest, lambda frame: frame.unregister)
    return closing
