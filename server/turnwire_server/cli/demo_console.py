"""`turnwire demo --console`: fills a temporary store with two weeks of real runs, and serves the console on it."""

import asyncio
import logging
import random
import sys
import threading
import time
import webbrowser
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn

from turnwire import Client, Result, TurnwireError
from turnwire.testing import ScriptedModel
from turnwire_server.app import Server
from turnwire_server.cli import demo_shop, logs
from turnwire_server.cli.terminal import show
from turnwire_server.config import Config, load_config
from turnwire_server.util.clock import Clock

DAYS = 14
SECONDS_BETWEEN_CUSTOMERS = 20
PASSERS_BY_KEPT = 20
WHERE = "Where is order {}?"
BROKEN = "Order {} arrived broken. Please refund it."
USERS = tuple(f"customer-{number}" for number in (104, 231, 377, 412, 590, 863))


class _ClockThatCatchesUp(Clock):
    """It begins in the past, so that the store gets a history."""

    seconds_behind: float = DAYS * 86400

    def now(self) -> float:
        return time.time() - self.seconds_behind


class Customers:
    """Plays the shop's customers, and its manager."""

    def __init__(self, client: Client, model: ScriptedModel) -> None:
        self._client = client
        self._model = model
        self._random = random.Random(3)
        self._passers_by: deque[str] = deque()

    async def ask(self, text: str, agent: str = "support", order: int = 0, max_steps: int = 10) -> Result:
        order = order or self._random.randrange(1000, 4000)
        return await self._client.ask(
            text.format(order),
            agent=agent,
            user_key=self._random.choice(USERS),
            metadata={"channel": self._random.choice(("email", "web")), "order": str(order)},
            return_on_wait=True,
            max_steps=max_steps,
        )

    async def get_refund(self, order: int = 0, agent: str = "support") -> Result:
        asked = await self.ask(BROKEN, agent, order)
        for approval in asked.pending_approvals:
            await self._client.approve(approval.approval_id, "The photo shows it.", approver="manager")
        return await self._client.wait(asked)

    async def be_refused(self) -> None:
        asked = await self.ask("I did not like order {}, so refund it.")
        await self._client.deny(asked.pending_approvals[0].approval_id, "The tin is empty.", approver="manager")
        await self._client.wait(asked)
        await self._client.rate_run(asked.run_id, -1, "No refund.")

    async def spend_a_day(self, content_share: float) -> None:
        """`content_share` of the customers who rate their answer like it."""
        questions = [self.ask(WHERE) for _ in range(self._random.randrange(1, 5))]
        first, *_ = await asyncio.gather(
            *questions, self.get_refund(), self.ask("What became of order {}?", "research")
        )
        await self._client.rate_run(first.run_id, 1 if self._random.random() < content_share else -1)

    async def pass_by(self) -> None:
        """One more customer comes. So that the demo does not grow, an old one is forgotten."""
        self._passers_by.append((await self.ask(WHERE, "tracking")).session_id)
        self._model.requests.clear()
        if len(self._passers_by) > PASSERS_BY_KEPT:
            await self._client.delete_session(self._passers_by.popleft())
        if not [each async for each in self._client.list_approvals()]:
            await self.ask(BROKEN)


@asynccontextmanager
async def demo_server(http: str) -> AsyncIterator[tuple[str, Customers]]:
    """A server with something on every page of its console. It gives the console's address."""
    agents = demo_shop.Agents()
    clock = _ClockThatCatchesUp()
    with TemporaryDirectory(prefix="turnwire-demo-") as folder, ScriptedModel(agents, context_window=200_000) as model:
        path = Path(folder, "turnwire.toml")
        path.write_text(demo_shop.CONFIG + model.config() + model.config("ledger"), encoding="utf-8")
        server = Server(load_config(path), db=Path(folder, "turnwire.db"), listen="127.0.0.1:0", http=http, clock=clock)
        async with server, Client(server.address) as client, client.host("shop", demo_shop.TOOLS):
            customers = Customers(client, model)
            await _make_history(client, customers, clock)
            clock.seconds_behind = 600
            await _leave_work_for_a_person(customers, agents)
            clock.seconds_behind = 0
            follow_up = f"Check on order {demo_shop.TWICE_CLAIMED_ORDER} again."
            await client.start(follow_up, agent="support", user_key=USERS[0], start_after=timedelta(days=2))
            agents.seconds_per_chunk = demo_shop.SECONDS_PER_CHUNK
            yield f"http://{server.http_address}/", customers


async def _make_history(client: Client, customers: Customers, clock: _ClockThatCatchesUp) -> None:
    """Support gets its second version halfway through, and a draft at the end."""
    first, second, draft = demo_shop.SUPPORT_VERSIONS
    store = partial(
        client.put_agent,
        "support",
        description="Orders, refunds and returns.",
        model="scripted:large",
        toolsets=["shop"],
    )
    for instructions, days, content_share in ((first, range(DAYS // 2, DAYS), 0.5), (second, range(DAYS // 2), 0.9)):
        clock.seconds_behind = days[-1] * 86400 + 3600
        await store(instructions=instructions)
        for days_ago in reversed(days):
            clock.seconds_behind = days_ago * 86400 + 1800
            await customers.spend_a_day(content_share)
        await customers.be_refused()
    await store(instructions=draft, publish=False)
    greeter = "Greets a customer, and hands the conversation to support."
    await client.put_agent("reception", description=greeter, model="scripted:small", handoffs=["support"])


async def _leave_work_for_a_person(customers: Customers, agents: demo_shop.Agents) -> None:
    agents.ledger_is_down = True
    agents.seconds_per_chunk = demo_shop.SECONDS_PER_CHUNK / 4
    await asyncio.gather(
        customers.get_refund(demo_shop.TWICE_CLAIMED_ORDER, "reception"),
        customers.get_refund(demo_shop.UNREACHABLE_ORDER),
        customers.ask("Order {} never came, so refund it.", max_steps=1),
        customers.ask("The lid in order {} is cracked. Can I have a refund, with the postage?"),
        customers.ask(BROKEN),
        customers.ask("I want to return order {}."),
        *(customers.ask("Check the invoice of order {}.", "billing") for _ in range(2)),
    )
    agents.ledger_is_down = False
    await customers.ask("I still have no refund for order {}.", order=demo_shop.TWICE_CLAIMED_ORDER)


async def serve_console(http: str) -> NoReturn:
    """Serves until it is interrupted. A customer comes now and then, so that the pages move."""
    logs.for_people(Config())
    logging.getLogger("turnwire_server").setLevel(logging.ERROR)  # The dead letters are part of the show.
    show("Filling a temporary store with two weeks of a shop's runs. The model is scripted, so no key is needed.")
    async with demo_server(http) as (address, customers):
        show(f"The console is at {address}", "bold")
        show("Press Ctrl-C to stop. Nothing is kept.")
        if sys.stdout.isatty():
            # A browser in the terminal would not return.
            threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
        while True:
            await asyncio.sleep(SECONDS_BETWEEN_CUSTOMERS)
            with suppress(TurnwireError):  # Someone may be chatting in the session that is to be forgotten.
                await customers.pass_by()
