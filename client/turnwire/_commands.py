"""The commands that both a client and a run can send."""

import secrets

from turnwire import v1 as pb
from turnwire._connection import Connection
from turnwire._numbers import write_arguments
from turnwire.content import require_text, tool_output


def new_request_id() -> str:
    return secrets.token_hex(16)


async def send(connection: Connection, command: pb.Command) -> pb.Ack:
    """Every command goes by the unary Send, so none waits behind events that nobody reads."""
    command.request_id = command.request_id or new_request_id()
    return (await connection.call(pb.SendRequest(command=command), pb.SendResponse)).ack


def approve(approval_id: str, reason: str, arguments: object, approver: str) -> pb.Command:
    require_text("approval_id", approval_id)
    if arguments is None:
        return pb.Command(decide=pb.Decide(approval_id=approval_id, approve=True, reason=reason, approver=approver))
    edit = pb.ApproveEdited(
        approval_id=approval_id, arguments_json=write_arguments(arguments), reason=reason, approver=approver
    )
    return pb.Command(approve_edited=edit)


def deny(approval_id: str, reason: str, approver: str) -> pb.Command:
    require_text("approval_id", approval_id)
    return pb.Command(decide=pb.Decide(approval_id=approval_id, reason=reason, approver=approver))


def resolve_call(session_id: str, call_id: str, result: object) -> pb.Command:
    require_text("session_id", session_id)
    require_text("call_id", call_id)
    output = tool_output(result)
    resolve = pb.ResolveCall(
        session_id=session_id,
        call_id=call_id,
        content=output.content,
        details_json=output.details_json,
        is_error=output.is_error,
    )
    return pb.Command(resolve_call=resolve)
