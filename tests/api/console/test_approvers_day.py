"""The console does what its buttons say, and only what a person meant."""

import asyncio
import re

import pytest
from playwright.async_api import expect

from tests.api.console.visiting import MARKUP, ask, check, follow, press
from tests.support.events import of, replay
from tests.support.gating import principal
from tests.support.web import JWT, signed
from turnwire import Deferred, Tier, text_of, tool
from turnwire.testing import Failure, Gate, Reply

pytestmark = pytest.mark.browser
SEND = "**/turnwire.v1.AgentService/Send"


def refunds():
    made = []

    @tool(tier=Tier.ALWAYS_CONFIRM)
    async def refund(cents: int, card: dict | None = None, notify: list[str] | None = None, note: str = "") -> str:
        made.append({"cents": cents, "card": card, "notify": notify, "note": note})
        return "Refunded."

    return refund, made


async def poll(page):
    """As when the tab comes back into view, so that no test waits three seconds."""
    await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


async def test_an_edit_is_what_every_way_of_approving_pays(console, page):
    client, (refund, made) = (await console()).client, refunds()
    kept = {"card": {"id": 2**53 + 1, "saved": True, "__proto__": None}, "note": "\na\r\nb"}
    asked = [
        await client.invoke(
            "refund", kept | {"cents": cents, "notify": ["a", "b"]}, tools=[refund], return_on_wait=True
        )
        for cents in (5000, 6000, 7000)
    ]
    await poll(page)
    first, second, third = cards = [page.locator(f"#{each.pending_approvals[0].approval_id}") for each in asked]
    for card, cents in zip(cards, ("1,00", "200", "300"), strict=True):
        await card.get_by_label("Reason").fill("too much")
        await card.get_by_text("Edit the arguments").click()
        await card.get_by_label("cents").fill(cents)
    await check(page, "Your values replace the model's")
    await press(first, "Approve with cents = 1,00")
    await expect(first.get_by_label("cents")).to_be_focused()
    await first.get_by_label("cents").fill("100")
    await first.get_by_label("notify").fill("a\n")
    await first.get_by_text("Edit the arguments").click()
    await expect(first.get_by_role("button", name="Approve")).to_have_count(1)
    await first.get_by_role("button", name="Approve with cents = 100 and your notify").click()
    await check(page, "2 approvals")
    await press(third, "Undo")
    await page.get_by_label("Select all").check()
    await expect(second.get_by_role("button", name="Approve")).to_have_text("Approve with cents = 200")
    await press(page, "Approve selected")
    await check(page, "Nothing needs you")

    for each in asked:
        await client.wait(each)
        assert of(await replay(client, each.session_id), "approval_decided")[0].reason == "too much"
    expected = [(100, ["a"]), (200, ["a", "b"]), (7000, ["a", "b"])]
    assert sorted(made, key=lambda each: each["cents"]) == [kept | {"cents": c, "notify": n} for c, n in expected]


async def test_nothing_takes_a_click_that_was_meant_for_something_else(console, page, till):
    client = (await console()).client
    small, large = await ask(client, "pay 1"), await ask(client, "pay 9")
    await poll(page)
    approve = page.get_by_role("button", name="Approve", exact=True)
    await approve.first.hover()
    box = await approve.first.bounding_box()
    # A colleague decides the first, and the second slides under the resting pointer.
    await client.deny(small.pending_approvals[0].approval_id)
    await poll(page)
    await expect(approve).to_have_count(1)
    await expect(approve).to_be_enabled()
    assert await approve.bounding_box() == box
    await page.mouse.down()
    await page.mouse.up()
    await expect(page.locator("#toast")).to_contain_text("changed under your click")

    # The user speaks after the last update, and before the click.
    updates = asyncio.Event()

    async def hold(route):
        await updates.wait()
        await route.continue_()

    await page.route(page.url, hold)
    await client.ask("say stop", agent="help", session_id=large.session_id, on_busy="aside")
    await approve.click()
    updates.set()
    await expect(page.locator("#toast")).to_contain_text("still waits")
    await check(page, "say stop", "Approve anyway")
    assert (till.paid, len([each async for each in client.list_approvals()])) == ([], 1)

    for pattern in ("book", "pay"):
        await client.set_kill_switch(pattern)
    await poll(page)
    await check(page, "This tool is switched off")
    await follow(page, "Health")
    switch_on = page.get_by_role("button", name="Switch on")
    await switch_on.first.click()
    await expect(switch_on).to_have_count(1)
    await expect(switch_on).to_be_enabled()
    await switch_on.hover()
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)
    await page.reload()
    assert [each.tool_pattern for each in await client.list_kill_switches()] == ["pay"]


async def test_a_full_list_begins_with_the_most_urgent_and_keeps_what_is_typed(console, page, monkeypatch):
    monkeypatch.setattr("turnwire_server.api.http.console.pages.inbox.PAGE_SIZE", 2)
    client = (await console()).client

    @tool
    async def reserve(hours: int) -> Deferred:
        return Deferred(timeout=hours * 3600)

    waiting = {hours: await client.invoke("reserve", {"hours": hours}, tools=[reserve]) for hours in (3, 2, 4)}
    await poll(page)
    shown = page.locator(".arguments")
    await expect(shown).to_contain_text(["2", "3"])
    await page.get_by_label("Result").last.fill("half typed")
    await client.invoke("reserve", {"hours": 1}, tools=[reserve])
    await poll(page)
    await expect(shown).to_contain_text(["1", "2", "3"])
    await page.get_by_role("button", name="Send the result").last.click()
    assert (await client.wait(waiting[3])).text == "half typed"
    await follow(page, "More")
    await expect(shown).to_contain_text(["4"])


def kind_of(address):
    return re.split("[_?#]", address)[0]


async def test_each_token_is_offered_only_what_works(console, page, model):
    scopes = ("approve", "read", "admin")
    principals = principal("all") + "".join(principal(each, scopes=[each]) for each in scopes)
    service = await console(principals + JWT, token="all")
    await ask(service.client, "pay 1")
    await ask(service.client, "wire 1")
    model.script = [Failure(404)]
    await ask(service.client, "say 0")
    for scope in (*scopes, signed(MARKUP)):
        await page.get_by_label("Token").fill(scope)
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("heading", name="Inbox")).to_be_visible()
        visited, found = set(), {"/"}
        while found - visited:
            visited.add(path := min(found - visited))
            await page.goto(f"http://{service.http_address}{path}")
            await expect(page.locator("#sign-out")).to_be_visible()
            assert "cannot be shown" not in await page.locator("main").inner_text(), (scope, path)
            paths = await page.locator('a[href^="/"]').evaluate_all(
                "links => links.map(link => link.getAttribute('href'))"
            )
            # One page of each kind is enough.
            kinds = set(map(kind_of, found))
            found.update({kind_of(each): each for each in paths if kind_of(each) not in kinds}.values())
            if scope == "read":
                assert await page.locator("form[data-rpc] button:visible").count() == 0, path
        assert len(visited) > 1
        await follow(page, "Inbox")
        await press(page, "Sign out")


async def test_trouble_is_told_in_plain_words_and_signing_out_clears_the_screen(console, page, till):
    service = await console(principal("all") + JWT, token="all")
    await ask(service.client, "pay 1")
    for token, shown in (("a.b.c", "is not a whole signed token"), ("all", "1 approval")):
        await page.get_by_label("Token").fill(token)
        await page.keyboard.press("Enter")
        await check(page, shown)
    await page.route(SEND, lambda route: route.fulfill(status=502, body="<html>Bad Gateway"))
    await press(page, "Approve")
    await expect(page.locator("#toast")).to_have_text(
        "The server did not answer, so this may or may not have been done."
    )
    await service.stop()
    await press(page, "Sign out")
    await expect(page.locator("#page")).to_have_text("Signed out")
    await expect(page).to_have_title("Turnwire")


async def test_the_chat_sends_each_message_once_and_loses_no_typing(console, page, model):
    service, gate = await console(), Gate()
    model.script = [Reply("One.", hold=gate), "Two.", "Three.", "Four.", "Five."]
    await page.goto(f"http://{service.http_address}/console/chat?agent=help")
    answer, box = asyncio.Event(), page.get_by_label("Message")

    async def answer_late(route):
        await answer.wait()
        await route.continue_()

    async def lose_the_answer(route):
        await route.fetch()
        await route.abort()

    await page.route(SEND, answer_late, times=1)
    await box.fill("first")
    await page.keyboard.press("Enter")
    await page.keyboard.type("and then")
    answer.set()
    await expect(page.locator("#draft")).to_have_text("One.")
    await expect(box).to_have_value("and then")
    await page.keyboard.press("Enter")
    await check(page, "and then")
    gate.open()
    await check(page, "Two.", "Completed")
    await expect(page.get_by_text("and then")).to_have_count(1)
    await expect(page.locator("#timeline li").last).to_contain_text("$")

    await page.route(SEND, lose_the_answer, times=1)
    await box.fill("pay")
    await page.keyboard.press("Enter")
    await expect(page.locator("#toast")).to_contain_text("will not run twice")
    await check(page, "Three.")
    await page.keyboard.press("Shift+Enter")
    await page.keyboard.type("please")
    await page.keyboard.press("Enter")
    await check(page, "Four.")

    await page.route(SEND, lambda route: route.abort(), times=1)
    await box.fill("order 1")
    await page.keyboard.press("Enter")
    await expect(page.locator("#toast")).to_contain_text("will not run twice")
    await box.fill("order 12")
    await page.keyboard.press("Enter")
    await check(page, "Five.")
    said = [
        text_of(each.content)
        for each in of(await replay(service.client, page.url.partition("session=")[2]), "message_added")
    ]
    assert said == ["first", "One.", "and then", "Two.", "pay", "Three.", "please", "Four.", "order 12", "Five."]


async def test_an_edit_follows_its_card_and_is_never_dropped_in_silence(console, page):
    client, (refund, made) = (await console()).client, refunds()
    asked = [
        await client.invoke("refund", {"cents": each}, tools=[refund], return_on_wait=True) for each in (4000, 5000)
    ]
    await poll(page)
    for card in (page.locator(f"#{each.pending_approvals[0].approval_id}") for each in asked):
        await card.get_by_text("Edit the arguments").click()
        await card.get_by_label("cents").fill("250")
        await card.get_by_label("Reason").fill("too much")
    await follow(page, "See the run")
    await expect(page.get_by_role("button", name="Approve")).to_have_text(["Approve with cents = 250"])
    await page.go_back()
    await page.reload()
    await expect(page.get_by_role("button", name="Approve with cents = 250")).to_have_count(2)
    await expect(page.get_by_label("Reason").first).to_have_value("too much")

    await client.deny(asked[0].pending_approvals[0].approval_id)
    await poll(page)
    await expect(page.locator("#toast.bad")).to_contain_text('What you typed was not sent. refund { "cents": 4000 }')
    await page.set_viewport_size({"width": 360, "height": 700})
    assert (await page.get_by_role("button", name="Approve").bounding_box())["height"] < 60
    await press(page, "Approve with cents = 250")
    await expect(page.locator("#toast")).to_contain_text('Approved refund {"cents":250} (edited)')
    await client.wait(asked[1])
    assert [each["cents"] for each in made] == [250]


async def test_nobody_inherits_what_another_typed(console, page):
    service = await console(principal("all") + principal("next"), token="all")
    await ask(service.client, "pay 1")
    await page.get_by_label("Token").fill("all")
    await page.keyboard.press("Enter")
    await page.get_by_label("Reason").fill("private")
    await page.evaluate("sessionStorage.setItem('turnwire-token', 'expired')")
    await poll(page)
    await page.get_by_label("Token").fill("next")
    await page.keyboard.press("Enter")
    await expect(page.get_by_label("Reason")).to_have_value("")


@pytest.mark.parametrize("button", ["Approve", "Deny"])
async def test_a_click_that_loses_to_a_colleague_says_that_the_call_may_have_run(console, page, till, button):
    client = (await console()).client
    asked, updates = await ask(client, "pay 1"), asyncio.Event()
    await page.reload()

    async def hold(route):
        await updates.wait()
        await route.continue_()

    await page.route(page.url, hold)
    await client.approve(asked.pending_approvals[0].approval_id)
    await client.wait(asked)
    await press(page, button)
    updates.set()
    await expect(page.locator("#toast")).to_contain_text(re.compile("Your click did nothing. pay .* may have run"))
    assert till.paid == [1]
