"""What the three APIs share in writing a request. Turns and tools are encoded once, and then only joined."""

from abc import ABC, abstractmethod
from base64 import b64encode
from functools import lru_cache
from typing import ClassVar, NamedTuple

import orjson

from turnwire import v1 as pb
from turnwire_server.models.adapters.caching import anthropic_mark
from turnwire_server.models.adapters.stream_parser import Json, StreamParser, is_object
from turnwire_server.models.interface import Listener, ModelRequest, ToolSpec, Turn
from turnwire_server.models.profiles import profile_for
from turnwire_server.models.settings import ModelSettings, ProviderSettings
from turnwire_server.schemas.strict import strict_form
from turnwire_server.session.content import reads_as_error, text_of
from turnwire_server.session.file_types import image_type

NOTHING = "(empty)"
"""Stands where a provider would refuse an empty string."""


class OutputSchema(NamedTuple):
    """An output schema as a provider is sent it."""

    json: orjson.Fragment
    is_strict: bool
    """Otherwise it says more than a provider can enforce, and only guides the model."""


class Adapter(ABC):
    """Speaks one API for one model."""

    path: ClassVar[str]
    history_field: ClassVar[bytes]
    parser: ClassVar[type[StreamParser]]
    provider_tools: ClassVar[dict[str, Json]] = {}
    """By our name for it, the definition of each tool that the provider runs."""

    def __init__(self, name: str, provider: ProviderSettings, settings: ModelSettings) -> None:
        self.name = name
        self.model = name.partition(":")[2]
        self.quirks = provider.quirks
        self.settings = settings
        self.profile = profile_for(self.model, provider.api, settings, provider.cloud)
        self._extra_body = _merged(provider.extra_body, settings.extra_body)
        self.cache_mark = anthropic_mark(self._extra_body)
        if self._extra_body.get("cache_control"):
            self._extra_body["cache_control"] = self.cache_mark

    def new_parser(self, listener: Listener) -> StreamParser:
        return self.parser(listener)

    @abstractmethod
    def fields(self, request: ModelRequest) -> Json:
        """Everything but the history."""

    @abstractmethod
    def user(self, turn: Turn) -> list[Json]: ...

    @abstractmethod
    def assistant(self, turn: Turn) -> list[Json]: ...

    @staticmethod
    @abstractmethod
    def tool(spec: ToolSpec) -> Json: ...

    def request_path(self) -> str:
        """What follows the provider's `base_url`."""
        return self.path

    def headers(self, key: str) -> dict[str, str]:
        return {"authorization": f"Bearer {key}"} if key else {}

    def body(self, request: ModelRequest) -> bytes:
        own = {"model": self.model, "stream": True, **self.fields(request)}
        fields = _merged(own, self._extra_body)
        if own.get("tools") and isinstance(extra_tools := self._extra_body.get("tools"), list):
            fields["tools"] = [orjson.Fragment(orjson.dumps(own["tools"])[1:-1]), *extra_tools]
        head = orjson.dumps({name: value for name, value in fields.items() if value is not None})
        return b'%b,"%b":[%b]}' % (head[:-1], self.history_field, b",".join(filter(None, self.history(request))))

    def history(self, request: ModelRequest) -> list[bytes]:
        return [turn.cache.get(self) or self._encode(turn) for turn in request.turns]

    def _encode(self, turn: Turn) -> bytes:
        turn.cache[self] = encoded = items(self.user(turn) if turn.role == "user" else self.assistant(turn))
        return encoded

    def tool_fields(self, request: ModelRequest, none: str | Json, keep_when_forbidden: bool | None) -> Json:
        """Forbidden tools stay where the server obeys `tool_choice`, since that keeps its cache."""
        if not (request.tools or request.provider_tools) or (request.forbid_tools and not keep_when_forbidden):
            return {}
        tools = _tools(type(self), request.tools, request.provider_tools)
        return {"tools": tools, "tool_choice": none if request.forbid_tools else None}

    def replay(self, turn: Turn, block: pb.Block) -> Json:
        mine = turn.issuer == self.name and block.replay_json and is_object(block.replay_json)
        return orjson.loads(block.replay_json) if mine else {}

    def will_reason(self, request: ModelRequest) -> bool:
        effort = request.reasoning_effort
        return effort != "none" if effort else self.profile.reasons_by_default

    def temperature(self, request: ModelRequest) -> float | None:
        takes = self.profile.takes_temperature
        if takes == "unless-reasoning":
            takes = not self.will_reason(request)
        return None if takes is False else request.temperature

    def max_tokens(self, request: ModelRequest) -> int | None:
        return min(filter(None, (request.max_output_tokens, self.settings.max_output_tokens)), default=None)

    def enforced_schema(self, request: ModelRequest) -> OutputSchema | None:
        schema = request.output_schema_json
        enforces = self.quirks.enforce_schema
        if not (schema and enforces and self.profile.enforces_schema):
            return None
        if enforces == "without-tools" and request.tools and not request.forbid_tools:
            return None
        # Providers refuse a schema whose root is not an object.
        if not (is_object(schema) and orjson.loads(schema).get("type") == "object"):
            return None
        is_claude = self.profile.schema_dialect == "anthropic"
        if strict := strict_form(schema, "anthropic" if is_claude else "openai"):
            return OutputSchema(orjson.Fragment(strict), is_strict=True)
        return None if is_claude else OutputSchema(orjson.Fragment(schema), is_strict=False)


def items(values: list[Json]) -> bytes:
    return orjson.dumps(values)[1:-1]


def arguments(call: pb.ToolCall) -> str:
    """The model's own bytes where they are a JSON object. Servers fail on anything else in history."""
    text = call.arguments_json
    if is_object(text):
        return text
    return orjson.dumps({"invalid_json": text} if text.strip() else {}).decode()


def result_text(result: pb.ToolResult) -> str:
    """For the APIs that have no flag for an error."""
    text = text_of(result.content, "\n")
    if reads_as_error(result) and text[:5].lower() != "error":
        return f"Error: {text or NOTHING}"
    return text or NOTHING


def media_type(image: pb.Image) -> str:
    """A provider refuses a wrong label, and so would refuse every later turn of the session."""
    return image_type(image.data) or image.media_type


def is_file(block: pb.Block) -> bool:
    """An image or a PDF."""
    return block.WhichOneof("kind") in ("image", "document")


def pdf_fields(pdf: pb.Document) -> Json:
    """How both of OpenAI's APIs take a PDF. They tell its type by its name."""
    name = pdf.name or "document"
    filename = name if name.lower().endswith(".pdf") else f"{name}.pdf"
    return {"filename": filename, "file_data": f"data:{pdf.media_type};base64,{b64encode(pdf.data).decode()}"}


def data_url(image: pb.Image) -> str:
    return f"data:{media_type(image)};base64,{b64encode(image.data).decode()}"


@lru_cache(maxsize=64)
def _tools(adapter: type[Adapter], tools: tuple[ToolSpec, ...], provider_tools: tuple[str, ...]) -> orjson.Fragment:
    definitions = [*map(adapter.tool, tools), *(adapter.provider_tools[name] for name in provider_tools)]
    return orjson.Fragment(orjson.dumps(definitions))


def _merged(base: Json, extra: Json) -> Json:
    merged = dict(base)
    for name, value in extra.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(name), dict)
        merged[name] = _merged(base[name], value) if both_tables else value
    return merged
