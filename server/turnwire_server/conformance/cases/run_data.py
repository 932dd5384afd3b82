"""Cases on what a run's frames carry: previews, large and exact values, and things from a later protocol."""

import json

import grpc

from turnwire import text_of
from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply
from turnwire_server.conformance.cases.host_stream import UNKNOWN_FIELD
from turnwire_server.conformance.exchange import Exchange
from turnwire_server.conformance.harness import DONE, Cases, Harness
from turnwire_server.conformance.verdicts import expect, require, wait_for

BIG_INTEGER = 2**53 + 1
UNKNOWN_ENUM_VALUE = 999
DISCARDED = "<discarded>"

cases = Cases()


def _delta(text: str, offset: int, *, block: int = 0, model_call: int = 1) -> pb.Event:
    return pb.Event(text_delta=pb.Delta(text=text, offset=offset, block=block, model_call=model_call))


@cases.add(
    "previews",
    # Bytes, characters and UTF-16 units all count this text differently.
    repeat={"sent": [_delta("돈😀", 0), _delta("돈😀", 0), _delta("돈😀é", 0), _delta("é!", 7)], "text": "돈😀é!"},
    hole={"sent": [_delta("ab", 0), _delta("ef", 4), _delta("abcdef", 0), _delta("g", 6)], "text": "abcdefg"},
    discarded={
        "sent": [_delta("Wrong", 0), pb.Event(preview_discarded=pb.PreviewDiscarded(model_call=1)), _delta("Right", 0)],
        "text": f"Wrong{DISCARDED}Right",
    },
    blocks_and_model_calls_count_apart={
        "sent": [_delta("a", 0), _delta("b", 0, block=1), _delta("c", 1), _delta("d", 0, model_call=2)],
        "text": "abcd",
    },
)
async def gives_text(harness: Harness, sent: list[pb.Event], text: str) -> None:
    """Sends these previews in place of the real ones, and joins what the SDK makes of them."""
    gate = Gate()

    async def drop_previews(frame: pb.RunResponse, exchange: Exchange) -> bool:
        exchange.send(pb.RunResponse(acks=frame.acks, events=[each for each in frame.events if each.sequence]))
        return False

    harness.proxy.add_filter(pb.RunResponse, drop_previews)
    run_id = await harness.sdk_runs(Reply(DONE, hold=gate))
    following = harness.sdk.begin("follow", run_id=run_id)
    await following.event("model_call_started")
    for event in sent:
        event.run_id = run_id
        harness.proxy.calls("Run")[-1].send(pb.RunResponse(events=[event]))
    gate.open()
    await following.result()
    given = [DISCARDED if each.HasField("preview_discarded") else each.text_delta.text for each in following.events]
    expect("the text of the deltas", "".join(given), text)


@cases.add("data")
async def blob_split_inside_a_character(harness: Harness) -> None:
    text = "돈" * 400_000  # Three bytes each, and a piece holds 2^20.
    gate = Gate()
    harness.script = [Reply(DONE, hold=gate)]
    run = await harness.observer.run("Go.", model=harness.model)
    await run.append_message(text)
    gate.open()
    blocks = [block for event in await harness.log_of(run.run_id) for block in event.message_added.content]
    [blob_id] = [block.blob.blob_id for block in blocks if block.HasField("blob")]
    fetched = await harness.sdk.do("blob", session_id=run.session_id, blob_id=blob_id)
    require(fetched["text"] == text, "the blob's text is not what was stored")


@cases.add("data")
async def integer_past_2_to_the_53(harness: Harness) -> None:
    run_id = await harness.sdk_runs(Call("pay", {"order": BIG_INTEGER}), tools=True)
    pay = await harness.sdk.invoked("pay")
    expect("the order that the tool got", pay.order, str(BIG_INTEGER))
    pay.answer("echo")
    await harness.expect_results(run_id, (pb.TOOL_STATUS_OK, str(BIG_INTEGER)))
    returned = text_of((await harness.result_sent()).output.content)
    expect("the tool's result", "".join(returned.split()), json.dumps({"order": BIG_INTEGER}, separators=(",", ":")))


@cases.add("data")
async def unknown_kinds_and_enum_values(harness: Harness) -> None:
    disguised: list[int] = []

    async def disguise(frame: pb.RunResponse, exchange: Exchange) -> bool:
        for position, event in enumerate(frame.events):
            if event.HasField("run_ended"):
                event.run_ended.receipt.stop_reason = pb.StopReason.ValueType(UNKNOWN_ENUM_VALUE)
            if event.HasField("message_added"):
                event.message_added.content.append(pb.Block.FromString(UNKNOWN_FIELD))
            if event.HasField("step_started") and not disguised:
                event.ClearField("step_started")
                event.MergeFromString(UNKNOWN_FIELD)
                disguised.append(event.sequence)
                exchange.send(pb.RunResponse(acks=frame.acks, events=frame.events[: position + 1]))
                exchange.end()
                return False
        return True

    harness.proxy.add_filter(pb.RunResponse, disguise)
    run_id = await harness.sdk_runs()
    result = await harness.sdk.do("follow", run_id=run_id)
    expect("the run's text and stop reason", (result["text"], result["stop_reason"]), (DONE, UNKNOWN_ENUM_VALUE))
    attach = harness.proxy.calls("Run")[1].requests[0].attach
    expect("the cursor after an event of an unknown kind", [attach.after_sequence], disguised)


@cases.add("data")
async def short_pages(harness: Harness) -> None:
    answer = await wait_for("the model's answer", harness.observer.ask("Go.", model=harness.model))

    async def shorten(request: pb.ListMessagesRequest, exchange: Exchange) -> bool:
        if not request.page_token:
            exchange.send(pb.ListMessagesResponse(next_page_token="after-an-empty-page"))
            exchange.end(grpc.StatusCode.OK)
            return False
        request.page_token = request.page_token.removeprefix("after-an-empty-page")
        request.page_size = 1
        return True

    harness.proxy.add_filter(pb.ListMessagesRequest, shorten)
    listed = await harness.sdk.do("messages", session_id=answer.session_id)
    expect("the messages' sequences", listed["sequences"], [message.sequence for message in answer.messages])


@cases.add("data")
async def empty_lists(harness: Harness) -> None:
    names = ["allowed_tools", "builtin_tools", "mcp_servers", "toolsets", "fallback_models", "deferred_tools"]
    for name in names:
        asking = harness.sdk.begin("ask", **harness.start_fields(), agent="nobody", empty=[name])
        await asking.expect_error("AGENT_NOT_FOUND")
        agent = harness.proxy.frames(pb.AskRequest)[-1].start.agent
        sent = {each: list(getattr(agent, each)) for each in names if getattr(agent, each)}
        expect("the lists that were sent", sent, {name: [pb.ToolDefinition() if name == "deferred_tools" else ""]})
