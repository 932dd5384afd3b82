"""The digest that is stored with a request's id, and tells a repeat from another request with the same id."""

from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import Self

from google.protobuf.message import Message

from turnwire_server.commands.screening import Screen
from turnwire_server.util import long_work

_ADDRESS_FIELDS = ("session_id", "session_key", "user_key", "run_id")


@dataclass(frozen=True, slots=True)
class RequestDigest:
    """A card number is soon guessed from a digest of a request that held it.

    So if anything was taken out, what is stored covers only the request's kind, size and address, and what was kept.
    """

    size: int = 0
    whole: bytes = b""
    outline: bytes = b""
    screen: Screen | None = None

    @classmethod
    async def of(cls, request: Message, screen: Screen | None) -> Self:
        whole = sha256(request.DESCRIPTOR.name.encode())
        data = await long_work.run(partial(request.SerializeToString, deterministic=True))
        await long_work.run(partial(whole.update, data))
        outline = (request.DESCRIPTOR.name, len(data), *(getattr(request, name, "") for name in _ADDRESS_FIELDS))
        return cls(len(data), whole.digest(), sha256(repr(outline).encode()).digest(), screen)

    def to_store(self) -> bytes:
        kept = self._kept()
        return self.whole if kept is None else self.outline + kept

    def matches(self, stored: bytes) -> bool:
        """A repeat may have been refused before it was screened, and then only its outline can be compared."""
        if stored in (self.whole, self.outline):
            return True
        was_screened = self.screen is not None and self.screen.has_seen_any
        return stored == self.to_store() if was_screened else stored.startswith(self.outline)

    def _kept(self) -> bytes | None:
        return self.screen.digest() if self.screen else None
