"""One RPC on its way through the proxy, and the status that ends it."""

import asyncio
from typing import Any

import grpc
from google.protobuf.message import Message

from turnwire import v1 as pb


class Exchange:
    """One RPC, on a stream of its own or on a shared one."""

    def __init__(self, method: str, authorization: str) -> None:
        self.method = method
        self.token = authorization.partition(" ")[2]
        self.requests: list[Any] = []
        """All that the SDK has sent."""
        self.ended = False
        self.outbox: asyncio.Queue[Message] = asyncio.Queue()
        """Frames for the SDK, and last the status, as a `Refusal` even if it is OK."""

    def send(self, frame: Message) -> None:
        """Gives the SDK a frame, as if from the server."""
        self.outbox.put_nowait(frame)

    def end(self, code: grpc.StatusCode = grpc.StatusCode.UNAVAILABLE, reason: str = "", field: str = "") -> None:
        """Ends the call after the frames so far: as a proxy would or, with a `reason`, as the server would."""
        self.end_with(
            pb.Refusal(code=code.value[0], message="ended by the conformance kit", reason=reason, field=field)
        )

    def end_with(self, status: pb.Refusal) -> None:
        self.ended = True
        self.outbox.put_nowait(status)
