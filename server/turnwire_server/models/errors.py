"""Classifies a provider's error, such as a 429 or an overflow, by the table in errors.toml."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any, ClassVar, NamedTuple

import orjson

from turnwire import v1 as pb
from turnwire_server.models.interface import ModelError
from turnwire_server.util.retry_after import as_wait, retry_after_in

_MAX_RELAYS = 3


class RateLimited(ModelError):
    """The key is over its limit for this model. Other capacity failures say nothing about the key."""


class Forbidden(ModelError):
    """The key may not use this model, though it may be good for others."""


class UnprovenKeyFault(ModelError):
    """It sounds like the key's fault, but may be a quote of the request or about a gateway's own key."""


class MalformedCall(ModelError):
    """The provider rejected a call or an answer that its own model wrote, so the same request can succeed."""


class BodyTooLarge(ModelError):
    """The request has too many bytes. Its images and documents are a likelier cause than its words."""


class OverAllowance(ModelError):
    """One request is over the tokens of a whole minute. Its cap on the reply counts too, so shortening may not help."""


class EmptyRefusal(ModelError):
    """A second reply in a row is refused without a word, as when a filter has hit an earlier message."""

    def __init__(self) -> None:
        super().__init__(pb.FAILURE_CAUSE_INVALID_REQUEST, "the model refused to answer")


class EndsRun(ModelError):
    """No retry, healing or fallback may follow."""

    reason: ClassVar[pb.StopReason.ValueType]


class ReplyTooLarge(EndsRun):
    """The reply passed a limit on its size, and was not read to its end. Asking again would only cost as much again."""

    reason = pb.STOP_REASON_MODEL_ERROR

    def __init__(self, message: str) -> None:
        super().__init__(pb.FAILURE_CAUSE_BAD_RESPONSE, message)


class StillRefused(EndsRun):
    """Healing found no earlier message to blame for an `EmptyRefusal`."""

    reason = pb.STOP_REASON_REFUSED


class SafetyStop(EndsRun):
    """The provider's monitor has stopped the agent for what it was doing, which a person should now review."""

    reason = pb.STOP_REASON_REFUSED


MEANINGS: dict[str, tuple[type[ModelError], pb.FailureCause.ValueType]] = {
    "bad_key": (ModelError, pb.FAILURE_CAUSE_AUTH),
    "forbidden": (Forbidden, pb.FAILURE_CAUSE_AUTH),
    "no_credit": (ModelError, pb.FAILURE_CAUSE_QUOTA),
    "daily_quota": (Forbidden, pb.FAILURE_CAUSE_QUOTA),
    "rate_limit": (RateLimited, pb.FAILURE_CAUSE_CAPACITY),
    "outage": (ModelError, pb.FAILURE_CAUSE_CAPACITY),
    "timeout": (ModelError, pb.FAILURE_CAUSE_TIMEOUT),
    "no_model": (ModelError, pb.FAILURE_CAUSE_NOT_FOUND),
    "overflow": (ModelError, pb.FAILURE_CAUSE_CONTEXT_OVERFLOW),
    "over_allowance": (OverAllowance, pb.FAILURE_CAUSE_CONTEXT_OVERFLOW),
    "too_many_bytes": (BodyTooLarge, pb.FAILURE_CAUSE_CONTEXT_OVERFLOW),
    "invalid": (ModelError, pb.FAILURE_CAUSE_INVALID_REQUEST),
    "malformed_call": (MalformedCall, pb.FAILURE_CAUSE_INVALID_REQUEST),
    "safety_stop": (SafetyStop, pb.FAILURE_CAUSE_INVALID_REQUEST),
}
_ABOUT_THE_KEY = ("bad_key", "forbidden", "no_credit", "daily_quota", "rate_limit")


@dataclass(slots=True)
class _ErrorBody:
    """What one party, the provider or a gateway, says went wrong."""

    message: str = ""
    codes: list[str] = field(default_factory=list)
    retry_delay: float | None = None
    upstream: str = ""
    """The error that OpenRouter got."""
    upstream_codes: list[str] = field(default_factory=list)


class _ErrorRule(NamedTuple):
    """One row of errors.toml: what an error means, if it has this status, code or opening sentence."""

    means: str
    status: Sequence[int]
    codes: re.Pattern[str] | None
    says: re.Pattern[str] | None

    def holds(self, status: int, report: _ErrorBody) -> bool:
        return (
            (not self.status or status in self.status)
            and (self.codes is None or any(map(self.codes.fullmatch, report.codes)))
            and (self.says is None or self.says.match(report.message) is not None)
        )


class _ErrorTable(NamedTuple):
    """The rows in order, and what gateways put before an error that they pass on."""

    rows: Sequence[_ErrorRule]
    relays: re.Pattern[str]


def is_refusal(error: ModelError) -> bool:
    """Whether the provider found fault with the request, so that one with less in it may do."""
    refusals = (pb.FAILURE_CAUSE_INVALID_REQUEST, pb.FAILURE_CAUSE_CONTEXT_OVERFLOW)
    return error.cause in refusals and not isinstance(error, MalformedCall | EndsRun)


def classify(body: Any, status: int = 0, retry_after: float | None = None, code: str = "") -> ModelError:
    """`body` is parsed JSON or text, and `code` one that came outside it. An error inside a stream has no status."""
    own = _read(body)
    own.codes.append(code)
    message = ": ".join(filter(None, (own.message, own.upstream)))
    shown = f"HTTP {status}: {message or 'no details'}" if status else message or "an error with no details"
    status = status or next((int(code) for code in own.codes if re.fullmatch(r"[45]\d\d", code)), 0)
    means, is_first_hand = _look_up(status, own)
    kind, cause = MEANINGS[means]
    if means in _ABOUT_THE_KEY and not is_first_hand:
        kind = UnprovenKeyFault
    # Gemini names a delay of seconds even when the quota is a day's.
    return kind(cause, shown, retry_after or (None if means == "daily_quota" else own.retry_delay))


def classify_response(status: int, headers: Mapping[str, str], body: bytes, now: float) -> ModelError:
    try:
        parsed = orjson.loads(body)
    except orjson.JSONDecodeError:
        parsed = body.decode(errors="replace")
    if status < 400:
        problem = f"base_url leads to a redirect, which is not followed: {headers.get('location', '')}"
        return ModelError(pb.FAILURE_CAUSE_INVALID_REQUEST, f"HTTP {status}: {problem}")
    error = classify(
        parsed, status, retry_after_in(headers, now), headers.get("x-amzn-errortype", "").partition(":")[0]
    )
    is_invalid = is_refusal(error) and error.cause == pb.FAILURE_CAUSE_INVALID_REQUEST
    if is_invalid and headers.get("x-should-retry") == "true":
        error.cause = pb.FAILURE_CAUSE_CAPACITY
    return error


def _look_up(status: int, own: _ErrorBody) -> tuple[str, bool]:
    """What an error means, and whether that rests on nothing but the status, a code or the whole of its own message."""
    reports = [own, *_relayed(own), _ErrorBody(codes=own.upstream_codes)]
    for row in _table().rows:
        for report in reports:
            if row.holds(status, report):
                return row.means, report is own and (row.says is None or row.says.fullmatch(own.message) is not None)
    return "invalid" if 400 <= status < 500 else "outage", True


def _relayed(report: _ErrorBody) -> Iterator[_ErrorBody]:
    """The errors that gateways have passed on, from the outermost in."""
    for _ in range(_MAX_RELAYS):
        opening = _table().relays.match(report.message)
        if not (text := report.upstream or (opening and report.message[opening.end() :])):
            return
        try:
            report = _read(json.JSONDecoder().raw_decode(text)[0])
        except (ValueError, RecursionError):
            report = _ErrorBody(text)
        yield report


def _read(body: Any) -> _ErrorBody:
    """The message, and every code and type on the way down to it."""
    report = _ErrorBody()
    while body and isinstance(body, list | dict):
        if isinstance(body, list):
            body = body[0]
            continue
        report.codes += _texts([body], "code", "type", "status", "status_code")
        details = _objects(body.get("details"))
        report.codes += _texts(details, "error_code", "reason")
        for detail in details:
            report.codes += _texts(_objects(detail.get("violations")), "quotaId")
        for delay in _texts(details, "retryDelay"):
            report.retry_delay = as_wait(delay.removesuffix("s"))
        metadata = _objects(body.get("metadata"))
        report.codes += _texts(metadata, "error_type") + [
            "flagged_input" for each in metadata if "flagged_input" in each
        ]
        report.upstream = "".join(_texts(metadata, "raw")) or report.upstream
        report.upstream_codes += _texts(metadata, "provider_code")
        inner = body.get("error") if isinstance(body.get("error"), dict) else None
        body = inner or body.get("message") or body.get("error") or body.get("detail") or str(body)
    report.message = str(body or "").strip()
    return report


def _objects(value: Any) -> list[dict[str, Any]]:
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, dict)]


def _texts(objects: Sequence[dict[str, Any]], *keys: str) -> list[str]:
    return [str(each[key]) for each in objects for key in keys if each.get(key)]


@cache
def _table() -> _ErrorTable:
    def any_of(patterns: Sequence[str]) -> re.Pattern[str]:
        return re.compile("|".join(patterns), re.IGNORECASE)

    table = tomllib.loads(files(__package__).joinpath("errors.toml").read_text("utf-8"))
    rows = [
        _ErrorRule(
            row["means"],
            row.get("status", ()),
            *(any_of(row[key]) if key in row else None for key in ("codes", "says")),
        )
        for row in table["error"]
    ]
    return _ErrorTable(rows, any_of(table["relays"]))
