"""The shop behind `turnwire demo --console`: its config, its tools, and the scripted model that plays its agents."""

import asyncio
import random
import re
from collections.abc import Iterator

from turnwire import Deferred, OutcomeUnknown, Tier, ToolError, tool
from turnwire.testing import Call, Failure, Reply, Request, Usage

SECONDS_PER_CHUNK = 0.04
UNREACHABLE_ORDER = 4031
"""The bank never answers about this one."""
TWICE_CLAIMED_ORDER = 4107
"""It is refunded, and then asked about again."""
CONFIG = """
[models."scripted:large"]
input_price = 3
output_price = 15
[models."scripted:small"]
input_price = 0.8
output_price = 4
[models."ledger:small"]
input_price = 0.8
output_price = 4

[agents.support]
model = "scripted:large"
instructions = "You help the customers of a tea shop. Look an order up before you refund it."
toolsets = ["shop"]
[agents.research]
model = "scripted:small"
instructions = "You answer questions about the shop's orders."
toolsets = ["shop"]
builtin_tools = ["delegate"]
[agents.billing]
model = "ledger:small"
instructions = "You check invoices."

[tenants.default]
max_daily_usd = 5
"""


def dry_run(order_id: int, cents: int) -> str:
    return f"${cents / 100:.2f} would go back to the card that paid for order {order_id}."


def _price(order_id: int) -> int:
    return 1250 + order_id * 7 % 60 * 100


@tool(tier=Tier.READ_ONLY)
async def look_up_order(order_id: int) -> str:
    """Get an order's item and price."""
    await asyncio.sleep(0.03)
    item = ("A blue teapot", "A tin of oolong", "Six cups", "An iron kettle")[order_id % 4]
    return f"{item}, {_price(order_id)} cents, delivered on Tuesday."


@tool(tier=Tier.ALWAYS_CONFIRM, once_per=["order_id"], preview=dry_run, label="Refund an order")
async def refund(order_id: int, cents: int) -> str:
    """Refund an order."""
    if not 0 < cents <= _price(order_id):
        raise ToolError(f"order {order_id} cost {_price(order_id)} cents")
    await asyncio.sleep(0.2)
    if order_id == UNREACHABLE_ORDER:
        raise OutcomeUnknown("the bank did not answer in time")
    return f"Refunded {cents} cents on order {order_id}."


@tool(label="Book a courier")
async def book_pickup(order_id: int) -> Deferred:
    """Ask the courier to fetch a return. They answer later."""
    return Deferred(timeout=6 * 3600)


TOOLS = (look_up_order, refund, book_pickup)


class Agents:
    """The scripted model. Each reply follows from the user's latest message, and from the tools' answers since."""

    def __init__(self) -> None:
        self.seconds_per_chunk = 0.0
        self.ledger_is_down = False
        self._random = random.Random(7)

    def __call__(self, request: Request) -> Reply | Failure:
        if self.ledger_is_down and "invoices" in request.system:
            return Failure(429, "You exceeded your current quota.", code="insufficient_quota")
        latest = max(at for at, message in enumerate(request.messages) if message.role == "user" and message.text)
        replies_since = sum(message.role == "assistant" for message in request.messages[latest:])
        *_, (thinking, text, call) = list(_story(request.messages[latest].text, request))[: replies_since + 1]
        usage = Usage(self._random.randrange(9000, 30_000), self._random.randrange(80, 600))
        return Reply(text, [call] if call else [], thinking, usage=usage, delay=self.seconds_per_chunk)


def _story(prompt: str, request: Request) -> Iterator[tuple[str, str, Call | None]]:
    """Each reply in turn: its reasoning, its text and its call."""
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
    if "refund" in prompt.lower():
        arguments = order | {"cents": _price(order["order_id"]), "_i": "The customer reports damage"}
        yield "It was delivered, and the price is known.", "I am sorry. I will refund it.", Call("refund", arguments)
    elif "return" in prompt.lower():
        yield "", "I will book a courier.", Call("book_pickup", order | {"_i": "The customer wants to send it back"})
    result = request.last_text.partition("\n")[0]
    yield "", f"{result} Is there anything else that I can do?", None
