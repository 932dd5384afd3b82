"""Describes a call to those outside its run: to its host and hooks, and to whoever may supply its result."""

from hashlib import sha256

from turnwire import v1 as pb
from turnwire_server.session.record_pb2 import BoundTool, ResolvableCall
from turnwire_server.session.state import Call, Run


def call_message(run: Run, started: pb.ToolStarted, tool: BoundTool) -> pb.Call:
    """A call with all that its run knows."""
    agent = run.plan.agent
    return pb.Call(
        call_id=started.call_id,
        toolset=tool.origin if tool.source == "host" else "",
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
    )


def describe(run: Run, call: Call, state: pb.CallState.ValueType, now: float) -> ResolvableCall:
    """One of the run's dispatched calls, as one that waits or has an unknown outcome."""
    started = call.started
    tool = run.tool(call.tool_name)
    assert started is not None and tool is not None
    for_caller = tool.source == "deferred" and (tool.brought_by_request or tool.origin == "builtin")
    info = pb.PendingCall(
        session_id=run.info.session_id,
        run_id=run.id,
        call_id=call.id,
        tool_name=started.tool_name,
        arguments_json=started.arguments_json,
        intent=started.intent,
        label=started.label,
        state=state,
        user_key=run.plan.user_key,
        metadata=run.info.metadata,
        brought_by_request=tool.brought_by_request,
        caller_may_resolve=for_caller and state == pb.CALL_STATE_WAITING,
    )
    info.create_time.FromMilliseconds(int(now * 1000))
    message = call_message(run, started, tool)
    return ResolvableCall(
        info=info, token=call.token, tool=tool, hooks=run.plan.hooks, call=message, own_call_id=call.id
    )


def digest(output: pb.ToolOutput) -> bytes:
    return sha256(output.SerializeToString(deterministic=True)).digest()
