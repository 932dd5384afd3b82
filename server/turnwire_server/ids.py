"""Ids that sort by time, so that lists page by id and indexes grow at one end."""

import os
import time


def new_id(prefix: str) -> str:
    return f"{prefix}_{time.time_ns() // 250:014x}{os.urandom(5).hex()}"


def derived_id(prefix: str, other: str) -> str:
    return f"{prefix}_{other.partition('_')[2]}"
