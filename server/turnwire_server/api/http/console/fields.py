"""The fields in which a person edits a call's arguments or fills in a form. fields.js makes JSON of them again."""

import json
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Literal, NamedTuple

from turnwire_server.util.form_schemas import form_fields
from turnwire_server.util.wording import visible

MAX_FIELDS = 50
MAX_LABELS_LENGTH = 5000
_YES_OR_NO = {"true": "yes", "false": "no"}


class Field(NamedTuple):
    """One value. `lines` is a list of texts with one on each line, and `json` is whatever fits no other kind."""

    path: tuple[str, ...]
    kind: Literal["text", "number", "boolean", "lines", "json"]
    text: str = ""
    unedited_json: str = ""
    """What is sent if nobody changes it, so that a browser cannot round or respell it. If empty, it is left out."""
    choices: Mapping[str, str] = {}
    hint: str = ""
    is_required: bool = False

    @property
    def label(self) -> str:
        return visible(".".join(self.path))


class _Number(str):
    """Its digits as they were written."""

    __slots__ = ()


def of_arguments(arguments_json: str) -> list[Field]:
    """Empty if they are too many to edit by hand. Each field repeats its path, so a page could grow past all use."""
    arguments = json.loads(arguments_json or "{}", parse_int=_Number, parse_float=_Number)
    fields = list(islice(_leaves((), arguments), MAX_FIELDS + 1)) if arguments else []
    labels_length = sum(len(name) for field in fields for name in field.path)
    return fields if len(fields) <= MAX_FIELDS and labels_length <= MAX_LABELS_LENGTH else []


def of_form(schema_json: str) -> list[Field]:
    """All but yes or no is sent as text, which the server converts and judges."""
    fields = []
    for each in form_fields(schema_json):
        default = "" if each.default is None else f"If blank: {json.dumps(each.default, ensure_ascii=False)}"
        choices = {value: title or value for value, title in each.choices.items()}
        field = Field((each.name,), "text", choices=choices, is_required=each.is_required)
        if each.type == "boolean":
            field = field._replace(kind="boolean", choices=_YES_OR_NO)
        elif each.type == "array":
            field = field._replace(kind="lines", choices={})
        among = f"Choose among {', '.join(choices)}." if each.type == "array" and choices else ""
        fields.append(field._replace(hint=" ".join(filter(None, (each.about, among, default)))))
    return fields


def _leaves(path: tuple[str, ...], value: object) -> Iterator[Field]:
    match value:
        case dict() if value:
            for name, member in value.items():
                yield from _leaves((*path, name), member)
        case _Number():
            yield Field(path, "number", value, value, is_required=True)
        case str():
            yield Field(path, "text", _encodable(value), _json(value))
        case bool():
            yield Field(path, "boolean", _json(value), _json(value), _YES_OR_NO, is_required=True)
        case [_, *_] if all(type(each) is str and each.splitlines() == [each.strip()] for each in value):
            yield Field(path, "lines", _encodable("\n".join(map(str, value))), _json(value))
        case _:
            yield Field(path, "json", _json(value), _json(value), hint="As JSON", is_required=True)


def _encodable(text: str) -> str:
    """A model may write half of an emoji."""
    return text.encode(errors="replace").decode()


def _json(value: object) -> str:
    match value:
        case _Number():
            return value
        case dict():
            return "{" + ", ".join(f"{json.dumps(name)}: {_json(member)}" for name, member in value.items()) + "}"
        case list():
            return "[" + ", ".join(map(_json, value)) + "]"
    return json.dumps(value)
