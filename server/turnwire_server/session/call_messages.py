"""Describes a call to those outside its run: to its host and hooks, and to whoever may answer what it waits for."""

from copy import copy
from hashlib import sha256
from typing import Any

from turnwire import v1 as pb
from turnwire_server.session.bound_tools import BUILTIN, DEFERRED, HOST
from turnwire_server.session.calls import Call
from turnwire_server.session.record_pb2 import Record, ResolvableCall
from turnwire_server.session.state import LateResult, Run


def call_message(run: Run, started: pb.ToolStarted) -> pb.Call:
    """A call with what its run knows, but for what `ToolHooks.in_context` adds, which is not stored."""
    agent = run.plan.agent
    tool = run.tools[started.tool_name]
    return pb.Call(
        call_id=started.call_id,
        toolset=tool.origin if tool.source == HOST else "",
        tool_name=started.tool_name,
        arguments_json=started.arguments_json,
        session_id=run.info.session_id,
        run_id=run.id,
        source=run.info.source,
        metadata=run.info.metadata,
        signals=run.plan.signals,
        user_key=run.plan.user_key,
        risk_ceiling=agent.risk_ceiling if agent.HasField("risk_ceiling") else None,
        unattended=run.plan.unattended,
        parent_run_id=run.info.parent_run_id,
        agent=agent.name,
        agent_version=run.plan.agent_version,
    )


def shared_fields(run: Run, call: Call) -> dict[str, Any]:
    """What the request of every kind of wait says of its call."""
    return {
        "session_id": run.info.session_id,
        "run_id": run.id,
        "call_id": call.id,
        "tool_name": call.tool_name,
        "arguments_json": call.started.arguments_json or call.request.arguments_json,
        "intent": call.started.intent,
        "label": call.started.label,
        "user_key": run.plan.user_key,
        "metadata": run.info.metadata,
    }


def pending_call(run: Run, call: Call, state: pb.CallState.ValueType, now: float) -> pb.PendingCall:
    tool = run.tools[call.tool_name]
    for_caller = tool.source == DEFERRED and (tool.brought_by_request or tool.origin == BUILTIN)
    info = pb.PendingCall(**shared_fields(run, call), state=state, brought_by_request=tool.brought_by_request)
    info.caller_may_resolve = for_caller and state == pb.CALL_STATE_WAITING
    info.create_time.FromMilliseconds(int(now * 1000))
    return info


def describe(run: Run, call: Call, info: pb.PendingCall) -> ResolvableCall:
    """One of the run's dispatched calls, with all that is needed to take its result in later."""
    message = call_message(run, call.started)
    message.call_id = call.effect_id
    return ResolvableCall(
        info=info,
        token=call.token,
        tool=run.tools[call.tool_name],
        hooks=run.plan.hooks,
        redact=run.plan.redact,
        call=message,
        own_call_id=call.id,
        executor=call.executor,
    )


def describe_now(run: Run, call: Call, state: pb.CallState.ValueType, now: float) -> ResolvableCall:
    """As `describe`, for a call that begins to wait or becomes unknown now."""
    return describe(run, call, pending_call(run, call, state, now))


def was_sent_to(call: ResolvableCall, host_tenant: str, principal: str) -> bool:
    """Whether the call went to this principal's host, in another tenant than the call's."""
    return call.tool.host_tenant == host_tenant and call.executor.startswith(f"{principal}/")


def logged_in(record: Record, info: pb.PendingCall) -> ResolvableCall | None:
    """The sub-agent's call that a record shows on its parent, if it is such a record."""
    if not record.HasField("sub_agent_call"):
        return None
    call = copy(record.sub_agent_call)
    call.info.CopyFrom(info)
    call.own_call_id = record.call_id or call.own_call_id
    return call


def result_record(call_id: str, output: pb.ToolOutput, resolved_by: str) -> Record:
    """The record of a result that comes from outside its call's attempt. A host's own names nobody."""
    returned = pb.ToolReturned(call_id=call_id, resolved_by=resolved_by, status=status_of(output))
    return Record(event=pb.Event(tool_returned=returned), returned=pb.CallResult(output=output))


def status_of(output: pb.ToolOutput) -> pb.ToolStatus.ValueType:
    return pb.TOOL_STATUS_ERROR if output.is_error else pb.TOOL_STATUS_OK


def settled_by(returned: pb.ToolReturned) -> str:
    return returned.resolved_by or "host"


def settlement(late: LateResult) -> pb.Settlement:
    info, output = late.call.info, late.answer.returned.output
    outcome = pb.Settlement(status=status_of(output), in_doubt=output.in_doubt)
    outcome.settled_by = settled_by(late.answer.event.tool_returned)
    outcome.call_id = info.call_id
    outcome.tool_name = info.tool_name
    return outcome


def digest(output: pb.ToolOutput) -> bytes:
    return sha256(output.SerializeToString(deterministic=True)).digest()
