"""examples/assistant as its README runs it, with the server killed at each stage."""

import asyncio
import sys
from pathlib import Path

import pytest

from tests.support.servers import write_config
from turnwire.testing import Call, Gate, Reply

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples/assistant"
CLOCK_SERVER = (sys.executable, str(Path(__file__).parents[1] / "calls/clock_server.py"))
DAY = 86400


class Platform:
    def __init__(self, cli, model):
        self.cli, self.server, self.ahead = cli, None, 0
        config = (EXAMPLE / "turnwire.toml").read_text().split("\n", 2)[2]
        write_config(cli.folder, model, f'db = "turnwire.db"\n{config}\n[retries]\nfirst_execution_wait = 0\n')
        cli.env |= {"JWT_SECRET": "a secret that is long enough for HS256", "PLATFORM_TOKEN": "another-secret"}
        cli.env |= {"TURNWIRE_SERVER": "127.0.0.1:0", "TURNWIRE_HTTP": "127.0.0.1:0"}

    async def restart(self, later=10):
        """Each start is later by the clock than the one before, so no lease has to run out."""
        if self.server:
            self.server.kill()
            await self.server.wait()
        self.ahead += later
        env = self.cli.env
        flags = ("--listen", env["TURNWIRE_SERVER"], "--http", env["TURNWIRE_HTTP"], "--log-level", "error")
        self.server = await self.cli.start(str(self.ahead), "serve", *flags, program=CLOCK_SERVER)
        for name in ("TURNWIRE_SERVER", "TURNWIRE_HTTP"):
            env[name] = (await self.server.stdout.readline()).decode().split()[-1]

    async def __call__(self, script, *arguments):
        done = await self.cli(*arguments, program=(sys.executable, str(EXAMPLE / script)))
        return done.out.strip() or done.err.strip()


async def test_two_companies_keep_their_agents_and_a_customer_is_refunded_followed_up_and_heard(cli, model):
    gates = {name: Gate() for name in ("triage", "billing", "refunded", "follow-up")}

    def script(request):
        if "You are triage" in request.system:
            call = Call("hand_off", {"agent": "billing", "note": "Order 7."})
            return Reply(calls=[call], hold=gates["triage"]) if "refund" in request.last_text else request.system
        if "Handed off" in request.last_text:
            return Reply(calls=[Call("refund", {"order_id": 7})], hold=gates["billing"])
        if "Refunded" in request.last_text:
            later = Call("schedule_turn", {"when": "3 days", "note": "Ask whether it arrived."})
            return Reply(calls=[later], hold=gates["refunded"])
        if "whether it arrived" in request.last_text:
            return Reply("Did the refund arrive?", hold=gates["follow-up"])
        return "It is refunded." if "Scheduled for" in request.last_text else "Billing here."

    async def kill_at(stage):
        await gates[stage].reached()
        platform.server.kill()
        gates[stage].open()
        await platform.restart()

    model.script, platform = script, Platform(cli, model)
    await platform.restart()
    host = await cli.start("host", "tools:orders", "--token", "another-secret", cwd=EXAMPLE)
    await cli.read_until(host.stdout, "orders")

    for company in ("acme", "globex"):
        assert await platform("company.py", company, "sign-up") == "Signed up."
        assert (
            await platform("company.py", company, "edit", f"You are triage at {company}.") == "Version 2 is published."
        )
    await platform.restart()
    assert await platform("company.py", "acme", "roll-back") == "Version 1 is published."
    await platform.restart()
    assert (await platform("customer.py", "acme", "ann", "say", "Hi.")).endswith("You are triage.")
    assert (await platform("customer.py", "globex", "bob", "say", "Hi.")).endswith("You are triage at globex.")

    saying = ("acme", "ann", "say", "Please refund order 7.")
    await cli.start(*saying, program=(sys.executable, str(EXAMPLE / "customer.py")), stderr=asyncio.subprocess.DEVNULL)
    for stage in ("triage", "billing", "refunded"):
        await kill_at(stage)
    assert (await platform("customer.py", "acme", "ann", "reload")).endswith("order 7.\nassistant: It is refunded.")

    await platform.restart(later=2 * DAY)
    assert await platform("customer.py", "acme", "ann", "say", "Thanks.") == "Billing here."
    await platform.restart(later=DAY)
    await kill_at("follow-up")
    chat = await platform("customer.py", "acme", "ann", "reload")
    assert chat.endswith("user: Thanks.\nassistant: Billing here.\nassistant: Did the refund arrive?")

    assert await platform("customer.py", "acme", "ann", "rate", "1") == "Thank you."
    await platform.restart()
    assert await platform("company.py", "acme", "ratings") == "billing@1: +1.0"
    assert await platform("company.py", "globex", "ratings") == "None yet."
    host.kill()
    assert (await host.stdout.read()).decode().splitlines() == ["acme: billing refunds 4250 cents to ann"]
