"""A provider's tokens are parsed once a tick. No text may be lost or left behind."""

import asyncio

import pytest

from turnwire import v1 as pb
from turnwire.testing import Gate, Reply
from turnwire_server.live import previews
from turnwire_server.models.adapters.body import BodyReader

TEXT = "one word after another " * 8


async def text_until(run, wanted):
    heard = ""
    async for event in run:
        heard += event.text_delta.text
        if len(heard) >= len(wanted):
            break
    return heard


@pytest.mark.parametrize(
    ("many", "merge_deltas_ms", "used"),
    [(2, 50, {"catch_up", "pause"}), (6, 50, {"catch_up"}), (2, 0, set()), (2, 200, set())],
    ids=["busy", "quiet", "no ticks", "long ticks"],
)
async def test_all_text_comes_before_the_reply_ends_and_an_abort_keeps_it(
    client, model, monkeypatch, many, merge_deltas_ms, used
):
    called = set()
    for name in ("catch_up", "pause"):
        real = getattr(BodyReader, name)
        monkeypatch.setattr(BodyReader, name, lambda reader, real=real: (called.add(real.__name__), real(reader)))
    monkeypatch.setattr(previews, "MANY_REPLIES", many)
    gate = Gate()
    model.script = lambda request: Reply(TEXT, delay=0.005, hold=gate)
    starts = [client.run("go", merge_deltas_ms=merge_deltas_ms) for _ in range(5)]
    aborted, *others = runs = await asyncio.gather(*starts)
    assert await asyncio.gather(*(text_until(run, TEXT) for run in runs)) == [TEXT] * len(runs)
    assert called == used

    await aborted.abort()
    assert (await aborted.result()).receipt.stop_reason == pb.STOP_REASON_ABORTED
    assert (await aborted.result()).text == TEXT
    gate.open()
    assert [(await run.result()).text for run in others] == [TEXT] * len(others)
