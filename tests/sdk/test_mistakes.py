"""A newcomer's slips, each of which gets an error that names the argument and says what it takes."""

import pytest

from turnwire import Client, Document, Image, Tier, TurnwireError, tool
from turnwire import v1 as pb


@tool(tier=Tier.ALWAYS_CONFIRM)
def refund(order_id: str, cents: int): ...


WRONG_TYPES = {
    "session_key must be a string, not int": lambda client: client.ask("Hi", session_key=31),
    "user_key must be a string, not int": lambda client: client.invoke("refund", user_key=31),
    r"metadata\['ticket'\] must be a string": lambda client: client.ask("Hi", metadata={"ticket": 31}),
    "instructions must be a string, not list": lambda client: client.ask("Hi", instructions=["Be brief."]),
    "tools takes a list": lambda client: client.ask("Hi", tools=refund),
    r"Document\.from_file": lambda client: client.ask(Document("invoice.pdf")),
    r"Image\.from_file": lambda client: client.ask(Image("cat.png")),
    "approval_id must be a string, not Approval": lambda client: client.approve(pb.Approval()),
    "approval_id must be a string, not Event": lambda client: client.deny(pb.Event()),
    "call_id must be a string, not PendingCall": lambda client: client.resolve_call("s", pb.PendingCall(), "Yes."),
    "an exception is not a result": lambda client: client.resolve_call("s", "c", ValueError("It was declined.")),
    r"attach\(run_id\)": lambda client: client.wait("run_1"),
}


@pytest.mark.parametrize("message", WRONG_TYPES)
async def test_a_wrong_type_is_named(async_turnwire, message):
    with pytest.raises(TypeError, match=message):
        await WRONG_TYPES[message](async_turnwire.client)


async def test_a_url_is_not_an_address():
    async with Client("http://127.0.0.1:1") as client:
        with pytest.raises(TurnwireError, match="write the address as HOST:PORT"):
            await client.ask("Hi")


def test_an_id_of_another_kind_and_a_partial_edit_are_explained(turnwire):
    client = turnwire.client
    [approval] = client.invoke("refund", {"order_id": "7", "cents": 900}, tools=[refund]).pending_approvals
    with pytest.raises(TurnwireError, match=r"there is no approval .* the form of call ids"):
        client.approve(approval.call_id)
    with pytest.raises(TurnwireError, match=r"there is no run .* the form of session ids"):
        client.get_run(approval.session_id)
    with pytest.raises(TurnwireError, match=r"order_id.* They replace all"):
        client.approve(approval.approval_id, arguments={"cents": 500})
