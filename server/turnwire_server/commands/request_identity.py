"""The id and the digest that are stored for a request, and tell a repeat from another request."""

from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import Self

from google.protobuf.message import Message

from turnwire_server.commands.screening import Screen
from turnwire_server.policy.caller import Caller
from turnwire_server.store import request_ids
from turnwire_server.util import long_work

_ADDRESS_FIELDS = ("session_id", "session_key", "user_key", "run_id")


@dataclass(frozen=True, slots=True)
class RequestIdentity:
    """What one request is known by.

    A card number is soon guessed from a digest of a request that held it. So if anything was taken out, the digest
    covers only an outline (kind, size and address) and what was kept.
    A chat's id ends with a name for its input, and needs no digest.
    """

    request_id: str
    screen: Screen | None = None
    size: int = 0
    whole: bytes = b""
    outline: bytes = b""

    @classmethod
    async def of(cls, request_id: str, request: Message, screen: Screen | None) -> Self:
        if not request_id or (screen and screen.names_input):
            return cls(request_id, screen)
        whole = sha256(request.DESCRIPTOR.name.encode())
        data = await long_work.run(partial(request.SerializeToString, deterministic=True))
        await long_work.run(partial(whole.update, data))
        outline = (request.DESCRIPTOR.name, len(data), *(getattr(request, name, "") for name in _ADDRESS_FIELDS))
        return cls(request_id, screen, len(data), whole.digest(), sha256(repr(outline).encode()).digest())

    def stored_id(self, caller: Caller, namespace: str) -> str:
        if caller.user_key is not None:
            namespace = request_ids.space_of_user(caller.user_key)
        return f"{namespace}:{self.request_id}{self.screen.input_name if self.screen else ''}"

    def digest(self) -> bytes:
        kept = self.screen.digest() if self.screen and self.whole else None
        return self.whole if kept is None else self.outline + kept

    def matches(self, stored: bytes) -> bool:
        """A repeat may have been refused before it was screened, and then only its outline can be compared."""
        if stored in (self.whole, self.outline):
            return True
        was_screened = self.screen is not None and self.screen.has_seen_any
        return stored == self.digest() if was_screened else stored.startswith(self.outline)
