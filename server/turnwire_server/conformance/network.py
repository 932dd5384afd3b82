"""A TCP relay that stands for the network between an SDK and the proxy: it can go down, or fall silent."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress


class Network:
    """Relays each connection to `port` on loopback."""

    def __init__(self, port: int) -> None:
        self.address = ""
        self._port = port
        self._is_down = False
        self._relays: dict[asyncio.Task[None], asyncio.Event] = {}
        """Each connection's task, with the event that freezes it."""

    async def start(self) -> None:
        self._listener = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"

    async def stop(self) -> None:
        self._listener.close()
        self._reset_all()
        await asyncio.gather(*self._relays, return_exceptions=True)

    @contextmanager
    def down(self) -> Iterator[None]:
        """Resets every connection, and each new one until the block ends."""
        self._is_down = True
        self._reset_all()
        try:
            yield
        finally:
            self._is_down = False

    def freeze(self) -> None:
        """The connections that exist stay open, and never carry another byte. New ones work."""
        for frozen in self._relays.values():
            frozen.set()

    def _reset_all(self) -> None:
        for relay in self._relays:
            relay.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._is_down:
            writer.transport.abort()
            return
        frozen = asyncio.Event()
        relay = asyncio.create_task(self._relay(reader, writer, frozen))
        self._relays[relay] = frozen
        relay.add_done_callback(self._relays.pop)
        relay.add_done_callback(lambda _: writer.transport.abort())

    async def _relay(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, frozen: asyncio.Event) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        try:
            await asyncio.gather(_copy(reader, far_writer, frozen), _copy(far_reader, writer, frozen))
        finally:
            far_writer.transport.abort()


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter, frozen: asyncio.Event) -> None:
    with suppress(ConnectionError):
        while data := await source.read(1 << 16):
            if not frozen.is_set():
                sink.write(data)
                await sink.drain()
    sink.close()
