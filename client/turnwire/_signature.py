"""A function's signature and docstring as a JSON Schema, and JSON as that function's arguments."""

import inspect
import json
from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import Annotated, Any, get_args

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema


class InvalidArguments(Exception):
    """The message names each field at fault, for the model."""


class _WithoutFieldTitles(GenerateJsonSchema):
    """Titles repeat the names beside them, and cost tokens on every step."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def layers(function: object) -> Iterator[object]:
    """A callable, and each that it wraps, from the outside in."""
    while function is not None:
        yield function
        if isinstance(function, partial):
            function = function.func
        else:
            function = function.__func__ if isinstance(function, MethodType) else getattr(function, "__wrapped__", None)


def bound_keywords(function: object) -> dict[str, Any]:
    partials = [each for each in layers(function) if isinstance(each, partial)]
    return {name: value for each in reversed(partials) for name, value in each.keywords.items()}


class Signature:
    def __init__(self, function: Callable[..., object], context_type: type) -> None:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("it is a generator; return the result, and report progress with ToolContext.progress")
        docstring = docstring_parser.parse(inspect.getdoc(getattr(function, "func", function)) or "")
        self.description = (docstring.description or "").strip()
        described = {parameter.arg_name: parameter.description for parameter in docstring.params}
        self._context_names: list[str] = []
        self._names: dict[str, str] = {}
        self._takes_any = False
        self.bound = bound_keywords(function)
        """What the author has fixed, and the model can neither see nor change."""
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
            annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
                raise TypeError(f"a model passes arguments by name, so `{parameter}` cannot be filled")
            if parameter.kind is parameter.VAR_KEYWORD:
                self._takes_any = True
            elif context_type in (annotation, *get_args(annotation)):
                self._context_names.append(name)
            elif name != "self" and name not in self.bound and str(parameter) != "cls":
                # Under an alias, a parameter may have a name that Pydantic keeps for itself, such as `schema`.
                field = f"argument {len(fields)}"
                about = Field(alias=name, description=described[name]) if described.get(name) else Field(alias=name)
                default = ... if parameter.default is parameter.empty else parameter.default
                fields[field] = (Annotated[annotation, about], default)
                self._names[field] = name
        config = ConfigDict(extra="allow" if self._takes_any else "forbid")
        self._model = create_model("Arguments", __config__=config, **fields)
        self.schema_json = schema_json(self._model)

    def bind(self, arguments_json: str, context: object, lenient: bool) -> dict[str, Any]:
        try:
            parsed = self._model.model_validate_json(arguments_json or "{}")
            arguments = {name: getattr(parsed, field) for field, name in self._names.items()}
            arguments.update(parsed.model_extra or ())
        except ValidationError as error:
            if not lenient:
                problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
                raise InvalidArguments("; ".join(problems)) from None
            raw = json.loads(arguments_json)
            arguments = {name: raw[name] for name in raw if self._takes_any or name in self._names.values()}
        arguments |= dict.fromkeys(self._context_names, context)
        return {name: value for name, value in arguments.items() if name not in self.bound}


def schema_json(model: type[BaseModel]) -> str:
    schema = model.model_json_schema(schema_generator=_WithoutFieldTitles)
    for definition in (schema, *schema.get("$defs", {}).values()):
        definition.pop("title", None)
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
