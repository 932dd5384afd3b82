"""A function's signature and docstring as a JSON Schema, and JSON as that function's arguments."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import MethodType
from typing import Annotated, Any, get_args, get_origin

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from turnwire._numbers import read_arguments, read_for, validate
from turnwire._parameters import refuse_injected, refuse_without_schema

_MORE_PROPERTIES = ("$ref", "additionalProperties", "allOf", "anyOf", "oneOf", "patternProperties")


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
    """The parameters of an ordinary function."""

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
        parameters = inspect.signature(function, eval_str=True).parameters
        self._parameter_names = set(parameters)
        for name, parameter in parameters.items():
            annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
                raise TypeError(f"a model passes arguments by name, so `{parameter}` cannot be filled")
            if parameter.kind is parameter.VAR_KEYWORD:
                self._takes_any = True
            elif any(context_type in (each, get_origin(each)) for each in (annotation, *get_args(annotation))):
                self._context_names.append(name)
            elif name != "self" and name not in self.bound and str(parameter) != "cls":
                refuse_injected(parameter)
                # Under an alias, a parameter may have a name that Pydantic keeps for itself, such as `schema`.
                field = f"argument {len(fields)}"
                about = Field(alias=name, description=described[name]) if described.get(name) else Field(alias=name)
                default = ... if parameter.default is parameter.empty else parameter.default
                fields[field] = (Annotated[annotation, about], default)
                self._names[field] = name
        config = ConfigDict(extra="allow" if self._takes_any else "forbid")
        try:
            self._model = create_model("Arguments", __config__=config, **fields)
            self.schema_json = schema_json(self._model)
        except PydanticUserError:
            for name in self._names.values():
                if parameters[name].annotation is not inspect.Parameter.empty:
                    refuse_without_schema(name, parameters[name].annotation)
            raise

    def offers(self, name: str) -> bool:
        """Whether a preview or an approval's condition may take a parameter of this name."""
        return self._takes_any or name in self._parameter_names

    def is_argument(self, name: str) -> bool:
        """Whether a call may have an argument of this name."""
        return name in self._names.values() or (self._takes_any and name not in self._parameter_names)

    def call(self, function: Callable[..., Any], arguments_json: str, context: object, lenient: bool) -> "partial[Any]":
        return partial(function, **self.bind(arguments_json, context, lenient))

    def bind(self, arguments_json: str, context: object, lenient: bool) -> dict[str, Any]:
        try:
            parsed = validate(self._model, arguments_json or "{}")
            arguments = {name: getattr(parsed, field) for field, name in self._names.items()}
            arguments.update(parsed.model_extra or ())
        except ValidationError as error:
            # Even a lenient function cannot be called without a parameter that it needs.
            if not lenient or any(each["type"] == "missing" and len(each["loc"]) == 1 for each in error.errors()):
                problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
                raise InvalidArguments("; ".join(problems)) from None
            raw = read_for(self._model, arguments_json)
            arguments = {name: raw[name] for name in raw if self._takes_any or name in self._names.values()}
        arguments |= dict.fromkeys(self._context_names, context)
        return {name: value for name, value in arguments.items() if name not in self.bound}


class SchemaSignature:
    """A schema that is given as it is, for a function of `(arguments, context)`. The server checks the arguments."""

    description = ""

    def __init__(self, schema: Mapping[str, Any], function: Callable[..., object]) -> None:
        if not isinstance(schema, Mapping):
            raise TypeError(f"its schema must be a dict, such as `Model.model_json_schema()`, not {schema!r:.80}")
        try:
            inspect.signature(function).bind("arguments", "context")
        except TypeError:
            raise TypeError("its function must take two parameters, `(arguments, context)`") from None
        self.schema_json = json.dumps(dict(schema), ensure_ascii=False, separators=(",", ":"))
        self.bound: dict[str, Any] = {}
        self._properties = set(schema.get("properties") or ())
        self._names_more = "properties" not in schema or any(map(schema.get, _MORE_PROPERTIES))

    def offers(self, name: str) -> bool:
        """Whether a preview or an approval's condition may take a parameter of this name."""
        return name in self._properties or name in ("arguments", "context")

    def is_argument(self, name: str) -> bool:
        """Whether a call may have an argument of this name."""
        return name in self._properties or self._names_more

    def call(self, function: Callable[..., Any], arguments_json: str, context: object, lenient: bool) -> "partial[Any]":
        return partial(function, read_arguments(arguments_json), context)

    def bind(self, arguments_json: str, context: object, lenient: bool) -> dict[str, Any]:
        """The model's arguments by name, with `arguments` and `context` unless the schema has taken those names."""
        arguments = read_arguments(arguments_json)
        whole = {"arguments": arguments, "context": context}
        return arguments | {name: value for name, value in whole.items() if name not in self._properties}


def schema_json(model: type[BaseModel]) -> str:
    schema = model.model_json_schema(schema_generator=_WithoutFieldTitles)
    for definition in (schema, *schema.get("$defs", {}).values()):
        definition.pop("title", None)
    return json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
