"""What a script can tell the model to do."""

import asyncio
import json
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

WAIT_SECONDS = 30.0


class Signal:
    """A one-time event that any thread or event loop can wait for."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._future: Future[None] = Future()
        self._future.set_running_or_notify_cancel()  # So that one waiter's cancellation does not reach the others.
        self._unset = [self._future]

    def set(self) -> None:
        try:
            future = self._unset.pop()  # Atomic, so only one of several threads gets it.
        except IndexError:
            return
        future.set_result(None)

    def block(self, timeout: float) -> None:
        try:
            self._future.result(timeout)
        except TimeoutError:
            raise TimeoutError(f"waited {timeout} s for {self._what}") from None

    async def wait(self, timeout: float | None) -> None:
        try:
            await asyncio.wait_for(asyncio.wrap_future(self._future), timeout)
        except TimeoutError:
            raise TimeoutError(f"waited {timeout} s for {self._what}") from None


class Gate:
    """Holds a reply after its text, or with `mid_call` halfway through its first call, until it is opened."""

    def __init__(self, *, mid_call: bool = False) -> None:
        self.mid_call = mid_call
        self._reached = Signal("a reply to reach the gate")
        self._opened = Signal("the gate to open")

    async def reached(self, timeout: float = WAIT_SECONDS) -> None:
        """Waits until a reply has sent all that comes before the gate."""
        await self._reached.wait(timeout)

    def wait_reached(self, timeout: float = WAIT_SECONDS) -> None:
        """The blocking form of `reached`."""
        self._reached.block(timeout)

    def open(self) -> None:
        """Lets replies through, now and from now on."""
        self._opened.set()

    async def _pass(self) -> None:
        self._reached.set()
        await self._opened.wait(None)


@dataclass(frozen=True, slots=True)
class Call:
    """A call of a tool, as the scripted model makes it."""

    name: str
    arguments: dict[str, Any] | str = field(default_factory=dict)
    """A string is sent as it is, valid JSON or not. In a request's history this is always a dict."""
    id: str = field(default="", compare=False)
    """The model makes one up unless it is given."""

    @property
    def arguments_json(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments, ensure_ascii=False)


@dataclass(frozen=True, slots=True)
class Search:
    """A web search that the provider runs before its text, and the one page that it finds and cites."""

    query: str
    url: str = "https://example.com/"
    title: str = "Example"


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts. Input includes the cache's reads and writes, and output includes reasoning."""

    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Failure:
    """An error in the API's own shape, worded as is usual for its status unless `message` is given."""

    status: int = 500
    message: str = ""
    _: KW_ONLY
    code: str | None = None
    """OpenAI's error code. "insufficient_quota" and "context_length_exceeded" are translated for Anthropic."""
    retry_after: float | None = None
    body: object = None
    """JSON to send in place of the API's own shape, as another provider or a gateway would."""
    headers: dict[str, str] | None = None


@dataclass(frozen=True, slots=True)
class Reply:
    """One reply of the scripted model."""

    text: str = ""
    calls: Sequence[Call] = ()
    thinking: str = ""
    stop: Literal["length", "refusal", "pause"] | None = None
    """A pause, on Messages, leaves the last search without its result, which then opens the next reply."""
    _: KW_ONLY
    searches: Sequence[Search] = ()
    usage: Usage | Literal["estimate"] | None = "estimate"
    """None reports no usage at all."""
    delay: float = 0
    """Seconds between chunks."""
    hold: Gate | None = None
    fault: Literal["cut", "end", "stall"] | Failure | None = None
    """Strikes after the text and half of the first call, if there is one.

    "cut" drops the connection, "end" ends the HTTP body in good order, "stall" goes silent, and a Failure is sent
    as an error frame.
    """

    def __post_init__(self) -> None:
        if self.stop not in (None, "length", "refusal", "pause"):
            raise ValueError(f'stop is "length", "refusal", "pause" or None, not {self.stop!r}')
        if not isinstance(self.fault, Failure) and self.fault not in (None, "cut", "end", "stall"):
            raise ValueError(f'fault is "cut", "end", "stall", a Failure or None, not {self.fault!r}')
        if isinstance(self.fault, Failure) and (self.fault.body or self.fault.headers):
            raise ValueError("a fault inside a stream takes no body or headers")
        if self.hold and self.hold.mid_call and not self.calls:
            raise ValueError("a reply needs a call to be held at Gate(mid_call=True)")


Answer = str | Call | Reply | Failure
