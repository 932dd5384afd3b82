"""How long an MCP server has asked to be left alone."""

import math
import time
from email.utils import mktime_tz, parsedate_tz

MAX_SECONDS = 3600


class Pause:
    """One server's, which outlasts its connections."""

    def __init__(self) -> None:
        self._until = 0.0

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._until - time.monotonic())

    def extend(self, retry_after: str) -> None:
        """By a `Retry-After` header. One that cannot be read asks for nothing."""
        try:
            seconds = mktime_tz(date) - time.time() if (date := parsedate_tz(retry_after)) else float(retry_after)
        except (ValueError, OverflowError):
            return
        if 0 < seconds < math.inf:
            self._until = max(self._until, time.monotonic() + min(seconds, MAX_SECONDS))
