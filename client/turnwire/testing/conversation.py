"""A request's content in no API's terms, and the rules that all providers hold it to."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from turnwire.content import Document
from turnwire.testing.images import SentImage, read_image
from turnwire.testing.pdfs import PDF_PARTS, is_pdf_as_image, read_pdf
from turnwire.testing.script import Call

Json = dict[str, Any]

_TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_CJK = re.compile("[\u1100-\u11ff\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff]+")
_TAKES_BREAKPOINTS = re.compile(r"gpt-(5\.[6-9]|[6-9])")
_IMAGE_TOKENS = 100


def count_tokens(text: str) -> int:
    """Four characters a token, but one for each CJK character."""
    narrow = len(text) if text.isascii() else len(_CJK.sub("", text))
    return len(text) - narrow + (narrow + 3) // 4


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


parse_json = json.JSONDecoder(parse_constant=_refuse_constant).decode


@dataclass(slots=True)
class Message:
    """One message of a request, in the same form for every API."""

    role: Literal["user", "assistant", "tool"]
    text: str = ""
    """Its text blocks, joined by newlines."""
    calls: list[Call] = field(default_factory=list)
    call_id: str = ""
    """The call that a tool message answers."""
    thinking: str = ""
    images: int = 0


@dataclass(slots=True)
class Conversation:
    """Filled in by an API's reader, which notes each broken rule and reads on."""

    system: list[str] = field(default_factory=list)
    tools: dict[str, Json] = field(default_factory=dict)
    tools_forbidden: bool = False
    messages: list[Message] = field(default_factory=list)
    provider_tools: list[str] = field(default_factory=list)
    searches: list[str] = field(default_factory=list)
    documents: list[Document] = field(default_factory=list)
    images: list[SentImage] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    _other_input: list[str] = field(default_factory=list)

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            self.problems.append(problem)

    def add_tool(self, name: str, description: str, schema: Json) -> None:
        self._check_name(name)
        self.require(name not in self.tools, f"Tool names must be unique: '{name}' is repeated.")
        self.require(
            schema.get("type") == "object" and not schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not"},
            f"Invalid schema for function '{name}': schema must have type 'object' and not have "
            "'oneOf'/'anyOf'/'allOf'/'enum'/'not' at the top level.",
        )
        self.tools[name] = schema
        self._other_input += name, description, json.dumps(schema, ensure_ascii=False)

    def read_call(self, call_id: str, name: str, arguments_json: str) -> Call:
        self._check_name(name)
        self._other_input += name, arguments_json
        try:
            arguments = parse_json(arguments_json)
        except ValueError:
            arguments = None
        if not isinstance(arguments, dict):
            self.problems.append(f"The arguments of tool call '{call_id}' are not a valid JSON object.")
            arguments = {}
        return Call(name, arguments, call_id)

    def read_content(self, content: str | list[Json], text_type: str, image_type: str = "") -> tuple[str, int]:
        """The text, and the number of images."""
        if isinstance(content, str):
            return content, 0
        texts = []
        images = 0
        for part in content:
            if part["type"] == text_type:
                self.require(part["text"], "text content blocks must be non-empty")
                texts.append(part["text"])
            elif part["type"] == image_type and not is_pdf_as_image(part):
                images += 1
                self.images.append(read_image(part))
            elif part["type"] in (image_type, PDF_PARTS.get(image_type)):
                self.documents.append(read_pdf(part, self.require))
                texts.append(f"[PDF {self.documents[-1].name}]")
            else:
                self.problems.append(f"Invalid value: a content block of type '{part['type']}' is not allowed here.")
        return "\n".join(texts), images

    def check_range(self, body: Json, key: str, low: float, high: float = float("inf")) -> None:
        value = body.get(key)
        self.require(value is None or low <= value <= high, f"Invalid '{key}': {value} is not in {low}..{high}.")

    def check_openai_breakpoints(self, model: str, messages: list[Json]) -> None:
        parts = [part for each in messages if isinstance(each.get("content"), list) for part in each["content"]]
        for mark in filter(None, (part.get("prompt_cache_breakpoint") for part in parts)):
            self.require(_TAKES_BREAKPOINTS.search(model), "prompt_cache_breakpoint is not supported on this model")
            self.require(mark["mode"] == "explicit", "Invalid 'prompt_cache_breakpoint.mode': expected 'explicit'.")

    def check_pairs(self) -> None:
        """Each call has a unique id, and exactly one result straight after its message."""
        seen: set[str] = set()
        waiting: list[str] = []
        for message in self.messages:
            if message.role != "tool":
                self._check_answered(waiting)
                waiting = [call.id for call in message.calls]
                for call_id in waiting:
                    if call_id in seen:
                        self.problems.append(f"Tool call ids must be unique: '{call_id}' is repeated.")
                    seen.add(call_id)
            elif message.call_id in waiting:
                waiting.remove(message.call_id)
            else:
                self.problems.append(
                    f"Unexpected tool result for '{message.call_id}': each result must answer "
                    "one tool call of the previous message."
                )
        self._check_answered(waiting)

    def count_tokens(self) -> int:
        texts = [*self.system, *self._other_input, *(message.text + message.thinking for message in self.messages)]
        return count_tokens("".join(texts)) + _IMAGE_TOKENS * sum(message.images for message in self.messages)

    def _check_answered(self, waiting: Sequence[str]) -> None:
        if waiting:
            self.problems.append(f"Tool calls were found without results immediately after: {', '.join(waiting)}.")

    def _check_name(self, name: str) -> None:
        if not _TOOL_NAME.fullmatch(name):
            self.problems.append(f"Invalid tool name '{name}': it does not match '^{_TOOL_NAME.pattern}$'.")
