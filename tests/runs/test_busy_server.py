"""With many replies streaming at once, providers are read once a tick. No text may be lost or left behind."""

import asyncio
from asyncio.selector_events import _SelectorSocketTransport
from urllib.parse import urlsplit

import pytest

from turnwire import v1 as pb
from turnwire.testing import Gate, Reply
from turnwire_server.live import previews

TEXT = "one word after another " * 8


async def text_until(run, wanted):
    heard = ""
    async for event in run:
        heard += event.text_delta.text
        if len(heard) >= len(wanted):
            break
    return heard


@pytest.fixture
def pauses(model, monkeypatch):
    """The sockets to the model that were left unread, once for each time."""
    paused, pause_reading = [], _SelectorSocketTransport.pause_reading

    def noted(transport):
        if transport.get_extra_info("peername")[1] == urlsplit(model.base_url).port:
            paused.append(transport)
        pause_reading(transport)

    monkeypatch.setattr(_SelectorSocketTransport, "pause_reading", noted)
    return paused


@pytest.mark.parametrize(
    ("many", "merge_deltas_ms", "reads_on_ticks"),
    [(2, 50, True), (6, 50, False), (2, 0, False), (2, 200, False)],
    ids=["busy", "quiet", "no ticks", "long ticks"],
)
async def test_all_text_comes_before_the_reply_ends_and_an_abort_keeps_it(
    client, model, monkeypatch, pauses, many, merge_deltas_ms, reads_on_ticks
):
    monkeypatch.setattr(previews, "MANY_REPLIES", many)
    gate = Gate()
    model.script = lambda request: Reply(TEXT, delay=0.005, hold=gate)
    starts = [client.run("go", merge_deltas_ms=merge_deltas_ms) for _ in range(5)]
    aborted, *others = runs = await asyncio.gather(*starts)
    assert await asyncio.gather(*(text_until(run, TEXT) for run in runs)) == [TEXT] * len(runs)
    assert bool(pauses) == reads_on_ticks

    await aborted.abort()
    assert (await aborted.result()).receipt.stop_reason == pb.STOP_REASON_ABORTED
    assert (await aborted.result()).text == TEXT
    gate.open()
    assert [(await run.result()).text for run in others] == [TEXT] * len(others)
