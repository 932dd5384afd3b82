"""The entries of `redact`, as a config gives them and as a plan keeps them."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import PlainValidator

from turnwire_server.schemas import patterns
from turnwire_server.util.settings import Settings

CARDS = "cards"
SECRETS = "secrets"
PATTERN = "pattern:"


class _Pattern(Settings):
    """The form of an entry that is a table, for the config's JSON Schema."""

    pattern: str


def _entry(given: object) -> str:
    match given:
        case "cards" | "secrets":
            return given
        case {"pattern": str(pattern), **others} if pattern and not others:
            patterns.check([pattern])
            return PATTERN + pattern
    raise ValueError('give "cards", "secrets" or { pattern = "…" }')


RedactEntry = Annotated[str, PlainValidator(_entry, json_schema_input_type=str | _Pattern)]


def joined(*lists: Iterable[str]) -> list[str]:
    """Every list applies."""
    return list(dict.fromkeys(entry for entries in lists for entry in entries))
