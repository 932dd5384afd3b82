"""The tools that run inside the server."""

import asyncio
from collections.abc import Mapping

import orjson

from turnwire import v1 as pb
from turnwire_server.store.databases.base import Database
from turnwire_server.store.memories import Memories
from turnwire_server.tools.builtins import (
    activate_skill,
    calculator,
    memory,
    read_skill_file,
    schedule_turn,
    session_search,
    todo,
)
from turnwire_server.tools.source import Answered, Delivery, Source, text_answer
from turnwire_server.util.clock import Clock
from turnwire_server.util.errors import Refused, StoreUnavailable

DEFINITIONS: Mapping[str, pb.ToolDefinition] = {
    tool.DEFINITION.name: tool.DEFINITION
    for tool in (activate_skill, calculator, memory, read_skill_file, schedule_turn, session_search, todo)
}


class BuiltinSource(Source):
    """The source that executes calls of the built-in tools."""

    def __init__(self, memories: Memories, database: Database, clock: Clock) -> None:
        self._clock = clock
        self._memories = memories
        self._database = database

    async def execute(self, delivery: Delivery) -> Answered:
        try:
            return await self._run(delivery)
        except StoreUnavailable:
            raise
        except Refused as refusal:
            return text_answer(str(refusal), is_error=True)

    async def _run(self, delivery: Delivery) -> Answered:
        attempt = delivery.attempt
        arguments = orjson.loads(delivery.call.arguments_json)
        tenant = attempt.tenant
        match delivery.tool.definition.name:
            case "calculator":
                return calculator.calculate(arguments["expression"])
            case "todo":
                return todo.update(attempt.state.todos, arguments)
            case "memory":
                return await memory.use(
                    self._memories, tenant, memory.owner(attempt), attempt.root_session_id, arguments
                )
            case "schedule_turn":
                return schedule_turn.schedule(delivery, arguments, self._clock.now())
            case "session_search":
                return await session_search.find(self._database, attempt, arguments["query"])
            case "read_skill_file":
                known = {*attempt.plan.skill_names, *attempt.state.skills}
                folders = list(attempt.plan.skill_folders)
                return await asyncio.to_thread(
                    read_skill_file.read, folders, known, arguments["skill"], arguments["path"]
                )
            case _:
                return activate_skill.activate(attempt.plan.skill_names, attempt.state.skills, arguments["name"])
