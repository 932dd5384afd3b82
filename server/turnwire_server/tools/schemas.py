"""JSON and JSON Schema from callers and models: parsed strictly, checked offline and in bounded time."""

import json
import math
from collections.abc import Callable
from functools import lru_cache
from itertools import islice
from typing import Any, NoReturn

import jsonschema_rs
import orjson

MAX_SCHEMA_BYTES = 256 << 10
MAX_DEPTH = 64
MAX_BRANCHES = 2000
_PATTERNS = jsonschema_rs.FancyRegexOptions(backtrack_limit=10_000)


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # A gate and a tool could each read a different value of a repeated key.
    members = dict(pairs)
    if len(members) < len(pairs):
        raise ValueError("an object repeats a key")
    return members


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _finite(digits: str) -> float:
    # The validator would take infinity for null, and so pass it over a field's maximum.
    if math.isinf(number := float(digits)):
        raise ValueError(f"the number {digits[:40]} is too large")
    return number


def decoder(**numbers: Callable[[str], Any]) -> json.JSONDecoder:
    return json.JSONDecoder(object_pairs_hook=_no_repeats, parse_constant=_no_constant, **numbers)  # type: ignore[arg-type]


_PLAIN = decoder(parse_float=_finite)
VERBATIM = decoder(parse_int=orjson.Fragment, parse_float=orjson.Fragment)
"""Keeps each number's digits, for `orjson` to write back."""


def parse(text: str) -> Any:
    """Raises ValueError with the cause."""
    try:
        value = _PLAIN.decode(text)
    except RecursionError:
        raise ValueError(f"it nests deeper than {MAX_DEPTH} levels") from None
    if text.count("{") + text.count("[") > MAX_DEPTH and _depth(value) > MAX_DEPTH:
        raise ValueError(f"it nests deeper than {MAX_DEPTH} levels")
    if "\\ud" in text or "\\uD" in text:
        json.dumps(value, ensure_ascii=False).encode()  # Refuses half of a surrogate pair.
    return value


def _depth(value: object) -> int:
    depth = 0
    level = [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [inner for each in level for inner in (each.values() if isinstance(each, dict) else each)]
    return depth


@lru_cache(maxsize=2048)
def compiled(schema_json: str) -> jsonschema_rs.Validator:
    """Raises ValueError if it is not a usable schema."""
    if len(schema_json) > MAX_SCHEMA_BYTES:
        raise ValueError(f"it is over the limit of {MAX_SCHEMA_BYTES >> 10} KiB")
    schema = parse(schema_json or "{}")
    if not isinstance(schema, dict):
        raise ValueError("it must be a JSON object")
    try:
        if _branches(schema, schema, {}) > MAX_BRANCHES:
            raise ValueError(f"its unions and references multiply into over {MAX_BRANCHES} branches")
        return jsonschema_rs.validator_for(schema, offline=True, pattern_options=_PATTERNS)
    except (ValueError, RecursionError, jsonschema_rs.ReferencingError) as error:
        raise ValueError(str(error).splitlines()[0][:300]) from None


def _branches(root: dict[str, Any], schema: Any, known: dict[int, int]) -> int:
    """The most alternatives that one value can be checked against, counting a cycle once."""
    if not isinstance(schema, dict | list) or not schema:
        return 1
    if id(schema) not in known:
        known[id(schema)] = 1
        inner = schema
        together = []
        if isinstance(schema, dict):
            inner = [value for key, value in schema.items() if key not in ("$defs", "definitions")]
            unions = [schema[key] for key in ("allOf", "anyOf", "oneOf") if isinstance(schema.get(key), list)]
            together = [branch for union in unions for branch in union]
            together += [_resolved(root, schema)] if isinstance(schema.get("$ref"), str) else []
        counts = [_branches(root, each, known) for each in inner]
        known[id(schema)] = max(1, sum(_branches(root, each, known) for each in together), *counts)
    return known[id(schema)]


def violations(schema_json: str, value: object) -> str:
    """What is wrong with a value, naming each field. Empty if nothing is."""
    validator = compiled(schema_json)
    if validator.is_valid(value):
        return ""
    found = islice(validator.iter_errors(value), 5)
    problems = [(".".join(map(str, error.instance_path)), error.message[-300:]) for error in found]
    return "; ".join(f"{path}: {message}" if path else message for path, message in problems) or "it is not valid"


def plain_object(schema_json: str) -> dict[str, Any]:
    """The schema with a root that every provider accepts. Calls are still checked against the original."""
    schema: dict[str, Any] = parse(schema_json or "{}")
    if "$ref" in schema:
        schema = _resolved(schema, schema) | {key: value for key, value in schema.items() if key != "$ref"}
    properties = dict(schema.get("properties", {}))
    for keyword in ("allOf", "anyOf", "oneOf"):
        for branch in (_resolved(schema, each) for each in schema.pop(keyword, ())):
            for name, shape in branch.get("properties", {}).items():
                known = properties.setdefault(name, shape)
                if known != shape:
                    properties[name] = {keyword.replace("one", "any"): [known, shape]}
            if keyword == "allOf":
                schema["required"] = list(dict.fromkeys([*schema.get("required", ()), *branch.get("required", ())]))
    for keyword in ("$schema", "not", "enum", "const"):
        schema.pop(keyword, None)
    return schema | {"type": "object", "properties": properties}


def _resolved(root: dict[str, Any], schema: Any) -> dict[str, Any]:
    if isinstance(schema, dict) and isinstance(reference := schema.get("$ref"), str):
        schema = root
        for step in reference.split("/")[1:]:
            schema = schema.get(step) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) and schema is not root else {}
