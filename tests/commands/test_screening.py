"""The hook `before_input`, and the settings and limits of `redact`."""

import logging
import sys
import threading
from itertools import count
from types import SimpleNamespace

import pytest

from tests.support.events import until
from tests.support.gating import blocks, principal, refused
from tests.support.pdfs import pdf
from tests.support.stores import file_bytes
from tests.support.web import ANY_PORT, JWT, http_client, signed
from turnwire import Client, Deferred, Document, text_of, tool
from turnwire import v1 as pb
from turnwire.testing import Call
from turnwire_server.config import load_config
from turnwire_server.plugins import Block
from turnwire_server.redaction import cards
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
