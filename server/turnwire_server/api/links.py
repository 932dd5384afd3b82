"""Gives the address in a question only to callers who act for its user. Whoever opens it acts as that user."""

from collections.abc import Iterator

from google.protobuf.message import Message

from turnwire import v1 as pb
from turnwire_server.policy.caller import Caller
from turnwire_server.tools.mcp.accounts import Accounts


def address_questions(response: Message, caller: Caller, accounts: Accounts | None) -> None:
    """Changes the response in place. An export never has an address."""
    is_trusted = "run" in caller.scopes and not isinstance(response, pb.ExportUserResponse)
    for call in _calls_in(response):
        if call.question.kind == pb.QUESTION_KIND_SIGN_IN and is_trusted and accounts:
            call.question.url = accounts.link(caller.tenant, call)
        elif call.question.url and not is_trusted:
            call.question.ClearField("url")


def _calls_in(response: Message) -> Iterator[pb.PendingCall]:
    match response:
        case pb.RunResponse() | pb.WatchResponse():
            yield from (event.call_waiting for event in response.events if event.HasField("call_waiting"))
        case pb.AskResponse() | pb.InvokeResponse():
            yield from response.pending_calls
        case pb.ListCallsResponse():
            yield from response.calls
        case pb.ExportUserResponse():
            yield response.event.call_waiting
