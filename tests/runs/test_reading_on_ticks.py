"""A provider's tokens are parsed once a tick. No text may be lost or left behind."""

import asyncio
import socket
import ssl
from contextlib import closing

import pytest
import trustme

from turnwire import v1 as pb
from turnwire.testing import Gate, Reply
from turnwire_server.live import previews
from turnwire_server.models.adapters.body import TRICKLE_BYTES, BodyReader
from turnwire_server.models.adapters.connections import Connections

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


class Pausing:
    """A listener whose tick comes only when the test says."""

    def __init__(self):
        self.paused = asyncio.Event()

    def read_on_ticks(self, reader):
        if reader:
            reader.pause()
            self.paused.set()
        return True


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_connection_whose_body_ends_while_it_is_paused_serves_the_next_request(scheme):
    listener, connections, heard = Pausing(), Connections(), []
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.configure_trust(connections.trusted)
    rest = b"b" * TRICKLE_BYTES

    async def answer(reader, writer):
        with closing(writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\na" % (1 + len(rest)))
            await listener.paused.wait()
            writer.write(rest)
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\nnext")
            await reader.read()

    async with await asyncio.start_server(answer, "127.0.0.1", ssl=tls if scheme == "https" else None) as server:
        url = f"{scheme}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with connections.session.get(url) as response:
            source = connections.socket_of(response)
            reader = BodyReader(response.content, source, lambda chunk: not heard.append(chunk), listener)
            reading = asyncio.create_task(reader.read())
            await response.content.wait_eof()
            assert source.getsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT) == 1
            reader.catch_up()
            await reading
        async with connections.session.get(url) as response:
            assert (b"".join(heard), await response.read()) == (b"a" + rest, b"next")
        await connections.close()
