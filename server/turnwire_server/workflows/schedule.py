"""Checks cron expressions and time zones, and finds when a schedule next fires."""

from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError


def check_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f'there is no time zone {name!r}; give an IANA name such as "Europe/Berlin"') from None
    return name


def check_cron(cron: str) -> str:
    try:
        next_tick(cron, "UTC", 0)
    except CronSimError as error:
        raise ValueError(
            f"{str(error).lower()} in {cron!r}; the fields are minute, hour, day, month, weekday"
        ) from None
    except StopIteration:
        raise ValueError(f"{cron!r} never fires") from None
    return cron


def next_tick(cron: str, zone: str, after: float) -> float:
    """The first time after `after` at which the schedule fires, in seconds since the epoch."""
    # In an hour that the clocks repeat, the first answer may be from its first pass, which is over.
    ticks = (moment.timestamp() for moment in CronSim(cron, datetime.fromtimestamp(after, ZoneInfo(zone))))
    return next(tick for tick in ticks if tick > after)
