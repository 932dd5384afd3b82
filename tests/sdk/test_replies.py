"""`text` and `partial_outputs`, on both clients."""

import json
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel, Field, field_validator

from tests.support.events import until
from tests.support.faults import QUICK_STOP
from turnwire import TurnwireError
from turnwire._partial import read_partial
from turnwire.testing import Call, Failure, Gate, Reply


@pytest.fixture
async def server(serve):
    return await serve(f"{QUICK_STOP}[retries]\nfirst_execution_wait = 0")


def look() -> str:
    return "seen"


async def text_through(run, *stops):
    """Reads the text, and opens each gate once the text ends with the words before it."""
    text, stops = "", list(stops)
    async for more in run.text():
        assert more
        text += more
        if stops and text.endswith(stops[0][0]):
            stops.pop(0)[1].open()
    return text


async def test_text_sets_replies_apart_and_a_late_reader_gets_the_same(sdk, model):
    gate = Gate()
    looks = [Call("look", {})]
    model.script = [Reply("Let me 보다.", looks, thinking="Hm.", hold=gate), Reply(calls=looks), "It is there."]
    run = await sdk.run("Go", tools=[look])
    assert await text_through(run, ("보다.", gate)) == "Let me 보다.\n\nIt is there."
    assert await text_through(await sdk.attach(run.run_id)) == "Let me 보다.\n\nIt is there."

    model.script = [Reply("One two three", hold=(gate := Gate()), delay=0.01)]
    run = await sdk.run("Go", merge_deltas_ms=0)
    await until(run, "text_delta")
    gate.open()
    assert await text_through(run) == "One two three"


@pytest.mark.parametrize(
    ("again", "more"), [("Pay 50 now.", " now."), ("Pay 60.", "\n\nPay 60."), ("Pay 5", "\n\nPay 5"), ("Pay 50", "")]
)
@pytest.mark.parametrize("connect", ["async"], indirect=True)
async def test_a_reply_that_is_begun_again_gives_nothing_twice(sdk, model, again, more):
    gate = Gate()
    model.script = [Reply("Pay 50", hold=gate, fault="cut"), Reply(again, delay=0.01)]
    assert await text_through(await sdk.run("Go", merge_deltas_ms=0), ("50", gate)) == "Pay 50" + more


@pytest.mark.slow
async def test_text_goes_on_after_a_break_and_a_restart_and_fetches_a_blob(sdk, server, model):
    long = "Start " + "x" * ((1 << 20) - 16)  # Within the limit of a reply, and over that of an event.
    model.script = [Reply("Start", hold=Gate()), long]
    run = await sdk.run("Go")
    assert await anext(run.text()) == "Start"
    await server.restart()
    assert "Start" + await text_through(run) == long
    assert (await run.result()).messages[-1].content[0].HasField("blob")
    assert await text_through(await sdk.attach(run.run_id)) == long


class Line(BaseModel):
    name: str = Field(min_length=3)
    usd: Decimal


class Invoice(BaseModel):
    title: str
    lines: list[Line]
    count: int


INVOICE = {"title": "Two cups", "lines": [{"name": "cup", "usd": "1.50"}], "count": 12}


@pytest.mark.parametrize(
    ("connect", "api"),
    [("async", "openai-chat"), ("async", "anthropic"), ("sync", "openai-responses")],
    indirect=["connect"],
)
async def test_partial_outputs_fill_in_and_begin_again_after_an_invalid_answer(serve, connect, model, api):
    sdk, gates = connect((await serve(api=api)).address), {"Wrong": Gate(), "Two cups": Gate()}
    wrong = Reply('{"title": "Wrong", "count": 1', hold=gates["Wrong"])
    model.script = [wrong, Reply(f"```json\n{json.dumps(INVOICE)}\n```", hold=gates["Two cups"])]
    run, outputs = await sdk.run("Go", output=Invoice), []
    async for output in run.partial_outputs():
        outputs.append(output)
        gates.get(output.title, Gate()).open()
    assert Invoice.model_construct(title="Wrong", lines=None, count=None) in outputs
    assert {output.count for output in outputs} == {None, 12}
    assert outputs[-1] == Invoice(**INVOICE)
    assert [each async for each in (await sdk.attach(run.run_id)).partial_outputs()][-1] == INVOICE


async def test_a_run_with_no_answer_says_why(sdk, model):
    model.script = [Failure(401, "Bad key"), "Hello."]
    run = await sdk.run("Go", output=Invoice)
    with pytest.raises(TurnwireError, match=r"ended as dead_letter \(auth\): .*Bad key") as failure:
        await anext(run.partial_outputs())
    assert (failure.value.reason, (await run.result()).stop_reason) == ("DEAD_LETTER", "dead_letter")
    with pytest.raises(ValueError, match="start it with output"):
        await anext((await sdk.run("Go")).partial_outputs())


def test_no_cut_of_an_answer_shows_a_value_that_it_will_not_have():
    class Card(BaseModel):
        kind: Literal["card"]
        last_four: str = Field(alias="lastFour")

    class Cash(BaseModel):
        kind: Literal["cash"]

    class Payment(BaseModel):
        note: str
        exact: Decimal
        quoted: Decimal
        counts: list[int]
        rates: dict[str, float]
        by: Cash | Card | None
        is_paid: bool = True

        @field_validator("note")
        @classmethod
        def only_whole(cls, note):
            raise AssertionError("a validator ran")

    note = 'a "1" \\ 12 é😀'
    text = f"""Here:\n```json\n{{"note": {json.dumps(note)}, "exact": 90071992547409.93, "quoted": "12.50",
        "counts": [10, -200], "rates": {{"a": 1.25e2}}, "by": {{"kind": "card", "lastFour": "4242"}}, "is_paid": false}}
        ```"""
    cuts = [text[:end] for end in range(len(text) + 1)]
    seen = [each for cut in cuts if (each := read_partial(cut, Payment))]
    assert {each.note for each in seen} >= {note[:end] for end in range(1, len(note) + 1)}
    assert all(note.startswith(each.note) for each in seen)
    assert {each.exact for each in seen} == {None, Decimal("90071992547409.93")}
    assert {each.quoted for each in seen} == {None, Decimal("12.50")}
    assert {count for each in seen for count in each.counts or ()} == {10, -200}
    assert {rate for each in seen for rate in (each.rates or {}).values()} == {125}
    assert {each.is_paid for each in seen} == {None, False}
    assert read_partial(text, Payment).by == Card(kind="card", lastFour="4242")
    plain = [each for cut in cuts if (each := read_partial(cut, None))]
    assert {each.get("quoted") for each in plain} == {None, "12.50"}
    assert {count for each in plain for count in each.get("counts", ())} == {10, -200}
