"""The tool that reads earlier results. A model gets it once a result is shortened, whatever its agent names."""

from collections.abc import Collection

import orjson

from turnwire import v1 as pb

NAMES = ("read_result", "read_whole_result")
"""The second is for a run that has a tool of its own by the first."""
DEFAULT_LENGTH = 10_000
MAX_LENGTH = 50_000
_PROPERTIES = {
    "n": {"type": "integer", "description": "The result's number. -1 is the latest."},
    "match": {"type": "string", "description": "Give only the lines that contain this text, in any case."},
    "offset": {"type": "integer", "minimum": 0, "description": "The character to begin at."},
    "length": {"type": "integer", "minimum": 1, "description": f"How many characters to give, up to {MAX_LENGTH}."},
}


def definition(name: str = NAMES[0]) -> pb.ToolDefinition:
    """A plan holds only the name, so old requests are rebuilt from these words."""
    return pb.ToolDefinition(
        name=name,
        description="Read a part of an earlier tool result that was cut or removed, or the lines of it that match.",
        input_schema_json=orjson.dumps({"type": "object", "properties": _PROPERTIES, "required": ["n"]}).decode(),
        tier=pb.TIER_READ_ONLY,
        idempotent=True,
        intent_mode=pb.INTENT_MODE_DERIVED,
        intent_template="Read result {n}",
    )


def free_name(taken: Collection[str]) -> str:
    return next((name for name in NAMES if name not in taken), "")
