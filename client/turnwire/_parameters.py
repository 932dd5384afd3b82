"""Finds the parameters that no model should fill, and says what to write in their place.

Libraries' classes are matched by name, so that the SDK imports none of them.
"""

import inspect
from collections.abc import Iterator
from typing import Any, get_args, get_origin

from pydantic import PydanticUserError, TypeAdapter

USE_DEPS = "take a `context: ToolContext`, read `context.deps`, and pass `deps=` to run, ask, attach or host"
_INJECTION_MARKERS = {"Depends", "InjectedToolArg"}
_AGENT_LIBRARIES = {"agents", "fastmcp", "langchain", "langchain_core", "langgraph", "mcp", "pydantic_ai"}
_CONTEXTS = {"Context", "RunContext", "RunContextWrapper", "RunnableConfig", "ToolContext", "ToolRuntime"}


def parts(annotation: object) -> Iterator[object]:
    """An annotation and all that it is made of: `Annotated[list[X], y]` has `list`, `X` and `y`."""
    yield get_origin(annotation) or annotation
    for argument in get_args(annotation):
        yield from parts(argument)


def refuse_injected(parameter: inspect.Parameter) -> None:
    """Another library would fill such a parameter itself. Here the model would, and could claim to be anyone."""
    for part in (*parts(parameter.annotation), parameter.default):
        kind = part if isinstance(part, type) else type(part)
        if markers := _INJECTION_MARKERS.intersection(each.__name__ for each in kind.__mro__):
            problem = f"is marked {min(markers)}, which Turnwire does not fill"
        elif kind.__name__ in _CONTEXTS and kind.__module__.partition(".")[0] in _AGENT_LIBRARIES:
            problem = f"is another library's context, {kind.__module__}.{kind.__name__}"
        else:
            continue
        raise TypeError(f"`{parameter.name}` {problem}; in its place, {USE_DEPS}")


def refuse_without_schema(name: str, annotation: Any) -> None:
    """Refuses a type that JSON cannot express, such as a database session."""
    try:
        TypeAdapter(annotation).json_schema()
    except PydanticUserError:
        raise TypeError(
            f"a model cannot write `{name}`, of type {inspect.formatannotation(annotation)}, as JSON. "
            f"Give it a type that Pydantic can describe or, if your program supplies it, {USE_DEPS}"
        ) from None
