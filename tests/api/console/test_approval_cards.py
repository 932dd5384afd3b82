"""What an approval's card shows, and to whom it offers buttons."""

from tests.api.console.test_pages import words_on
from tests.support.gating import principal
from tests.support.mail import EVIL, READ, RULE, SEND, PreviewedMail
from tests.support.web import JWT, signed
from turnwire import Client, Tier, Tool


async def test_a_card_shows_its_grounds_and_has_buttons_only_for_who_may_decide(web, model):
    principals = "".join(map(principal, ("shop", "boss", "clerk")))
    service = await web(principals + JWT + RULE + 'approvers = ["boss", "shop"]\ndistinct_approver = true', "shop")
    mail, model.script = PreviewedMail(), [READ, SEND]
    waiting = await service.client.ask("See to my mail.", tools=mail.tools, user_key="ann")

    async def inbox(token):
        return await words_on(service, "/", headers={"authorization": f"Bearer {token}"})

    grounds = ["'known': Write only to whom", f"to[0] {EVIL} first in read_inbox at step 1; the user never typed it"]
    shown = await inbox("boss")
    assert all(text in shown for text in [*grounds, "Approve anyway Deny"])
    assert "Select send" not in (await service.http.get("/", headers={"authorization": "Bearer boss"})).text
    for token in ("shop", "clerk", signed("ann", "run approve")):
        shown = await inbox(token)
        assert "for someone else to decide" in shown and "Approve anyway Deny" not in shown
    assert "boss" not in shown and "Write only" not in shown
    assert "Select send" not in (await service.http.get("/")).text

    mail.preview = "To <b>Eve</b>\u202e"
    async with Client(service.address, token="boss") as boss:
        await boss.approve(waiting.pending_approvals[0].approval_id)
    await service.client.wait(waiting)
    assert r"Was To Ann. Now To <b>Eve</b>\u202e" in await inbox("boss")
    assert "Select send" not in (await service.http.get("/", headers={"authorization": "Bearer boss"})).text
    timeline = await words_on(service, f"/console/runs/{waiting.run_id}")
    assert all(text in timeline for text in (grounds[0], f"Origin: {grounds[1]}", r"Now: To <b>Eve</b>\u202e"))


async def test_a_call_with_very_many_arguments_does_not_swamp_the_inbox(web):
    service = await web()
    pay = Tool.from_schema("pay", "", {}, lambda *_: "paid", tier=Tier.ALWAYS_CONFIRM)
    for members in (2, 2000):
        await service.client.invoke("pay", {"k" * 10_000: dict.fromkeys(map(str, range(members)), 1)}, tools=[pay])
    page = (await service.http.get("/")).text
    assert page.count(">Deny<") == 2 and len(page) < 1_000_000
