"""A tool's guard: after a call whose outcome is unknown, its next call in the session needs approval."""

from collections.abc import Iterable

from turnwire import v1 as pb
from turnwire_server.session.state import SessionState

INHERITED = ""
"""The cause of a guard that no call of this session can settle, as in a fork. Only an approval lifts it."""


def add(state: SessionState, tool_name: str, cause: str) -> None:
    state.guards[tool_name] = state.guards.get(tool_name, frozenset()) | {cause}


def lift(state: SessionState, tool_name: str, causes: frozenset[str]) -> None:
    """The guard stays for as long as it has another cause."""
    if others := state.guards.pop(tool_name, frozenset()) - causes:
        state.guards[tool_name] = others


def is_guarded(state: SessionState, tool_name: str) -> bool:
    """An approval lifts the guard only for later steps, since any call of its own step may be the repeat."""
    waits = state.run.waits.values() if state.run else ()
    return tool_name in state.guards or any(wait.guard_causes and wait.request.tool_name == tool_name for wait in waits)


def inherited(state: SessionState) -> set[str]:
    """The tools that stay guarded even if every unknown call of the session's own is resolved."""
    return {tool for tool, causes in state.guards.items() if INHERITED in causes}


def left_unknown(history: Iterable[pb.Message]) -> set[str]:
    """The tools that have a result of unknown outcome, and no later success."""
    tools = set()
    for result in (block.tool_result for message in history for block in message.content):
        if result.status == pb.TOOL_STATUS_UNKNOWN and result.tool_name:
            tools.add(result.tool_name)
        elif result.status == pb.TOOL_STATUS_OK:
            tools.discard(result.tool_name)
    return tools
