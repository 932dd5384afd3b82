"""Cases on calls and their tokens: each runs once, and its result is kept until the server has it."""

import asyncio

from turnwire import text_of
from turnwire import v1 as pb
from turnwire_server.conformance.harness import MADE_UP_TOKEN, PAID, Cases, Harness
from turnwire_server.conformance.verdicts import expect, require, wait_for

cases = Cases()


@cases.add("results", kills_server=True)
async def server_killed_before_the_result(harness: Harness) -> None:
    run_id, pay = await harness.call_running()
    async with harness.server_killed():
        pay.answer("return", "Paid.")
    await _expect_token_held(harness)
    await harness.expect_results(run_id, PAID)


@cases.add("results", kills_server=True)
async def server_killed_before_the_ack(harness: Harness) -> None:
    run_id, pay = await harness.call_running()
    ack = harness.proxy.lose(pb.HostResponse, lambda frame: frame.acked_tokens, cut=False)
    pay.answer("return", "Paid.")
    await wait_for("the server's ack", ack)
    async with harness.server_killed():
        pass
    await _expect_token_held(harness)
    expect("the result that was sent again", await harness.result_sent(number=2), await harness.result_sent())
    await harness.expect_results(run_id, PAID)


@cases.add("results")
async def lost_in_transit(harness: Harness) -> None:
    run_id, pay = await harness.call_running()
    harness.proxy.lose(pb.HostRequest, lambda frame: frame.results)
    pay.answer("return", "Paid.")
    await _expect_token_held(harness)
    await harness.expect_results(run_id, PAID)


async def _expect_token_held(harness: Harness) -> None:
    expect("the held tokens", list((await harness.next_hello()).held_tokens), [harness.deliveries[0].token])


@cases.add("delivery")
async def call_lost_in_transit(harness: Harness) -> None:
    harness.proxy.lose(pb.HostResponse, lambda frame: frame.calls)
    run_id, pay = await harness.call_running()
    pay.answer("return", "Paid.")
    await harness.expect_results(run_id, PAID)


@cases.add("delivery")
async def held_token_comes_again(harness: Harness) -> None:
    run_id, pay = await harness.call_running()
    harness.host_streams[-1].send(pb.HostResponse(calls=harness.deliveries))
    await _read_so_far(harness)
    harness.sdk.check_nothing_else_ran()
    pay.answer("return", "Paid.")
    await harness.expect_results(run_id, PAID)


@cases.add("delivery")
async def one_call_id_under_two_tokens(harness: Harness) -> None:
    run_id, first = await harness.call_running("lookup")
    harness.deliver(harness.deliveries[0])
    second = await harness.sdk.invoked("lookup")
    expect("the call_id that the tool got", [first.call_id, second.call_id], [harness.deliveries[0].call_id] * 2)
    second.answer("return", "Second.")
    expect("the second token's answer", text_of((await harness.result_sent(MADE_UP_TOKEN)).output.content), "Second.")
    first.answer("return", "First.")
    await harness.expect_results(run_id, (pb.TOOL_STATUS_OK, "First."))


@cases.add("delivery")
async def overlapping_calls(harness: Harness) -> None:
    await harness.host()
    run_id = await harness.model_calls("lookup", "lookup", "lookup")
    running = [await harness.sdk.invoked("lookup") for _ in range(3)]
    for each in reversed(running):
        each.answer("return", f"Order {each.order}.")
    await harness.expect_results(run_id, *((pb.TOOL_STATUS_OK, f"Order {order}.") for order in (1, 2, 3)))


@cases.add("delivery")
async def tool_that_is_not_hosted(harness: Harness) -> None:
    await harness.host()
    await _read_so_far(harness)
    result = await harness.result_sent(MADE_UP_TOKEN)
    result.ClearField("cancelled")  # The server allows it beside another answer.
    expect("the result", result, pb.CallResult(token=MADE_UP_TOKEN, not_started=True))


@cases.add("cancel")
async def running_call(harness: Harness) -> None:
    run_id, pay = await harness.call_running()
    await _abort(harness, run_id)
    await _expect_stopped(harness, pay.cancelled)
    await harness.expect_results(run_id, (pb.TOOL_STATUS_UNKNOWN, ""))


@cases.add("cancel")
async def issued_while_disconnected(harness: Harness) -> None:
    run_id, pay = await harness.call_running()
    with harness.network.down():
        await _abort(harness, run_id)
        await harness.log_of(run_id)
    await _expect_stopped(harness, pay.cancelled)


@cases.add("cancel")
async def finished_call(harness: Harness) -> None:
    run_id, pay = await harness.call_running()
    lost = harness.proxy.lose(pb.HostRequest, lambda frame: frame.results, cut=False)
    pay.answer("return", "Paid.")
    await wait_for("the result", lost)
    harness.host_streams[-1].send(pb.HostResponse(cancel=harness.deliveries[0].token))
    harness.host_streams[-1].end()
    await harness.expect_results(run_id, PAID)


@cases.add("cancel")
async def unknown_call(harness: Harness) -> None:
    run_id, pay = await harness.call_running()
    harness.host_streams[-1].send(pb.HostResponse(cancel="no-such-token"))
    await _read_so_far(harness)
    pay.answer("return", "Paid.")
    await harness.expect_results(run_id, PAID)
    require(not harness.results_sent("no-such-token"), "the SDK answered a cancel for a token that it does not hold")


async def _abort(harness: Harness, run_id: str) -> None:
    await harness.observer.send(pb.Command(run_id=run_id, abort=pb.Stop()))


async def _expect_stopped(harness: Harness, cancelled: asyncio.Event) -> None:
    await wait_for("the tool to be cancelled", cancelled.wait())
    result = await harness.result_sent()
    expect("the result", result, pb.CallResult(token=result.token, cancelled=True))


async def _read_so_far(harness: Harness) -> None:
    """Returns once the SDK has read every frame until now, which it shows by answering a call that it cannot run."""
    harness.deliver(pb.Call(call_id="call", toolset=harness.name, tool_name="no_such_tool"))
    await harness.result_sent(MADE_UP_TOKEN)
