"""How long an MCP server has asked to be left alone."""

import time
from collections.abc import Mapping

from turnwire_server.util.retry_after import retry_after_in

MAX_SECONDS = 3600


class RateLimitPause:
    """The wait that one server has asked for, which outlasts its connections."""

    def __init__(self) -> None:
        self._until = 0.0

    @property
    def seconds_left(self) -> float:
        return max(0.0, self._until - time.monotonic())

    def extend(self, headers: Mapping[str, str]) -> None:
        if seconds := retry_after_in(headers, time.time()):
            self._until = max(self._until, time.monotonic() + min(seconds, MAX_SECONDS))
