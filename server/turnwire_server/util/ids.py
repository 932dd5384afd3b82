"""Ids that sort by time, so that lists page by id and indexes grow at one end. They are names, not secrets."""

import random
import time

_random = random.Random()


def new_id(prefix: str) -> str:
    return f"{prefix}_{time.time_ns() // 250:014x}{_random.getrandbits(40):010x}"


def derived_id(prefix: str, other: str) -> str:
    """An id of another kind that is always the same for `other`, as a sub-agent's session is for its call."""
    return f"{prefix}_{other.partition('_')[2]}"


def time_of(id_: str) -> float:
    """When `new_id` made it."""
    return int(id_.partition("_")[2][:14], 16) * 250 / 1e9
