"""The pages of runs, sessions, spending and health, on the day of the person on call. A test walks through many."""

import re
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from playwright.async_api import expect

from tests.support.clock import ManualClock
from tests.support.gating import principal
from tests.support.web import ANY_PORT
from turnwire import Client, OutcomeUnknown, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Reply, Usage
from turnwire_server.api.http import console
from turnwire_server.api.http.console.pages import sessions

pytestmark = pytest.mark.browser
CONFIG = """
[models."scripted:m"]
input_price = 2
output_price = 10
[agents.help]
handoffs = ["billing"]
[agents.billing]
description = "Knows invoices."
"""
STYLED = {
    name
    for sheet in Path(console.__file__).with_name("static").glob("*.css")
    for name in re.findall(r"\.([a-z][\w-]*)", sheet.read_text(encoding="utf-8"))
}
INTENT = "Refund the kettle, " + "since it came broken and " * 12 + "the buyer asked."


@tool
async def wire(order: str) -> str:
    raise OutcomeUnknown("The bank hung up.")


@tool
async def look_up(order: str) -> str:
    return "It left as parcel PX-31."


class Operator:
    """A page, and the server that it shows."""

    def __init__(self, page, service, model):
        self.page, self.service, self.client, self.model = page, service, service.client, model
        self.rows = page.locator("tbody tr")

    async def open(self, address, *texts):
        await self.page.goto(f"http://{self.service.http_address}/console/{address}")
        await self.sees(*texts)

    async def follow(self, name, *texts):
        link = self.page.get_by_role("link", name=name).first
        address = await link.evaluate("link => link.href")
        await link.click()
        await expect(self.page).to_have_url(address)
        await self.sees(*texts)

    async def sees(self, *texts):
        """The page has these texts, and no class that the stylesheets lack."""
        for text in texts:
            await expect(self.page.locator("main")).to_contain_text(text)
        used = await self.page.locator("main [class]").evaluate_all("all => all.flatMap(each => [...each.classList])")
        assert set(used) <= STYLED


async def test_an_operator_looks_into_runs_and_sessions(serve, model, page, monkeypatch):
    operator = Operator(page, await serve(CONFIG, http=ANY_PORT), model)
    await sees_an_unknown_call_settled_elsewhere(operator)
    await reads_a_whole_intent_and_each_models_own_request(operator)
    monkeypatch.setattr(sessions, "EVENTS_SHOWN", 30)
    await finds_words_in_calls_and_in_long_messages(operator)
    await sees_hand_offs_and_ratings_and_keeps_a_filter(operator)
    await aborts_a_later_start(operator)
    await is_told_what_spending_leaves_out(operator)


async def sees_an_unknown_call_settled_elsewhere(operator):
    client = operator.client
    operator.model.script = [Call("delegate", {"task": "Pay."}), Call("wire", {"order": "SUB-5"}), "Lost.", "Lost."]
    parent = await client.ask("Go.", tools=[wire], builtin_tools=["delegate"])
    await operator.open(f"runs/{parent.run_id}")
    await operator.follow("sub-agent's run", "1 unknown")
    [lost] = [call async for call in client.list_calls(parent.session_id)]
    await client.resolve_call(lost.session_id, lost.call_id, "The <b>bank</b> has it.")
    await expect(operator.page.locator(".tool_call .pill")).to_have_text("succeeded")
    await expect(operator.page.get_by_text("The <b>bank</b> has it.")).to_be_visible()
    await operator.follow("The run that began it", "settled by local", "The <b>bank</b> has it.")
    await expect(operator.page.locator("main")).not_to_have_attribute("data-poll", "")


async def reads_a_whole_intent_and_each_models_own_request(operator):
    operator.model.script = [Failure(503), Call("look_up", {"order": "1", "_i": INTENT}), "Done."]
    result = await operator.client.ask("Go.", tools=[look_up], model="scripted:down", fallback_models=["scripted:m"])
    await operator.open(f"runs/{result.run_id}", INTENT)
    assert await operator.page.get_by_text(INTENT).evaluate("each => each.scrollWidth <= each.clientWidth")
    await expect(operator.page.locator(".message.user")).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    for name in ("scripted:down", "scripted:m"):
        await operator.follow(f"The request of step 1 to {name}", f"To {name}", "matches the digest")
        await operator.follow("Back to the run", "Receipt")


async def finds_words_in_calls_and_in_long_messages(operator):
    page = operator.page
    calls = [Call("look_up", {"order": f"Zürich-{number}"}) for number in range(5)]
    operator.model.script = [calls[0], Reply(calls=calls[1:]), "Found."]
    long_message = "Many words.\n" * 2000 + "A <needle>.\n" + "More words.\n" * 100
    await operator.client.ask(long_message, tools=[look_up], user_key="mia", title="Parcels")
    for query, match in (("<needle>", "<needle>"), ("zürich-0", "Zürich-0"), ("px-31", "PX-31")):
        await operator.open(f"sessions?q={query}&user=mia", "mia", "just now")
        await operator.follow("Parcels", "About")
        await expect(page.locator("mark#hit")).to_have_text(match)
        await expect(page.locator("mark#hit")).to_be_in_viewport()
        assert "running" not in await page.locator("#timeline .pill").all_inner_texts()
    await operator.open("sessions?q=sub-5", "call of wire")


async def sees_hand_offs_and_ratings_and_keeps_a_filter(operator):
    client = operator.client
    for user, score in (("noor", -1), ("noor", 1), ("omar", -0.5)):
        operator.model.script = [Call("hand_off", {"agent": "billing", "note": "About <i>VAT</i>."}), "Here."]
        result = await client.ask("My bill?", agent="help", user_key=user, metadata={"channel": "web"})
        await client.rate_run(result.run_id, score, "Too <slow>")
    run = await client.get_run(result.run_id)
    first, second = f"help@{run.agent_version}", f"billing@{run.hand_offs[0].to_version}"
    await operator.open(f"runs/{run.run_id}", first, f"help handed off to {second}", "About <i>VAT</i>.", "Too <slow>")

    await operator.open("runs?rated=down")
    await expect(operator.rows).to_contain_text(["rated -0.5", "rated -1"])
    await operator.follow("noor")
    await expect(operator.rows).to_have_count(1)
    await operator.follow("channel: web")
    assert operator.page.url.endswith("?rated=down&user=noor&metadata=channel%3Dweb")

    await operator.open("spending?days=7&by=agent+version")
    await expect(operator.rows.filter(has_text=second)).to_contain_text("-0.17 from 3 ratings")
    await operator.follow(first, "then billing")
    await expect(operator.rows).to_have_count(3)
    await expect(operator.page.get_by_label("From")).to_have_value(f"{datetime.now(UTC) - timedelta(6):%F}")


async def aborts_a_later_start(operator):
    kept, dropped = [await operator.client.start("Remind me.", start_after=days * 86400 + 600) for days in (2, 3)]
    await operator.open(f"runs/{kept.run_id}", "A later start was stored, due in 2 days")
    await operator.open("runs")
    await operator.follow("Later starts", "Due")
    await operator.rows.filter(has_text="in 3 days").get_by_role("button", name="Abort").click()
    await expect(operator.rows).to_have_count(1)
    assert (await operator.client.get_run(dropped.run_id)).receipt.stop_reason == pb.STOP_REASON_ABORTED


async def is_told_what_spending_leaves_out(operator):
    operator.model.script = [Reply("Hi.", usage=Usage(9000, 5, cache_read_tokens=7654)), Reply("Hi.", usage=None)]
    await operator.client.ask("Hi.", model="scripted:unpriced")
    await operator.client.ask("Hi.")
    await operator.open("spending", "7,654 read from a cache", "2 calls reported no usage", "1 call to models with no")
    await expect(operator.rows.filter(has_text="scripted:unpriced")).to_contain_text(re.compile("7,654.*Unknown", re.S))
    await expect(operator.rows.filter(has_text="scripted:m")).to_contain_text("at least $")
    await operator.open("runs")
    await expect(operator.rows.nth(1)).to_contain_text("Unknown")


async def test_an_operator_follows_up_failures(serve, model, page):
    clock = ManualClock(time.time() - 3 * 86400 - 60)
    config = principal("ann", "a") + principal("bob", "b")
    operator = Operator(page, await serve(config, token="ann", http=ANY_PORT, clock=clock), model)
    await page.set_extra_http_headers({"authorization": "Bearer ann"})
    dead = await finds_a_failure_by_when_it_ended(operator, clock)
    await follows_a_dead_letter_both_ways(operator, dead)
    await sees_on_any_replica_that_a_provider_fails(operator, await serve(config, token="ann", clock=clock), clock)


async def finds_a_failure_by_when_it_ended(operator, clock):
    client = operator.client
    operator.model.script = [Failure(404)] * 2
    old = await client.ask("Hi.", model="scripted:gone")
    late = await client.start("Hi.", start_after=3 * 86400)
    clock.advance(3 * 86400)
    await (await client.attach(late.run_id)).result()
    await operator.open("runs")
    await operator.follow("What failed in the last 24 hours?", "Show all")
    await expect(operator.rows).to_have_text([re.compile(r"3 days ago\s+\d min\. ago")])
    await expect(operator.rows).to_have_id(late.run_id)
    day = f"{(await client.get_run(old.run_id)).end_time.ToDatetime():%F}"
    for label in ("From", "Through"):
        await operator.page.get_by_label(label).fill(day)
    await operator.page.get_by_role("button", name="Filter").click()
    await expect(operator.rows).to_have_id(old.run_id)
    return old, late


async def follows_a_dead_letter_both_ways(operator, dead_letters):
    moved_on, dead = dead_letters
    operator.model.script = ["Fine.", "At last."]
    await operator.client.ask("Never mind.", session_id=moved_on.session_id, model="scripted:other")
    assert [(await operator.client.get_run(each.run_id)).can_retry for each in dead_letters] == [False, True]
    await operator.open(f"runs/{dead.run_id}", "Dismiss")
    await operator.client.retry_run(dead.run_id)
    await operator.follow("See the run that went on", "At last.", "Receipt")
    await operator.follow("The dead letter", "dead letter, retried")


async def sees_on_any_replica_that_a_provider_fails(operator, other_replica, clock):
    operator.model.script = lambda request: Failure(503)
    ack = await other_replica.client.start("Hi.", model="scripted:busy")
    async with operator.client.watch(ack.session_id) as events:
        await anext(event async for event in events if event.HasField("retry_scheduled"))
    await operator.client.send(pb.Command(run_id=ack.run_id, abort=pb.Stop()))
    await operator.open("health", "1 model failing", "scripted:busy", "capacity")
    async with Client(other_replica.address, token="bob") as other_tenant:
        assert not (await other_tenant.get_health()).failing_models

    operator.model.script = ["Back."]
    clock.advance(600)
    await other_replica.client.ask("Hi.", model="scripted:busy")
    assert not (await operator.client.get_health()).failing_models
