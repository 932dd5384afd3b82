"""Real processes and a bank over HTTP. Each story ends with one payment, and a model that knows of it."""

import asyncio
import signal
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from aiohttp import web

from tests.support.events import of, until
from tests.support.promises import check_session
from turnwire import Client
from turnwire.testing import Call

pytestmark = pytest.mark.slow


HERE = Path(__file__).parent


class Bank:
    """Pays at once, and answers only if it is not told to hang."""

    def __init__(self):
        self.payments, self.paid, self.hangs = [], asyncio.Event(), True

    async def pay(self, request):
        self.payments.append((request.match_info["key"], await request.text()))
        self.paid.set()
        if self.hangs:
            await asyncio.Event().wait()
        return web.Response(text="accepted")

    async def look_up(self, request):
        return web.Response(text="payment 77" * (request.match_info["key"] in dict(self.payments)))


@pytest.fixture
async def bank():
    bank, app = Bank(), web.Application()
    app.add_routes([web.post("/{key}", bank.pay), web.get("/{key}", bank.look_up)])
    await (runner := web.AppRunner(app, shutdown_timeout=0.01)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    bank.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield bank
    await runner.cleanup()


@asynccontextmanager
async def running(script, *arguments):
    process = await asyncio.create_subprocess_exec(sys.executable, HERE / script, *arguments, stdout=-1)
    try:
        assert await process.stdout.readline()
        yield process
    finally:
        process.kill()
        await process.wait()


def insists(patience):
    """A model that refunds again and again, until it is told that the payment was made."""
    return lambda request: (
        "Refunded." if b"payment 77" in request.raw else Call("refund", {"cents": 1250, "patience": patience})
    )


async def finish(client, run, bank, style):
    if style == "plain":
        await until(run, "run_suspended")
        [unknown] = [each async for each in client.list_calls(state="unknown")]
        await client.resolve_call(unknown.session_id, unknown.call_id, "payment 77")
    assert (await run.result()).text == "Refunded."
    events = await check_session(client, run.session_id)
    assert bank.payments == [(of(events, "tool_started")[0].call_id, "1250")]
    assert len(of(events, "approval_requested")) == (style == "plain")


@pytest.mark.parametrize("style", ["plain", "reconcile"])
async def test_the_bank_pays_and_hangs_and_then_the_host_is_killed_just_after_it_pays(spawn, model, bank, style):
    server = await spawn("[timeouts]\nhost_reconnect = 0.3")
    async with Client(server.address) as client:
        async with running("bank_host.py", server.address, bank.url, style):
            model.script = insists(patience=1)
            await finish(client, await client.run("Refund order 7", toolsets=["bank"]), bank, style)

            bank.payments.clear()
            bank.paid.clear()
            model.script = insists(patience=600)
            run = await client.run("Refund order 8", toolsets=["bank"])
            await bank.paid.wait()
        async with running("bank_host.py", server.address, bank.url, style):
            await finish(client, run, bank, style)


async def test_the_bank_answers_an_hour_later_across_a_redeploy_of_server_and_host(spawn, model, bank):
    server, bank.hangs, model.script = await spawn(), False, insists(patience=600)
    async with Client(server.address) as client:
        async with running("bank_host.py", server.address, bank.url, "defer"):
            run = await client.run("Refund order 7", toolsets=["bank"])
            await until(run, "run_waiting")
        await server.kill(signal.SIGTERM)
        flags = ["--config", server.config, "--db", server.db, "--listen", server.address]
        async with (
            running("clock_server.py", "3600", "serve", *flags),
            running("bank_host.py", server.address, bank.url, "defer"),
        ):
            await client.resolve_call(run.session_id, bank.payments[0][0], "payment 77")
            await finish(client, run, bank, "defer")
            assert (await run.result()).receipt.duration_ms > 3600_000
