"""The tools that run inside the server."""

import asyncio
from collections.abc import Mapping
from functools import partial

import orjson

from turnwire import v1 as pb
from turnwire_server.live.journal import Journals
from turnwire_server.plugins import Plugins
from turnwire_server.session import result_reader
from turnwire_server.session.bound_tools import is_finder
from turnwire_server.store.memories import Memories
from turnwire_server.tools.builtins import (
    activate_skill,
    calculator,
    find_tools,
    memory,
    read_result,
    read_skill_file,
    run_code,
    schedule_turn,
    session_search,
    todo,
)
from turnwire_server.tools.earlier_results import EarlierResults
from turnwire_server.tools.source import Delivery, Outcome, Source, text_answer
from turnwire_server.util.errors import Refused, StoreUnavailable
from turnwire_server.util.fairness import Pool

_TOOLS = (
    activate_skill,
    calculator,
    memory,
    read_result,
    read_skill_file,
    run_code,
    schedule_turn,
    session_search,
    todo,
)
DEFINITIONS: Mapping[str, pb.ToolDefinition] = {tool.DEFINITION.name: tool.DEFINITION for tool in _TOOLS}


class BuiltinSource(Source):
    """The source that executes calls of the built-in tools."""

    def __init__(self, memories: Memories, journals: Journals, plugins: Plugins, sandboxes: Pool) -> None:
        self._clock = journals.clock
        self._memories = memories
        self._database = journals.database
        self._earlier_results = partial(EarlierResults, journals, plugins)
        self._sandboxes = sandboxes
        self._finder = find_tools.ToolFinder()
        self._reads = Pool(read_result.MAX_AT_ONCE)

    async def execute(self, delivery: Delivery) -> Outcome:
        try:
            return await self._run(delivery)
        except StoreUnavailable:
            raise
        except Refused as refusal:
            return text_answer(str(refusal), is_error=True)

    async def _run(self, delivery: Delivery) -> Outcome:
        attempt = delivery.attempt
        arguments = orjson.loads(delivery.call.arguments_json)
        tenant = attempt.tenant
        if is_finder(delivery.tool):
            return await self._finder.find(attempt, arguments["query"])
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
            case name if name in result_reader.NAMES:
                async with self._reads.slot(attempt.turn_taker):
                    return await read_result.read(self._earlier_results(attempt, delivery.logged_id), arguments)
            case "run_code":
                return await run_code.run(
                    self._sandboxes, delivery, self._earlier_results(attempt, delivery.logged_id), arguments["code"]
                )
            case "read_skill_file":
                known = {*attempt.plan.skill_names, *attempt.state.skills}
                folders = list(attempt.plan.skill_folders)
                return await asyncio.to_thread(
                    read_skill_file.read, folders, known, arguments["skill"], arguments["path"]
                )
            case _:
                return activate_skill.activate(attempt.plan.skill_names, attempt.state.skills, arguments["name"])
