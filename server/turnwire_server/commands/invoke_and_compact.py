"""Admits the runs that are not an agent's turn: the invocation of one tool, and a compaction."""

from functools import partial

from turnwire import v1 as pb
from turnwire_server.commands.admission import Admission, Prepared
from turnwire_server.models.interface import MAX_REPLY_BYTES
from turnwire_server.planning.planner import Planner
from turnwire_server.policy import agents, validation
from turnwire_server.policy.caller import Caller
from turnwire_server.session import result_reader
from turnwire_server.session.bound_tools import needs_model
from turnwire_server.session.changes.runs import NewRun
from turnwire_server.session.questions import stand_in_for
from turnwire_server.session.record_pb2 import Plan
from turnwire_server.util.errors import invalid, not_found, over_limit
from turnwire_server.util.ids import new_id


async def invoke(admission: Admission, planner: Planner, caller: Caller, request: pb.InvokeRequest) -> pb.Ack:
    """Admits a run that calls one tool, with no model."""
    screen = admission.screen()

    async def prepare() -> Prepared:
        if len(request.arguments_json.encode()) > MAX_REPLY_BYTES:
            raise over_limit(f"arguments_json is over the limit of {MAX_REPLY_BYTES >> 20} MiB", "arguments_json")
        name = validation.label(request.tool_name, "tool_name", 512)
        fresh = validation.new_session(name, request.user_key, request.metadata)
        journal, session = await admission.open_session(caller, request.session_id, fresh)
        screen.use(await admission.redact_in(caller.tenant, journal.state, request.agent.name))
        await screen.check_arguments(request.arguments_json, "arguments_json")
        metadata = await screen.entries(request.metadata, "metadata")
        fresh.metadata.clear()
        fresh.metadata.update(metadata)
        plan = await planner.for_tools(caller, request.agent, session.user_key)
        plan.redact[:] = screen.redaction.entries
        await screen.agent(plan.agent)
        names = {tool.definition.name: tool for tool in plan.tools}
        if (tool := names.get(name) or stand_in_for(names, name)) is None:
            hint = "; ".join([f"the agent's tools are: {', '.join(names)[:2000] or 'none'}", *plan.warnings])
            raise not_found("tool", name, "tool_name", hint)
        if needs_model(tool):
            raise invalid("tool_name", f"{name} needs a model; start a run instead")
        plan.call.CopyFrom(pb.ToolCall(call_id=new_id("call"), tool_name=name, arguments_json=request.arguments_json))
        new = NewRun(pb.RUN_KIND_INVOKE, plan, caller.principal, metadata, name=name)
        return journal, partial(admission.admit_run, caller.tenant, session, new)

    return await admission.admit_once(caller, request.request_id, request, prepare, screen=screen)


async def compact(admission: Admission, planner: Planner, caller: Caller, request: pb.CompactSessionRequest) -> pb.Ack:
    """Admits a run that compacts a session, with the agent given or else that of its last run."""
    screen = admission.screen()

    async def prepare() -> Prepared:
        if not request.session_id:
            raise invalid("session_id", "name the session")
        journal, session = await admission.open_session(caller, request.session_id, pb.Session())
        last = journal.state.last_run
        if request.HasField("agent") or last is None:
            validation.agent(request.agent)
            named = await planner.agents_of(caller.tenant).find(request.agent.name)
            plan = Plan(agent=agents.resolve(request.agent, named, planner.policies, caller.tenant))
            screen.use(await admission.redact_in(caller.tenant, journal.state, request.agent.name))
            await screen.agent(plan.agent)
        else:
            plan = Plan(agent=last.plan.agent)
        plan.user_key = session.user_key
        plan.result_reader = (last and last.plan.result_reader) or result_reader.NAMES[0]
        await planner.check_models(caller.tenant, plan.agent)
        new = NewRun(pb.RUN_KIND_COMPACT, plan, caller.principal)
        return journal, partial(admission.admit_run, caller.tenant, session, new)

    return await admission.admit_once(caller, request.request_id, request, prepare, screen=screen)
