"""The config's `[retries]`."""

from typing import Annotated

from pydantic import Field, PositiveInt

from turnwire_server.util.settings import PositiveSeconds, Seconds, Settings


class Retries(Settings):
    """How often, and after what waits, a failed attempt is made again."""

    deliveries: PositiveInt = 5
    capacity_waits: Annotated[tuple[Seconds, ...], Field(min_length=1)] = (30, 120, 300, 750)
    max_capacity_seconds: PositiveSeconds = 1200
    first_execution_wait: Seconds = 5
    max_execution_wait: Seconds = 120
    max_lost_workers: PositiveInt = 20
    jitter: Annotated[float, Field(ge=0, le=1)] = 0.1
