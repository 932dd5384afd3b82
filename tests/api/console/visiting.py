"""A shop whose every text holds markup, and the moves of a person in its console."""

from playwright.async_api import expect

from turnwire import Deferred, OutcomeUnknown, Tier, tool
from turnwire.testing import Call, Reply, Usage

MARKUP = '"></textarea></title><img class=injected src=x onerror=alert(1)><script>alert(2)</script>{{7*7}}&amp;'
CONFIG = """
[models."scripted:m"]
input_price = 2
output_price = 10
[agents.help]
toolsets = ["shop"]
builtin_tools = ["delegate"]
[tenants.default]
max_daily_usd = 10
"""
BIG = 2**53 + 1
expect.set_options(timeout=30_000)


class Shop:
    def __init__(self):
        self.paid = []

        @tool(tier=Tier.ALWAYS_CONFIRM, label=MARKUP, preview=lambda order, note="": f"preview {MARKUP}")
        async def pay(order: int, note: str = "") -> str:
            self.paid.append(order)
            return f"paid {MARKUP}"

        @tool(description=MARKUP)
        async def wire(note: str) -> str:
            raise OutcomeUnknown(MARKUP)

        @tool
        async def book(note: str) -> Deferred:
            return Deferred()

        self.tools = [pay, wire, book]


def script(request):
    """The first word of the prompt names the tool to call, and its second is the order."""
    if request.results:
        return Reply(f"done {MARKUP}", usage=Usage(100_000, 1000))
    name, order, *_ = request.last_text.split()
    arguments = {"task": "say 0"} if name == "delegate" else {"note": MARKUP, "_i": f"intent {MARKUP}"}
    calls = [] if name == "say" else [Call(name, arguments | ({"order": int(order)} if name == "pay" else {}))]
    return Reply(f"reply {MARKUP}", calls, f"thought {MARKUP}", usage=Usage(100_000, 1000))


async def ask(client, text):
    options = {"user_key": MARKUP, "metadata": {MARKUP: MARKUP[:50]}, "title": MARKUP, "return_on_wait": True}
    return await client.ask(f"{text} {MARKUP}", agent="help", **options)


async def check(page, *texts):
    """The texts are there as text, and the page fits a phone and has a dark mode."""
    for text in texts:
        await expect(page.locator("main")).to_contain_text(text)
    assert await page.locator(".injected, main script").count() == 0
    await page.set_viewport_size({"width": 360, "height": 700})
    assert await page.evaluate("document.documentElement.scrollWidth") <= 360
    await page.set_viewport_size({"width": 1200, "height": 800})
    backgrounds = set()
    for scheme in ("dark", "light"):
        await page.emulate_media(color_scheme=scheme)
        backgrounds.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


async def follow(page, name):
    await page.get_by_role("link", name=name).first.click()


async def press(place, name):
    await place.get_by_role("button", name=name, exact=True).click()
