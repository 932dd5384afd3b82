"""Cases on calls and their tokens: each runs once, and its result is kept until the server has it."""

import asyncio
import copy

from turnwire import text_of
from turnwire import v1 as pb
from turnwire_server.conformance.proxy import Exchange
from turnwire_server.conformance.trial import Family, Trial
from turnwire_server.conformance.verdicts import expect, require, wait_for

PAID = (pb.TOOL_STATUS_OK, "Paid.")
MADE_UP_TOKEN = "made-up-by-the-kit"

results = Family("results")
delivery = Family("delivery")
cancel = Family("cancel")


@results.case_that_kills
async def server_killed_before_the_result(trial: Trial) -> None:
    await trial.host()
    run_id = await trial.model_calls("pay")
    pay = await trial.sdk.invoked("pay")
    async with trial.server_killed():
        pay.answer("return", "Paid.")
    await _expect_token_held(trial)
    await trial.expect_results(run_id, PAID)


@results.case_that_kills
async def server_killed_before_the_ack(trial: Trial) -> None:
    await trial.host()
    run_id = await trial.model_calls("pay")
    ack = trial.proxy.lose(pb.HostResponse, lambda frame: frame.acked_tokens, cut=False)
    (await trial.sdk.invoked("pay")).answer("return", "Paid.")
    await wait_for("the server's ack", ack)
    async with trial.server_killed():
        pass
    await _expect_token_held(trial)
    expect("the result that was sent again", await trial.result_sent(number=2), await trial.result_sent())
    await trial.expect_results(run_id, PAID)


@results.case
async def lost_in_transit(trial: Trial) -> None:
    await trial.host()
    trial.proxy.lose(pb.HostRequest, lambda frame: frame.results)
    run_id = await trial.model_calls("pay")
    (await trial.sdk.invoked("pay")).answer("return", "Paid.")
    await _expect_token_held(trial)
    await trial.expect_results(run_id, PAID)


async def _expect_token_held(trial: Trial) -> None:
    expect("the held tokens", list((await trial.next_hello()).held_tokens), [trial.deliveries[0].token])


@delivery.case
async def call_lost_in_transit(trial: Trial) -> None:
    await trial.host()
    trial.proxy.lose(pb.HostResponse, lambda frame: frame.calls)
    run_id = await trial.model_calls("pay")
    (await trial.sdk.invoked("pay")).answer("return", "Paid.")
    await trial.expect_results(run_id, PAID)


@delivery.case
async def held_token_comes_again(trial: Trial) -> None:
    await trial.host()
    run_id = await trial.model_calls("pay")
    pay = await trial.sdk.invoked("pay")
    trial.host_streams[-1].send(pb.HostResponse(calls=trial.deliveries))
    await _read_so_far(trial)
    trial.sdk.check_nothing_else_ran()
    pay.answer("return", "Paid.")
    await trial.expect_results(run_id, PAID)


@delivery.case
async def one_call_id_under_two_tokens(trial: Trial) -> None:
    await trial.host()
    run_id = await trial.model_calls("lookup")
    first = await trial.sdk.invoked("lookup")
    again = copy.deepcopy(trial.deliveries[0])
    again.token = MADE_UP_TOKEN
    _deliver(trial, again)
    second = await trial.sdk.invoked("lookup")
    expect("the call_id that the tool got", [first.call_id, second.call_id], [trial.deliveries[0].call_id] * 2)
    second.answer("return", "Second.")
    expect("the second token's answer", text_of((await trial.result_sent(MADE_UP_TOKEN)).output.content), "Second.")
    first.answer("return", "First.")
    await trial.expect_results(run_id, (pb.TOOL_STATUS_OK, "First."))


@delivery.case
async def overlapping_calls(trial: Trial) -> None:
    await trial.host()
    run_id = await trial.model_calls("lookup", "lookup", "lookup")
    running = [await trial.sdk.invoked("lookup") for _ in range(3)]
    for each in reversed(running):
        each.answer("return", f"Order {each.order}.")
    await trial.expect_results(run_id, *((pb.TOOL_STATUS_OK, f"Order {order}.") for order in (1, 2, 3)))


@delivery.case
async def tool_that_is_not_hosted(trial: Trial) -> None:
    await trial.host()
    await _read_so_far(trial)
    result = await trial.result_sent(MADE_UP_TOKEN)
    expect("the result", result, pb.CallResult(token=MADE_UP_TOKEN, cancelled=True, not_started=True))


@cancel.case
async def running_call(trial: Trial) -> None:
    await trial.host()
    run_id = await trial.model_calls("pay")
    pay = await trial.sdk.invoked("pay")
    await _abort(trial, run_id)
    await _expect_stopped(trial, pay.cancelled)
    await trial.expect_results(run_id, (pb.TOOL_STATUS_UNKNOWN, ""))


@cancel.case
async def issued_while_disconnected(trial: Trial) -> None:
    await trial.host()
    run_id = await trial.model_calls("pay")
    pay = await trial.sdk.invoked("pay")
    with trial.network.down():
        await _abort(trial, run_id)
        await trial.log_of(run_id)
    await _expect_stopped(trial, pay.cancelled)


@cancel.case
async def finished_call(trial: Trial) -> None:
    await trial.host()
    lost = trial.proxy.lose(pb.HostRequest, lambda frame: frame.results, cut=False)
    run_id = await trial.model_calls("pay")
    (await trial.sdk.invoked("pay")).answer("return", "Paid.")
    await wait_for("the result", lost)
    trial.host_streams[-1].send(pb.HostResponse(cancel=trial.deliveries[0].token))
    trial.host_streams[-1].end()
    await trial.expect_results(run_id, PAID)


@cancel.case
async def unknown_call(trial: Trial) -> None:
    await trial.host()
    run_id = await trial.model_calls("pay")
    pay = await trial.sdk.invoked("pay")
    trial.host_streams[-1].send(pb.HostResponse(cancel="no-such-token"))
    await _read_so_far(trial)
    pay.answer("return", "Paid.")
    await trial.expect_results(run_id, PAID)
    require(not trial.results_sent("no-such-token"), "the SDK answered a cancel for a token that it does not hold")


async def _abort(trial: Trial, run_id: str) -> None:
    await trial.observer.send(pb.Command(run_id=run_id, abort=pb.Stop()))


async def _expect_stopped(trial: Trial, cancelled: asyncio.Event) -> None:
    await wait_for("the tool to be cancelled", cancelled.wait())
    result = await trial.result_sent()
    expect("the result", result, pb.CallResult(token=result.token, cancelled=True))


async def _read_so_far(trial: Trial) -> None:
    """Returns once the SDK has read every frame until now, which it shows by answering a call that it cannot run."""
    _deliver(trial, pb.Call(token=MADE_UP_TOKEN, call_id="call", toolset=trial.name, tool_name="no_such_tool"))
    await trial.result_sent(MADE_UP_TOKEN)


def _deliver(trial: Trial, call: pb.Call) -> None:
    """Gives the SDK a call that the server knows nothing of, and acks its result in the server's place."""

    async def ack(frame: pb.HostRequest, exchange: Exchange) -> bool:
        if any(result.token == call.token for result in frame.results):
            exchange.send(pb.HostResponse(acked_tokens=[call.token]))
        return True

    trial.proxy.add_filter(pb.HostRequest, ack)
    trial.host_streams[-1].send(pb.HostResponse(calls=[call]))
