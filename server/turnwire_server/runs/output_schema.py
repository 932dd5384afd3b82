"""Finds the JSON in a run's last answer that fits its output schema."""

import re
from itertools import islice
from typing import NamedTuple

from turnwire_server import schemas
from turnwire_server.schemas.mending import mended

_FENCED = re.compile(r"```(?:json)?(.*?)```", re.DOTALL | re.IGNORECASE)
_MAX_BLOCKS = 8


class CheckedAnswer(NamedTuple):
    """The JSON, or else what is wrong."""

    json: str = ""
    problems: str = ""


def read_answer(schema_json: str, text: str) -> CheckedAnswer:
    """The whole text, or the one fenced block in it that fits. Of two that differ, neither is taken."""
    whole = _checked(schema_json, text.strip().removeprefix("```json").removeprefix("```").removesuffix("```"))
    if whole.json:
        return whole
    fenced = list(islice(_FENCED.finditer(text), _MAX_BLOCKS + 1))
    blocks = [_checked(schema_json, found[1]) for found in fenced]
    fitting = {block for block in blocks if block.json}
    # JSON in the words after a block may take that block back.
    has_afterthought = bool(fenced) and "{" in _FENCED.sub("", text[fenced[0].start() :])
    if len(fitting) > 1 or len(blocks) > _MAX_BLOCKS or has_afterthought:
        return CheckedAnswer(problems="it has more than one piece of JSON")
    return fitting.pop() if fitting else blocks[-1] if blocks else whole


def _checked(schema_json: str, text: str) -> CheckedAnswer:
    """Mended if need be, since a provider that enforces the schema may write null for a property that is absent."""
    answer = _validated(schema_json, text)
    if answer.problems and (meant := mended(schema_json, text)) != text:
        return _validated(schema_json, meant)
    return answer


def _validated(schema_json: str, text: str) -> CheckedAnswer:
    try:
        problems = schemas.compiled(schema_json, check_formats=True).violations(schemas.parse(text))
    except ValueError as error:
        problems = f"it is not valid JSON: {error}"
    return CheckedAnswer(problems=problems) if problems else CheckedAnswer(text.strip())
