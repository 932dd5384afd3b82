"""A workflow's steps and output. A run keeps a copy in its plan, so a changed file does not affect it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from pydantic import Field, JsonValue, field_validator, model_validator

from turnwire_server.expressions import Names
from turnwire_server.util.settings import Settings
from turnwire_server.workflows import templates

MAX_STEPS = 200
AGENT_PREFIX = "agent:"
_ID = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_COMPUTED_REFERENCE = re.compile(r'@(file|folder):("[^"\n]*|\S*)\$\{')
_GIVEN: Names = {"input": None, "run": ("id", "source", "time")}
_STEP_FIELDS = ("status", "text", "json", "details", "truncated")
_KEYS = {
    "tool": {"args", "continue_on_error"},
    "agent": {"prompt", "continue_on_error"},
    "fail": set[str](),
}


class Step(Settings):
    """One step of a workflow: it calls a tool, runs an agent, or fails the run."""

    id: str
    condition: str | None = Field(None, alias="if")
    tool: str | None = None
    args: dict[str, JsonValue] = Field(default_factory=dict)
    agent: JsonValue = None
    """The name of one in the config, or a table like theirs."""
    prompt: str = ""
    fail: str | None = None
    continue_on_error: bool = False

    @property
    def tool_name(self) -> str:
        """The tool that the step calls. An agent step calls one that stands for its agent."""
        return self.tool or AGENT_PREFIX + self.id

    @field_validator("id")
    @classmethod
    def _is_a_name(cls, word: str) -> str:
        if not _ID.fullmatch(word):
            raise ValueError("expressions use it as a name, so give up to 64 of a-z, A-Z, 0-9 and _, a letter first")
        if word in _GIVEN or not templates.is_name(word):
            raise ValueError(f"{word!r} already has a meaning in expressions")
        return word

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        kinds = [kind for kind in _KEYS if getattr(self, kind) is not None]
        if len(kinds) != 1 or getattr(self, kinds[0]) == "":
            raise ValueError("give exactly one of tool, agent and fail")
        if stray := sorted(self.model_fields_set - {"id", "condition", *kinds, *_KEYS[kinds[0]]}):
            raise ValueError(f"{stray[0]} does not go with {kinds[0]}")
        if self.agent is not None and not self.prompt.strip():
            raise ValueError("give the agent a prompt")
        if _COMPUTED_REFERENCE.search(self.prompt):
            raise ValueError("prompt: the path of an @file or @folder cannot hold an expression; read it with a tool")
        return self


class Procedure(Settings):
    """The part of a workflow that its runs carry out: the steps, and the output that is made from them."""

    steps: list[Step] = Field(min_length=1, max_length=MAX_STEPS)
    output: JsonValue = None

    @model_validator(mode="after")
    def _looks_only_back(self) -> Self:
        """Checks that ids are distinct, and that each expression uses only the input and earlier steps."""
        names = dict(_GIVEN)
        for step in self.steps:
            with at(f"step {step.id!r}"):
                if step.id in names:
                    raise ValueError("an earlier step has this id")
                if step.condition is not None:
                    with at("if"):
                        if step.condition.lstrip().startswith("${"):
                            raise ValueError("it is an expression already; leave out the ${ }")
                        templates.check(step.condition, names)
                for key in ("args", "prompt", "fail"):
                    with at(key):
                        _check(getattr(step, key), names)
            names[step.id] = _STEP_FIELDS
        with at("output"):
            _check(self.output, names)
        return self

    def for_plan(self) -> str:
        """The procedure as JSON, to be stored with a run."""
        return self.model_dump_json(include=set(Procedure.model_fields), by_alias=True, exclude_unset=True)


def _check(template: JsonValue, names: Names) -> None:
    templates.as_json(template)
    templates.check_value(template, names)


@contextmanager
def at(place: str) -> Iterator[None]:
    """Puts `place` before the message of an error that is raised inside."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{place}: {error}") from None
