"""Reads the lengths of time that flags take."""

import re
from datetime import timedelta

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def duration_of(text: str) -> timedelta | None:
    """None unless it is such as 30d or 1.5h."""
    found = re.fullmatch(r"([0-9]{1,8}(?:\.[0-9]+)?) ?([smhdw])", text)
    return timedelta(**{_UNITS[found[2]]: float(found[1])}) if found else None
