"""The shop behind `turnwire demo --console`: its config, its tools, and the scripted model that plays its agents."""

import asyncio
import json
import random
import re
from collections.abc import Iterator

from turnwire import Deferred, OutcomeUnknown, Tier, ToolError, tool
from turnwire.testing import Call, Failure, Reply, Request, Usage

SECONDS_PER_CHUNK = 0.04
POSTAGE_CENTS = 450
UNREACHABLE_ORDER = 4031
"""The bank never answers about this one."""
TWICE_CLAIMED_ORDER = 4107
"""It is refunded, and then asked about again."""
# It has no daily quota, since a demo that is left up would spend any.
CONFIG = """
[models."scripted:large"]
input_price = 3
output_price = 15
[models."scripted:small"]
input_price = 0.8
output_price = 4
[models."scripted:tiny"]
input_price = 0.002
output_price = 0.01
[models."ledger:small"]
input_price = 0.8
output_price = 4

[agents.tracking]
description = "Says where a parcel is."
model = "scripted:tiny"
toolsets = ["shop"]
allowed_tools = ["look_up_order"]
[agents.research]
description = "Has a sub-agent look into an order."
model = "scripted:small"
toolsets = ["shop"]
builtin_tools = ["delegate"]
[agents.billing]
description = "Checks invoices."
model = "ledger:small"
instructions = "You check invoices."

[[tool_rules]]
name = "refund-what-was-paid"
match = "refund"
require = "results('look_up_order').exists(r, r.args.order_id == args.order_id && args.cents <= r.json.paid_cents)"
otherwise = "ask"
reason = "Refund only an order that you have looked up, and no more than was paid."

[retention]
sessions_days = 30
audit_days = 30
activity_days = 1
"""
_WITH_POSTAGE = "Always refund the postage too."
_ROLE = "You help the customers of a tea shop.\nLook an order up before you refund it.\n"
SUPPORT_VERSIONS = (
    f"{_ROLE}Keep your answers short.",
    f"{_ROLE}Keep your answers warm, and ask whether there is anything else.",
    f"{_ROLE}{_WITH_POSTAGE}\nKeep your answers warm, and ask whether there is anything else.",
)
"""The instructions of the stored agent: the first week's, the second week's and a draft's."""


def dry_run(order_id: int, cents: int) -> str:
    return f"${cents / 100:.2f} would go back to the card that paid for order {order_id}."


def _price(order_id: int) -> int:
    return 1250 + order_id * 7 % 60 * 100


@tool(tier=Tier.READ_ONLY)
async def look_up_order(order_id: int) -> dict[str, str | int]:
    """Get an order's item and price."""
    await asyncio.sleep(0.03)
    item = ("A blue teapot", "A tin of oolong", "Six cups", "An iron kettle")[order_id % 4]
    return {"item": item, "paid_cents": _price(order_id), "delivered": "Tuesday"}


@tool(tier=Tier.ALWAYS_CONFIRM, once_per=["order_id"], preview=dry_run, label="Refund an order")
async def refund(order_id: int, cents: int) -> str:
    """Refund an order."""
    if not 0 < cents <= _price(order_id) + POSTAGE_CENTS:
        raise ToolError(f"order {order_id} cost {_price(order_id)} cents, and its postage {POSTAGE_CENTS}")
    await asyncio.sleep(0.05)
    if order_id == UNREACHABLE_ORDER:
        raise OutcomeUnknown("the bank did not answer in time")
    return f"Refunded {cents} cents on order {order_id}."


@tool(label="Book a courier")
async def book_pickup(order_id: int) -> Deferred:
    """Ask the courier to fetch a return. They answer later."""
    return Deferred(timeout=6 * 3600)


TOOLS = (look_up_order, refund, book_pickup)


class Agents:
    """The scripted model. Each reply follows from the user's latest message, and from the calls made since."""

    def __init__(self) -> None:
        self.seconds_per_chunk = 0.0
        self.ledger_is_down = False
        self._random = random.Random(7)

    def __call__(self, request: Request) -> Reply | Failure:
        if self.ledger_is_down and "invoices" in request.system:
            return Failure(429, "You exceeded your current quota.", code="insufficient_quota")
        place, prompt = _latest_prompt(request)
        made = {call.name for message in request.messages[place:] for call in message.calls}
        thinking, text, call = next(
            each for each in _story(prompt, request) if each[2] is None or each[2].name not in made
        )
        usage = Usage(self._random.randrange(3000, 9000), self._random.randrange(80, 400))
        return Reply(text, [call] if call else [], thinking, usage=usage, delay=self.seconds_per_chunk)


def _latest_prompt(request: Request) -> tuple[int, str]:
    """The server's notes, such as that of an approver's edit, come as the user's too. They name a call by its id."""
    for place, message in reversed(list(enumerate(request.messages))):
        said = [line for line in message.text.splitlines() if "call_" not in line]
        is_note = "call_" in message.text and place > 0 and request.messages[place - 1].role == "tool"
        if message.role == "user" and said and not is_note:
            return place, " ".join(said)
    return 0, ""


def _story(prompt: str, request: Request) -> Iterator[tuple[str, str, Call | None]]:
    """Each reply in turn: its reasoning, its text and its call."""
    if "hand_off" in request.tools:
        yield "", "My colleague will help you.", Call("hand_off", {"agent": "support", "note": "About an order."})
    found = re.search(r"\b[0-9]{1,9}\b", prompt)
    if not found or not request.tools:
        offer = 'Try "Where is order 12?", "Refund order 12" or "Return order 12".'
        yield "", f"I am a scripted model, so I know few things. {offer}" if request.tools else "It adds up.", None
        return
    order = {"order_id": int(found[0])}
    if "delegate" in request.tools:
        yield "", "I will have that looked into.", Call("delegate", {"task": f"Find out about order {found[0]}."})
    else:
        yield "", "Let me find that order.", Call("look_up_order", order | {"_i": "See what was ordered"})
    if "refund" in prompt.lower() and "refund" in request.tools:
        cents = _price(order["order_id"]) + POSTAGE_CENTS * ("postage" in prompt or _WITH_POSTAGE in request.system)
        arguments = order | {"cents": cents, "_i": "The customer reports damage"}
        yield "It was delivered, and the price is known.", "I am sorry. I will refund it.", Call("refund", arguments)
    elif "return" in prompt.lower() and "book_pickup" in request.tools:
        yield "", "I will book a courier.", Call("book_pickup", order | {"_i": "The customer wants to send it back"})
    closing = " Is there anything else that I can do?" * ("anything else" in request.system)
    yield "", _retold(next(each.text for each in reversed(request.messages) if each.role == "tool")) + closing, None


def _retold(result: str) -> str:
    first_line = result.partition("\n")[0]
    try:
        return "{item}, for {paid_cents} cents, was delivered on {delivered}.".format_map(json.loads(first_line))
    except (ValueError, TypeError, KeyError):
        return first_line
