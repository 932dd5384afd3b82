"""Cases on what hooks and tools answer."""

from turnwire import v1 as pb
from turnwire_server.conformance.harness import Cases, Harness
from turnwire_server.conformance.verdicts import expect, require

MAX_FRAME_BYTES = 32 << 20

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
    (await harness.sdk.invoked("preview")).answer("return", "It would pay $5.")
    approval = await harness.observe(run_id, "approval_requested")
    expect("the preview", approval.preview, "It would pay $5.")
    await harness.observer.approve(approval.approval_id)
    refund = await harness.sdk.invoked("refund")
    progress = pb.Progress(token=harness.deliveries[0].token, text="working")
    await harness.proxy.first("the tool's progress", pb.HostRequest, lambda frame: frame.progress == progress)
    refund.answer("return", "Refunded.")
    await harness.expect_results(run_id, (pb.TOOL_STATUS_OK, "Refunded."))


async def _hook_reply(harness: Harness) -> pb.HookReply:
    frame = await harness.proxy.first("the hook's reply", pb.HostRequest, lambda frame: frame.HasField("hook_reply"))
    return frame.hook_reply


@cases.add(
    "outcomes",
    error={"tool": "pay", "action": "fail", "status": pb.TOOL_STATUS_ERROR, "text": "The card has expired."},
    unknown={"tool": "pay", "action": "unknown", "status": pb.TOOL_STATUS_UNKNOWN, "text": "The bank did not answer."},
    timeout_is_unknown={"tool": "pay", "action": "timeout", "status": pb.TOOL_STATUS_UNKNOWN},
    timeout_of_a_lookup_is_an_error={"tool": "lookup", "action": "timeout", "status": pb.TOOL_STATUS_ERROR},
)
async def ends(harness: Harness, tool: str, action: str, status: int, text: str = "") -> None:
    run_id, call = await harness.call_running(tool)
    call.answer(action, text)
    await harness.expect_results(run_id, (status, text))


@cases.add("outcomes")
async def reconciled(harness: Harness) -> None:
    await harness.host()
    run_id = await harness.model_calls("refund")
    (await harness.sdk.invoked("preview")).answer("return", "It would pay $5.")
    await harness.observer.approve((await harness.observe(run_id, "approval_requested")).approval_id)
    refund = await harness.sdk.invoked("refund")
    refund.answer("unknown", "The bank did not answer.")
    reconcile = await harness.sdk.invoked("reconcile")
    expect("the call_id to reconcile", reconcile.call_id, refund.call_id)
    reconcile.answer("return", "The bank has it.")
    sources = [event.tool_returned.resolved_by for event in await harness.log_of(run_id)]
    require("reconcile" in sources, "what `reconcile` returned did not resolve the call")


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
async def result_too_large(harness: Harness) -> None:
    run_id, pay = await harness.call_running()
    # Fewer characters than the limit has bytes, and more bytes.
    pay.answer("return", "돈", repeat=MAX_FRAME_BYTES // 3 + 1000)
    result = await harness.result_sent()
    require(result.ByteSize() < MAX_FRAME_BYTES, "the SDK sent a result of over 32 MiB, which ends the stream")
    require(result.output.truncated, "the SDK left out part of a result, and did not set `truncated`")
    await harness.expect_results(run_id, (pb.TOOL_STATUS_OK, ""))
