"""Decides whether a run's model searches for its tools, and which it is shown even so."""

from bisect import bisect
from collections.abc import Container, Sequence
from itertools import chain, count

from turnwire_server.context.tokens import estimate_text
from turnwire_server.models.routing.catalog import Models
from turnwire_server.models.routing.model import Model
from turnwire_server.policy.agents import is_in
from turnwire_server.session.bound_tools import BUILTIN, CALL_TOOL, FIND_TOOLS, is_built_in, is_finder, offered_tools
from turnwire_server.session.record_pb2 import BoundTool, Plan
from turnwire_server.session.state import SessionState
from turnwire_server.tools import wrapping
from turnwire_server.tools.builtins import find_tools
from turnwire_server.util.errors import over_limit

_TOKENS_AROUND_A_TOOL = 30
_TOKENS_OF_SEARCH = 250


def add_tool_search(plan: Plan, models: Models, state: SessionState) -> None:
    """A request must suit every fallback too, since any step may go to one."""
    agent = plan.agent
    tried = [models.resolve(name) for name in (agent.model, *agent.fallback_models)]
    strictest = min(tried, key=lambda model: model.profile.max_tools)
    room = strictest.profile.max_tools - len(plan.provider_tools) - bool(plan.result_reader)
    limit = f"{strictest.name} takes up to {strictest.profile.max_tools} tools"
    tools = offered_tools(plan)
    if agent.HasField("tool_search") and not agent.tool_search:
        if len(tools) > room:
            plan.warnings.append(f"{limit}, and with tool_search off it may be sent more")
        return
    listed = _listed(plan, tools)
    if not (agent.tool_search or len(tools) > room or _has_searched(state, plan) or _crowd(tools, listed, tried)):
        return
    if len(listed) + 2 > room:
        problem = (
            f"{limit}, which leaves room for {max(room - 2, 0)} that are pinned or built in, and not {len(listed)}"
        )
        raise over_limit(problem, "agent.pinned_tools")
    names = [tool.definition.name for tool in plan.tools]
    finder_name, wrapper_name = _free(FIND_TOOLS, names), _free(CALL_TOOL, names)
    finder = BoundTool(definition=find_tools.definition(finder_name, wrapper_name), source=BUILTIN, origin=FIND_TOOLS)
    plan.tools.insert(bisect(names, finder_name), finder)
    plan.tool_search.listed_names.extend(sorted(tool.definition.name for tool in (*listed, finder)))
    plan.tool_search.finder_name = finder_name
    plan.tool_search.wrapper.CopyFrom(wrapping.definition(wrapper_name, finder_name))


def remove_tool_search(plan: Plan) -> None:
    if plan.HasField("tool_search"):
        plan.tools.remove(next(filter(is_finder, plan.tools)))
        plan.ClearField("tool_search")


def _listed(plan: Plan, tools: Sequence[BoundTool]) -> list[BoundTool]:
    """No model would think to search for a built-in. A tool that comes and goes with a skill would spoil the cache."""
    pinned = list(plan.agent.pinned_tools)
    wanted = (tool for tool in tools if is_built_in(tool) or tool.is_sign_in or (pinned and is_in(pinned, tool)))
    return [tool for tool in wanted if not (plan.hide_inactive_tools and tool.skills)]


def _has_searched(state: SessionState, plan: Plan) -> bool:
    """A session keeps its prefix when its tools become few, as they do while an MCP server is away."""
    earlier = state.last_run
    return earlier is not None and earlier.plan.HasField("tool_search") and earlier.plan.agent.name == plan.agent.name


def _crowd(tools: Sequence[BoundTool], listed: Sequence[BoundTool], models: Sequence[Model]) -> bool:
    """Whether the tools take over half of a window, and search would take less."""
    half = min(model.context_window for model in models) // 2
    return (tokens := _tokens(tools)) > half and tokens > _tokens(listed) + _TOKENS_OF_SEARCH


def _tokens(tools: Sequence[BoundTool]) -> int:
    texts = (each.name + each.description + each.input_schema_json for each in (tool.definition for tool in tools))
    return estimate_text("".join(texts)) + _TOKENS_AROUND_A_TOOL * len(tools)


def _free(name: str, taken: Container[str]) -> str:
    """A user's tool keeps its name."""
    candidates = (f"turnwire_{name}_{number}".removesuffix("_1") for number in count(1))
    return next(each for each in chain([name], candidates) if each not in taken)
