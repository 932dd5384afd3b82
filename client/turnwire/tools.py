"""The `@tool` decorator, `ToolContext`, and the rest of what tools and hooks are written with."""

import copy
import enum
import inspect
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, Generic, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, cast, final, overload

import typing_extensions
from pydantic import PydanticUserError

from turnwire import v1 as pb
from turnwire._hidden import overridden, reachable
from turnwire._numbers import read_arguments
from turnwire._signature import SchemaSignature, Signature, layers

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")
Deps = typing_extensions.TypeVar("Deps", default=Any, covariant=True)


class Tier(enum.IntEnum):
    """How risky a tool is. MANUAL_ONLY needs approval as ALWAYS_CONFIRM does, and is blocked in an unattended run."""

    READ_ONLY = pb.TIER_READ_ONLY
    CONFIRM_ONCE = pb.TIER_CONFIRM_ONCE
    ALWAYS_CONFIRM = pb.TIER_ALWAYS_CONFIRM
    MANUAL_ONLY = pb.TIER_MANUAL_ONLY


class ToolContext(Generic[Deps]):
    """The call being made. A hook gets one, and so does a tool's parameter with this annotation."""

    def __init__(self, call: pb.Call, report: Callable[[str, str], None], deps: Any = None) -> None:
        self._call = call
        self._deps: Deps = deps
        self._report = report
        self.cancellation = threading.Event()
        """Set when the server asks the call to stop. A thread can sleep on it with `wait(seconds)`."""

    @property
    def deps(self) -> Deps:
        """What `deps=` was given, or None. It never leaves this process. `ToolContext[Shop]` gives it a type."""
        return self._deps

    @property
    def call_id(self) -> str:
        """The same on every delivery, and on a model's repeat of an idempotent call: use it as an idempotency key."""
        return self._call.call_id

    @property
    def run_id(self) -> str:
        return self._call.run_id

    @property
    def session_id(self) -> str:
        return self._call.session_id

    @property
    def tenant(self) -> str:
        """The run's tenant, which a host that serves several must keep apart."""
        return self._call.tenant

    @property
    def agent(self) -> str:
        """The agent that calls. Empty for an inline one."""
        return self._call.agent

    @property
    def agent_version(self) -> int:
        return self._call.agent_version

    @property
    def allowed_tools(self) -> list[str]:
        """The names of the tools that the run may use now, sorted. Empty when another run asks about the call."""
        return list(self._call.allowed_tools)

    @property
    def active_skills(self) -> list[str]:
        return list(self._call.active_skills)

    @property
    def source(self) -> pb.RunSource.ValueType:
        return self._call.source

    @property
    def metadata(self) -> Mapping[str, str]:
        return dict(self._call.metadata)

    @property
    def signals(self) -> Mapping[str, str]:
        return dict(self._call.signals)

    @property
    def user_key(self) -> str:
        return self._call.user_key

    @property
    def risk_ceiling(self) -> int | None:
        """The riskiest `Tier` that the run may use, or 0 for "undeclared". None allows all."""
        if not self._call.HasField("risk_ceiling"):
            return None
        return self._call.risk_ceiling and Tier(self._call.risk_ceiling)

    @property
    def unattended(self) -> bool:
        """No user started the run, so nobody is there to ask."""
        return self._call.unattended

    @property
    def parent_run_id(self) -> str:
        """For a sub-agent's call, the run that delegated to it. Otherwise empty."""
        return self._call.parent_run_id

    @property
    def tool_name(self) -> str:
        return self._call.tool_name

    @property
    def arguments(self) -> dict[str, Any]:
        """A copy, with a Decimal for a number that a float would round. To change them, a before-hook returns them."""
        return read_arguments(self._call.arguments_json)

    @property
    def cancelled(self) -> bool:
        return self.cancellation.is_set()

    def progress(self, text: str) -> None:
        """Shows `text` to whoever watches the run. It never blocks, and works from any thread."""
        self._report(self._call.token, text)


@dataclass(frozen=True)
class Deny:
    """A hook returns this to block a call, or to withhold its result. The model sees the reason."""

    reason: str


@dataclass(frozen=True)
class NeedsApproval:
    """A before-hook returns this to have a person approve the call, with other `arguments` if it gives them."""

    reason: str
    arguments: Mapping[str, object] | None = None


@dataclass(frozen=True)
class Deferred:
    """A tool returns this when its result will come later, by `resolve_call`. `timeout` is in seconds."""

    timeout: float | None = None

    def __post_init__(self) -> None:
        if self.timeout is not None and not 0 < self.timeout < 1e8:
            raise ValueError(f"timeout must be a positive number of seconds, not {self.timeout!r}")


class ToolError(Exception):
    """A tool raises this when it failed and is certain that nothing happened. The model sees the message.

    After any other exception, the tool may have taken effect first.
    """


class OutcomeUnknown(Exception):
    """A tool raises this when it cannot tell whether it took effect."""


BeforeTool = Callable[[ToolContext], object]
"""Returns None to pass the call, a dict of arguments to use instead, NeedsApproval or Deny."""
AfterTool = Callable[[ToolContext, pb.ToolOutput], object]
"""Returns None to pass the result, anything that a tool can return to use instead, or Deny."""


class ToolOptions(TypedDict, total=False):
    """The keywords of `@tool`."""

    name: str
    description: str
    label: str
    """A name to show people. No model sees it."""
    tier: Tier | None
    needs_approval: bool | Callable[..., object] | None
    """Takes any of the tool's arguments, and returns whether a person must approve this call, or the reason why."""
    idempotent: bool
    """Running it twice with one call id is harmless, so a lost call may be sent again."""
    once_per: Sequence[str] | None
    """Dotted paths of the arguments that name what it acts on. A second call with their values needs approval."""
    once_within: float | None
    """Seconds for which a call holds its `once_per` key. The default is for ever."""
    repeatable: bool
    """The same call is meant to be made again and again, as a poll is."""
    exclusive: bool
    """It runs alone, after the earlier calls of its step and before the later ones."""
    abortable: bool
    """An abort or a steer may cancel it. By default they do not cancel a risky tool, such as one with `once_per`."""
    lenient: bool
    """Arguments that do not fit the signature are passed as they came."""
    intent: bool | str
    """Whether the model must (True) or must not (False) say why it calls, or a template such as "Refund {order}"."""
    timeout: float
    """Seconds that a call may run."""
    preview: Callable[..., object]
    """Takes the tool's arguments, changes nothing, and returns text to show with an approval."""
    truncatable: Mapping[str, str]
    """String arguments that may be cut at a leak of the model's format, each with the marker to end it with."""
    unknown_on: type[BaseException] | tuple[type[BaseException], ...] | None
    """Exceptions that leave the outcome unknown, as timeouts do. With None, even those are only errors in doubt."""
    reconcile: Callable[..., object] | None
    """Takes the context of a call whose outcome is unknown. Returns its result, or None for "not found"."""


@final
class Tool(Generic[P, R]):
    """A function with its definition. Calling it calls the function."""

    def __init__(self, function: Callable[P, R], **options: Unpack[ToolOptions]) -> None:
        schema = None
        if inner := next((each for each in layers(function) if isinstance(each, Tool)), None):
            # A partial or a decorator around a tool must not shed its tier, or a schema that it was given.
            options = inner._options | options
            schema = inner._schema
        self._define(function, schema, options)

    @staticmethod
    def from_schema(
        name: str,
        description: str,
        schema: Mapping[str, Any],
        function: Callable[[dict[str, Any], ToolContext], T],
        **options: Any,
    ) -> "Tool[[dict[str, Any], ToolContext], T]":
        """A tool with a JSON Schema of your own. `function(arguments, context)` gets the arguments as a dict.

        The options are those of `tool`.
        """
        if schema is None:
            raise TypeError(f"{name} cannot be a tool: its schema must be a dict; give {{}} for no arguments")
        made: Tool[[dict[str, Any], ToolContext], T] = Tool.__new__(Tool)
        made._define(function, schema, cast(ToolOptions, {"name": name, "description": description, **options}))
        return made

    def _define(self, function: Callable[P, R], schema: Mapping[str, Any] | None, options: ToolOptions) -> None:
        reject_unknown(options, ToolOptions.__optional_keys__)
        if not callable(function):
            raise TypeError(
                f"a {type(function).__name__} is not a function; bring another library's tool over with "
                "Tool.from_schema(name, description, schema, function)"
            )
        update_wrapper(self, function, updated=())
        name = options.get("name") or getattr(getattr(function, "func", function), "__name__", "")
        if not name or name == "<lambda>":
            raise TypeError(f"{function!r} is not a function with a name: use tool(function, name=...)")
        _check_fixed_options(name, options)
        self.function = function
        self._schema = schema
        self.preview = options.get("preview")
        if self.preview is not None and not callable(self.preview):
            raise TypeError(f"{name}: preview is a function of the tool's arguments, not {self.preview!r}")
        try:
            self.signature = Signature(function, ToolContext) if schema is None else SchemaSignature(schema, function)
        except (TypeError, NameError, PydanticUserError) as error:
            raise TypeError(f"{name} cannot be a tool: {error}") from None
        self.reconcile = options.get("reconcile")
        self.needs_approval = _approval_condition(name, self.signature, options.get("needs_approval", False))
        self.unknown_on = _exception_classes(name, options.get("unknown_on", ()))
        if self.reconcile is not None and not callable(self.reconcile):
            raise TypeError(f"{name}: reconcile is a function of a ToolContext, not {self.reconcile!r}")
        self.definition = pb.ToolDefinition(
            name=name,
            label=options.get("label", ""),
            description=options.get("description", self.signature.description),
            input_schema_json=self.signature.schema_json,
            tier=pb.Tier.ValueType(options.get("tier") or pb.TIER_UNSPECIFIED),
            idempotent=options.get("idempotent", False),
            once_per=_key_paths(name, self.signature, options.get("once_per")),
            once_within_seconds=_key_seconds(name, options),
            repeatable=options.get("repeatable", False),
            exclusive=options.get("exclusive", False),
            abortable=options.get("abortable"),
            lenient=options.get("lenient", False),
            timeout_seconds=options.get("timeout"),
            has_preview=self.preview is not None,
            has_reconcile=self.reconcile is not None,
            truncatable_arguments=options.get("truncatable"),
        )
        self._options: ToolOptions = {**options, "name": name, "description": self.definition.description}
        match options.get("intent"):
            case str(template):
                self.definition.intent_mode = pb.INTENT_MODE_DERIVED
                self.definition.intent_template = template
            case bool(required):
                self.definition.intent_mode = pb.INTENT_MODE_REQUIRED if required else pb.INTENT_MODE_OMITTED
            case other if other is not None:
                raise TypeError(f'{name}: intent is True, False or a template like "Refund {{order}}", not {other!r}')

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        # Hosting checks what a function names. A tool that it looks up as it runs shows only now.
        if (outer := running_tool.get()) and "tier" not in outer._options:
            _refuse_ungated_use(outer, self)
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool[..., R]":
        """Binds a decorated method, and those of its options that are methods too."""
        if instance is None:
            return self
        bound = copy.copy(self)
        bound.function = vars(bound)["__wrapped__"] = MethodType(self.function, instance)
        bound._options = self._options.copy()
        for option in ("preview", "needs_approval", "reconcile"):
            if (function := getattr(self, option)) and inspect.getfullargspec(function).args[:1] == ["self"]:
                vars(bound)[option] = bound._options[option] = MethodType(function, instance)
        return bound

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tool) and self.definition is other.definition and self.function == other.function

    def __hash__(self) -> int:
        return id(self.definition)


running_tool: ContextVar[Tool[..., Any] | None] = ContextVar("the hosted tool whose call this is", default=None)


def _check_fixed_options(name: str, options: ToolOptions) -> None:
    """Other libraries take a function for some of these. Here they are part of the definition, and so are fixed."""
    tier: object = options.get("tier")
    if not (tier is None or isinstance(tier, int) or tier in pb.Tier.keys()):  # noqa: SIM118
        choices = ", ".join(f"Tier.{each.name}" for each in Tier)
        advice = "; to decide for each call, write needs_approval=lambda cents: cents > 5000" if callable(tier) else ""
        raise TypeError(f"{name}: tier is one of {choices}, not {tier!r}{advice}")
    for option in ("description", "label", "idempotent", "repeatable", "exclusive", "abortable", "timeout"):
        if callable(options.get(option)):
            raise TypeError(f"{name}: {option} is the same for every call, so give a value and not a function")


def _key_paths(name: str, signature: Signature | SchemaSignature, paths: object) -> Sequence[str]:
    """Checks `once_per` now, since a misspelt path would block every call."""
    if paths is None:
        return ()
    if not isinstance(paths, list | tuple) or not all(isinstance(path, str) for path in paths):
        raise TypeError(f'{name}: once_per is a list of the names of arguments, such as ["order_id"], not {paths!r}')
    if not paths:
        raise ValueError(f"{name}: once_per is empty; name the arguments that say what the tool acts on")
    for path in paths:
        first, *rest = path.split(".")
        if not all((first, *rest)):
            raise ValueError(f'{name}: once_per has {path!r}, which is not a path like "order.id"')
        if first in signature.bound:
            raise ValueError(f"{name}: once_per names `{first}`, which a partial has bound, so no call holds it")
        if not signature.is_argument(first):
            raise ValueError(f"{name}: once_per names `{first}`, which is not a parameter that a model fills")
    return paths


def _key_seconds(name: str, options: ToolOptions) -> float | None:
    seconds: object = options.get("once_within")
    if seconds is None:
        return None
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"{name}: once_within is a number of seconds, not {seconds!r}")
    if not 0 < seconds < math.inf:
        raise ValueError(f"{name}: once_within must be a positive number of seconds, not {seconds!r}")
    if not options.get("once_per"):
        raise ValueError(f"{name}: once_within says how long a key is held, so it needs once_per")
    return seconds


def _approval_condition(
    name: str, signature: Signature | SchemaSignature, condition: bool | Callable[..., object] | None
) -> Callable[..., object] | None:
    """Checks `needs_approval` now, since a misspelt parameter would block every call."""
    if isinstance(condition, bool | None):
        return (lambda: True) if condition else None
    if not callable(condition):
        raise TypeError(f"{name}: needs_approval is True or a function of the tool's arguments, not {condition!r}")
    for wanted in inspect.signature(condition).parameters.values():
        is_required = wanted.default is wanted.empty and wanted.kind is not wanted.VAR_KEYWORD
        if is_required and not signature.offers(wanted.name):
            raise TypeError(f"{name}: needs_approval takes `{wanted.name}`, which is not a parameter of the tool")
    return condition


def _exception_classes(name: str, given: object) -> tuple[type[BaseException], ...] | None:
    if given is None:
        return None
    classes = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in classes):
        raise TypeError(f"{name}: unknown_on is a tuple of exception classes, or None, not {given!r}")
    return classes


def as_tool(function: Callable[P, R]) -> Tool[P, R]:
    # A decorator's proxy would pass `isinstance`, and then be skipped by the call.
    made = function if type(function) is Tool else Tool(function)
    _refuse_lost_gates(made)
    return made


def _refuse_lost_gates(made: Tool[..., Any]) -> None:
    """The server gates only what is hosted. This waits until then, when names have values and methods are bound."""
    name = made.definition.name
    base = next((each for each in overridden(made.function) if type(each) is Tool), None)
    if base and (lost := _gates_lacking(made, base)):
        raise TypeError(
            f"{name} overrides a tool, and would run without its {lost}: give each again in @tool(...), or as None"
        )
    for inner in reachable(made, is_end=lambda value: type(value) is Tool and "tier" in value._options):
        if type(inner) is Tool:
            _refuse_ungated_use(made, inner)


def _refuse_ungated_use(outer: Tool[..., Any], inner: Tool[..., Any]) -> None:
    if lost := _gates_lacking(outer, inner):
        name = outer.definition.name
        raise TypeError(
            f"{name} uses the tool {inner.definition.name}, which would run without its {lost}. Wrap it with "
            f"functools.wraps or functools.partial, or give {name} a tier of its own; tier=None declares none"
        )


def _gates_lacking(made: Tool[..., Any], other: Tool[..., Any]) -> str:
    """The options that hold back the other tool's calls, and of which this one says nothing."""
    gates = {
        "tier": other.definition.tier >= pb.TIER_CONFIRM_ONCE,
        "needs_approval": other.needs_approval,
        "once_per": other.definition.once_per,
        "reconcile": other.reconcile,
    }
    return " and ".join(f"`{option}`" for option, is_set in gates.items() if is_set and option not in made._options)


class _Decorator(Protocol):
    """What `tool(...)` returns when it is given only options."""

    def __call__(self, function: Callable[P, R], /) -> Tool[P, R]: ...


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> _Decorator: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> object:
    """Makes a tool of a function, as `@tool` or `@tool(tier=...)`. Its signature and docstring give the schema."""
    return partial(Tool, **options) if function is None else Tool(function, **options)


def reject_unknown(options: Mapping[str, object], known: frozenset[str]) -> None:
    """Python does not check `**options` against a TypedDict, and a misspelt `tier` must not pass."""
    if unknown := options.keys() - known:
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(sorted(known))}")
