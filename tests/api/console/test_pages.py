"""What the console's pages show to whom, and how they take a bad address. No browser is needed for this."""

import json
import re
from html import unescape

from tests.support.gating import Till, principal
from tests.support.receiver import Receiver
from tests.support.web import JWT, signed
from turnwire import Tier, tool
from turnwire.testing import Call, Failure
from turnwire_server.api.http.console.pages import runs, sessions
from turnwire_server.api.http.console.rendering import indented
from turnwire_server.api.http.console.routes import PAGES


async def test_a_page_shows_only_what_its_visitor_may_read(web, model):
    service = await web(principal("ann") + principal("bob", "b") + JWT + "[agents.help]", token="ann")
    model.script = [Call("pay", {"cents": 5})]
    tools = [Till(tier=Tier.ALWAYS_CONFIRM).tool]
    result = await service.client.ask("a secret", user_key="secret", tools=tools)
    paths = [each.path.format(run_id=result.run_id, session_id=result.session_id) for each in PAGES]
    paths += ["/console/sessions?q=sec", "/console/spending?by=user"]
    paths += [f"/console/chat?agent=help&session={result.session_id}"]

    async def showing_it(token):
        pages = {path: await service.http.get(path, headers={"authorization": f"Bearer {token}"}) for path in paths}
        assert all("script-src 'self';" in page.headers["content-security-policy"] for page in pages.values())
        return {path for path, page in pages.items() if "secret" in page.text}

    without_it = {f"/console/{name}" for name in ("spending", "health", "effects")}
    without_it |= {each.path for each in PAGES if each.section == "agents"}
    assert set(paths) - await showing_it("ann") == without_it
    for token in ("bob", "wrong", signed("other", "run read approve admin")):
        assert await showing_it(token) == set()
    assert {"/", "/console/sessions?q=sec"} <= await showing_it(signed("secret"))


async def test_a_bad_address_names_its_cause(web):
    http = (await web()).http
    for address, status, cause in (
        ("runs?state=odd", 400, "state: choose one of"),
        ("runs?through=9999-12-31", 400, "through: give a day"),
        ("runs?from=2026-02-02&through=2026-02-01", 400, "before the first day"),
        ("runs?metadata=x", 400, "key=value"),
        ("runs?page=%00", 400, "page_token"),
        ("runs/%3Cb%3E", 404, "no run '<b>'"),
        ("runs/x/request?step=99999999999", 400, "step: give a whole number"),
        ("sessions/x", 404, "no session"),
        ("sessions?q=" + "a+" * 17, 400, "16 words"),
        ("spending?days=0", 400, "days: choose one of"),
        ("spending?by=colour", 400, "by: choose one of"),
    ):
        page = await http.get(f"/console/{address}")
        assert (page.status_code, cause in unescape(page.text), "<b>" in page.text) == (status, True, False), address


async def test_health_names_what_is_amiss(web, model):
    async with Receiver(status=500) as receiver:
        mcp = '[mcp_servers.files]\ncommand = "./no-such-program"\n'
        service = await web(mcp + '[agents.help]\ntoolsets = ["shop"]\n' + receiver.config())
        model.script = [Failure(401)]
        await service.client.ask("hi", mcp_servers=["files"])
        for _ in range(2):  # The first failure is stored before the second try.
            await receiver.next()
        page = (await service.http.get("/console/health")).text
    assert "1 toolset with no host · 1 MCP server failing · 1 key in a cooldown · 1 webhook failing" in page
    assert "1 behind" in page


async def test_a_long_run_and_a_long_session_are_shown_in_parts(web, model, monkeypatch):
    monkeypatch.setattr(runs, "STEPS_SHOWN", 2)
    monkeypatch.setattr(sessions, "EVENTS_SHOWN", 6)
    service = await web()
    model.script = [*(Call("calculator", {"expression": f"{number}00+11"}) for number in (7, 8, 9)), "The end."]
    result = await service.client.ask("The start.", builtin_tools=["calculator"])

    async def shown(address):
        page = (await service.http.get(address)).text.partition('id="timeline"')[2]
        return [text for text in ("The start.", "700+11", "800+11", "900+11", "The end.") if text in page]

    assert await shown(f"/console/runs/{result.run_id}") == ["900+11", "The end."]
    assert await shown(f"/console/runs/{result.run_id}?through=2") == ["The start.", "700+11", "800+11"]
    assert await shown(f"/console/sessions/{result.session_id}") == ["The end."]
    assert await shown(f"/console/sessions/{result.session_id}?through=5") == ["The start."]


def test_arguments_are_shown_exactly_with_nothing_hidden():
    text = '{"n":9007199254740993,"x":1.10,"s":"a, {b}: \\"c\\" \\\\","to":"é\u202e\u200b\U000e0041","e":[ ],"l":[{}]}'
    shown = indented(text)
    assert json.loads(shown) == json.loads(text)
    assert '\n  "n": 9007199254740993,\n  "x": 1.10,' in shown
    assert '"é\\u202e\\u200b\\udb40\\udc41"' in shown
    assert indented('{"cut": [1,') == '{"cut": [1,'


async def test_a_runs_page_has_the_asides_of_its_wait(web, model):
    service = await web("")
    model.script = [Call("ask_user", {"question": "Which?"}), "Not yet."]
    waiting = await service.client.ask("Go.", builtin_tools=["ask_user"])
    await service.client.ask("Any news?", session_id=waiting.session_id, on_busy="aside")
    page = await service.http.get(f"/console/runs/{waiting.run_id}")
    assert all(text in page.text for text in ("User (aside)", "Any news?", "Not yet."))


@tool(once_per=["order"])
async def refund(order: int, note: str = "") -> str:
    if note:
        raise {"slow": TimeoutError, "odd": KeyError}[note]
    return "paid <b>once</b>\u202e"


async def words_on(service, address, **options):
    page = await service.http.get(address, **options)
    assert page.status_code == 200
    return " ".join(unescape(re.sub("<[^>]*>", " ", page.text)).split())


async def test_a_repeat_is_decided_alone_beside_the_earlier_call_and_never_by_an_end_user(web, model):
    service = await web(principal("ann") + JWT, token="ann")
    model.script = [Call("refund", {"order": 7}), "Done.", Call("refund", {"order": 7})]
    await service.client.ask("Go.", tools=[refund], user_key="first-user")
    held = await service.client.ask("Go.", tools=[refund], user_key="bob")
    for address in ("/", f"/console/runs/{held.run_id}"):
        shown = await words_on(service, address)
        assert re.search(
            r'Earlier refund done \S+ for first-user See its run {"order": 7} paid <b>once</b>\\u202e', shown
        )
        assert "Approve anyway" in shown
        shown = await words_on(
            service, address, headers={"authorization": f"Bearer {signed('bob', 'run read approve')}"}
        )
        assert "An end user cannot decide this" in shown and not re.search("first-user|paid|anyway", shown)
    assert "Select refund" not in (await service.http.get("/")).text


async def test_every_page_says_how_a_sub_agents_unknown_call_was_settled(web, model):
    service = await web()
    client = service.client
    model.script = [Call("delegate", {"task": "Pay."}), Call("refund", {"order": 7, "note": "slow"}), "Lost.", "Lost."]
    parent = await client.ask("Go.", tools=[refund], builtin_tools=["delegate"])
    assert (await words_on(service, "/console/runs")).count("1 unknown") == 2
    [lost] = [call async for call in client.list_calls(parent.session_id)]
    await client.resolve_call(lost.session_id, lost.call_id, "The bank has it.")

    listed = await words_on(service, "/console/runs")
    assert listed.count("refund settled by local: it succeeded") == 2 and "1 unknown" not in listed
    for run in [run async for run in client.list_runs()]:
        assert "Was unknown refund settled by local" in await words_on(service, f"/console/runs/{run.run_id}")
        for address in (f"/console/runs/{run.run_id}", f"/console/sessions/{run.session_id}"):
            shown = await words_on(service, address)
            assert "refund succeeded" in shown and "Later settled by local: it succeeded" in shown

    model.script = [*[Call("refund", {"order": 8, "note": "odd"})] * 2, "Sorry."]
    await client.ask("And 8?", tools=[refund], session_id=parent.session_id)
    shown = await words_on(service, f"/console/sessions/{parent.session_id}")
    for words in (
        "The late result The bank has it.",
        "refund in doubt",
        "may have taken effect first",
        "it repeats call_",
    ):
        assert words in shown
