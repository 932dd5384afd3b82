"""A provider's tokens are parsed once a tick. No text may be lost or left behind."""

import asyncio

import pytest

from turnwire import v1 as pb
from turnwire.testing import Gate, Reply
from turnwire_server.models.adapters.transport import _BodyReader

TEXT = "one word after another " * 8


async def text_until(run, wanted):
    heard = ""
    async for event in run:
        heard += event.text_delta.text
        if len(heard) >= len(wanted):
            break
    return heard


@pytest.mark.parametrize(
    ("merge_deltas_ms", "reads_on_ticks"), [(50, True), (0, False), (200, False)], ids=["ticks", "none", "long ticks"]
)
async def test_all_text_comes_before_the_reply_ends_and_an_abort_keeps_it(
    client, model, monkeypatch, merge_deltas_ms, reads_on_ticks
):
    ticks, on_tick = [], _BodyReader._on_tick
    monkeypatch.setattr(_BodyReader, "_on_tick", lambda reader: ticks.append(on_tick(reader)))
    gate = Gate()
    model.script = lambda request: Reply(TEXT, delay=0.005, hold=gate)
    starts = [client.run("go", merge_deltas_ms=merge_deltas_ms) for _ in range(5)]
    aborted, *others = runs = await asyncio.gather(*starts)
    assert await asyncio.gather(*(text_until(run, TEXT) for run in runs)) == [TEXT] * len(runs)
    assert bool(ticks) == reads_on_ticks

    await aborted.abort()
    assert (await aborted.result()).receipt.stop_reason == pb.STOP_REASON_ABORTED
    assert (await aborted.result()).text == TEXT
    gate.open()
    assert [(await run.result()).text for run in others] == [TEXT] * len(others)
