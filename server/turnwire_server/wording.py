"""The names of the protocol's enum values, and the words and figures that the command line and console share."""

from typing import Any

from turnwire import v1 as pb


def short_name(enum: Any, value: int) -> str:
    """RUN_STATE_DEAD_LETTER becomes "dead_letter". A value that the enum lacks becomes its number."""
    values = enum.DESCRIPTOR.values_by_number
    prefix = values[0].name.removesuffix("UNSPECIFIED")
    return str(values[value].name.removeprefix(prefix).lower() if value in values else value)


def word(enum: Any, value: int) -> str:
    """RUN_STATE_DEAD_LETTER becomes "dead letter"."""
    return short_name(enum, value).replace("_", " ")


def duration(milliseconds: int) -> str:
    return f"{milliseconds / 1000:.1f} s" if milliseconds < 100_000 else f"{milliseconds / 60_000:,.1f} min"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def run_state(run: pb.RunInfo) -> str:
    """A live run's state, or why an ended one stopped."""
    if run.state != pb.RUN_STATE_ENDED:
        return word(pb.RunState, run.state)
    closed = run.receipt.stop_reason == pb.STOP_REASON_DEAD_LETTER
    return word(pb.StopReason, run.receipt.stop_reason) + (", closed" if closed else "")


def request_settings(request: pb.ModelRequest) -> dict[str, str]:
    """The settings that a request to a model has, by name."""
    settings = {
        "temperature": f"{request.temperature:g}" if request.HasField("temperature") else "",
        "most output tokens": str(request.max_output_tokens or ""),
        "reasoning effort": request.reasoning_effort,
        "tool calls": "forbidden" if request.forbid_tools else "",
        "provider's tools": ", ".join(request.provider_tools),
        "output schema": request.output_schema_json,
    }
    return {name: value for name, value in settings.items() if value}
