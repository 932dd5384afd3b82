"""Finds what a function stands in for: the methods that it overrides, and the objects that its code names.

It runs none of the program's code, not even a property.
"""

import dis
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType

from turnwire._signature import layers


def overridden(function: object) -> Iterator[object]:
    """What the base classes have under a bound method's name, nearest first."""
    method = next((each for each in layers(function) if isinstance(each, MethodType)), None)
    if method is None:
        return
    owner = method.__self__ if isinstance(method.__self__, type) else type(method.__self__)
    names: list[str] = []
    for kind in owner.__mro__:
        yield from (vars(kind)[name] for name in names if name in vars(kind))
        names = names or [name for name, value in vars(kind).items() if _is_or_wraps(value, method.__func__)]


def _is_or_wraps(value: object, function: object) -> bool:
    return value is function or _wrapped(value) is function


def _wrapped(value: object) -> object:
    if type(value) in (classmethod, staticmethod):
        return value.__func__  # type: ignore[attr-defined]
    return inspect.getattr_static(value, "__wrapped__", None)


def reachable(function: object, is_end: Callable[[object], bool]) -> Iterator[object]:
    """All that a function names, itself or through its wrappers and helpers. It does not look inside an end."""
    seen: dict[object, object] = {}
    pending = [function]
    while pending:
        value = pending.pop()
        identity = (id(value.__func__), id(value.__self__)) if type(value) is MethodType else id(value)
        if identity not in seen:
            seen[identity] = value  # Kept, so that no other object takes its id.
            yield value
            if callable(value) and not is_end(value):
                pending += _parts(value)


def _parts(value: object) -> list[object]:
    if type(value) is partial:
        return [value.func, *value.args, *value.keywords.values()]
    if type(value) is FunctionType:
        return _named_by(value, None)
    if type(value) is MethodType:
        return _named_by(value.__func__, value.__self__) if type(value.__func__) is FunctionType else [value.__func__]
    call = inspect.getattr_static(type(value), "__call__", None)
    return [_wrapped(value), MethodType(call, value) if type(call) is FunctionType else None]


def _named_by(function: FunctionType, instance: object) -> list[object]:
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount]
    local = dict(zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False))
    local |= function.__kwdefaults__ or {}
    if parameters and instance is not None:
        local[parameters[0]] = instance
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            local[name] = cell.cell_contents

    def is_near(value: object) -> bool:
        """Another module's function is a library's, unless it is a closure, as a decorator's wrapper is."""
        inner = value.__func__ if type(value) is MethodType else value
        if type(inner) is not FunctionType or inner.__globals__ is function.__globals__:
            return True
        return any(value is each for each in local.values()) or (inner is value and bool(inner.__closure__))

    return [value for value in _loaded(code, local, function.__globals__) if is_near(value)]


def _loaded(code: CodeType, local: dict[str, object], module: dict[str, object]) -> Iterator[object]:
    """The value of each `name` and `name.attribute` in the code, where that is known before it runs."""
    value: object = None
    for step in _steps(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and value is not None:
            member = inspect.getattr_static(value, step.argval, None)
            is_method = type(member) is FunctionType and member is getattr(type(value), step.argval, None)
            value = MethodType(member, value) if is_method else member
        elif step.opname == "LOAD_GLOBAL":
            value = module.get(step.argval)
        elif step.opname == "LOAD_DEREF" or "LOAD_FAST" in step.opname:
            # Newer Pythons load two variables in one step.
            value = local.get(step.argval[-1] if isinstance(step.argval, tuple) else step.argval)
        else:
            value = None
        if value is not None:
            yield value
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _loaded(constant, local, module)


@lru_cache(maxsize=512)
def _steps(code: CodeType) -> list[dis.Instruction]:
    """Cached, since a run with deps hosts its tools anew."""
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
