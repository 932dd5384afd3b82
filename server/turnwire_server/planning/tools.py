"""Finds an agent's tools in their sources, and fixes their names and tiers for a run."""

import asyncio
import pickle
import threading
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from copy import copy
from functools import partial
from hashlib import sha256
from typing import Any

from cachetools import LRUCache, cached

from turnwire import v1 as pb
from turnwire_server.policy.agents import INLINE, NamedAgent, is_in, leaves_out
from turnwire_server.policy.caller import Caller
from turnwire_server.policy.gates import apply_tiers, is_risky
from turnwire_server.policy.near_misses import near_misses
from turnwire_server.policy.rules import ToolRule, as_meant_for
from turnwire_server.session.bound_tools import BUILTIN, DEFERRED, DELEGATE, HOST, MCP, is_idempotent
from turnwire_server.session.record_pb2 import BoundTool, Hook, Plan
from turnwire_server.store.note_pb2 import Registration
from turnwire_server.tools import builtins
from turnwire_server.tools.builtins import read_skill_file, run_code
from turnwire_server.tools.deferred import ASK_USER
from turnwire_server.tools.definitions import MAX_TOOLS, MAX_TOOLSET_BYTES, check_tool, key_problem
from turnwire_server.tools.hosts import Hosts
from turnwire_server.tools.mcp.source import McpSource
from turnwire_server.tools.registry import wire_name
from turnwire_server.util import long_work
from turnwire_server.util.errors import Refused, forbidden, invalid, not_found, over_limit
from turnwire_server.util.fairness import Customer

MANY_TOOLS = 64
KEPT_BYTES = 64 << 20


class ToolBinder:
    """Gathers a run's tools from the built-ins, MCP servers and hosts."""

    def __init__(self, hosts: Hosts, mcp: McpSource) -> None:
        self._hosts = hosts
        self._mcp = mcp

    async def bind(
        self,
        plan: Plan,
        asked: pb.Agent,
        caller: Caller,
        named: NamedAgent,
        rules: Sequence[ToolRule],
        linking: Sequence[BoundTool],
        *,
        has_skill_files: bool,
    ) -> None:
        """Adds the agent's tools and hooks to its plan, each tool with its tier and whether it is allowed.

        `linking` are those that reach other agents.
        """
        agent = plan.agent
        tools = [*linking, *(_builtin(name) for name in dict.fromkeys(agent.builtin_tools) if name != DELEGATE)]
        tools += [BoundTool(definition=each, source=DEFERRED) for each in agent.deferred_tools]
        agent.ClearField("deferred_tools")  # The plan holds them once, among its tools.
        tools += await self._from_mcp(
            plan, caller.tenant, agent.mcp_servers, taken={tool.definition.name for tool in tools}
        )
        for name in dict.fromkeys(agent.toolsets):
            host, found = await self._toolset(caller, name)
            is_foreign = agent.name and name not in named.definition.toolsets and host != caller.principal
            if is_foreign and not named.takes_over:
                problem = f"only toolsets that you host can be added to the agent {agent.name!r}, and not {name!r}"
                raise forbidden(problem, "agent.toolsets")
            toolset = found.toolset
            plan.warnings.extend([found.warning] if found.warning else [])
            owner = host if toolset.private else ""
            bound = partial(BoundTool, source=HOST, origin=name, owner=owner, host_tenant=found.host_tenant)
            tools += [bound(definition=each) for each in toolset.tools if not is_foreign]  # Its hooks guard even so.
            if toolset.before_tool_hook or toolset.after_tool_hook:
                hook = Hook(toolset=name, owner=owner, before=toolset.before_tool_hook, after=toolset.after_tool_hook)
                hook.host_tenant = found.host_tenant
                plan.hooks.append(hook)
            if toolset.private:
                plan.private_toolsets.append(name)
        if named.takes_over:
            tools = _accepted(tools, named)
        # Skills bring their reader, unless the start chose its own built-ins or another tool has that name.
        reader = read_skill_file.DEFINITION.name
        if has_skill_files and not asked.builtin_tools and all(tool.definition.name != reader for tool in tools):
            tools.append(_builtin(reader))
        _check_together(tools)
        if len(tools) < MANY_TOOLS:
            _settle(plan, tools, asked, caller, named, rules)
        else:
            plan.MergeFromString(await asyncio.to_thread(_settle_many, tools, agent, asked, caller, named, rules))

    async def bind_server(
        self, plan: Plan, server: str, caller: Caller, named: NamedAgent, rules: Sequence[ToolRule]
    ) -> None:
        """Adds the tools of an MCP server that its stand-in has hidden. No other tool changes its name."""
        taken = {plan.result_reader, plan.tool_search.wrapper.name, *(tool.definition.name for tool in plan.tools)}
        added = await self._from_mcp(plan, caller.tenant, [server], taken)
        added = [tool for tool in added if not tool.is_sign_in]
        _check_together([*plan.tools, *added])
        for tool in added:
            apply_rules(tool, rules)
            tool.disallowed = not _is_allowed(tool, plan.agent, plan.asked, named, caller)
        for tool in plan.tools:
            tool.hides_tools &= tool.origin != server
        plan.tools.extend(added)
        plan.tools.sort(key=lambda tool: tool.definition.name)

    def check_mcp_names(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self._mcp.servers:
                hint = "the server's config names them, or the MCP file that the server was started with"
                raise not_found("MCP server", name, "agent.mcp_servers", hint)

    def mcp_instructions(self, plan: Plan, tenant: str) -> dict[str, str]:
        """By name, the instructions of the MCP servers whose tools the run may use."""
        servers = sorted({tool.origin for tool in plan.tools if tool.source == MCP and not tool.disallowed})
        return {
            name: text for name in servers if (text := self._mcp.instructions(Customer(tenant, plan.user_key), name))
        }

    async def _from_mcp(self, plan: Plan, tenant: str, names: Sequence[str], taken: Collection[str]) -> list[BoundTool]:
        if not names:
            return []
        self.check_mcp_names(names)
        listed, warnings = await self._mcp.tools(Customer(tenant, plan.user_key), names)
        plan.warnings.extend(warnings)
        # Which of these list their tools depends on the user's sign-ins, and a name must not move between them.
        prefixes_per_user = sum(map(self._mcp.is_per_user, set(plan.agent.mcp_servers))) > 1
        naming = partial(_named_apart, listed, taken, prefixes_per_user, plan)
        return await long_work.run(naming, on_thread=len(listed) >= MANY_TOOLS)

    async def _toolset(self, caller: Caller, name: str) -> tuple[str, Registration]:
        """A principal that hosts it, which is the caller if it does, and the definition for new runs."""
        found = await self._hosts.version_for_new_runs(caller.tenant, name)
        if found is None or (found.toolset.private and found.principal != caller.principal):
            raise not_found("toolset", name, "agent.toolsets", "a host must register it first")
        hosts_it = not found.host_tenant and self._hosts.directory.serving(caller.tenant, name, caller.principal)
        return caller.principal if hosts_it else found.principal, found


def _named_apart(
    listed: Sequence[BoundTool], taken: Collection[str], prefixes_per_user: bool, plan: Plan
) -> list[BoundTool]:
    """An MCP tool whose name is shared gets its server's name before it. One that is not valid is left out."""
    counts = Counter([*taken, *(tool.definition.name for tool in listed)])
    tools: dict[str, BoundTool] = {}
    for tool in listed:
        if counts[tool.definition.name] > 1 or (prefixes_per_user and tool.per_user):
            tool.definition.name = f"{tool.origin}_{tool.definition.name}"
        try:
            check_tool(tool.definition, "tool")
            if tools.setdefault(tool.definition.name, tool) is not tool:
                raise invalid("tool.name", "another tool has this name")
        except Refused as problem:
            plan.warnings.append(f"MCP server {tool.origin!r}: {tool.origin_name[:200]!r} is left out: {problem}")
    return list(tools.values())


def _check_together(tools: Sequence[BoundTool]) -> None:
    if len(tools) > MAX_TOOLS:
        raise over_limit(f"a run can have up to {MAX_TOOLS} tools, and this one has {len(tools)}", "agent")
    if sum(tool.definition.ByteSize() for tool in tools) > MAX_TOOLSET_BYTES:
        raise over_limit(f"the definitions of a run's tools can take up to {MAX_TOOLSET_BYTES >> 20} MiB", "agent")
    for name, count in Counter(wire_name(tool.definition.name) for tool in tools).items():
        if count > 1:
            raise invalid("agent.toolsets", f"duplicate tool name {name!r}; a host cannot shadow another tool")


def _settle(
    plan: Plan,
    tools: Sequence[BoundTool],
    asked: pb.Agent,
    caller: Caller,
    named: NamedAgent,
    rules: Sequence[ToolRule],
) -> None:
    """Adds the tools, each with its tier and whether it is allowed. Of the plan it reads only the agent."""
    agent = plan.agent
    for tool in tools:
        apply_rules(tool, rules)
        tool.is_callers_own = callers_own = _is_callers_own(tool, named)
        if tool.source == DEFERRED:
            tool.brought_by_request = callers_own or tool.definition.name in asked.builtin_tools
            tool.from_end_user = callers_own and caller.end_user is not None
        else:
            tool.brought_by_request = bool(tool.owner)
        tool.disallowed = not _is_allowed(tool, agent, asked, named, caller)
    names = [name for tool in tools for name in (tool.definition.name, tool.origin_name) if name]
    plan.warnings.extend(near_misses(rules, names, typos=False))
    plan.warnings.extend(_missing_arguments(tools, rules))
    plan.tools.extend(sorted(tools, key=lambda tool: tool.definition.name))


def _settle_many(
    tools: Sequence[BoundTool],
    agent: pb.Agent,
    asked: pb.Agent,
    caller: Caller,
    named: NamedAgent,
    rules: Sequence[ToolRule],
) -> bytes:
    """Leaves out what differs from run to run and decides nothing, so that runs can share the outcome."""
    agent, asked = copy(agent), copy(asked)
    agent.instructions = asked.instructions = ""
    user_key, end_user = (None if each is None else "" for each in (caller.user_key, caller.end_user))
    return _settled(tools, agent, asked, Caller("", "", frozenset(), user_key, end_user=end_user), named, rules)


def _digest(tools: Sequence[BoundTool], *terms: object) -> bytes:
    return sha256(pickle.dumps(([tool.SerializeToString() for tool in tools], repr(terms)))).digest()


@cached(LRUCache(KEPT_BYTES, len), key=_digest, lock=threading.Lock())
def _settled(tools: Sequence[BoundTool], agent: pb.Agent, *terms: Any) -> bytes:
    """The key is made of all that it is given, so no change of a tool, an agent or a rule can be missed."""
    plan = Plan(agent=agent)
    _settle(plan, tools, *terms)
    plan.ClearField("agent")
    return plan.SerializeToString()


def _missing_arguments(tools: Sequence[BoundTool], rules: Sequence[ToolRule]) -> Iterator[str]:
    for rule in rules:
        for tool in tools if rule.once_per else ():
            if as_meant_for(tool, [rule]) and (problem := key_problem(tool.definition, rule.once_per or ())):
                yield f"once_per in the rule for {rule.match!r} will block every call: {problem}"
        if rule.requirement and (matched := [tool.definition for tool in tools if as_meant_for(tool, [rule])]):
            for name in dict.fromkeys(rule.requirement.argument_names):
                if all(key_problem(tool, [name]) for tool in matched):
                    yield f"the rule {rule.label!r} reads args.{name}, which {matched[0].name} does not take"


def _is_callers_own(tool: BoundTool, named: NamedAgent) -> bool:
    may_be_brought = tool.source == HOST or (tool.source == DEFERRED and tool.origin != BUILTIN)
    return may_be_brought and not named.lists(tool)


def _accepted(tools: Sequence[BoundTool], named: NamedAgent) -> list[BoundTool]:
    """For an agent that takes over: its own tools, and those of the caller's that it takes and has no namesake of."""
    own = [tool for tool in tools if not _is_callers_own(tool, named)]
    taken = {wire_name(tool.definition.name) for tool in own}
    return own + [
        tool for tool in tools if named.settings.caller_tools and wire_name(tool.definition.name) not in taken
    ]


def _is_allowed(tool: BoundTool, agent: pb.Agent, asked: pb.Agent, named: NamedAgent, caller: Caller) -> bool:
    """By its start, and by its agent unless the start brought it."""
    if not agent.name:
        return INLINE._replace(definition=agent, allowed_sets=[agent.allowed_tools]).allows(tool)
    if not is_in(agent.allowed_tools, tool):
        return False
    if tool.is_callers_own:
        return True
    # An end user's list of tools holds only what it adds.
    return named.allows(tool) and (caller.user_key is not None or not leaves_out(asked, tool))


def _builtin(name: str) -> BoundTool:
    if name == ASK_USER.name:
        return BoundTool(definition=ASK_USER, source=DEFERRED, origin=BUILTIN)
    if name == run_code.DEFINITION.name:
        run_code.check_installed()
    return BoundTool(definition=builtins.DEFINITIONS[name], source=BUILTIN)


def apply_rules(tool: BoundTool, rules: Sequence[ToolRule]) -> None:
    """A rule can make a tool exclusive, repeatable or keyed, give it a tier if it declares none, and raise its own."""
    matching = as_meant_for(tool, rules)
    tool.definition.repeatable |= any(rule.repeatable for rule in matching)
    tool.definition.exclusive |= any(rule.exclusive for rule in matching)
    tool.has_rules_key |= any(rule.once_per for rule in matching)
    apply_tiers(tool, matching)
    definition = tool.definition
    if is_risky(definition, matching) and not (definition.HasField("abortable") or is_idempotent(definition)):
        definition.abortable = False  # Or else any chat message could leave a payment's outcome unknown.
