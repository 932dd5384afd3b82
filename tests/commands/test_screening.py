"""The hook `before_input`, and the settings and limits of `redact`."""

import asyncio
import logging
import sys
import threading
from itertools import count
from types import SimpleNamespace

import pytest

from tests.api.http.test_chat import AG_UI, CHAT, both, said
from tests.support.events import until
from tests.support.gating import Till, blocks, principal, refused
from tests.support.pdfs import pdf
from tests.support.stores import file_bytes, rows_by_table
from tests.support.web import ANY_PORT, JWT, http_client, signed
from turnwire import Client, Deferred, Document, Tier, text_of, tool
from turnwire import v1 as pb
from turnwire.testing import Call
from turnwire_server.config import load_config
from turnwire_server.plugins import Block
from turnwire_server.redaction import cards
from turnwire_server.store.databases.sqlite import SqliteDatabase
from turnwire_server.util.errors import ConfigError


@pytest.fixture
def hooked(serve, monkeypatch):
    def start(hook, extra="", **options):
        monkeypatch.setitem(sys.modules, "a_plugin", SimpleNamespace(before_input=hook))
        return serve(f'plugins = ["a_plugin"]\n{extra}\n[agents.help]', **options)

    return start


@tool
def later() -> Deferred:
    return Deferred()


async def test_it_sees_each_way_in_with_its_run_and_only_its_answer_is_stored(hooked, model, db):
    seen = []

    def hide(run, given):
        seen.append((text_of(given), run))
        return [pb.Block(text=each.text.replace("hunter2", "…")) if each.text else each for each in given]

    client = (await hooked(hide)).client
    model.script = lambda request: Call("later") if request.last_text == "start …" else "Noted."
    call = pb.Block(tool_call=pb.ToolCall(call_id="c", tool_name="later", arguments_json="{}"))
    result = pb.ToolResult(call_id="c", status=pb.TOOL_STATUS_OK, content=blocks("old hunter2"))
    history = [
        pb.Message(role=pb.ROLE_USER, content=blocks("asked hunter2")),
        pb.Message(role=pb.ROLE_ASSISTANT, content=[*blocks("said hunter2"), call]),
        pb.Message(role=pb.ROLE_TOOL, content=[pb.Block(tool_result=result)]),
    ]
    facts = {"agent": "help", "user_key": "ann", "metadata": {"shop": "7"}}
    run = await client.run("start hunter2", history=history, tools=[later], **facts)
    waiting = await until(run, "call_waiting")
    await until(run, "run_waiting")
    await client.ask("aside hunter2", session_id=run.session_id, on_busy="aside", **facts)
    await run.follow_up("follow hunter2")
    await run.append_message("app hunter2")
    await run.resolve_call(waiting.call_id, "result hunter2")
    await run.result()
    second = await client.run("start hunter2", session_id=run.session_id, tools=[later], **facts)
    await until(second, "call_waiting")
    await second.steer("steer hunter2")
    await second.result()

    ways = ["start", "asked", "said", "old", "aside", "follow", "app", "result", "start", "steer"]
    assert [text for text, _ in seen] == [f"{way} hunter2" for way in ways]
    assert {(each.name, each.user_key, each.metadata["shop"], each.session_id) for _, each in seen} == {
        ("help", "ann", "7", run.session_id)
    }
    assert [each.run_id for _, each in seen] == [""] * 5 + [run.run_id] * 3 + ["", second.run_id]
    assert b"hunter2" not in file_bytes(db)
    assert ((await client.get_session(run.session_id)).title, model.requests[0].results) == ("start …", ["old …"])


async def test_a_block_tells_an_end_user_why_and_stores_nothing(hooked, db):
    def refuse(run, given):
        raise Block("no passwords here")

    service = await hooked(refuse, principal("shop") + JWT, token="shop", http=ANY_PORT)
    async with (
        Client(service.address, token=signed("ann")) as ann,
        http_client(service, signed("ann", "run read")) as http,
    ):
        with refused("INVALID_ARGUMENT", "the input is refused: no passwords here"):
            await ann.ask("hunter2", agent="help")
        message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "hunter2"}]}
        response = await http.post("/chat/help", json={"id": "c", "messages": [message]})
    assert (response.status_code, "no passwords here" in response.text) == (400, True)
    assert ([each async for each in service.client.list_sessions()], b"hunter2" in file_bytes(db)) == ([], False)


@pytest.mark.parametrize(
    ("hook", "words"),
    [
        (lambda run, given: int(given[0].text), "failed (ValueError)"),
        (lambda run, given: "text", "failed (TypeError)"),
        (lambda run, given: ["text"], "failed (TypeError)"),
        (lambda run, given: [], "a hook left it empty"),
        (lambda run, given: [pb.Block(thinking="hm")], "a block must hold text, an image or a document"),
    ],
)
async def test_it_fails_closed_and_the_log_does_not_quote_the_input(hooked, caplog, hook, words):
    client = (await hooked(hook)).client
    with refused("INVALID_ARGUMENT", words):
        await client.ask("hunter2")
    assert ([each async for each in client.list_sessions()], "hunter2" in caplog.text) == ([], False)
    assert any(each.levelno == logging.ERROR for each in caplog.records) == ("failed" in words)
    caplog.clear()


async def test_a_repeat_gets_its_first_answer_though_the_hook_answers_otherwise(hooked, model):
    numbers = count()
    client = (await hooked(lambda run, given: [*given, *blocks(f"visit {next(numbers)}")])).client
    model.script = ["Noted."]
    assert await client.start("hi", request_id="one") == await client.start("hi", request_id="one")
    with refused("ALREADY_EXISTS"):
        await client.start("something else", request_id="one")


def adds_a_number():
    """A hook that never answers the same twice."""
    numbers = count()
    return lambda run, given: blocks(f"{text_of(given)} (visit {next(numbers)})")


def hides(run, given):
    return blocks(text_of(given).replace("hunter2", "…").replace("hunter3", "…"))


async def test_an_id_that_is_used_again_is_refused_though_a_hook_adds_to_the_input(hooked, model):
    client, model.script = (await hooked(adds_a_number())).client, ["Noted."]
    await client.start("pay 100", request_id="one")
    with refused("ALREADY_EXISTS"):
        await client.start("pay 900", request_id="one")


async def test_a_repeat_stays_one_under_a_hook_that_both_hides_and_varies(hooked, model):
    adds, model.script = adds_a_number(), ["Noted."]
    client = (await hooked(lambda run, given: adds(run, hides(run, given)))).client
    assert await client.start("hunter2", request_id="one") == await client.start("hunter2", request_id="one")


@pytest.mark.parametrize("hook", [hides, adds_a_number()], ids=["hides", "adds"])
async def test_a_chats_queued_message_can_be_repeated_edited_and_edited_back(hooked, model, hook):
    service, began, may_end = await hooked(hook, http=ANY_PORT), asyncio.Event(), asyncio.Event()

    @tool(abortable=False)
    async def slow() -> str:
        began.set()
        await may_end.wait()
        return "done"

    model.script = [Call("slow"), "Noted."]
    await service.client.run("go", agent="help", tools=[slow], session_key="shop/1")
    await began.wait()
    counts = []
    async with http_client(service) as http:
        for cents in (100, 100, 900, 900, 100, 100):
            async with http.stream("POST", CHAT, json=both(CHAT, f"pay {cents} hunter2")):
                counts.append(len([each async for each in service.client.list_runs()]))
        async with http.stream("POST", CHAT, json=both(CHAT, "pay 900 hunter2")) as response:
            may_end.set()
            await response.aread()
    assert (counts, said(response)) == ([2, 2, 3, 3, 4, 4], "Noted.")
    assert (b"pay 900" in model.requests[1].raw, b"pay 100" in model.requests[1].raw) == (True, False)


@pytest.mark.parametrize("config", ["", 'redact = ["cards"]'])
async def test_a_chat_tells_a_repeat_from_an_edit_though_the_hook_answers_otherwise(hooked, model, config):
    service = await hooked(adds_a_number(), config, http=ANY_PORT)
    model.script = ["First.", "Second."]
    async with http_client(service) as http:
        texts = [f"pay {cents} by 4532015112830366" for cents in (100, 100, 900, 900)]
        replies = [said(await http.post(CHAT, json=both(CHAT, text))) for text in texts]
    assert replies == ["First.", "First.", "Second.", "Second."]


async def test_no_stored_id_or_digest_depends_on_what_a_hook_took_out(hooked, model, db):
    service, stored = await hooked(hides, http=ANY_PORT), []
    model.script = lambda request: "Noted."
    for password in ("hunter2", "hunter3"):
        service.db = db.with_name(f"{password}.db")
        await service.restart()
        await service.client.start(password, request_id="one")
        async with http_client(service) as http:
            await http.post(CHAT, json=both(CHAT, f"try {password}"))
        stored.append(sorted(row[:3] for row in (await rows_by_table(service.db))["requests"]))
    assert (len(stored[0]), stored[0]) == (2, stored[1])


async def test_it_is_called_once_for_each_request_on_the_http_port(hooked, model):
    seen = []
    service = await hooked(lambda run, given: seen.append((text_of(given), run.name, run.user_key)), http=ANY_PORT)
    model.script = lambda request: Call("later") if request.last_text.endswith("start") else "Noted."
    async with http_client(service) as http:

        async def send(**request):
            return (await http.post("/turnwire.v1.AgentService/Send", json=request)).raise_for_status().json()["ack"]

        async def wait(**more):
            agent = {"name": "help", "deferredTools": [{"name": "later"}]}
            ack = await send(start={"agent": agent, "userKey": "ann", "input": [{"text": "start"}], **more})
            run = await service.client.attach(ack["runId"])
            call = await until(run, "call_waiting")
            await until(run, "run_waiting")
            return run, call

        run, call = await wait(history=[{"role": "ROLE_USER", "content": [{"text": "history"}]}], sessionKey="shop/1")
        aside = {"sessionId": run.session_id, "onBusy": "ON_BUSY_ASIDE", "agent": {"name": "help"}}
        await send(start=aside | {"input": [{"text": "aside"}]})
        for path in (CHAT, AG_UI):
            said(await http.post(f"{path}?user_key=ann", json=both(path, "unseen", f"{path} aside")))
        await send(command={"runId": run.run_id, "followUp": {"content": [{"text": "follow"}]}})
        result = {"sessionId": run.session_id, "callId": call.call_id, "content": [{"text": "result"}]}
        await send(command={"resolveCall": result})
        await run.result()
        run, _ = await wait()
        await send(command={"runId": run.run_id, "steer": {"content": [{"text": "steer"}]}})
        await run.result()

        page = both(AG_UI, "start", threadId="other", tools=[{"name": "later"}])
        await http.post(f"{AG_UI}?user_key=ann", json=page)
        [call] = [each async for each in service.client.list_calls() if each.session_id != run.session_id]
        page["messages"] += ({"id": "o", "role": "tool", "toolCallId": call.call_id, "content": "page"},)
        await http.post(f"{AG_UI}?user_key=ann", json=page)
    ways = ["start", "history", "aside", f"{CHAT} aside", f"{AG_UI} aside", "follow", "result", "start", "steer"]
    assert seen == [(way, "help", "ann") for way in (*ways, "start", "page")]


async def test_with_no_hook_and_no_redact_nothing_is_looked_up_for_them(serve, model, monkeypatch):
    client, till, queries = (await serve()).client, Till(tier=Tier.ALWAYS_CONFIRM), []
    query = SqliteDatabase.query

    def noting(database, sql, *arguments):
        queries.extend(each for each in arguments if each in wanted)
        return query(database, sql, *arguments)

    model.script = [Call("pay"), Call("later"), Call("later", {"_again": True}), "Noted."]
    await client.host("shop", [till.tool, later]).start()
    ack = await client.start("go", toolsets=["shop"])
    async with client.watch(ack.session_id) as events:
        approval = await until(events, "approval_requested")
        wanted = (approval.approval_id, ack.run_id)
        monkeypatch.setattr(SqliteDatabase, "query", noting)
        await client.deny(approval.approval_id, "no")
        await client.resolve_call(ack.session_id, (await until(events, "call_waiting")).call_id, "done")
        await until(events, "call_waiting")
        await client.start("stop", session_id=ack.session_id, on_busy="steer")
    assert queries == [approval.approval_id]


async def test_a_write_never_gets_a_mark_in_place_of_a_value(serve, model, tmp_path):
    steps = '{ id = "a", tool = "account" }, { id = "b", tool = "pay", args = { to = "${a.text}" } }'
    (tmp_path / "payout.toml").write_text(f'toolsets = ["bank"]\nsteps = [{steps}]')
    client, paid = (await serve('redact = ["cards"]\nworkflows = ["payout.toml"]')).client, []

    @tool(tier=Tier.READ_ONLY)
    def account(of: str = "") -> str:
        return "4532015112830366"

    @tool
    def pay(to: str, memo: str = "") -> str:
        paid.append(to)
        return "paid"

    await client.host("bank", [account, pay]).start()
    mark = "[card ending 0366]"
    calls = [Call("account", {"of": mark}), Call("pay", {"to": mark}), Call("pay", {"to": "ann", "memo": f"by {mark}"})]
    model.script = [*calls, "Done."]
    await client.ask("go", toolsets=["bank"])
    read, refusal, _ = [each.last_text for each in model.requests[1:]]
    assert (mark in read, "only the placeholder" in refusal) == (True, True)
    payout = await (await client.attach((await client.start_workflow("payout")).run_id)).result()
    assert (paid, "only the placeholder" in payout.receipt.error.message) == (["ann"], True)


@pytest.mark.slow
async def test_a_file_whose_text_the_hook_changes_in_place_goes_on_as_that_text(hooked, model):
    def hide(run, given):
        given[0].document.extracted_text = given[0].document.extracted_text.replace("hunter2", "…")

    client = (await hooked(hide)).client
    model.script = ["Read."]
    result = await client.ask([Document(pdf(text), "application/pdf", "a") for text in ("it is hunter2", "other")])
    changed, other = [block.document for block in (await anext(client.list_messages(result.session_id))).content]
    assert (changed.media_type, "it is …" in changed.data.decode()) == ("text/plain", True)
    assert (other.media_type, "other" in other.extracted_text) == ("application/pdf", True)


async def test_the_top_levels_redact_and_the_agents_both_apply_to_what_the_hook_returns(hooked, model):
    config = 'redact = ["secrets"]\n[agents.strict]\nredact = [{ pattern = "EMP-\\\\d+" }]'
    client = (await hooked(lambda run, given: blocks(f"{text_of(given)} EMP-2"), config)).client
    model.script = lambda request: request.last_text
    assert (await client.ask("password=hunter22 EMP-1", agent="strict")).text == "password=" + " ".join(
        ["[redacted]"] * 3
    )
    assert (await client.ask("password=hunter22 EMP-1")).text == "password=[redacted] EMP-1 EMP-2"


async def test_a_pattern_that_stalls_refuses_input_and_withholds_a_result(serve, model):
    client = (await serve('redact = [{ pattern = "(a|aa)+$" }]')).client
    with refused("RESOURCE_EXHAUSTED", "a pattern of `redact` takes too long", "input"):
        await client.ask("a" * 60 + "!")

    @tool
    def look() -> str:
        return "a" * 60 + "!"

    result = (await client.invoke("look", tools=[look])).tool_result
    assert (result.status, "its result was withheld" in text_of(result.content)) == (pb.TOOL_STATUS_OK, True)


async def test_long_text_is_searched_off_the_event_loop(serve, model, monkeypatch):
    on_loop, find = [], cards.find

    def noting(text):
        on_loop.extend([threading.current_thread() is threading.main_thread()] * (len(text) > 5000))
        return find(text)

    @tool
    def look() -> str:
        return "y" * 9000

    monkeypatch.setattr(cards, "find", noting)
    model.script = [Call("look"), "Seen."]
    await (await serve('redact = ["cards"]')).client.ask("x" * 9000, tools=[look])
    assert on_loop == [False, False]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ('redact = ["cards", "card"]', 'redact.1: give "cards", "secrets" or'),
        ('[agents.a]\nredact = [{ pattern = "(" }]', 'agents.a.redact.0: "(" is not a "regex"'),
        ('redact = [{ pattern = "a{99999}" }]', "redact.0: its patterns are too long"),
        ('redact = [{ pattern = "" }]', "redact.0: give"),
        ('redact = [{ pattern = "a", with = "b" }]', "redact.0: give"),
    ],
)
def test_a_bad_entry_is_refused_with_its_place(tmp_path, config, words):
    (file := tmp_path / "turnwire.toml").write_text(config)
    with pytest.raises(ConfigError) as raised:
        load_config(file)
    assert words in str(raised.value)
