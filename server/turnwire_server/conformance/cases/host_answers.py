"""Cases on what hooks and tools answer."""

from turnwire import v1 as pb
from turnwire_server.conformance.harness import MADE_UP_TOKEN, PREVIEW, Cases, Harness
from turnwire_server.conformance.verdicts import expect, require

MAX_FRAME_BYTES = 32 << 20
DEFAULT_FRAME_BYTES = 4 << 20
CERTAIN, IN_DOUBT, UNKNOWN = "certain", "in doubt", "unknown"

cases = Cases()


@cases.add("hooks")
async def change_arguments_and_result(harness: Harness) -> None:
    await harness.host(hooks=True)
    run_id = await harness.model_calls("pay")
    (await harness.sdk.invoked("before")).answer("rewrite", '{"order": 8}')
    pay = await harness.sdk.invoked("pay")
    expect("the order after the hook", pay.order, "8")
    pay.answer("return", "A secret.")
    (await harness.sdk.invoked("after")).answer("return", "Redacted.")
    await harness.expect_results(run_id, (pb.TOOL_STATUS_OK, "Redacted."))


@cases.add("hooks")
async def see_a_large_result(harness: Harness) -> None:
    await harness.host(hooks=True)
    run_id = await harness.model_calls("pay")
    (await harness.sdk.invoked("before")).answer("pass")
    (await harness.sdk.invoked("pay")).answer("return", "1,2\n", repeat=DEFAULT_FRAME_BYTES // 4 + 1)
    (await harness.sdk.invoked("after")).answer("pass")
    await harness.expect_results(run_id, (pb.TOOL_STATUS_OK, ""))
    was_cut = any(event.tool_ended.result.truncated for event in await harness.log_of(run_id))
    require(not was_cut, "the result was cut to fit the hook, since `hello` has no `max_frame_bytes`")


@cases.add(
    "hooks",
    deny={"action": "deny", "why": "Not today."},
    failure_blocks={"action": "fail", "why": "The rules are missing."},
)
async def blocks(harness: Harness, action: str, why: str) -> None:
    await harness.host(hooks=True)
    run_id = await harness.model_calls("pay")
    (await harness.sdk.invoked("before")).answer(action, why)
    expect("the hook's verdict", (await _hook_reply(harness)).WhichOneof("verdict"), "block")
    await harness.expect_results(run_id, (pb.TOOL_STATUS_BLOCKED, why))


@cases.add("hooks")
async def ask_for_approval(harness: Harness) -> None:
    await harness.host(hooks=True)
    run_id = await harness.model_calls("pay")
    (await harness.sdk.invoked("before")).answer("needs_approval", "A large sum.")
    reply = await _hook_reply(harness)
    expect("the reason to ask", reply.needs_approval.reason, "A large sum.")
    approval = await harness.observe(run_id, "approval_requested")
    await harness.observer.deny(approval.approval_id, "No.")
    await harness.expect_results(run_id, (pb.TOOL_STATUS_BLOCKED, "No."))


@cases.add("hooks")
async def preview_and_progress(harness: Harness) -> None:
    await harness.host()
    run_id = await harness.model_calls("refund")
    await harness.previewed()
    approval = await harness.observe(run_id, "approval_requested")
    expect("the preview", approval.preview, PREVIEW)
    await harness.observer.approve(approval.approval_id)
    await harness.previewed()
    refund = await harness.sdk.invoked("refund")
    progress = pb.Progress(token=harness.deliveries[0].token, text="working")
    await harness.proxy.first("the tool's progress", pb.HostRequest, lambda frame: frame.progress == progress)
    refund.answer("return", "Refunded.")
    await harness.expect_results(run_id, (pb.TOOL_STATUS_OK, "Refunded."))


async def _hook_reply(harness: Harness) -> pb.HookReply:
    frame = await harness.proxy.first("the hook's reply", pb.HostRequest, lambda frame: frame.HasField("hook_reply"))
    return frame.hook_reply


@cases.add(
    "failures",
    tool_error_is_certain={"action": "refuse", "text": "No such order.", "kind": CERTAIN},
    exception_is_in_doubt={"action": "fail", "text": "The receipt was not sent.", "kind": IN_DOUBT},
    status_402_is_in_doubt={"action": "http_error", "text": "402", "kind": IN_DOUBT},
    status_408_is_unknown={"action": "http_error", "text": "408", "kind": UNKNOWN},
    status_500_is_unknown={"action": "http_error", "text": "500", "kind": UNKNOWN},
    timeout_is_unknown={"action": "timeout", "kind": UNKNOWN},
    lost_connection_is_unknown={"action": "disconnect", "kind": UNKNOWN},
    said_to_be_unknown={"action": "unknown", "text": "The bank did not answer.", "kind": UNKNOWN},
    timeout_of_a_lookup_is_in_doubt={"tool": "lookup", "action": "timeout", "kind": IN_DOUBT},
    idempotent_timeout_is_in_doubt={"tool": "ship", "action": "timeout", "kind": IN_DOUBT},
    idempotent_and_said_to_be_unknown={"tool": "ship", "action": "unknown", "kind": UNKNOWN},
)
async def fails(harness: Harness, action: str, kind: str, text: str = "", tool: str = "pay") -> None:
    await harness.host()
    run_id = await harness.model_calls(tool, first_order=harness.own_order)
    (await harness.sdk.invoked(tool)).answer(action, text)
    expect("the failure", _kind_of(await harness.result_sent()), kind)
    status = pb.TOOL_STATUS_UNKNOWN if kind == UNKNOWN else pb.TOOL_STATUS_ERROR
    await harness.expect_results(run_id, (status, "" if action == "http_error" else text))


@cases.add("failures")
async def invalid_arguments_are_certain(harness: Harness) -> None:
    await harness.host()
    call = pb.Call(call_id="call", toolset=harness.name, tool_name="pay", arguments_json='{"order": "seven"}')
    harness.deliver(call)
    expect("the failure", _kind_of(await harness.result_sent(MADE_UP_TOKEN)), CERTAIN)


def _kind_of(result: pb.CallResult) -> str:
    if result.HasField("outcome_unknown"):
        return UNKNOWN
    if not result.output.is_error:
        return "no failure"
    return IN_DOUBT if result.output.in_doubt else CERTAIN


@cases.add("effects")
async def definitions(harness: Harness) -> None:
    await harness.host()
    frame = await harness.proxy.first("the toolset", pb.HostRequest, lambda frame: frame.HasField("register"))
    tools = {each.name: each for each in frame.register.tools}
    expect(
        "`once_per`", {name: list(each.once_per) for name, each in tools.items() if each.once_per}, {"ship": ["order"]}
    )
    windows = {name: each.once_within_seconds for name, each in tools.items() if each.HasField("once_within_seconds")}
    expect("`once_within_seconds`", windows, {"ship": 3600})
    expect("the repeatable tools", [name for name, each in tools.items() if each.repeatable], ["poll"])


@cases.add("effects")
async def listed_by_key(harness: Harness) -> None:
    await harness.host()
    run_id = await harness.model_calls("ship", "ship", first_order=harness.own_order)
    for _ in range(2):
        ship = await harness.sdk.invoked("ship")
        ship.answer("return", "Shipped.")
    await harness.expect_results(run_id, *[(pb.TOOL_STATUS_OK, "Shipped.")] * 2)
    listed = await harness.sdk.do("effects", tool_name="ship", key=[ship.order])
    expect("the effects on one order", listed["call_ids"], [ship.call_id])


@cases.add("outcomes", reconciled={"found": True}, not_found_by_reconcile={"found": False})
async def reconciles(harness: Harness, found: bool) -> None:
    await harness.host()
    run_id = await harness.model_calls("refund")
    await harness.previewed()
    await harness.observer.approve((await harness.observe(run_id, "approval_requested")).approval_id)
    await harness.previewed()
    refund = await harness.sdk.invoked("refund")
    refund.answer("unknown", "The bank did not answer.")
    reconcile = await harness.sdk.invoked("reconcile")
    expect("the call_id to reconcile", reconcile.call_id, refund.call_id)
    reconcile.answer("return" if found else "pass", "The bank has it.")
    sources = [event.tool_returned.resolved_by for event in await harness.log_of(run_id)]
    expect("whether `reconcile` resolved the call", "reconcile" in sources, found)


@cases.add("outcomes")
async def deferred(harness: Harness) -> None:
    run_id, pay = await harness.call_running()
    pay.answer("defer")
    require((await harness.result_sent()).HasField("deferred"), "the result lacks `deferred`")
    await harness.observe(run_id, "call_waiting")
    await harness.sdk.do("attach", run_id=run_id, after_sequence=0)
    await harness.sdk.do("resolve", run_id=run_id, call_id=pay.call_id, text="Paid later.")
    await harness.expect_results(run_id, (pb.TOOL_STATUS_OK, "Paid later."))


@cases.add("outcomes")
async def result_that_cannot_be_serialised(harness: Harness) -> None:
    run_id, pay = await harness.call_running()
    pay.answer("unsendable")
    await harness.expect_results(run_id, (pb.TOOL_STATUS_OK, ""))


@cases.add("outcomes")
async def result_too_large(harness: Harness) -> None:
    run_id, pay = await harness.call_running()
    # Fewer characters than the limit has bytes, and more bytes.
    pay.answer("return", "돈", repeat=MAX_FRAME_BYTES // 3 + 1000)
    result = await harness.result_sent()
    require(result.ByteSize() < MAX_FRAME_BYTES, "the SDK sent a result of over 32 MiB, which ends the stream")
    require(result.output.truncated, "the SDK left out part of a result, and did not set `truncated`")
    await harness.expect_results(run_id, (pb.TOOL_STATUS_OK, ""))
