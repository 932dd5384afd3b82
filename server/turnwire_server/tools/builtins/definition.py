"""What the definitions of the built-in tools have in common."""

from collections.abc import Mapping, Sequence

import orjson

from turnwire import v1 as pb


def define(
    name: str,
    description: str,
    properties: Mapping[str, object],
    required: Sequence[str],
    *,
    intent: str,
    tier: pb.Tier.ValueType = pb.TIER_READ_ONLY,
    exclusive: bool = False,
) -> pb.ToolDefinition:
    return pb.ToolDefinition(
        name=name,
        description=description,
        input_schema_json=orjson.dumps({"type": "object", "properties": properties, "required": required}).decode(),
        tier=tier,
        idempotent=True,
        exclusive=exclusive,
        intent_mode=pb.INTENT_MODE_DERIVED,
        intent_template=intent,
    )
