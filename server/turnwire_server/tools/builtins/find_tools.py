"""Search of a run's own tools, for a model that is not shown them all."""

import asyncio
from weakref import WeakKeyDictionary

import orjson

from turnwire import v1 as pb
from turnwire_server.live.attempt import Attempt
from turnwire_server.session.bound_tools import hidden_tools, is_finder, offered_tools
from turnwire_server.tools.builtins.definition import define
from turnwire_server.tools.ranking import ToolIndex, index_of
from turnwire_server.tools.registry import Registry
from turnwire_server.tools.source import Answered, text_answer

MAX_FOUND = 5


def definition(name: str, wrapper_name: str) -> pb.ToolDefinition:
    """It says nothing of the tools themselves, so the prefix stays the same when they change."""
    return define(
        name,
        f"Search the many tools that you have and that are not listed. It returns the best {MAX_FOUND} with their "
        f"schemas, to be called with {wrapper_name}. Search before you say that you cannot do something.",
        {"query": {"type": "string", "description": "A tool's name, or keywords that its description would have"}},
        ["query"],
        intent="Find tools for {query}",
    )


class ToolFinder:
    """Answers the searches of all runs."""

    def __init__(self) -> None:
        self._indexes = WeakKeyDictionary[Attempt, ToolIndex]()

    async def find(self, attempt: Attempt, query: str) -> Answered:
        registry = Registry(attempt.plan, attempt.run.tools)
        names = await asyncio.to_thread(self._best, attempt, query, attempt.state.skills)
        found = (registry.spec_of(registry[name].definition) for name in names)
        lines = [
            orjson.dumps({"name": name, "description": spec.description, "schema": orjson.Fragment(spec.schema_json)})
            for name, spec in zip(names, found, strict=True)
        ]
        return text_answer(b"\n".join(lines).decode() or "No tool matches. Try other words, or the same in English.")

    def _best(self, attempt: Attempt, query: str, active_skills: list[str]) -> list[str]:
        plan = attempt.plan
        if (index := self._indexes.get(attempt)) is None:
            tools = [tool.definition for tool in offered_tools(plan) if not is_finder(tool)]
            index = self._indexes[attempt] = index_of(tools)
        return index.best(query, MAX_FOUND, set(hidden_tools(plan, active_skills)))
