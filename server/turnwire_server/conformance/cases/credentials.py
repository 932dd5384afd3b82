"""Cases on tokens that expire, and hosts that are refused. The proxy judges tokens in the server's place."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import grpc

from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply
from turnwire_server.conformance.exchange import Exchange
from turnwire_server.conformance.harness import DONE, PAID, Cases, Harness
from turnwire_server.conformance.verdicts import expect, require, wait_for

FIRST = "the-first-token"
LITTLE_PATIENCE_MS = 1000
MOST_TRIES = 20
"""In that time. An SDK that pauses between tries makes about seven."""

cases = Cases()


@asynccontextmanager
async def _token_file(harness: Harness, **options: object) -> AsyncIterator[Path]:
    """Gives the SDK a new client, whose token function reads this file."""
    with TemporaryDirectory() as folder:
        file = Path(folder, "token")
        file.write_text(FIRST)
        await harness.sdk.do("connect", address=harness.network.address, token_file=str(file), **options)
        yield file


def _expire(harness: Harness, token: str) -> None:
    """Ends the calls that have this token, and refuses those that come with it, as the server does."""

    def end(exchange: Exchange, field: str = "authorization") -> None:
        if exchange.token == token and not exchange.ended:
            exchange.end(grpc.StatusCode.UNAUTHENTICATED, "TOKEN_EXPIRED", field)

    harness.proxy.on_call = end
    for exchange in harness.proxy.exchanges:
        end(exchange, "")


def _calls_with(harness: Harness, token: str) -> list[Exchange]:
    return [each for each in harness.proxy.exchanges if each.token == token]


@cases.add("credentials")
async def streams_go_on_with_a_new_token(harness: Harness) -> None:
    async with _token_file(harness) as file:
        run_id = await harness.sdk_runs(Call("pay", {"order": 7}), tools=True)
        following = harness.sdk.begin("follow", run_id=run_id)
        session_id = (await harness.observer.get_run(run_id)).session_id
        watching = harness.sdk.begin("watch", session_id=session_id, after_sequence=0)
        pay = await harness.sdk.invoked("pay")
        await following.event("tool_dispatched")
        await watching.event("tool_dispatched")
        calls = len(harness.proxy.exchanges)
        _expire(harness, FIRST)
        # A function's cache can lag behind the server's clock.
        await harness.proxy.until("the SDK to try the old token again", lambda: harness.proxy.exchanges[calls + 6 :])
        require(not pay.cancelled.is_set(), "the SDK cancelled a running tool because its token expired")
        pay.answer("return", "Paid.")
        file.write_text("the-second-token")
        for request in (following, watching):
            await request.result()
            await harness.expect_whole_log(run_id, request.events)
        await harness.expect_results(run_id, PAID)


@cases.add("credentials")
async def ask_outlasts_many_tokens(harness: Harness) -> None:
    """With no patience at all, so an SDK fails if it counts a token that was good at first as a failure."""
    gate = Gate()
    harness.script = [Reply(DONE, hold=gate)]
    async with _token_file(harness, reconnect_timeout_ms=1) as file:
        asking = harness.sdk.begin("ask", **harness.start_fields())
        await wait_for("the model to be asked", gate.reached())
        for number in range(3):
            old = file.read_text()
            file.write_text(f"token-{number}")
            _expire(harness, old)
            await harness.proxy.until(
                "the SDK to ask with a new token",
                lambda: any(each.requests for each in _calls_with(harness, file.read_text())),
            )
        gate.open()
        expect("the answer's text", (await asking.result())["text"], DONE)
    ids = {frame.start.request_id for frame in harness.proxy.frames(pb.AskRequest)}
    expect("how many request ids the ask had", len(ids), 1)


@cases.add(
    "credentials",
    function_stays_expired={"content": FIRST, "reason": "TOKEN_EXPIRED"},
    function_gives_no_token={"content": "", "reason": "TOKEN_FAILED"},
    function_fails={"content": None, "reason": "TOKEN_FAILED"},
)
async def gives_up(harness: Harness, content: str | None, reason: str) -> None:
    async with _token_file(harness, reconnect_timeout_ms=LITTLE_PATIENCE_MS) as file:
        await harness.host()
        if content is None:
            file.unlink()
        else:
            file.write_text(content)
        _expire(harness, FIRST)
        await harness.sdk.begin("serve", toolset=harness.name).expect_error(reason)
        require(len(harness.proxy.exchanges) <= MOST_TRIES, "the SDK did not pause between its tries")
        await harness.sdk.begin("ask", **harness.start_fields()).expect_error(reason)
        await harness.sdk.begin("host", toolset=harness.name, hooks=False).expect_error(reason)


@cases.add("credentials")
async def fixed_token_expires(harness: Harness) -> None:
    await harness.sdk.do("connect", address=harness.network.address, token=FIRST)
    await harness.host()
    _expire(harness, FIRST)
    await harness.sdk.begin("serve", toolset=harness.name).expect_error("TOKEN_EXPIRED")
    await harness.sdk.begin("ask", **harness.start_fields()).expect_error("TOKEN_EXPIRED")
    expect("how often the SDK asked with a token that cannot change", len(harness.proxy.calls("Ask")), 1)


@cases.add("credentials", host_refused={"at_registration": False}, toolset_refused={"at_registration": True})
async def refusal_reaches_all_who_wait(harness: Harness, at_registration: bool) -> None:
    await harness.host()
    waits = [harness.sdk.begin("serve", toolset=harness.name)]
    harness.script = [Call("refund", {"order": harness.own_order})]
    asking = harness.sdk.begin("ask", **harness.start_fields(tools=True))
    await harness.previewed()
    asked = await asking.result()
    gate = Gate()
    harness.script = [Reply(DONE, hold=gate)] * 2
    await harness.observer.deny(asked["pending_approvals"][0])
    waits.append(harness.sdk.begin("wait", run_id=asked["run_id"]))
    waits.append(harness.sdk.begin("ask", **harness.start_fields(tools=True)))
    await harness.proxy.until("the SDK to ask and to wait", lambda: harness.proxy.frames(pb.AskRequest)[2:])
    run = await harness.sdk.do("run", **harness.start_fields(tools=True))
    waits.append(harness.sdk.begin("follow", run_id=run["run_id"]))

    denied = grpc.StatusCode.PERMISSION_DENIED

    async def refuse_toolset(frame: pb.HostResponse, exchange: Exchange) -> bool:
        if frame.HasField("toolset_ack"):
            frame.toolset_ack.error.CopyFrom(pb.Refusal(code=denied.value[0], reason="FORBIDDEN", message="No."))
        return True

    if at_registration:
        harness.proxy.add_filter(pb.HostResponse, refuse_toolset)
    else:
        harness.proxy.on_call = lambda call: call.end(denied, "FORBIDDEN") if call.method == "Host" else None
    harness.host_streams[-1].end()
    try:
        for request in waits:
            await request.expect_error("FORBIDDEN")
    finally:
        gate.open()
