"""How much work a schema can ask of the validator, which cannot be stopped once it has begun."""

from collections.abc import Iterator
from typing import Any

from turnwire_server.schemas.json_pointers import at_pointer

MAX_BRANCHES = 2000
MAX_COMPARISONS = 10_000_000
"""Of one check: about a quarter of a second."""
PATTERN_COMPARISONS = 100
"""What matching one short string costs."""
MAX_KEY_PATTERNS = 32

Schema = dict[str, Any]
_DATA = ("const", "default", "enum", "examples", "example")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")


class SchemaCost:
    """Estimates the work of checking values against a schema. Raises ValueError if any value would cost too much."""

    def __init__(self, root: Schema) -> None:
        nodes = list(subschemas(root))
        self.patterns = [node["pattern"] for node in nodes if isinstance(node.get("pattern"), str)]
        tables = [node["patternProperties"] for node in nodes if isinstance(node.get("patternProperties"), dict)]
        self.key_patterns = sorted({pattern for table in tables for pattern in table})
        if len(self.key_patterns) > MAX_KEY_PATTERNS:
            raise ValueError(f"its patternProperties have over {MAX_KEY_PATTERNS} different patterns")

        self._resources = [root, *(node for node in nodes[1:] if isinstance(node.get("$id", node.get("id")), str))]
        self._named: dict[str, list[Schema]] = {}
        for node in nodes:
            for keyword in ("$anchor", "$dynamicAnchor", "$id", "id"):
                if isinstance(name := node.get(keyword), str):
                    self._named.setdefault(_last_part(name), []).append(node)
        self._known: dict[int, int] = {}
        self._branches = self._count_branches(root)
        if self._branches > MAX_BRANCHES:
            raise ValueError(f"its unions and references multiply into over {MAX_BRANCHES} branches")
        lists = (node.get(keyword) for node in nodes for keyword in ("enum", "dependentRequired"))
        self._longest_list = max((len(each) for each in lists if isinstance(each, list | dict)), default=0)

    def allows(self, value_json: str) -> bool:
        """Whether checking this value stays within the bound, if every part of it meets the costliest subschema."""
        parts = 1 + value_json.count(",") + value_json.count("[") + value_json.count("{")
        comparisons = parts * (self._branches + self._longest_list // 10)
        if self.patterns:
            comparisons += value_json.count('"') // 2 * self._branches * PATTERN_COMPARISONS
        return comparisons <= MAX_COMPARISONS

    def _count_branches(self, schema: Schema) -> int:
        """The most subschemas that one value can be checked against. The validator goes round a cycle only once."""
        if id(schema) not in self._known:
            self._known[id(schema)] = 1
            together = 0
            apart = 1
            for keyword, inner in _children(schema):
                if keyword in ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas"):
                    together += self._count_branches(inner)
                elif keyword not in ("$defs", "definitions"):
                    apart = max(apart, self._count_branches(inner))
            for keyword in _REFERENCES:
                if isinstance(reference := schema.get(keyword), str):
                    together += max(map(self._count_branches, self._targets(reference)), default=1)
            if "unevaluatedProperties" in schema or "unevaluatedItems" in schema:
                together *= 3  # They go through the branches again, to learn what each has evaluated.
            self._known[id(schema)] = max(together, apart)
        return self._known[id(schema)]

    def _targets(self, reference: str) -> list[Schema]:
        """All that a reference may mean, whichever `$id` is its base."""
        fragment = reference.partition("#")[2]
        if not fragment.startswith("/"):
            return self._named.get(_last_part(reference), [])
        found = (at_pointer(resource, fragment) for resource in self._resources)
        return [each for each in found if isinstance(each, dict)]


def _last_part(uri: str) -> str:
    return uri.rstrip("#").replace("#", "/").rpartition("/")[2]


def _children(schema: Schema) -> Iterator[tuple[str, Schema]]:
    """Each schema directly inside this one, with its keyword. A reference can reach into an unknown keyword too."""
    for keyword, value in schema.items():
        if isinstance(value, dict | list) and keyword not in _DATA:
            if isinstance(value, dict):
                value = value.values() if keyword in _BY_NAME else [value]
            yield from ((keyword, inner) for inner in value if isinstance(inner, dict))


def subschemas(schema: Schema) -> Iterator[Schema]:
    yield schema
    for _, inner in _children(schema):
        yield from subschemas(inner)
