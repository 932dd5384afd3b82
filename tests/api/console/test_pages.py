"""What the console's pages show to whom, and how they take a bad address. No browser is needed for this."""

import json
from html import unescape

from tests.support.gating import Till, principal
from tests.support.receiver import Receiver
from tests.support.web import JWT, signed
from turnwire import Tier
from turnwire.testing import Call, Failure
from turnwire_server.api.http.console.pages import runs, sessions
from turnwire_server.api.http.console.rendering import indented
from turnwire_server.api.http.console.routes import PAGES


async def test_a_page_shows_only_what_its_visitor_may_read(web, model):
    service = await web(principal("ann") + principal("bob", "b") + JWT + "[agents.help]", token="ann")
    model.script = [Call("pay", {"cents": 5})]
    tools = [Till(tier=Tier.ALWAYS_CONFIRM).tool]
    result = await service.client.ask("a secret", user_key="secret", tools=tools)
    paths = [path.format(run_id=result.run_id, session_id=result.session_id) for path in PAGES]
    paths += ["/console/sessions?q=sec", "/console/spending?by=user"]
    paths += [f"/console/chat?agent=help&session={result.session_id}"]

    async def showing_it(token):
        pages = {path: await service.http.get(path, headers={"authorization": f"Bearer {token}"}) for path in paths}
        assert all("script-src 'self';" in page.headers["content-security-policy"] for page in pages.values())
        return {path for path, page in pages.items() if "secret" in page.text}

    assert set(paths) - await showing_it("ann") == {"/console/spending", "/console/health", "/console/chat"}
    for token in ("bob", "wrong", signed("other", "run read approve admin")):
        assert await showing_it(token) == set()
    assert {"/", "/console/sessions?q=sec"} <= await showing_it(signed("secret"))


async def test_a_bad_address_names_its_cause(web):
    http = (await web()).http
    for address, status, cause in (
        ("runs?state=odd", 400, "state: choose one of"),
        ("runs?time=9999-12-31", 400, "time: give a day"),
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
    assert "1 toolset with no host · 1 MCP server failing · 1 key resting · 1 webhook failing" in page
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
