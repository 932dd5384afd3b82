"""What the three APIs' streams have in common."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from turnwire.testing.conversation import Json
from turnwire.testing.script import Call, Failure, Reply, Usage

QUOTA = "insufficient_quota"
OVERFLOW = "context_length_exceeded"

_MAX_WORDS = 2000
_LONG_CHUNK = 4096
_USUAL_MESSAGES: dict[int | str | None, str] = {
    QUOTA: "You exceeded your current quota, please check your plan and billing details.",
    OVERFLOW: "Your input exceeds the context window of this model.",
    400: "The request is not valid.",
    401: "Incorrect API key provided.",
    403: "This key may not use this model.",
    404: "The model does not exist or you do not have access to it.",
    429: "Rate limit reached. Please try again later.",
    503: "Overloaded",
    529: "Overloaded",
}
_OPENAI_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}


class Mark(Enum):
    """A place in a stream where a gate or a fault can stop it."""

    AFTER_TEXT = auto()
    MID_CALL = auto()


Frames = Iterator[Json | Mark]


@dataclass(frozen=True, slots=True)
class Answering:
    """A reply, and what its stream needs to know of the request."""

    reply: Reply
    usage: Usage | None
    body: Json
    serial: int
    """Makes the stream's ids unique."""


def encode(value: Json) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def chunks(text: str) -> list[str]:
    """A word at a time, unless that would make a long text slow."""
    words = re.findall(r"\s*\S+|\s+", text)
    if len(words) <= _MAX_WORDS:
        return words
    return [text[start : start + _LONG_CHUNK] for start in range(0, len(text), _LONG_CHUNK)]


def argument_chunks(call: Call) -> tuple[str, Mark, str]:
    text = call.arguments_json
    return text[: len(text) // 2], Mark.MID_CALL, text[len(text) // 2 :]


def sign(model: str, content: str) -> str:
    """A signature that holds for this model and this content only."""
    return hashlib.sha256(ascii((model, content)).encode()).hexdigest()


def message_of(failure: Failure) -> str:
    usual = _USUAL_MESSAGES.get(failure.code) or _USUAL_MESSAGES.get(failure.status)
    return failure.message or usual or "The server had an error while processing your request."


def openai_error(failure: Failure) -> tuple[int, Json]:
    if failure.status >= 500:
        kind = "server_error"
        code = failure.code or "server_error"
    else:
        kind = QUOTA if failure.code == QUOTA else "requests" if failure.status == 429 else "invalid_request_error"
        code = failure.code or _OPENAI_CODES.get(failure.status, "")
    error = {"message": message_of(failure), "type": kind, "param": None, "code": code or None}
    return failure.status, {"error": error}
