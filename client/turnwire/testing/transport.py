"""Just enough of an HTTP/1.1 server, on a thread of its own.

`http.server` cannot notice that a client has left while a handler waits, and that is what an abort looks like.
"""

import asyncio
import socket
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from http.client import responses

from turnwire.testing.script import WAIT_SECONDS, Signal


@dataclass(slots=True)
class Exchange:
    """One request, and the means to answer it."""

    method: str
    path: str
    headers: dict[str, str]
    body: bytes
    closed: Signal
    _writer: asyncio.StreamWriter

    def start(self, status: int, headers: dict[str, str]) -> None:
        lines = [f"HTTP/1.1 {status} {responses.get(status, 'Error')}", "transfer-encoding: chunked"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        self._writer.write("\r\n".join([*lines, "", ""]).encode())

    async def send(self, data: bytes, *, last: bool = False) -> None:
        chunk = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
        self._writer.write(chunk + b"0\r\n\r\n" if last else chunk)
        await self._writer.drain()

    def cut(self) -> None:
        self._writer.close()


class HttpServer:
    """Listens on a free loopback port, and gives each request to `handle`."""

    def __init__(self, handle: Callable[[Exchange], Coroutine[None, None, None]]) -> None:
        self._handle = handle
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port: int = self._socket.getsockname()[1]
        self._stopping = Signal("the server to be stopped")
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), name="scripted-model", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(WAIT_SECONDS)

    async def _serve(self) -> None:
        server = await asyncio.start_server(self._converse, sock=self._socket, backlog=1024)
        await self._stopping.wait(None)
        server.close()  # asyncio.run then cancels each connection's task.

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        closed = Signal("the client to close its connection")
        try:
            # Reading goes on while an answer is sent, so that the client's leaving cancels it at once.
            with suppress(asyncio.CancelledError):
                async with asyncio.TaskGroup() as answers:
                    while True:
                        answers.create_task(self._handle(await _read(reader, writer, closed)))
        except* (EOFError, OSError, ValueError, asyncio.LimitOverrunError):
            pass  # The client left, or does not speak HTTP.
        finally:
            writer.transport.abort()
            closed.set()


async def _read(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, closed: Signal) -> Exchange:
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").rstrip().split("\r\n")
    method, target, _ = first.split(" ")
    headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    if headers.get("transfer-encoding") == "chunked":
        parts = []
        while size := int(await reader.readline(), 16):
            parts.append((await reader.readexactly(size + 2))[:-2])
        await reader.readline()
        body = b"".join(parts)
    else:
        body = await reader.readexactly(int(headers.get("content-length", 0)))
    return Exchange(method, target.partition("?")[0], headers, body, closed, writer)
