"""What the tests of gates and of the RPC layer share."""

import json
from contextlib import contextmanager

import grpc
import pytest

from turnwire import TurnwireError, text_of, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Reply

SCOPES = ("run", "read", "host", "approve", "edit", "admin")


class Till:
    """A tool that records what it was asked to pay."""

    def __init__(self, name="pay", **options):
        self.paid = []

        async def pay(cents: int = 0) -> str:
            self.paid.append(cents)
            return "paid"

        self.tool = tool(pay, name=name, **options)


def pays(*amounts):
    """A script that answers each input with one step of these calls, and then with its last result."""

    def script(request):
        if request.messages[-1].role == "tool":
            return request.last_text
        return Reply(calls=[Call("pay", {"cents": cents}) for cents in amounts])

    return script


def outcome(result):
    """Of an invocation: "asks", the name of the gate that blocked it, or its status."""
    return "asks" if result.pending_approvals else gate_of(result.tool_result)


def gate_of(tool_result):
    if tool_result.status == pb.TOOL_STATUS_BLOCKED:
        return json.loads(text_of(tool_result.content))["gate"]
    return pb.ToolStatus.Name(tool_result.status).removeprefix("TOOL_STATUS_").lower()


def principal(name, tenant="default", scopes=SCOPES):
    """Its token is its name."""
    return f'[principals.{name}]\ntenant = "{tenant}"\ntoken = "{name}"\nscopes = {json.dumps(list(scopes))}\n'


def blocks(text):
    return [pb.Block(text=text)]


@contextmanager
def refused(code, words="", field=None):
    """Expects this status, from the SDK or from a raw stub."""
    with pytest.raises((TurnwireError, grpc.RpcError)) as raised:
        yield
    error = raised.value if isinstance(raised.value, TurnwireError) else TurnwireError.from_rpc(raised.value)
    assert (error.code.name, words in error.message) == (code, True), error.message
    assert field in (None, error.field), error.message
