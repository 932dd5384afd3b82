"""Streams written by hand, and a server that sends any bytes at all."""

import asyncio
import json
import re
from collections import defaultdict
from contextlib import asynccontextmanager, suppress

from turnwire import v1 as pb
from turnwire_server.models.interface import ModelRequest, Turn
from turnwire_server.models.routing.api_client import ADAPTERS
from turnwire_server.models.routing.catalog import Models
from turnwire_server.models.settings import ModelSettings, ProviderSettings
from turnwire_server.session.model_reports import ModelReport
from turnwire_server.util.clock import Clock

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"


class Heard:
    def __init__(self):
        self.text = defaultdict(str)
        self.report = ModelReport()
        self.spoke = asyncio.Event()

    def delta(self, kind, block, text, tool_name=""):
        self.text[kind] += text
        self.spoke.set()

    @property
    def used(self):
        return self.report.usage

    def read_on_ticks(self, read):
        return False


class SetClock(Clock):
    time = 1_800_000_000.0

    def now(self):
        return self.time


def read(api, body, heard=None, step=None):
    reader = ADAPTERS[api].parser(heard or Heard())
    step = step or len(body) or 1
    for start in range(0, len(body), step):
        reader.feed(body[start : start + step])
    return reader.finish()


def sse(*events):
    return "".join(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events).encode()


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def answer(text="hi"):
    return HEAD + chunk(sse(delta("stop", content=text), "[DONE]")) + END


def refusal(status, body="", headers=""):
    return f"HTTP/1.1 {status} No\r\ncontent-length: {len(body.encode())}\r\n{headers}\r\n{body}".encode()


def result(call_id, text, status=pb.TOOL_STATUS_OK, extra=()):
    content = [pb.Block(text=text), *extra]
    return pb.Block(tool_result=pb.ToolResult(call_id=call_id, tool_name="look", status=status, content=content))


def question():
    return ModelRequest([], [Turn("user", [pb.Block(text="hello")])])


def catalog(providers=None, models=None, clock=None):
    return Models(
        {name: ProviderSettings(**section) for name, section in (providers or {}).items()},
        {name: ModelSettings(**section) for name, section in (models or {}).items()},
        clock or SetClock(),
    )


class RawServer:
    """Answers each request with the next script: bytes, or a coroutine function that gets the connection."""

    def __init__(self, scripts):
        self.scripts = list(scripts)
        self.requests = []
        self.connections = []
        self.hung_up = asyncio.Event()

    async def handle(self, reader, writer):
        self.connections.append(asyncio.current_task())
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
                while True:
                    head = (await reader.readuntil(b"\r\n\r\n")).decode()
                    length = re.search(r"content-length: (\d+)", head, re.IGNORECASE)
                    self.requests.append((head, await reader.readexactly(int(length[1]) if length else 0)))
                    script = self.scripts.pop(0)
                    if isinstance(script, bytes):
                        writer.write(script)
                    else:
                        return await script(writer)
        finally:
            writer.close()
            self.hung_up.set()


@asynccontextmanager
async def serving(*scripts, **section):
    """A server whose `models` has the provider "p" pointed at it."""
    server = RawServer(scripts)
    async with await asyncio.start_server(server.handle, "127.0.0.1", 0) as listener:
        server.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        server.models = catalog({"p": {"base_url": f"{server.url}/v1", **section}})
        await server.models.warm()  # Or loading certificates would count against a test's short deadline.
        server.ask = lambda heard=None: server.models.chain(["p:m"]).pick().complete(question(), heard or Heard())
        try:
            yield server
        finally:
            await server.models.close()
            for task in server.connections:
                task.cancel()
            await asyncio.gather(*server.connections, return_exceptions=True)
