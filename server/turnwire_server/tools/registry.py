"""A run's tools: how the model is told of them, and how its calls are resolved and validated."""

import json
import re
from collections.abc import Collection, Mapping
from functools import cached_property, lru_cache
from hashlib import sha256
from typing import Any

import orjson

from turnwire import v1 as pb
from turnwire_server import schemas
from turnwire_server.models.interface import MAX_REPLY_BYTES, ToolSpec
from turnwire_server.redaction.text import bare_marks
from turnwire_server.schemas.mending import has_renamed_properties, mended
from turnwire_server.session.bound_tools import callable_tools, is_write, listed
from turnwire_server.session.calls import AGAIN, INTENT
from turnwire_server.session.record_pb2 import BoundTool, Plan
from turnwire_server.tools import wrapping
from turnwire_server.tools.definitions import MAX_NAME_LENGTH

MAX_INTENT_LENGTH = 500
MAX_NAMES_IN_ERROR = 50
_INTENT_SCHEMA = {"type": "string", "description": "Why you are making this call, in a few words."}
_AGAIN_SCHEMA = {
    "type": "boolean",
    "description": "Leave out. Set it only to repeat a call on purpose, when the task needs it done twice.",
}
_CUT_SHORT = "Not run: the output limit cut the arguments short. Call again with shorter ones."
_ILLEGAL = re.compile(r"[^a-zA-Z0-9_-]")
_LEGAL_START = re.compile(r"[a-zA-Z_]")
"""Gemini refuses a digit or a dash there."""
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
CALL_AGAIN = " Correct them and call again."


class InvalidCall(Exception):
    """A call names no tool, or has bad arguments. The message tells the model the cause, and what to do."""


@lru_cache(maxsize=1 << 14)
def wire_name(name: str) -> str:
    """A name that every provider accepts. It depends on no other tool, so history stays valid when tools change."""
    legal = _ILLEGAL.sub("_", name)
    if not _LEGAL_START.match(legal):
        legal = f"_{legal}"
    if legal == name and len(name) <= 64:
        return name
    return f"{legal[:57]}_{sha256(name.encode()).hexdigest()[:6]}"


@lru_cache(maxsize=2048)
def _has_own(schema_json: str, argument: str) -> bool:
    return argument in schemas.plain_object(schema_json)["properties"]


@lru_cache(maxsize=2048)
def _spec(name: str, description: str, schema_json: str, mode: pb.IntentMode.ValueType, again: bool) -> ToolSpec:
    schema = schemas.plain_object(schema_json)
    if mode not in (pb.INTENT_MODE_OMITTED, pb.INTENT_MODE_DERIVED) and not _has_own(schema_json, INTENT):
        schema["properties"] = {INTENT: _INTENT_SCHEMA, **schema["properties"]}
        if mode == pb.INTENT_MODE_REQUIRED:
            schema["required"] = [INTENT, *schema.get("required", ())]
    if again:
        # A decoder that keeps to the schema could not write it otherwise. Last, it follows what it is about.
        schema["properties"].setdefault(AGAIN, _AGAIN_SCHEMA)
    return ToolSpec(wire_name(name), description, json.dumps(schema, ensure_ascii=False, separators=(",", ":")))


class Registry:
    """The tools in one run's plan, by name."""

    def __init__(self, plan: Plan, tools: Mapping[str, BoundTool] | None = None) -> None:
        """`tools` are the plan's by name, if its run has them already."""
        self._agent = plan.agent
        self._by_name = tools or callable_tools(plan)
        self._listed = listed(plan, self._by_name)
        self._search = plan.tool_search
        self.searches = plan.HasField("tool_search")
        self._offers_again = plan.offers_again
        self._redacts = bool(plan.redact)
        self._reader = plan.result_reader

    def __getitem__(self, name: str) -> BoundTool:
        return self._by_name.get(name) or self._by_wire_name[name]

    def get(self, name: str) -> BoundTool | None:
        return self._by_name.get(name) or self._by_wire_name.get(name)

    @cached_property
    def _by_wire_name(self) -> dict[str, BoundTool]:
        return {wire_name(name): tool for name, tool in self._by_name.items()}

    def specs(self, hidden: Collection[str] = ()) -> tuple[ToolSpec, ...]:
        specs = tuple(self.spec_of(tool) for tool in self._listed if tool.name not in hidden)
        if not self.searches:
            return specs
        wrapper = self._search.wrapper
        # With the reader from the start, the prefix never changes.
        return self.with_reader((*specs, ToolSpec(wrapper.name, wrapper.description, wrapper.input_schema_json)))

    def with_reader(self, specs: tuple[ToolSpec, ...]) -> tuple[ToolSpec, ...]:
        """For a session in which a result has been shortened."""
        if not self._reader or any(spec.name == self._reader for spec in specs):
            return specs
        return (*specs, self.spec_of(self._by_name[self._reader].definition))

    def spec_of(self, tool: pb.ToolDefinition) -> ToolSpec:
        mode = tool.intent_mode if self._agent.trace_intent else pb.INTENT_MODE_OMITTED
        again = self._offers_again and is_write(self._by_name[tool.name])
        return _spec(tool.name, tool.description, tool.input_schema_json, mode, again)

    def describe(self, request: pb.ToolCall, *, by_model: bool = True) -> pb.ToolStarted:
        """For a call that will not run, valid or not."""
        try:
            return self.prepare(request, by_model=by_model)
        except InvalidCall:
            return self._as_written(request)

    def _as_written(self, request: pb.ToolCall) -> pb.ToolStarted:
        tool = self.get(request.tool_name)
        name = tool.definition.name if tool else request.tool_name[:MAX_NAME_LENGTH]
        label = tool.definition.label if tool else ""
        return pb.ToolStarted(
            call_id=request.call_id, tool_name=name, arguments_json=request.arguments_json, label=label
        )

    def prepare(self, request: pb.ToolCall, *, by_model: bool = True) -> pb.ToolStarted:
        """Resolve the name, take out `_i` and `_again`, and validate the arguments, or raise `InvalidCall`.

        Only a model's arguments are mended. A person or a program is told, and can put them right for good.
        """
        started = self._as_written(request)
        if (bound := self.get(request.tool_name)) is None:
            raise InvalidCall(self._why_no_tool(request))
        if request.truncated:
            raise InvalidCall(_CUT_SHORT)
        if self._redacts and is_write(bound) and bare_marks(request.arguments_json):
            # The tool would act on a value that nobody gave, and calls for different values would look alike.
            problem = "an argument is only the placeholder for a value that was redacted, which the tool cannot use"
            raise InvalidCall(f"Not run: {problem}. Give an id or a token in its place.")
        tool = bound.definition
        written = request.arguments_json if request.arguments_json.strip() else "{}"
        if by_model and (tool.lenient or has_renamed_properties(tool.input_schema_json)):
            # Validation would not show the need.
            return _with_arguments(started, tool, mended(tool.input_schema_json, written, keeps_nulls=tool.lenient))
        try:
            return _with_arguments(started, tool, written)
        except InvalidCall:
            if not by_model or (meant := mended(tool.input_schema_json, written)) == written:
                raise
        return _with_arguments(started, tool, meant)

    def _why_no_tool(self, request: pb.ToolCall) -> str:
        name = request.tool_name[:MAX_NAME_LENGTH]
        if not self.searches:
            names = [wire_name(tool.name) for tool in self._listed[:MAX_NAMES_IN_ERROR]]
            names += [f"and {more} more"] if (more := len(self._listed) - len(names)) else []
            return f"There is no tool named {name!r}. The tools that exist: {', '.join(names) or 'none'}."
        if name == self._search.wrapper.name:
            if request.truncated:
                return _CUT_SHORT
            try:
                wrapping.inner_call(name, request.arguments_json)
            except ValueError as problem:
                return f"Invalid arguments for {name}: {problem}.{CALL_AGAIN}"
        return f"There is no tool named {name!r}. Search for one with {self._search.finder_name}."


def _with_arguments(started: pb.ToolStarted, tool: pb.ToolDefinition, arguments_json: str) -> pb.ToolStarted:
    started.arguments_json = arguments_json
    arguments = _object(arguments_json)
    if INTENT in arguments or AGAIN in arguments:
        _take_out_our_arguments(tool, arguments, started)
    if tool.intent_mode == pb.INTENT_MODE_DERIVED:
        shown = {name: str(value)[:MAX_INTENT_LENGTH] for name, value in arguments.items()}
        derived = _PLACEHOLDER.sub(lambda found: shown.get(found[1], ""), tool.intent_template[:MAX_INTENT_LENGTH])
        started.intent = derived[:MAX_INTENT_LENGTH]
    if not tool.lenient and (problems := schemas.violations(tool.input_schema_json, arguments)):
        raise InvalidCall(f"Invalid arguments for {tool.name}: {problems}.{CALL_AGAIN}")
    return started


def _take_out_our_arguments(tool: pb.ToolDefinition, arguments: dict[str, Any], started: pb.ToolStarted) -> None:
    """A tool whose schema has one of those names keeps it."""
    names = [name for name in (INTENT, AGAIN) if name in arguments and not _has_own(tool.input_schema_json, name)]
    if ours := {name: arguments.pop(name) for name in names}:
        started.intent = intent[:MAX_INTENT_LENGTH] if isinstance(intent := ours.get(INTENT), str) else ""
        started.again = ours.get(AGAIN) is True or ours.get(AGAIN) == "true"
        verbatim = schemas.VERBATIM.decode(started.arguments_json)
        started.arguments_json = orjson.dumps({name: verbatim[name] for name in arguments}).decode()


def _object(arguments_json: str) -> dict[str, Any]:
    try:
        if len(arguments_json.encode()) > MAX_REPLY_BYTES:
            raise ValueError(f"they are over the limit of {MAX_REPLY_BYTES >> 20} MiB")
        arguments = schemas.parse(arguments_json)
    except ValueError as error:
        raise InvalidCall(f"The arguments are not valid JSON: {error}. Call again with one JSON object.") from None
    if not isinstance(arguments, dict):
        raise InvalidCall("The arguments must be a JSON object. Call again with one.")
    return arguments
