"""JSON and JSON Schema from callers and models: parsed strictly, checked offline and in bounded time."""

import json
import math
import time
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import product
from typing import Any, NoReturn

import jsonschema_rs
import orjson

from turnwire_server.schemas import formats, patterns
from turnwire_server.schemas.cost import SchemaCost
from turnwire_server.schemas.errors import ROOT_URI, Explanation, Problem
from turnwire_server.schemas.json_pointers import at_pointer
from turnwire_server.schemas.openapi import as_json_schema
from turnwire_server.util.garbage import collection_put_off

MAX_SCHEMA_BYTES = 256 << 10
SMALL_SCHEMA_BYTES = 8 << 10
MAX_DEPTH = 64
PATTERN_SECONDS = 0.005
"""The CPU time for a value's patterns, beyond what its length earns. One reply can hold many calls that take it all."""
EXPLANATION_SECONDS = 0.25
"""The same, for finding what is wrong with an invalid value. It decides only how exact the words are."""
BRIEF_EXPLANATION_SECONDS = 0.01
"""In its place, once a schema's explanations have taken `BURST_SECONDS` more than their share of the CPU."""
SHARE_OF_CPU = 0.25
BURST_SECONDS = 0.3
SECONDS_PER_CHARACTER = 1.5e-7
_OPTIONS: dict[str, Any] = {
    "offline": True,
    "keywords": {"pattern": patterns.PatternKeyword},
    "pattern_options": jsonschema_rs.FancyRegexOptions(backtrack_limit=10_000, size_limit=1 << 20),
}
_WITH_FORMATS = _OPTIONS | {"validate_formats": True, "formats": formats.LENIENT}
_DRAFTS: dict[Any, int] = {
    jsonschema_rs.Draft4Validator: jsonschema_rs.Draft4,
    jsonschema_rs.Draft6Validator: jsonschema_rs.Draft6,
    jsonschema_rs.Draft7Validator: jsonschema_rs.Draft7,
    jsonschema_rs.Draft201909Validator: jsonschema_rs.Draft201909,
    jsonschema_rs.Draft202012Validator: jsonschema_rs.Draft202012,
}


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
    if text.count("{") + text.count("[") > MAX_DEPTH and len(list(_levels(value))) > MAX_DEPTH:
        raise ValueError(f"it nests deeper than {MAX_DEPTH} levels")
    if "\\ud" in text or "\\uD" in text:
        json.dumps(value, ensure_ascii=False).encode()  # Refuses half of a surrogate pair.
    return value


def _levels(value: object) -> Iterator[list[Any]]:
    """The objects and arrays at each depth of a value."""
    level = [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        yield level
        level = [inner for each in level for inner in (each.values() if isinstance(each, dict) else each)]


class CompiledSchema:
    """A schema that is ready to check values. Raises ValueError if it is not a usable one."""

    def __init__(self, schema: dict[str, Any], check_formats: bool = False) -> None:
        self._schema = schema
        self._options = _WITH_FORMATS if check_formats else _OPTIONS
        self._cost = SchemaCost(schema)
        patterns.check(self._cost.patterns + self._cost.key_patterns)
        self._validator = _validator_of_any_draft(schema, self._options)
        self._within_share_at = 0.0

    def violations(self, value: object) -> str:
        value_json = json.dumps(value, ensure_ascii=False)
        if not self._cost.allows(value_json):
            return "it has too many parts to check against this schema; send fewer at a time"
        earned = len(value_json) * SECONDS_PER_CHARACTER
        with patterns.allowing(PATTERN_SECONDS + earned) as allowance:
            valid = self._keys_match_in_time(value, allowance) and self._validator.is_valid(value)
            problems = [] if valid or allowance.spent_on else self._explain(value, 5 * earned)
        if allowance.spent_on:
            return f'a text took too long to match "{allowance.spent_on[:200]}"; send a shorter one that matches'
        return "; ".join(map(str, problems))

    def _keys_match_in_time(self, value: object, allowance: patterns.Allowance) -> bool:
        """The validator matches `patternProperties` itself, with no deadline, so they are first tried with one."""
        if self._cost.key_patterns:
            keys = {key for level in _levels(value) for each in level if isinstance(each, dict) for key in each}
            for key, pattern in product(keys, self._cost.key_patterns):
                if not patterns.matches(pattern, key) and allowance.spent_on:
                    return False
        return True

    @collection_put_off()
    def _explain(self, value: object, earned: float) -> list[Problem]:
        now = time.monotonic()
        started = time.thread_time()
        is_brief = (self._within_share_at - now) * SHARE_OF_CPU > BURST_SECONDS
        seconds = (BRIEF_EXPLANATION_SECONDS if is_brief else EXPLANATION_SECONDS) + earned
        draft = type(self._validator)
        registry = jsonschema_rs.Registry([(ROOT_URI, self._schema)], draft=_DRAFTS[draft])
        validator_of = partial(draft, registry=registry, **self._options)
        problems = Explanation(self._schema, validator_of, seconds).problems(value)
        if not is_brief:
            self._within_share_at = max(now, self._within_share_at) + (time.thread_time() - started) / SHARE_OF_CPU
        return problems


def _validator_of_any_draft(schema: dict[str, Any], options: dict[str, Any]) -> jsonschema_rs.Validator:
    """Schemas often use an older draft's form of a keyword without saying so."""
    try:
        return jsonschema_rs.validator_for(schema, **options)
    except jsonschema_rs.ValidationError:
        if "$schema" not in schema and '"items": [' in json.dumps(schema):
            return jsonschema_rs.Draft201909Validator(schema, **options)
        raise


def compiled(schema_json: str, *, check_formats: bool = False) -> CompiledSchema:
    """Raises ValueError if it is not a usable schema."""
    return (_compile_small if len(schema_json) <= SMALL_SCHEMA_BYTES else _compile_large)(schema_json, check_formats)


def _compile(schema_json: str, check_formats: bool) -> CompiledSchema:
    if len(schema_json) > MAX_SCHEMA_BYTES:
        raise ValueError(f"it is over the limit of {MAX_SCHEMA_BYTES >> 10} KiB")
    schema_json = schema_json or "{}"
    if not isinstance(parse(schema_json), dict):
        raise ValueError("it must be a JSON object")
    try:
        return CompiledSchema(json.loads(as_json_schema(schema_json)), check_formats)
    except (ValueError, RecursionError, jsonschema_rs.ReferencingError) as error:
        raise ValueError(str(error).splitlines()[0][:300]) from None


# Two caches, so that their counts also bound their memory.
_compile_small = lru_cache(maxsize=2048)(_compile)
_compile_large = lru_cache(maxsize=32)(_compile)


def violations(schema_json: str, value: object) -> str:
    """What is wrong with a value, naming each field. Empty if nothing is."""
    return compiled(schema_json).violations(value)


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
    for keyword in ("$schema", "not", "enum", "const", "nullable"):
        schema.pop(keyword, None)
    return schema | {"type": "object", "properties": properties}


def may_have(schema_json: str, path: list[str]) -> bool:
    """False if the schema lists the properties of an object on this path, and the path's is not among them."""
    root = parse(schema_json or "{}")
    shapes: list[Any] = [root]
    for name in path:
        parts: dict[int, dict[str, Any]] = {}
        while shapes:
            if isinstance(shape := shapes.pop(), dict) and id(shape) not in parts:
                parts[id(shape)] = shape
                shapes += [each for keyword in ("allOf", "anyOf", "oneOf") for each in shape.get(keyword, ())]
                shapes += [_resolved(root, shape)] if "$ref" in shape else []
        shapes = [part["properties"][name] for part in parts.values() if name in part.get("properties", ())]
        if not shapes:
            return any(map(_is_open_object, parts.values()))
    return True


def _is_open_object(schema: dict[str, Any]) -> bool:
    if schema.get("additionalProperties") or "patternProperties" in schema:
        return True
    has_shape = schema.keys() & {"properties", "$ref", "allOf", "anyOf", "oneOf"}
    return "object" in schema.get("type", "object") and not has_shape


def _resolved(root: dict[str, Any], schema: Any) -> dict[str, Any]:
    """The schema, or what its `$ref` points to. Empty if that is the root itself, or is not an object."""
    if isinstance(schema, dict) and isinstance(reference := schema.get("$ref"), str):
        schema = at_pointer(root, reference.partition("#")[2])
    return schema if isinstance(schema, dict) and schema is not root else {}
