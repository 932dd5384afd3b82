"""Classifies a provider's error, such as a 429 or an overflow. Statuses mislead, so the body is read too."""

import math
import re
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import orjson

from turnwire import v1 as pb
from turnwire_server.models.interface import ModelError

LONGEST_WAIT_SECONDS = 86_400


class RateLimited(ModelError):
    """The key is over its limit for this model. Other capacity failures say nothing about the key."""


class Forbidden(ModelError):
    """The key may not use this model, though it may be good for others."""


class MalformedCall(ModelError):
    """The provider rejected a call or an answer that its own model wrote, so the same request can succeed."""


class ReplyTooLarge(ModelError):
    """The reply passed a limit on its size, and was not read to its end. Asking again would only cost as much again."""

    def __init__(self, message: str) -> None:
        super().__init__(pb.FAILURE_CAUSE_BAD_RESPONSE, message)


class BodyTooLarge(ModelError):
    """The request has too many bytes. Its images and documents are a likelier cause than its words."""


_QUOTA = re.compile(
    r"insufficient.(quota|balance|credits|funds)|credit balance is too low|billing_(error|hard_limit|not_active)"
    r"|used all available credits|reached your specified .{0,20}usage limits"
    r"|spend_limit_(exceeded|reached)|usage_limit_(exceeded|reached)|credit_balance_exhausted|exceeded_current_quota"
)
_RATE_LIMIT = re.compile(r"rate.?limit|too.many.requests|resource.exhausted")
_OVERFLOW = re.compile(
    r"prompt (is )?too long|input is too long|exceeds? (the )?(available |model's |max\w* )?context"
    r"|context.(length|window).exceeded|maximum (context|prompt) length|reduce the length of the messages"
    r"|too large for model with|input token count.{0,40}exceeds the maximum|too_many_prompt_tokens"
    r"|exceed_context_size|request_too_large|longer than the (model's context|maximum model) length"
    r"|context size has been exceeded|exceeded model token limit|exceeded max context length"
    r"|range of input length should be|prompt exceeds max length|input tokens exceeded"
)
_MEDIA = re.compile(
    r"image.(input|url)|(failed|unable) to (load|decode|process) (the )?image|multimodal.{0,20} support"
)
_AUTH = re.compile(
    r"(incorrect|invalid|valid|missing).(x-)?api.key|api.key.(is )?(not valid|invalid|expired)"
    r"|authentication_error|unauthenticated"
)
_NO_MODEL = re.compile(
    r"model_not_found|not_found_error|model_decommissioned|(invalid|unknown|no such).model\b|not a valid model"
    r"|\bmodel( \S+)? (does not exist|not found|not exist)|model identifier is invalid"
)
_INVALID = re.compile(r"invalid|bad.?request|unsupported|content.(filter|policy)")


def classify(body: Any, status: int = 0, retry_after: float | None = None) -> ModelError:
    """`body` is parsed JSON or text. An error inside a stream has no status, unless its body states one."""
    message, codes = _describe(body)
    shown = f"HTTP {status}: {message or 'no details'}" if status else message or "an error with no details"
    status = status or next((int(code) for code in codes if re.fullmatch(r"[45]\d\d", code)), 0)
    labels = " ".join(codes).lower()
    text = f"{labels} {message[:4000].lower()}"
    kind = ModelError
    if status == 402 or _QUOTA.search(text):
        cause = pb.FAILURE_CAUSE_QUOTA
    elif status == 429 or _RATE_LIMIT.search(labels if status else text):
        # Groq's 413 is for one request that is larger than a whole minute's allowance.
        too_large = status == 413
        kind = ModelError if too_large else RateLimited
        cause = pb.FAILURE_CAUSE_CONTEXT_OVERFLOW if too_large else pb.FAILURE_CAUSE_CAPACITY
    elif "tool_use_failed" in labels:
        kind = MalformedCall
        cause = pb.FAILURE_CAUSE_INVALID_REQUEST
    elif status == 413 or _OVERFLOW.search(text):
        kind = BodyTooLarge if status == 413 else ModelError
        cause = pb.FAILURE_CAUSE_CONTEXT_OVERFLOW
    elif status in (404, 500, 501) and _MEDIA.search(text):
        # llama.cpp and Ollama refuse an image with 500, and OpenRouter with 404.
        cause = pb.FAILURE_CAUSE_INVALID_REQUEST
    elif status == 401 or (status < 500 and _AUTH.search(text)):
        cause = pb.FAILURE_CAUSE_AUTH
    elif (status == 403 and "flagged" not in text) or "permission_error" in labels:
        kind = Forbidden
        cause = pb.FAILURE_CAUSE_AUTH
    elif status == 404 or (status < 500 and _NO_MODEL.search(text)):
        cause = pb.FAILURE_CAUSE_NOT_FOUND
    elif status == 408:
        cause = pb.FAILURE_CAUSE_TIMEOUT
    elif status >= 500 or status in (409, 498, 499) or not (status or _INVALID.search(labels)):
        cause = pb.FAILURE_CAUSE_CAPACITY
    else:
        cause = pb.FAILURE_CAUSE_INVALID_REQUEST
    return kind(cause, shown, retry_after)


def classify_response(status: int, headers: Mapping[str, str], body: bytes, now: float) -> ModelError:
    try:
        parsed = orjson.loads(body)
    except orjson.JSONDecodeError:
        parsed = body.decode(errors="replace")
    if status < 400:
        parsed = f"base_url leads to a redirect, which is not followed: {headers.get('location', '')}"
    error = classify(parsed, status, retry_after_in(headers, now))
    if error.cause == pb.FAILURE_CAUSE_INVALID_REQUEST and headers.get("x-should-retry") == "true":
        error.cause = pb.FAILURE_CAUSE_CAPACITY
    return error


def _describe(body: Any) -> tuple[str, list[str]]:
    """The message, and every code and type on the way down to it."""
    codes: list[str] = []
    upstream = ""
    while body and isinstance(body, list | dict):
        if isinstance(body, list):
            body = body[0]
            continue
        codes += [str(body[key]) for key in ("code", "type", "status", "status_code") if body.get(key)]
        if isinstance(details := body.get("details"), dict) and details.get("error_code"):
            codes.append(str(details["error_code"]))
        if isinstance(metadata := body.get("metadata"), dict) and metadata.get("raw"):
            upstream = f": {metadata['raw']}"
        inner = body.get("error") if isinstance(body.get("error"), dict) else None
        body = inner or body.get("message") or body.get("error") or body.get("detail") or str(body)
    return f"{body or ''}{upstream}".strip(), codes


def retry_after_in(headers: Mapping[str, str], now: float) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        text = headers.get(name, "")
        try:
            seconds = mktime_tz(date) - now if (date := parsedate_tz(text)) else float(text) * unit
        except (ValueError, OverflowError):
            continue
        if 0 < seconds < math.inf:
            return min(seconds, LONGEST_WAIT_SECONDS)
    return None
