"""The named values of a log line, which programs can match without reading its message."""

import logging


def log_fields(event: str, **values: object) -> dict[str, object]:
    """The `extra` for a logging call. Values are ids, names and counts, and never content. Empty ones are left out."""
    return {"fields": {"event": event} | {name: value for name, value in values.items() if value not in ("", None)}}


def fields_of(record: logging.LogRecord) -> dict[str, object]:
    fields = getattr(record, "fields", None)
    return fields if isinstance(fields, dict) else {}
