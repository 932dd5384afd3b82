"""`turnwire demo --console`: fills a temporary store with two weeks of real runs, and serves the console on it."""

import asyncio
import logging
import random
import sys
import threading
import time
import webbrowser
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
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
USERS = tuple(f"customer-{number}" for number in (104, 231, 377, 412, 590, 863))


class _ClockThatCatchesUp(Clock):
    """It begins in the past, so that the store gets a history."""

    seconds_behind: float = DAYS * 86400

    def now(self) -> float:
        return time.time() - self.seconds_behind


class Customers:
    """Plays the shop's customers, and its manager."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._random = random.Random(3)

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

    async def get_refund(self, order: int = 0) -> None:
        asked = await self.ask("Order {} arrived broken. Please refund it.", order=order)
        await self._client.approve(asked.pending_approvals[0].approval_id, "The photo shows it.", approver="manager")
        await self._client.wait(asked)

    async def spend_a_day(self) -> None:
        questions = [self.ask("Where is order {}?") for _ in range(self._random.randrange(2, 8))]
        await asyncio.gather(*questions, self.ask("What became of order {}?", "research"))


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
            customers = Customers(client)
            for days_ago in reversed(range(DAYS)):
                clock.seconds_behind = days_ago * 86400 + 1800
                await customers.spend_a_day()
            clock.seconds_behind = 600
            await _leave_work_for_a_person(customers, agents)
            clock.seconds_behind = 0
            agents.seconds_per_chunk = demo_shop.SECONDS_PER_CHUNK
            yield f"http://{server.http_address}/", customers


async def _leave_work_for_a_person(customers: Customers, agents: demo_shop.Agents) -> None:
    agents.ledger_is_down = True
    agents.seconds_per_chunk = demo_shop.SECONDS_PER_CHUNK / 4
    await asyncio.gather(
        customers.get_refund(demo_shop.TWICE_CLAIMED_ORDER),
        customers.get_refund(demo_shop.UNREACHABLE_ORDER),
        customers.ask("Order {} never came, so refund it.", max_steps=1),
        customers.ask("The lid in order {} is cracked. Can I have a refund?"),
        customers.ask("Order {} arrived broken. Please refund it."),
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
            with suppress(TurnwireError):  # Someone may have spent the day's quota.
                await customers.ask("Where is order {}?")
