"""Finds the JSON in a run's last answer that fits its output schema."""

import re
from itertools import islice
from typing import NamedTuple

from turnwire_server import schemas

_FENCED = re.compile(r"```(?:json)?(.*?)```", re.DOTALL | re.IGNORECASE)
_MAX_BLOCKS = 8


class Answer(NamedTuple):
    """The JSON, or else what is wrong."""

    json: str = ""
    problems: str = ""


def read_answer(schema_json: str, text: str) -> Answer:
    """The whole text, or the one fenced block in it that fits. Of two that differ, neither is taken."""
    whole = _checked(schema_json, text.strip().removeprefix("```json").removeprefix("```").removesuffix("```"))
    if whole.json:
        return whole
    blocks = [_checked(schema_json, found[1]) for found in islice(_FENCED.finditer(text), _MAX_BLOCKS + 1)]
    fitting = {block for block in blocks if block.json}
    if len(fitting) > 1 or len(blocks) > _MAX_BLOCKS:
        return Answer(problems="it has more than one block of JSON")
    return fitting.pop() if fitting else blocks[-1] if blocks else whole


def _checked(schema_json: str, text: str) -> Answer:
    try:
        problems = schemas.compiled(schema_json, check_formats=True).violations(schemas.parse(text))
    except ValueError as error:
        problems = f"it is not valid JSON: {error}"
    return Answer(problems=problems) if problems else Answer(text.strip())
