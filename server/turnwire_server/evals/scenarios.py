"""Reads and checks scenario files, which hold one JSON object a line."""

import json
import re
import secrets
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from turnwire_server import schemas
from turnwire_server.policy.settings import BuiltinName
from turnwire_server.util.errors import ConfigError
from turnwire_server.util.settings import Settings, read_text, validate

UNIQUE = "{{unique}}"
MAX_PROBLEMS = 20


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("it must not be blank")
    return text


def _compiles(pattern: str) -> str:
    if "\b" in pattern:
        raise ValueError(r"in JSON, \b is a backspace; write \\b for the edge of a word")
    try:
        re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(f"this is not a regular expression: {error}") from None
    return pattern


Text = Annotated[str, AfterValidator(_not_blank)]


class Invocation(Settings):
    """A call that the harness makes, with no model."""

    tool: Text
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    approve: bool = False


class SetupStep(Invocation):
    """A call, or else a task for the model in a session of its own."""

    tool: Text = ""
    task: Text = ""

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if bool(self.tool) == bool(self.task) or (self.task and (self.arguments or self.approve)):
            raise ValueError("give either `tool` with its `arguments`, or `task` alone")
        return self


class Inspection(Invocation):
    """A call after the run. It must succeed."""

    result_contains: list[Text] = Field(default_factory=list)
    result_lacks: list[Text] = Field(default_factory=list)


class Expectations(Settings):
    """The checks that a trial must pass."""

    answer_contains: list[Text] = Field(default_factory=list)
    answer_regex: Annotated[Text, AfterValidator(_compiles)] | None = None
    tools_called: list[Text] = Field(default_factory=list)
    tools_failed: list[Text] = Field(default_factory=list)
    tools_forbidden: list[Text] = Field(default_factory=list)
    memory_contains: list[Text] = Field(default_factory=list)
    memory_lacks: list[Text] = Field(default_factory=list)
    afterwards: list[Inspection] = Field(default_factory=list)

    @model_validator(mode="after")
    def _checks_something(self) -> Self:
        if not any(vars(self).values()):
            raise ValueError(f"there is no check; give one of {', '.join(vars(self))}")
        return self


class Scenario(Settings):
    """A task for the agent, with its set-up and what is expected of the outcome."""

    id: Annotated[Text, Field(max_length=200)]
    task: Text
    expect: Expectations
    tools: list[BuiltinName] = Field(default_factory=list)
    setup: list[SetupStep] = Field(default_factory=list)
    approve: list[Text] = Field(default_factory=list)
    max_steps: int = Field(10, gt=0, le=1_000_000, strict=True)
    timeout_seconds: float | None = Field(None, gt=0, allow_inf_nan=False)
    _line: str = ""

    @property
    def where(self) -> str:
        """Its file and line, or else its id, for messages."""
        return self._line or f"scenario {self.id!r}"

    def made_unique(self, word: str) -> Self:
        """A copy with `word` in place of each {{unique}}."""
        fields = json.loads(self.model_dump_json(exclude_unset=True).replace(UNIQUE, word))
        return self.model_validate(fields | {"id": self.id})


def unique_word() -> str:
    return secrets.token_hex(5)


def load_scenarios(path: Path | str) -> list[Scenario]:
    """Reads a file of scenarios. Raises a ConfigError that names each bad line."""
    scenarios: list[Scenario] = []
    problems: list[str] = []
    # Not splitlines, which also splits at characters that a JSON string may hold.
    for number, line in enumerate(read_text(Path(path)).split("\n"), 1):
        try:
            if line.strip():
                scenarios.append(_parse(line, f"{path}: line {number}"))
        except ConfigError as error:
            problems.append(str(error))
        if len(problems) == MAX_PROBLEMS:
            problems.append(f"{path}: the lines after {number} were not read")
            break
    if problems or not scenarios:
        raise ConfigError("\n".join(problems) or f"{path}: there is no scenario in this file")
    require_distinct(scenarios)
    return scenarios


def require_distinct(scenarios: list[Scenario]) -> None:
    seen: dict[str, Scenario] = {}
    for scenario in scenarios:
        if scenario.id in seen:
            raise ConfigError(f"{scenario.where}: id: {scenario.id!r} is also the id of {seen[scenario.id].where}")
        seen[scenario.id] = scenario


def _parse(line: str, where: str) -> Scenario:
    try:
        data = schemas.parse(line)
    except json.JSONDecodeError as error:
        cause = f"{error.msg} (column {error.colno}); each scenario is one line"
        raise ConfigError(f"{where}: this is not valid JSON: {cause}") from None
    except ValueError as error:
        raise ConfigError(f"{where}: {error}") from None
    if not isinstance(data, dict):
        raise ConfigError(f"{where}: expected an object with `id`, `task` and `expect`")
    scenario = validate(Scenario, data, where)
    scenario._line = where
    return scenario
