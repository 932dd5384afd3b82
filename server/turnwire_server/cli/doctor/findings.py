"""What one check of `turnwire doctor` found."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """One line of the report. Only a problem makes the command fail."""

    verdict: Literal["ok", "warning", "problem"]
    subject: str
    detail: str
    advice: str = ""
    """What to do, where the detail does not already say."""
