"""Judges a trial. Each function yields a line for each check that fails, beginning with the check's name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence

from turnwire import v1 as pb
from turnwire_server.evals.scenarios import Expectations
from turnwire_server.util.wording import short_name

EXCERPT_CHARACTERS = 200


def of_ending(receipt: pb.Receipt) -> Iterator[str]:
    """Checks that the run completed."""
    if receipt.stop_reason != pb.STOP_REASON_COMPLETED:
        reason = short_name(pb.StopReason, receipt.stop_reason).upper()
        yield ": ".join(filter(None, ("stop_reason", reason, receipt.error.message)))


def of_answer(expect: Expectations, answer: str) -> Iterator[str]:
    """Checks the text of the final answer."""
    yield from of_text("answer", answer, expect.answer_contains)
    if expect.answer_regex and not re.search(expect.answer_regex, answer):
        yield f"answer_regex: /{expect.answer_regex}/ is not found in {excerpt(answer)}"


def of_calls(expect: Expectations, receipt: pb.Receipt) -> Iterator[str]:
    """Checks which tools ran, failed or were tried."""
    for name, wanted in Counter(expect.tools_called).items():
        calls = receipt.tools_by_name.get(name, pb.ToolStats())
        ran = calls.total - calls.invalid - calls.unreachable - calls.blocked - calls.skipped - calls.aborted
        if ran < wanted:
            count = f"ran {ran} of {wanted} times" if wanted > 1 else "did not run"
            tried = f" ({calls.invalid} invalid, {calls.blocked} blocked)" if calls.invalid or calls.blocked else ""
            tried += " (nothing was there to run it)" if calls.unreachable else ""
            yield f"tools_called: {name} {count}{tried}"
    for name in expect.tools_failed:
        calls = receipt.tools_by_name.get(name, pb.ToolStats())
        if calls.error == calls.invalid + calls.unreachable:
            yield f"tools_failed: {name} gave no error"
    for name in expect.tools_forbidden:
        if name in receipt.tools_by_name:
            yield f"tools_forbidden: the model tried to call {name}"


def of_text(subject: str, text: str, contains: Sequence[str], lacks: Sequence[str] = ()) -> Iterator[str]:
    """Checks that a text holds some pieces and lacks others, in any case."""
    folded = _fold(text)
    for piece in contains:
        if _fold(piece) not in folded:
            yield f"{subject}_contains: {piece!r} is not in {excerpt(text)}"
    for piece in lacks:
        if _fold(piece) in folded:
            yield f"{subject}_lacks: {piece!r} is in {excerpt(text)}"


def excerpt(text: str) -> str:
    """The start of a text, quoted for a message."""
    return repr(text if len(text) <= EXCERPT_CHARACTERS else f"{text[:EXCERPT_CHARACTERS]}…")


def _fold(text: str) -> str:
    return unicodedata.normalize("NFC", text.casefold())
