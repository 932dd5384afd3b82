"""A mock bank on loopback, which pays and then fails. It answers enough like Stripe for Stripe's libraries."""

import asyncio
import json
import socket
import struct
from collections import Counter
from contextlib import suppress
from urllib.parse import parse_qs

FAULTS = ("hang", "reset", "cut", "500", "504")


class Bank:
    """Any POST refunds its form's `charge`, once for each `Idempotency-Key`. `faults[charge]` spoils every answer."""

    def __init__(self):
        self.payments = Counter()
        self.faults = {}
        self._refund_ids = {}
        self._serving = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for writer in self._serving:
            writer.transport.abort()
        await self._server.wait_closed()

    def _pay(self, charge, key):
        key = key or object()
        if key not in self._refund_ids:
            self._refund_ids[key] = f"re_{len(self._refund_ids) + 1}"
            self.payments[charge] += 1
        return json.dumps({"id": self._refund_ids[key], "object": "refund", "charge": charge, "status": "succeeded"})

    async def _serve(self, reader, writer):
        self._serving.add(writer)
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            _, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
            [charge] = parse_qs((await _body(reader, headers)).decode())["charge"]
            refund = self._pay(charge, headers.get("idempotency-key"))
            match self.faults.get(charge):
                case "hang":
                    await reader.read()
                case "reset":
                    no_linger = struct.pack("ii", 1, 0)
                    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
                case "cut":
                    writer.write(_response("200 OK", refund)[:-10])
                case "500":
                    error = {"error": {"type": "api_error", "message": "Something went wrong."}}
                    writer.write(_response("500 Internal Server Error", json.dumps(error)))
                case "504":  # A proxy's page, and not the bank's own JSON.
                    writer.write(_response("504 Gateway Timeout", "<h1>Gateway Timeout</h1>", "text/html"))
                case _:
                    writer.write(_response("200 OK", refund))
        self._serving.remove(writer)
        writer.close()


async def _body(reader, headers):
    if "content-length" in headers:
        return await reader.readexactly(int(headers["content-length"]))
    body = b""
    while size := int(await reader.readline(), 16):
        body += (await reader.readexactly(size + 2))[:-2]
    await reader.readline()
    return body


def _response(status, body, media_type="application/json"):
    headers = f"Content-Type: {media_type}\r\nContent-Length: {len(body)}\r\nConnection: close"
    return f"HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}".encode()
