"""The console as a person uses it. Every text that a user, a model or a tool controls holds markup."""

from functools import partial

import pytest
from playwright.async_api import expect

from tests.api.console.visiting import BIG, MARKUP, ask, check, follow, press, script
from tests.support.events import of, replay
from tests.support.gating import principal
from turnwire import text_of
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply, Usage

pytestmark = pytest.mark.browser


async def test_approving_editing_and_denying(console, page, till):
    client = (await console()).client
    await check(page, "Nothing needs you")
    asked = [await ask(client, f"pay {order}") for order in (BIG, 2, 3, 4, 5)]
    first, second, third = (page.locator(f"#{each.pending_approvals[0].approval_id}") for each in asked[:3])
    await check(page, "5 approvals", f'"order": {BIG}', f"preview {MARKUP}", f"intent {MARKUP}")
    await expect(page).to_have_title("(5) Inbox · Turnwire")

    # What is being typed outlasts the page's updates, and Enter decides nothing.
    await third.get_by_label("Reason").fill(MARKUP)
    await page.keyboard.press("Enter")
    await first.get_by_role("button", name="Approve", exact=True).dblclick(delay=150)
    await check(page, "4 approvals")
    await second.get_by_text("Edit the arguments").click()
    await second.get_by_label("order").fill("2.5")
    await press(second, "Approve with order = 2.5")
    await expect(page.get_by_role("alert")).to_contain_text("order")
    await second.get_by_label("order").fill(str(BIG + 2))
    await press(second, f"Approve with order = {BIG + 2}")
    await check(page, "3 approvals")
    await expect(third.get_by_role("button", name="Deny")).to_be_enabled()
    await third.get_by_label("Reason").focus()
    for key in ("Tab", "Tab", "Enter"):
        await page.keyboard.press(key)
    await check(page, "2 approvals")
    await page.get_by_label("Select all").check()
    await press(page, "Approve selected")
    await check(page, "Nothing needs you")

    for each in asked:
        await client.wait(each)
    [denial] = of(await replay(client, asked[2].session_id), "approval_decided")
    assert (denial.verdict, denial.reason, sorted(till.paid)) == (pb.VERDICT_DENIED, MARKUP, [4, 5, BIG, BIG + 2])


@pytest.mark.parametrize("path", ["/", "/console/runs/{}"])
async def test_what_the_user_says_appears_on_a_card_that_is_open(console, page, path):
    service = await console()
    waiting = await ask(service.client, "pay 1")
    await page.goto(f"http://{service.http_address}{path.format(waiting.run_id)}")
    await page.get_by_label("Reason").fill("half typed")
    await service.client.ask(f"say stop {MARKUP}", agent="help", session_id=waiting.session_id, on_busy="aside")
    await expect(page.locator(".said")).to_contain_text(f"say stop {MARKUP}")
    await check(page, "The user has since said", "Approve anyway")
    await expect(page.get_by_label("Reason")).to_have_value("half typed")
    assert await page.locator("[data-pick]").count() == 0


async def test_approving_all_leaves_a_repeat_which_shows_the_earlier_call(console, page, till):
    client = (await console()).client
    first = await ask(client, "pay 7")
    await client.approve(first.pending_approvals[0].approval_id)
    await client.wait(first)
    repeat, routine = await ask(client, "pay 7"), await ask(client, "pay 8")
    await check(page, "2 approvals", f"paid {MARKUP}")
    await page.get_by_label("Select all").check()
    await press(page, "Approve selected")
    await check(page, "1 approval")
    await client.wait(routine)
    assert till.paid == [7, 8]
    await press(page, "Approve anyway")
    await check(page, "Nothing needs you")
    await client.wait(repeat)
    assert till.paid == [7, 8, 7]


async def test_resolving_calls_and_retrying_dead_letters(console, page, model):
    client = (await console()).client
    lost, waiting = await ask(client, "wire 0"), await ask(client, "book 0")
    model.script = lambda request: Failure(404, MARKUP)
    dead = [await ask(client, "say 0") for _ in range(3)]
    model.script = script
    await page.reload()
    await check(page, "1 unknown outcome", "1 waiting call", "3 dead letters", MARKUP)
    for region, button in (("Unknown outcomes", "It had no effect"), ("Waiting calls", "Send the result")):
        await page.get_by_role("region", name=region).get_by_label("Result").fill(MARKUP)
        await press(page, button)
        await expect(page.get_by_role("region", name=region)).to_have_count(0)
    await client.ask("say 0", agent="help", session_id=dead[0].session_id)
    moved_on = page.locator(f"#dead-{dead[0].run_id}")
    await expect(moved_on.get_by_role("button")).to_have_text(["Dismiss"])
    await press(moved_on, "Dismiss")
    await check(page, "2 dead letters")
    await page.get_by_label("Select all").check()
    await press(page, "Retry selected")
    await check(page, "Nothing needs you")

    await client.wait(waiting)
    assert text_of(of(await replay(client, waiting.session_id), "tool_ended")[0].result.content) == MARKUP
    assert "resolved" in [entry.decision async for entry in client.list_audit(lost.run_id)]
    retried = {run.retry_of_run_id async for run in client.list_runs()} - {""}
    assert retried == {each.run_id for each in dead[1:]}


async def test_from_a_list_to_the_request_and_on_to_spending_and_health(console, page, model):
    client = (await console()).client
    for section, hint in (("Runs", "No runs yet"), ("Sessions", "No sessions yet"), ("Spending", "Nothing spent")):
        await follow(page, section)
        await check(page, hint)
    await ask(client, "delegate 0")
    model.script = [Reply(MARKUP, stop="refusal", usage=Usage(1, 0))]
    await client.ask("needle", user_key="bob")

    await follow(page, "Runs")
    rows = page.locator("tbody tr")
    await expect(rows).to_have_count(3)
    await check(page, MARKUP)
    await follow(page, "What failed")
    await expect(rows).to_contain_text(["refused"])
    await page.go_back()
    await expect(rows).to_have_count(3)
    await page.get_by_label("Stop reason").select_option("completed")
    await page.get_by_label("Metadata").fill("no=match")
    await press(page, "Filter")
    await check(page, "No run matches")
    await page.get_by_label("Metadata").fill("")
    await page.get_by_label("User").fill(MARKUP)
    await page.keyboard.press("Enter")
    await expect(rows).to_have_count(2)
    await page.reload()
    await rows.last.get_by_role("link", name="help").click()
    await check(page, "Receipt", f"thought {MARKUP}", f"done {MARKUP}", "$0.6300")
    await follow(page, "sub-agent's run")
    await follow(page, "The run that began it")
    await follow(page, "The request of step 2")
    await check(page, "matches the digest", f"delegate 0 {MARKUP}", "Result of delegate")

    await follow(page, "Sessions")
    await check(page, "needle", MARKUP)
    await page.get_by_label("Search what was said").fill("DONE <script>")
    await page.keyboard.press("Enter")
    await expect(rows).to_have_count(1)
    await rows.get_by_role("link").first.click()
    await expect(page.locator(".message:has(#hit)")).to_contain_text(f"done {MARKUP}")
    await check(page, MARKUP)

    await follow(page, "Spending")
    await follow(page, "By user")
    await expect(rows).to_contain_text([MARKUP, "< $0.0001"])
    await check(page, "$0.6300", "6% of the $10.00 quota")

    await follow(page, "Health")
    await check(page, "Nothing is amiss", "shop 3 tools")
    await page.get_by_label("Tools", exact=True).fill(MARKUP)
    await page.get_by_label("Reason").fill(MARKUP)
    await press(page, "Switch off")
    await expect(page.locator("#toast.bad")).to_contain_text("matches no tool")
    await check(page, "1 tool pattern switched off", MARKUP)
    assert await client.list_kill_switches() == [pb.KillSwitch(tool_pattern=MARKUP, reason=MARKUP)]
    await press(page, "Switch on")
    await check(page, "Nothing is amiss")
    await page.get_by_label("Tools", exact=True).fill("Calculator ")
    await press(page, "Switch off")
    await expect(page.locator("#toast")).to_have_text("Switched off: calculator")


async def test_a_chat_streams_is_steered_and_aborted_and_outlasts_a_restart(console, page, model, till):
    service = await console()
    gate = Gate()
    model.script = [
        Reply(f"so far {MARKUP}", hold=gate),
        Call("pay", {"order": 7}),
        "Paid.",
        Reply("more", hold=Gate()),
    ]
    await follow(page, "Agents")
    await follow(page, "Chat")
    say = partial(page.get_by_label, "Message")
    await say().fill(MARKUP)
    await page.keyboard.press("Enter")
    await expect(page.locator("#draft")).to_have_text(f"so far {MARKUP}")
    await page.reload()
    await expect(page.locator("#draft")).to_have_text(f"so far {MARKUP}")
    await say().fill("pay order 7")
    await press(page, "Steer")
    await check(page, "Steered, not yet read: pay order 7")
    gate.open()
    await expect(page.get_by_role("button", name="Approve", exact=True)).to_be_visible()
    await expect(page.get_by_text(f"so far {MARKUP}")).to_have_count(1)

    await service.stop()
    await expect(page.get_by_role("status")).to_contain_text("not answering")
    await service.start()
    await expect(page.locator("#offline")).to_be_hidden()
    await press(page, "Approve")
    await check(page, "Paid.", "Approved by local", "Completed")
    await say().fill("go on")
    await press(page, "Send")
    await expect(page.locator("#draft")).to_have_text("more")
    await press(page, "Abort")
    await check(page, "Aborted")
    assert till.paid == [7]


async def test_signing_in_gives_only_the_tokens_rights(console, page, till):
    client = (await console(principal("all") + principal("clerk", scopes=["approve"]), token="all")).client
    asked = await ask(client, "pay 1")
    await check(page, "Sign in")
    for token, shown in (("wrong", "the bearer token is not valid"), ("clerk", "1 approval")):
        await page.get_by_label("Token").fill(token)
        await page.keyboard.press("Enter")
        await check(page, shown)
    await follow(page, "See the session")
    await check(page, f"reply {MARKUP}")
    await page.go_back()
    await page.reload()
    await check(page, "1 approval")
    assert (await page.get_by_text("Edit the arguments").count(), await page.context.cookies()) == (0, [])
    await press(page, "Approve")
    await client.wait(asked)
    await press(page, "Sign out")
    await page.reload()
    await check(page, "Sign in")
    assert till.paid == [1]


async def test_a_runs_timeline_is_live(console, page, model):
    service = await console()
    gate = Gate()
    model.script = [Reply(MARKUP, [Call(MARKUP, MARKUP)], hold=gate), "The end."]
    ack = await service.client.start("go")
    await page.goto(f"http://{service.http_address}/console/runs/{ack.run_id}")
    await expect(page.locator("#draft")).to_have_text(MARKUP)
    gate.open()
    await check(page, "There is no tool named", "The end.", "Receipt")
    await expect(page.locator("#draft")).to_be_hidden()
