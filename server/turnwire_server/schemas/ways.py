"""What a schema allows at each place in a value, with its unions and references written out.

It reads only types, properties and items, so it may allow what the validator would refuse.
"""

from collections.abc import Iterable
from typing import Any

from turnwire_server.schemas.cost import Schema
from turnwire_server.schemas.dialects import resolve

_TYPE_NAMES = {dict: "object", list: "array", bool: "boolean", int: "integer", float: "number", str: "string"}
_OBJECT: Schema = {"type": "object"}


class SchemaPart:
    """What one schema says itself, apart from its unions and references."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self.properties: dict[str, Any] = schema.get("properties", {})
        self.required = frozenset(schema.get("required", ()))
        declared = schema.get("type", [*_TYPE_NAMES.values(), "null"])
        self.types = _with_integers([declared] if isinstance(declared, str) else declared)
        if choices := _choices(schema):
            self.types &= _with_integers(_TYPE_NAMES.get(type(each), "null") for each in choices)
        self._tags = {
            name: frozenset(tags)
            for name, shape in self.properties.items()
            if (tags := _choices(shape)) and all(isinstance(tag, str) for tag in tags)
        }

    def may_describe(self, members: dict[str, Any]) -> bool:
        """False for a branch of a union that needs other properties, or has another tag."""
        mistagged = (isinstance(tag := members.get(name), str) and tag not in tags for name, tags in self._tags.items())
        return self.required <= members.keys() and not any(mistagged)

    def member(self, name: str) -> Any:
        others = None if "patternProperties" in self._schema else self._schema.get("additionalProperties")
        return self.properties.get(name, others)

    def item(self, index: int) -> Any:
        is_old_tuple = isinstance(self._schema.get("items"), list)
        first = self._schema.get("items" if is_old_tuple else "prefixItems", ())
        return first[index] if index < len(first) else self._schema.get("additionalItems" if is_old_tuple else "items")


Way = list[SchemaPart]
"""One way through a schema's unions: the parts that must all hold for a value."""


class SchemaWalk:
    """One walk through a schema. A step is one part of it for one value, and past `max_steps` it raises ValueError."""

    def __init__(self, root: Schema, max_steps: int) -> None:
        self._root = root
        self._parts: dict[int, SchemaPart] = {}
        self._steps_left = max_steps

    def of_root(self) -> list[Way]:
        """The root is taken to be an object, as arguments always are."""
        return self._through([self._root, _OBJECT])

    def of_member(self, ways: list[Way], name: str) -> list[Way]:
        return [each for way in ways for each in self._through([part.member(name) for part in way])]

    def of_item(self, ways: list[Way], index: int) -> list[Way]:
        return [each for way in ways for each in self._through([part.item(index) for part in way])]

    def allowing(self, ways: list[Way], json_type: str) -> list[Way]:
        self._count(len(ways))
        return [way for way in ways if all(json_type in part.types for part in way)]

    def property_names(self, ways: list[Way]) -> set[str]:
        self._count(sum(len(part.properties) for way in ways for part in way))
        return {name for way in ways for part in way for name in part.properties}

    def _through(self, shapes: list[Any], inside: tuple[int, ...] = ()) -> list[Way]:
        """The ways to satisfy all of the shapes. `inside` has the ids of those that led here, so that a cycle ends."""
        self._count(len(shapes))
        found: list[Way] = [[]]
        for shape in shapes:
            if shape is False:
                return []
            if not isinstance(shape, dict) or id(shape) in inside:
                continue
            if id(shape) not in self._parts:
                self._parts[id(shape)] = SchemaPart(shape)
            found = self._joined(found, [[self._parts[id(shape)]]])
            within = (*inside, id(shape))
            if also := [*shape.get("allOf", ()), *([resolve(self._root, shape["$ref"])] if "$ref" in shape else ())]:
                found = self._joined(found, self._through(also, within))
            for branches in filter(None, (shape.get("anyOf"), shape.get("oneOf"))):
                found = self._joined(found, [way for branch in branches for way in self._through([branch], within)])
        return found

    def _joined(self, firsts: list[Way], seconds: list[Way]) -> list[Way]:
        self._count(len(seconds) * sum(map(len, firsts)) + len(firsts) * sum(map(len, seconds)))
        return [first + second for first in firsts for second in seconds]

    def _count(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise ValueError("the value is too intricate to walk")


def _choices(shape: Any) -> Any:
    """All the values that it allows, if it lists them."""
    return isinstance(shape, dict) and ([shape["const"]] if "const" in shape else shape.get("enum"))


def _with_integers(types: Iterable[str]) -> set[str]:
    return names | {"integer"} if "number" in (names := set(types)) else names
