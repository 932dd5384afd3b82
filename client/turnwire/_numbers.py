"""Reads and writes JSON so that a number keeps its digits. Both `json` and Pydantic pass it through a float."""

import json
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any, TypeVar

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from turnwire.content import json_text

Model = TypeVar("Model", bound=BaseModel)
Schema = dict[str, Any]


def read_arguments(arguments_json: str) -> dict[str, Any]:
    """Arguments that have no declared types. A fraction is a float, unless only a Decimal can hold it."""

    def number(digits: str) -> float | Decimal:
        return float(digits) if fits_float(exact := Decimal(digits)) else exact

    return dict(json.loads(arguments_json or "{}", parse_float=number))


def write_arguments(value: object) -> str:
    """A Decimal goes as a number. Pydantic would write a string, which a schema that wants a number refuses."""
    if isinstance(value, Decimal) and value.is_finite():
        return str(value)
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return "{" + ",".join(f"{json_text(key)}:{write_arguments(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(write_arguments, value)) + "]"
    return json_text(value) or "null"


def validate(model: type[Model], text: str) -> Model:
    """As `model_validate_json`, which is exact for a Decimal only when that is written as a string."""
    return model.model_validate_json(to_json(read_for(model, text)) if _shape(model) else text)


def read_for(model: type[BaseModel], text: str) -> Any:
    """Plain data, in which a fraction is a Decimal where the model has one, and a float elsewhere."""
    shape = _shape(model)

    def convert(value: object, schemas: Iterable[Schema]) -> object:
        choices = [choice for schema in schemas for choice in _choices(schema, shape.get("$defs", {}))]
        if isinstance(value, dict):
            return {key: convert(each, _members(choices, key)) for key, each in value.items()}
        if isinstance(value, list):
            return [convert(each, _items(choices, index)) for index, each in enumerate(value)]
        if not isinstance(value, Decimal):
            return value
        kinds = {choice.get("type") for choice in choices} - {"null"}
        # In a union the number goes where it always went, unless that would round it.
        return value if kinds == {"decimal"} or ("decimal" in kinds and not fits_float(value)) else float(value)

    return convert(json.loads(text, parse_float=Decimal), [shape])


def fits_float(number: Decimal) -> bool:
    return Decimal(repr(float(number))) == number


class _Shape(GenerateJsonSchema):
    """A schema in which Decimal is a type of its own, whatever its author has it show to a model."""

    has_decimals = False

    def generate_inner(self, schema: Any) -> Schema:
        return super().generate_inner({**schema, "metadata": {}})

    def decimal_schema(self, schema: object) -> Schema:
        self.has_decimals = True
        return {"type": "decimal"}

    def default_schema(self, schema: Any) -> Schema:
        return self.generate_inner(schema["schema"])

    def handle_invalid_for_json_schema(self, schema: object, error_info: str) -> Schema:
        return {}


@lru_cache(maxsize=1024)
def _shape(model: type[BaseModel]) -> Schema:
    """Empty for a model with no Decimal in it."""
    generator = _Shape()
    schema = generator.generate(model.__pydantic_core_schema__)
    return schema if generator.has_decimals else {}


def _choices(schema: Schema, definitions: Mapping[str, Schema]) -> Iterator[Schema]:
    if "$ref" in schema:
        yield from _choices(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    elif branches := schema.get("anyOf") or schema.get("oneOf"):
        for branch in branches:
            yield from _choices(branch, definitions)
    else:
        yield schema


def _members(schemas: list[Schema], key: str) -> Iterator[Schema]:
    for schema in schemas:
        if key in schema.get("properties", ()):
            yield schema["properties"][key]
        else:
            others = (schema.get("additionalProperties"), *schema.get("patternProperties", {}).values())
            yield from (each for each in others if isinstance(each, dict))


def _items(schemas: list[Schema], index: int) -> Iterator[Schema]:
    for schema in schemas:
        first = schema.get("prefixItems", ())
        if isinstance(item := first[index] if index < len(first) else schema.get("items"), dict):
            yield item
