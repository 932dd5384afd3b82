"""The kit's end of the adapter's protocol, which docs/conformance.md describes."""

import asyncio
import base64
import itertools
import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from google.protobuf.message import DecodeError

from turnwire import v1 as pb
from turnwire_server.conformance.verdicts import CaseFailed, expect, require, wait_for

MAX_LINE_BYTES = 64 << 20
EXIT_SECONDS = 5.0


@dataclass
class Request:
    """A request to the adapter, and what has come of it so far."""

    op: str
    reply: asyncio.Future[dict[str, Any]]
    events: list[pb.Event] = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    async def result(self) -> dict[str, Any]:
        reply = await self._replied()
        if "error" in reply:
            raise CaseFailed(f"`{self.op}` failed: {reply['error'].get('message')!s:.300}")
        return defaultdict(lambda: None, reply.get("ok") or {})

    async def expect_error(self, reason: str) -> None:
        reply = await self._replied()
        require("error" in reply, f"`{self.op}` succeeded, though the server's answer was {reason}")
        expect("the error's reason", reply["error"].get("reason", ""), reason)

    async def event(self, kind: str) -> Any:
        """Waits for the first event of this kind, and returns its content."""
        while not (found := [each for each in self.events if each.WhichOneof("kind") == kind]):
            if self.reply.done():
                await self.result()
                raise CaseFailed(f"`{self.op}` ended with no {kind} event")
            self.changed.clear()
            await wait_for(f"a {kind} event", self.changed.wait())
        return getattr(found[0], kind)

    async def _replied(self) -> dict[str, Any]:
        return await wait_for(f"the reply to `{self.op}`", asyncio.shield(self.reply))


@dataclass
class Invocation:
    """A tool or a hook that the SDK has called, and that waits to be told what to do."""

    adapter: "Adapter"
    number: int
    function: str
    call_id: str
    order: str
    cancelled: asyncio.Event = field(default_factory=asyncio.Event)

    def answer(self, action: str, text: str = "", repeat: int = 1) -> None:
        line = {"op": "answer", "invocation": self.number, "action": action, "text": text, "repeat": repeat}
        self.adapter.write(line)


class Adapter:
    """An adapter's process, for the length of an `async with` block."""

    def __init__(self, command: Sequence[str]) -> None:
        self.command = command
        self.failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Says why, once the adapter is of no more use."""
        self.invocations: defaultdict[str, asyncio.Queue[Invocation]] = defaultdict(asyncio.Queue)
        """By client: those that no case has taken yet."""
        self._by_number: dict[int, Invocation] = {}
        self._requests: dict[int, Request] = {}
        self._ids = itertools.count(1)

    async def __aenter__(self) -> Self:
        pipe = asyncio.subprocess.PIPE
        self._process = await asyncio.create_subprocess_exec(
            *self.command, stdin=pipe, stdout=pipe, limit=MAX_LINE_BYTES
        )
        self._reader = asyncio.create_task(self._read())
        return self

    async def __aexit__(self, *error: object) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), EXIT_SECONDS)
        self.kill()
        self._reader.cancel()

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()

    def give_up(self, why: str) -> None:
        if not self.failure.done():
            self.failure.set_result(why)

    def request(self, op: str, **fields: object) -> Request:
        number = next(self._ids)
        self._requests[number] = Request(op, asyncio.get_running_loop().create_future())
        self.write({"id": number, "op": op, **fields})
        return self._requests[number]

    def write(self, line: dict[str, Any]) -> None:
        assert self._process.stdin
        if not self.failure.done():
            self._process.stdin.write(json.dumps(line).encode() + b"\n")

    async def _read(self) -> None:
        assert self._process.stdout
        line = b""
        try:
            while line := await self._process.stdout.readline():
                if line.strip():
                    self._take(json.loads(line))
            self.give_up(f"the adapter exited with status {await self._process.wait()}")
        except (ValueError, LookupError, TypeError, DecodeError, asyncio.InvalidStateError):
            self.give_up(f"the adapter wrote a line that its protocol does not allow: {line[:200]!r}")

    def _take(self, line: dict[str, Any]) -> None:
        if "invocation" in line:
            invocation = Invocation(self, line["invocation"], line["function"], line["call_id"], line.get("order", ""))
            self._by_number[invocation.number] = invocation
            self.invocations[line["client"]].put_nowait(invocation)
        elif "cancelled" in line:
            self._by_number[line["cancelled"]].cancelled.set()
        else:
            request = self._requests[line["id"]]
            if "event" in line:
                request.events.append(pb.Event.FromString(base64.b64decode(line["event"])))
            else:
                request.reply.set_result(line)
            request.changed.set()


class SdkClient:
    """One of the SDK's clients, inside an adapter."""

    def __init__(self, adapter: Adapter, name: str) -> None:
        self.name = name
        self._adapter = adapter
        self._invocations = adapter.invocations[name]

    def begin(self, op: str, **fields: object) -> Request:
        """Sends a request, and does not wait for its reply."""
        return self._adapter.request(op, client=self.name, **fields)

    async def do(self, op: str, **fields: object) -> dict[str, Any]:
        return await self.begin(op, **fields).result()

    async def invoked(self, function: str) -> Invocation:
        """The next tool or hook that the SDK calls, which must be this one."""
        invocation = await wait_for(f"the SDK to call `{function}`", self._invocations.get())
        expect("the function that the SDK called", invocation.function, function)
        return invocation

    def check_nothing_else_ran(self) -> None:
        if not self._invocations.empty():
            raise CaseFailed(f"the SDK called `{self._invocations.get_nowait().function}` once too often")
