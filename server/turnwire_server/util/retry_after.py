"""Reads how long another server asks to be left alone."""

import math
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

LONGEST_WAIT_SECONDS = 86_400


def retry_after_in(headers: Mapping[str, str], now: float) -> float | None:
    """In seconds. None if the headers ask for no wait, or for one that cannot be read."""
    text = headers.get("retry-after", "")
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(text):
            text = str(mktime_tz(date) - now)
    return as_wait(headers.get("retry-after-ms", ""), unit=0.001) or as_wait(text)


def as_wait(number: str | float, unit: float = 1) -> float | None:
    try:
        seconds = float(number) * unit
    except ValueError:
        return None
    return min(seconds, LONGEST_WAIT_SECONDS) if 0 < seconds < math.inf else None
