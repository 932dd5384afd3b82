"""Finds the call that a server's question belongs to, and puts the question to that call's user.

In the newest protocol a server sends the call back with its questions, so the run can wait with no worker. In older
ones it holds the call open, and asks over the connection.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mcp import types

from turnwire import v1 as pb
from turnwire_server.tools.mcp import elicitation, transports
from turnwire_server.tools.mcp.settings import McpServerSettings
from turnwire_server.tools.source import Asks, Delivery
from turnwire_server.util.fairness import Customer

LINGERING_SECONDS = 600
"""For how long a call that has ended may still be the one that asks."""
FORM_DECLINED = (
    "[The server's form was declined, since the call was approved without its values. "
    "Give them as arguments, or have the operator set forms_after_approval.]"
)


class SentBack(Exception):
    """Ends a call whose server has asked before doing anything."""

    def __init__(self, asks: Asks) -> None:
        self.asks = asks


class Questions:
    """The questions of one connection."""

    def __init__(self, server: str, settings: McpServerSettings, mask: Callable[[Any], Any]) -> None:
        self.knows_user = settings.knows_user
        self._forms_after_approval = settings.forms_after_approval
        self._server = server
        self._mask = mask
        self._open: dict[transports.Exchange, tuple[Delivery, asyncio.Task[Any]]] = {}
        self._latest_customer: Customer | None = None
        self._latest_until = 0.0
        self._others_until = 0.0
        """Until when a question may be for another customer than the latest."""

    def follow(self, exchange: transports.Exchange, delivery: Delivery, task: asyncio.Task[Any]) -> None:
        def forget(_: object) -> None:
            del self._open[exchange]
            self._saw_call_of(delivery.attempt.customer)

        self._saw_call_of(delivery.attempt.customer)
        self._open[exchange] = (delivery, task)
        task.add_done_callback(forget)

    async def intercept(self, message: Any, call_next: Any) -> Any:
        """Middleware. What it lets through, the SDK answers by way of `elicit` while the call stays in flight."""
        result = await call_next(message)
        if message.method != "tools/call":
            return result
        if result.get("resultType") != "input_required":
            return {"resultType": "complete", **result}  # The protocol's default, which the SDK does not apply.
        exchange = transports.exchange.get()
        if not exchange.began and (asks := self._asks_in(result)):
            delivery, _ = self._open[exchange]
            if not any(self._would_bypass_approval(delivery, each) for each in asks.questions.values()):
                raise SentBack(asks)
        exchange.began = True
        return result

    async def elicit(self, context: object, params: types.ElicitRequestParams) -> types.ElicitResult | types.ErrorData:
        try:
            delivery, call = self._open[exchange := self._asker()]
            question = self.question(params)
        except ValueError as problem:
            return types.ErrorData(code=types.INVALID_REQUEST, message=f"The user was not asked: {problem}")
        exchange.began = True
        if self._would_bypass_approval(delivery, question):
            exchange.declined_form = True
            return types.ElicitResult(action="decline")
        assert delivery.ask is not None
        asking = asyncio.ensure_future(delivery.ask(question))
        try:
            await asyncio.wait([asking, call], return_when=asyncio.FIRST_COMPLETED)
            return elicitation.response(asking.result()) if asking.done() else types.ElicitResult(action="cancel")
        finally:
            asking.cancel()

    def question(self, params: types.ElicitRequestParams) -> pb.Question:
        masked = type(params).model_validate(self._mask(params.model_dump(by_alias=True, exclude_none=True)))
        return elicitation.question(self._server, masked, self.knows_user)

    def _would_bypass_approval(self, delivery: Delivery, question: pb.Question) -> bool:
        """What was approved is what runs, so nobody may add an amount or an account afterwards."""
        if self._forms_after_approval or not delivery.logged.approval or not elicitation.asks_for_values(question):
            return False
        asked = delivery.attempt.run.decided_approval(delivery.logged)
        grants_every_call = asked and (asked.tier, asked.cause) == (pb.TIER_CONFIRM_ONCE, pb.APPROVAL_CAUSE_TIER)
        return not grants_every_call

    def _asks_in(self, result: dict[str, Any]) -> Asks | None:
        with suppress(ValueError):
            required = types.InputRequiredResult.model_validate(result)
            requests = required.input_requests or {}
            asked = {key: each.params for key, each in requests.items() if isinstance(each, types.ElicitRequest)}
            if (
                asked
                and len(asked) == len(requests)
                and len(required.request_state or "") <= elicitation.MAX_STATE_LENGTH
            ):
                return Asks({key: self.question(each) for key, each in asked.items()}, required.request_state)
        return None

    def _saw_call_of(self, customer: Customer) -> None:
        if customer != self._latest_customer:
            self._latest_customer, self._others_until = customer, self._latest_until
        self._latest_until = time.monotonic() + LINGERING_SECONDS

    def _asker(self) -> transports.Exchange:
        """Only a call's own HTTP response shows that a question is its. A guess must not reach another user."""
        if (own := transports.exchange.get(None)) in self._open:
            return own
        if own is None and len(self._open) == 1 and time.monotonic() >= self._others_until:
            return next(iter(self._open))
        raise ValueError("nothing shows which call the question belongs to")
