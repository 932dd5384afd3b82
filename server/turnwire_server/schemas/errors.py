"""Says where a value departs from its schema, so that a model can mend it.

The validator's own list of errors tries every branch of every union at every depth, which takes exponential time and
memory. This asks it only whether a part is valid, goes down into the parts that are not, and visits each once.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import jsonschema_rs

from turnwire_server.schemas import patterns
from turnwire_server.schemas.cost import Schema
from turnwire_server.schemas.json_pointers import at_pointer, below

MAX_PROBLEMS = 5
ROOT_URI = "https://schema.invalid/root"
_FOLLOWED = frozenset(
    "$ref $dynamicRef $recursiveRef allOf anyOf oneOf if then else items prefixItems additionalItems "  # noqa: SIM905
    "dependentSchemas propertyNames unevaluatedItems unevaluatedProperties $defs definitions $id id $schema".split()
)
"""Keywords that are left out when a schema is checked without its subschemas."""

Step = tuple[str | int, ...]


class Problem(NamedTuple):
    """One thing that is wrong, and the keys and indexes that lead to it."""

    path: Step
    message: str
    keyword: str = ""

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.path))[-300:]}: {self.message}" if self.path else self.message


class Explanation:
    """The problems of one invalid value. When its CPU time is up, it names what it has reached."""

    def __init__(self, root: Schema, build: Callable[[Schema], jsonschema_rs.Validator], seconds: float) -> None:
        self._root = root
        self._build = build
        self._deadline = time.thread_time() + seconds
        self._validators: dict[str, jsonschema_rs.Validator] = {}
        self._own_validators: dict[str, jsonschema_rs.Validator] = {}
        self._known: dict[tuple[str, int], list[Problem]] = {}

    def problems(self, value: Any, pointer: str = "") -> list[Problem]:
        """Of a value that does not fit the subschema at `pointer`."""
        key = (pointer, id(value))
        if key not in self._known:
            self._known[key] = []
            schema = at_pointer(self._root, pointer)
            found: list[Problem] = []
            if isinstance(schema, dict):
                with suppress(TimeoutError, ValueError, RecursionError):
                    found.extend(islice(self._find(schema, pointer, value), MAX_PROBLEMS))
            self._known[key] = found or [Problem((), _last_resort(schema))]
        return self._known[key]

    def _find(self, schema: Schema, pointer: str, value: Any) -> Iterator[Problem]:
        self._check_time()
        for error in self._own_errors(schema, pointer, value):
            yield Problem(tuple(error.instance_path), error.message[-300:], error.kind.name)
        for inner_pointer, inner_value, step in self._parts(schema, pointer, value):
            if not self._fits(inner_value, inner_pointer):
                for problem in self.problems(inner_value, inner_pointer):
                    yield problem._replace(path=step + problem.path)
        for keyword in ("anyOf", "oneOf"):
            branches = [below(pointer, keyword, index) for index in range(len(schema.get(keyword, ())))]
            fitting = sum(self._fits(value, branch) for branch in branches)
            if branches and not fitting:
                yield from _of_the_nearest([self.problems(value, branch) for branch in branches])
            elif keyword == "oneOf" and fitting > 1:
                yield Problem((), "it is valid under more than one of the schemas listed in the 'oneOf' keyword")

    def _own_errors(self, schema: Schema, pointer: str, value: Any) -> Iterator[jsonschema_rs.ValidationError]:
        """Each error holds a copy of the value, so where there could be very many, only the first is asked for."""
        if pointer not in self._own_validators:
            self._own_validators[pointer] = self._build(_without_subschemas(schema, pointer))
        validator = self._own_validators[pointer]
        if len(schema.get("required", ())) <= 50 and not schema.keys() & {"dependentRequired", "dependencies"}:
            yield from validator.iter_errors(value)
            return
        try:
            validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            yield error

    def _parts(self, schema: Schema, pointer: str, value: Any) -> Iterator[tuple[str, Any, Step]]:
        """Each subschema that must hold, the part of the value that it must hold for, and the way to that part."""
        if (reference := schema.get("$ref", "")) == "#" or reference.startswith("#/"):
            yield reference[1:], value, ()
        for index in range(len(schema.get("allOf", ()))):
            yield below(pointer, "allOf", index), value, ()
        if "if" in schema and (branch := "then" if self._fits(value, below(pointer, "if")) else "else") in schema:
            yield below(pointer, branch), value, ()
        if isinstance(value, dict):
            for name, member in value.items():
                if "propertyNames" in schema:
                    yield below(pointer, "propertyNames"), name, ()
                if name in schema.get("dependentSchemas", ()):
                    yield below(pointer, "dependentSchemas", name), value, ()
                yield from ((below(pointer, *place), member, (name,)) for place in _places_of_member(schema, name))
        elif isinstance(value, list):
            is_old_tuple = isinstance(schema.get("items"), list)
            first = "items" if is_old_tuple else "prefixItems"
            rest = "additionalItems" if is_old_tuple else "items"
            rest_pointer = below(pointer, rest)
            for index, item in enumerate(value):
                if index < len(schema.get(first, ())):
                    yield below(pointer, first, index), item, (index,)
                elif rest in schema:
                    yield rest_pointer, item, (index,)

    def _fits(self, value: Any, pointer: str) -> bool:
        self._check_time()
        if pointer not in self._validators:
            self._validators[pointer] = self._build(_reference(pointer))
        return self._validators[pointer].is_valid(value)

    def _check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise TimeoutError


def _places_of_member(schema: Schema, name: str) -> list[Step]:
    places: list[Step] = [("properties", name)] if name in schema.get("properties", ()) else []
    places += [
        ("patternProperties", each) for each in schema.get("patternProperties", ()) if patterns.matches(each, name)
    ]
    return places or ([("additionalProperties",)] if isinstance(schema.get("additionalProperties"), dict) else [])


def _without_subschemas(schema: Schema, pointer: str) -> Schema:
    """The schema's own rules, whose errors are cheap to list."""
    own = {keyword: value for keyword, value in schema.items() if keyword not in _FOLLOWED}
    for keyword in own.keys() & {"properties", "patternProperties"}:
        own[keyword] = {name: {} for name in own[keyword]}
    if isinstance(own.get("additionalProperties"), dict):
        del own["additionalProperties"]
    if "dependencies" in own:
        own["dependencies"] = {name: rule for name, rule in own["dependencies"].items() if isinstance(rule, list)}
    for keyword in own.keys() & {"not", "contains"}:
        if "$ref" in str(own[keyword]):
            own[keyword] = _reference(below(pointer, keyword))
    return own


def _of_the_nearest(branches: list[list[Problem]]) -> list[Problem]:
    """The problems under the branch of a union that the value was most likely meant for."""
    nearest = min(branches, key=_distance)
    if _distance(nearest)[0] and (wrong_kind := [_wrong_kind(each) for each in branches if _wrong_kind(each)]):
        # It is of none of the kinds, so name them all.
        first = max(wrong_kind, key=lambda each: len(each[0].path))[0]
        messages = dict.fromkeys(each[0].message for each in wrong_kind if each[0].path == first.path)
        return [first._replace(message=", or ".join(messages)[:600])]
    return nearest


def _distance(problems: list[Problem]) -> tuple[bool, int, int]:
    return bool(_wrong_kind(problems)), -min(len(each.path) for each in problems), len(problems)


def _wrong_kind(problems: list[Problem]) -> list[Problem]:
    """Those that say that the value has another type than the branch, or another tag."""
    return [each for each in problems if (each.keyword, len(each.path)) in (("type", 0), ("const", 0), ("const", 1))]


def _last_resort(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "nothing is allowed here"
    if "unevaluatedProperties" in schema or "unevaluatedItems" in schema:
        return "it has a property or an item that the schema does not allow"
    return "it does not fit the schema"


def _reference(pointer: str) -> Schema:
    return {"$ref": f"{ROOT_URI}#{pointer}"}
