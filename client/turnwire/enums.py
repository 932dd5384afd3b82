"""The protocol's enums as words."""

from typing import Any


def enum_name(enum: Any, number: int) -> str:
    """Turns STOP_REASON_COMPLETED into "completed". A value that only a newer server knows is "unspecified"."""
    values = enum.DESCRIPTOR.values_by_number
    prefix = values[0].name.removesuffix("UNSPECIFIED")
    return str(values.get(number, values[0]).name.removeprefix(prefix).lower())
