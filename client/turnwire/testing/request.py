"""A request as a script and a test see it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Literal, Protocol

from turnwire.content import Document
from turnwire.testing import anthropic, model_limits, openai_chat, openai_responses, schemas
from turnwire.testing.conversation import Conversation, Json, Message, parse_json
from turnwire.testing.images import SentImage
from turnwire.testing.script import WAIT_SECONDS, Failure, Signal
from turnwire.testing.streaming import Answering, Frames

Api = Literal["openai-chat", "openai-responses", "anthropic"]


class Dialect(Protocol):
    """The module that speaks one API."""

    END: bytes

    def read(self, body: Json, into: Conversation) -> None: ...
    def stream(self, answering: Answering) -> Frames: ...
    def frame(self, event: Json, position: int) -> bytes: ...
    def error(self, failure: Failure) -> tuple[int, Json]: ...
    def error_events(self, failure: Failure) -> list[Json]: ...


DIALECTS: dict[Api, Dialect] = {
    "openai-chat": openai_chat,
    "openai-responses": openai_responses,
    "anthropic": anthropic,
}


class Request:
    """One request to the model. All but `headers`, `raw` and `body` read the same on every API."""

    def __init__(self, api: Api, headers: Mapping[str, str], raw: bytes, closed: Signal) -> None:
        self.api = api
        self.headers = headers
        """With lower-case names."""
        self.raw = raw
        self._closed = closed

    def __repr__(self) -> str:
        return f"<Request {self.api} {self.model!r} step={self.step} last_text={self.last_text[:80]!r}>"

    @cached_property
    def body(self) -> Json:
        """Empty unless `raw` is a JSON object."""
        try:
            body = parse_json(self.raw.decode())
        except ValueError:
            return {}
        return body if isinstance(body, dict) else {}

    @property
    def model(self) -> str:
        return str(self.body.get("model", ""))

    @property
    def api_key(self) -> str:
        if self.api == "anthropic" and "x-api-key" in self.headers:
            return self.headers["x-api-key"]
        return self.headers.get("authorization", "").removeprefix("Bearer ")

    @property
    def system(self) -> str:
        return "\n\n".join(self._conversation.system)

    @property
    def tools(self) -> list[str]:
        return list(self._conversation.tools)

    @property
    def provider_tools(self) -> list[str]:
        """The tools that the provider is to run: "web_search", or none."""
        return self._conversation.provider_tools

    @property
    def searches(self) -> list[str]:
        """The query of each of the provider's searches that the history gives back."""
        return self._conversation.searches

    @property
    def schemas(self) -> dict[str, Json]:
        """Each tool's schema, by name."""
        return self._conversation.tools

    @property
    def tools_forbidden(self) -> bool:
        """Whether the request's `tool_choice` is none."""
        return self._conversation.tools_forbidden

    @property
    def messages(self) -> list[Message]:
        return self._conversation.messages

    @property
    def results(self) -> list[str]:
        """The text of every tool result."""
        return [message.text for message in self.messages if message.role == "tool"]

    @property
    def documents(self) -> list[Document]:
        """The PDFs that came as files. Each stands in its message's text as "[PDF NAME]"."""
        return self._conversation.documents

    @property
    def images(self) -> list[SentImage]:
        """The `width`, `height` and `size_bytes` of every image."""
        return self._conversation.images

    @property
    def last_text(self) -> str:
        """The text of the last message, be it the user's or a tool's."""
        return self.messages[-1].text if self.messages else ""

    @property
    def step(self) -> int:
        """How many assistant turns the history holds: 0 in a session's first request."""
        return sum(message.role == "assistant" for message in self.messages)

    @cached_property
    def input_tokens(self) -> int:
        return self._conversation.count_tokens()

    @property
    def problems(self) -> list[str]:
        """What a real provider would refuse in it, apart from its key and its size."""
        return self._conversation.problems

    async def closed(self, timeout: float = WAIT_SECONDS) -> None:
        """Waits until the connection that carried it is closed, as it is when a run is aborted in mid-reply."""
        await self._closed.wait(timeout)

    def wait_closed(self, timeout: float = WAIT_SECONDS) -> None:
        """The blocking form of `closed`."""
        self._closed.block(timeout)

    @cached_property
    def _conversation(self) -> Conversation:
        found = Conversation()
        found.require(self.body, "The body of the request is not a JSON object.")
        found.require(self.model, "You must provide a model parameter.")
        found.require(self.body.get("stream") is True, "The scripted model only streams: set 'stream' to true.")
        found.require(
            self.api != "anthropic" or "anthropic-version" in self.headers, "anthropic-version: header is required"
        )
        try:
            DIALECTS[self.api].read(self.body, found)
            found.check_pairs()
            self._check_for_this_provider(found)
        except KeyError as missing:
            found.problems.append(f"Missing required parameter: {missing}.")
        except (TypeError, AttributeError) as error:
            found.problems.append(f"A parameter has the wrong type: {error}.")
        return found

    def _check_for_this_provider(self, found: Conversation) -> None:
        for name, schema in found.tools.items():
            problems = schemas.problems_with(schema, for_anthropic=self.api == "anthropic")
            found.problems += [f"Invalid schema for function '{name}': {problem}" for problem in problems]
        if self.api == "anthropic":
            anthropic.check_images(found)
            anthropic.check_binding(self.body, self.headers.get("anthropic-beta", ""), found)
        model_limits.check(self.api, self.body, found)

    def _shrink(self) -> None:
        """Drops the parsed forms until they are asked for again. Those of a long session would fill memory."""
        vars(self).pop("body", None)
        vars(self).pop("_conversation", None)
