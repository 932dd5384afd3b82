"""Gives a tenant one of everything that an operator wants to hear of. All of its content has the word "private"."""

from turnwire import Deferred, OutcomeUnknown, Tier, tool
from turnwire.testing import Call, Failure, Reply, Usage

CONFIG = '[retries]\ncapacity_waits = [0]\n[models."scripted:m"]\ninput_price = 10\noutput_price = 100\n'


@tool(tier=Tier.ALWAYS_CONFIRM)
async def refund(note: str) -> str:
    return "a private result"


@tool
async def wire(note: str) -> str:
    raise OutcomeUnknown("a private failure")


@tool
async def review(note: str) -> Deferred:
    return Deferred()


async def make_trouble(client, model):
    """A run that ends with an unknown outcome, a dead letter after one retry, and two runs that wait."""
    note = {"note": "a private note"}
    tools = [refund, wire, review]
    model.script = [
        Reply(calls=[Call("wire", note)], usage=Usage(1000, 10)),
        Reply("a private answer", usage=Usage(2000, 20)),
        Failure(503),
        Failure(400, "cannot read 'a private question'"),
    ]
    unknown = await client.ask("a private question", tools=tools)
    dead = await client.ask("a private question")
    await client.invoke("refund", note, tools=tools)
    await client.invoke("review", note, tools=tools, return_on_wait=True)
    return unknown, dead
