"""With `redact`, a card that comes in as text by any way is in no byte that the server keeps or sends on."""

import asyncio
import json
import logging
import re
from contextlib import AsyncExitStack
from hashlib import sha256

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.support.events import of, replay, results, until
from tests.support.gating import Till, blocks, refused
from tests.support.mcp_servers import as_toml, odd_server
from tests.support.office import word_file, workbook
from tests.support.pdfs import pdf
from tests.support.receiver import Receiver
from tests.support.stores import file_bytes, rows_by_table
from tests.support.web import ANY_PORT, http_client
from turnwire import Deferred, Deny, Document, OutcomeUnknown, Tier, ToolContext, ToolOutput, text_of, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Reply
from turnwire_server.config import load_config
from turnwire_server.telemetry.gen_ai import GenAiTelemetry

CARD = "4532015112830366"
SAID = "card 4532 0151 1283 0366"
KEPT = "card [card ending 0366]"
ANY_FORM = re.compile(rb"4532\D{0,6}0151|0151\D{0,6}1283")
HELP = '[agents.help]\nredact = ["cards"]\nworkspace = "files"\nbuiltin_tools = ["delegate", "calculator"]\n'
PAY = pb.Toolset(name="bank", tools=[pb.ToolDefinition(name="pay", input_schema_json='{"type":"object"}')])


@pytest.fixture
async def watched(serve, model, db, caplog, tmp_path):
    """Gives a server whose agent `help` redacts cards. `await service.leaks()` says where the card has got to."""
    caplog.set_level(logging.DEBUG, "turnwire_server")
    (tmp_path / "files").mkdir()
    spans, tracers = InMemorySpanExporter(), TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    async with AsyncExitStack() as stack:
        receiver = await stack.enter_async_context(Receiver())

        async def start(before="", after=""):
            telemetry = GenAiTelemetry(tracers, record_content=True)
            service = await serve(f"{before}\n{HELP}{after}\n{receiver.config()}", http=ANY_PORT, telemetry=telemetry)

            async def leaks():
                model.script = ["last"]
                last = await service.client.ask("the last run")
                hooks = [await receiver.next()]
                while hooks[-1]["run_id"] != last.run_id:
                    hooks.append(await receiver.next())
                places = {
                    "files": file_bytes(db),
                    "rows": repr(await rows_by_table(db)).encode(),
                    "log": (caplog.text + repr([vars(each) for each in caplog.records])).encode(),
                    "traces": "".join(each.to_json() for each in spans.get_finished_spans()).encode(),
                    "webhooks": json.dumps(hooks).encode(),
                    "model": b"".join(each.raw for each in model.requests),
                }
                return {name for name, data in places.items() if ANY_FORM.search(data)}

            service.leaks = leaks
            return service

        yield start


async def said_in(client, session_id, *roles):
    messages = [each async for each in client.list_messages(session_id)]
    return [text_of(each.content) for each in messages if each.role in (roles or [pb.ROLE_USER])]


async def test_the_search_finds_a_card_that_no_redact_covers(watched, model):
    service = await watched()
    model.script = [SAID]
    await service.client.ask(SAID)
    assert await service.leaks() >= {"files", "rows", "traces", "webhooks", "model"}


async def test_a_start_with_all_that_it_can_carry(watched, model, tmp_path):
    service = await watched()
    client = service.client
    (tmp_path / "files" / "note.txt").write_text(SAID)
    model.script = lambda request: request.last_text
    call = pb.ToolCall(call_id="c", tool_name="pay", arguments_json=f'{{"card": {CARD}}}')
    history = [
        pb.Message(role=pb.ROLE_USER, content=blocks(SAID)),
        pb.Message(role=pb.ROLE_ASSISTANT, content=[*blocks(SAID), pb.Block(tool_call=call)]),
        pb.Message(
            role=pb.ROLE_TOOL, content=[{"tool_result": {"call_id": "c", "status": 1, "content": blocks(CARD)}}]
        ),
    ]
    texts = {"metadata": {"a": SAID, CARD: "b"}, "signals": {"a": SAID}, "instructions": SAID}
    first = await client.ask(f"{SAID} @file:note.txt", agent="help", history=history, title=SAID, **texts)
    typed, attached = [each async for each in client.list_messages(first.session_id)][3].content
    assert typed.text == f"{KEPT} @file:note.txt"
    assert attached.text == f"--- @file:note.txt ---\n{KEPT}\n--- end of @file:note.txt ---"
    assert (await client.get_session(first.session_id)).title == KEPT

    # A title is cut in the middle of this card.
    second = await (await client.run(f"{'x' * 44} {CARD}", agent="help")).result()
    assert second.text == f"{'x' * 44} [card ending 0366]"
    fork = await client.fork_session(second.session_id, title=SAID)
    assert (fork.title, (await client.ask(SAID, agent="help", session_id=fork.session_id)).text) == (KEPT, KEPT)
    with refused("INVALID_ARGUMENT", f"the document '{KEPT}' is empty"):
        await client.ask(Document(b"", "text/plain", SAID), agent="help")
    assert not await service.leaks()


async def test_a_named_file_that_is_cut_short_leaves_no_part_of_a_card(watched, model, tmp_path):
    service = await watched(after='[models."scripted:m"]\ncontext_window = 8000\n')
    model.script = lambda request: "Read."
    for shift in (0, 12):
        (tmp_path / "files" / "long.txt").write_text("x" * shift + f"{SAID}, " * 2000)
        await service.client.ask("@file:long.txt", agent="help")
        assert KEPT in model.requests[-1].last_text and "[Cut short.]" in model.requests[-1].last_text
        assert "card 4" not in model.requests[-1].last_text
    assert not await service.leaks()


async def test_a_request_that_names_no_agent_keeps_its_sessions_redact(watched, model):
    """Such as a steer that finds its run ended."""
    service = await watched()
    client, model.script = service.client, lambda request: "Noted."
    here = {"session_id": (await client.ask("hi", agent="help")).session_id}

    @tool
    def look() -> str:
        return SAID

    for _ in range(2):
        await client.ask(SAID, on_busy="steer", **here)
    await client.invoke("look", tools=[look], **here)
    assert await said_in(client, **here) == ["hi", KEPT, KEPT]
    assert not await service.leaks()


async def test_instructions_and_reasons_beside_a_turn(watched, model):
    service = await watched()
    client, model.script = service.client, lambda request: "Noted."
    stubs, agent = client.stubs, pb.Agent(name="help", instructions=SAID)
    session_id = (asked := await client.ask("hi", agent="help")).session_id
    await client.rate_run(asked.run_id, -1, SAID)
    await stubs.tool.Invoke(pb.InvokeRequest(agent=agent, tool_name="calculator", arguments_json='{"expression":"1"}'))
    await stubs.session.CompactSession(pb.CompactSessionRequest(session_id=session_id, agent=agent))
    switch = pb.KillSwitch(tool_pattern="pay", reason=SAID)
    await stubs.admin.SetKillSwitch(pb.SetKillSwitchRequest(kill_switch=switch, engaged=True))
    assert not await service.leaks()


async def test_what_is_made_from_a_conversation_has_only_the_mark(watched, model):
    """An approval's origins and later words, the search index, the memory, a summary and a fork to another agent."""
    service = await watched(after="review_memory = true\n")
    client, till = service.client, Till(tier=Tier.ALWAYS_CONFIRM)
    model.script = lambda request: Call("pay", {"cents": 7}) if request.last_text[:5] == "pay 7" else request.last_text
    run = await client.run(f"pay 7 by {SAID}", agent="help", tools=[till.tool], user_key="ann")
    await until(run, "approval_requested")
    await client.ask(SAID, session_id=run.session_id, on_busy="aside")
    [approval] = [each async for each in client.list_approvals()]
    assert list(approval.said_since) == [KEPT]
    await run.approve(approval.approval_id)
    await run.result()
    await client.ask("again", session_id=(await client.fork_session(run.session_id)).session_id)
    await client.stubs.session.CompactSession(pb.CompactSessionRequest(session_id=run.session_id))
    assert not await service.leaks()


@pytest.mark.slow
async def test_a_document_with_a_match_is_replaced_by_its_text_and_stays_a_document(watched, model):
    service = await watched()
    files = [pdf(SAID), workbook([SAID]), word_file(SAID), SAID.encode("utf-16")]
    clean = pdf("nothing")
    given = [Document(data, "text/csv", f"{CARD}.x") for data in (*files, clean)]

    @tool
    def scan() -> Document:
        return Document(pdf(SAID), "application/pdf", "scan")

    model.script = [Call("scan"), "Read."]
    result = await service.client.ask(given, agent="help", tools=[scan])
    asked, _, answer, _ = [each async for each in service.client.list_messages(result.session_id)]
    *replaced, renamed = [block.document for block in (*answer.content[0].tool_result.content, *asked.content)]
    assert [(each.media_type, KEPT.encode() in each.data) for each in replaced] == [("text/plain", True)] * 5
    assert (renamed.data, {each.name for each in (*replaced[1:], renamed)}) == (clean, {"[card ending 0366].x"})
    assert not await service.leaks()


async def test_input_for_a_live_run_even_from_a_start_that_names_no_agent(watched, model):
    service, till = await watched(), Till(tier=Tier.ALWAYS_CONFIRM)
    client = service.client
    model.script = lambda request: Call("pay") if request.last_text == "pay" else "Noted."
    run = await client.run("pay", agent="help", tools=[till.tool])
    approval = await until(run, "approval_requested")
    here = {"session_id": approval.session_id}
    await client.ask(f"aside {SAID}", on_busy="aside", **here)
    await run.append_message(SAID, label=CARD)
    await run.follow_up(f"follow {SAID}")
    with refused("INVALID_ARGUMENT", "give a token", "approve_edited.arguments_json"):
        await run.approve(approval.approval_id, arguments={"cents": int(CARD)})
    await run.deny(approval.approval_id, SAID)
    await run.result()

    run = await client.run("pay", agent="help", tools=[till.tool], **here)
    await until(run, "approval_requested")
    await client.ask(f"start {SAID}", on_busy="steer", **here)
    run = await client.run("pay", agent="help", tools=[till.tool], **here)
    await until(run, "approval_requested")
    await run.steer(f"steer {SAID}")
    await run.result()

    for stop in ("interrupt", "abort"):
        run = await client.run("pay", agent="help", tools=[till.tool], **here)
        await until(run, "approval_requested")
        later = await client.run(f"{stop} {SAID}", agent="help", on_busy=stop.replace("abort", "queue"), **here)
        if stop == "abort":
            await run.pause(SAID)
            await run.abort(SAID)
        await later.result()
    ways = ["aside", "follow", "start", "steer", "interrupt", "abort"]
    assert [each for each in await said_in(client, **here) if each != "pay"] == [f"{way} {KEPT}" for way in ways]
    assert (till.paid, await service.leaks()) == ([], set())


@pytest.mark.slow
async def test_a_decision_in_a_run_with_no_model(watched):
    service, till = await watched(), Till(tier=Tier.ALWAYS_CONFIRM)
    waiting = await service.client.invoke("pay", agent="help", tools=[till.tool])
    [approval] = waiting.pending_approvals
    with refused("INVALID_ARGUMENT", "give a token", "approve_edited.arguments_json"):
        await service.client.approve(approval.approval_id, arguments={"cents": int(CARD)})
    denial = pb.Command(request_id="r", decide=pb.Decide(approval_id=approval.approval_id, reason=SAID))
    for _ in ("first", "again, once the run has ended"):
        await service.client.stubs.agent.Send(pb.SendRequest(command=denial))
        await service.client.wait(waiting)
    assert not await service.leaks()


async def test_the_http_port_and_a_pages_results(watched, model):
    service = await watched()
    model.script = lambda request: Call("form") if request.last_text == "fill" else f"Got {request.last_text}"
    message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": SAID}]}
    thread = {"threadId": "t", "runId": "r", "tools": [{"name": "form"}]}
    async with http_client(service) as http:
        start = {"agent": {"name": "help"}, "input": [{"text": SAID}]}
        assert (await http.post("/turnwire.v1.AgentService/Ask", json={"start": start})).json()["text"] == f"Got {KEPT}"
        assert "0366" in (await http.post("/chat/help", json={"id": "c", "messages": [message]})).text
        messages = [{"id": "m", "role": "user", "content": SAID}]
        assert "0366" in (await http.post("/ag-ui/help", json=thread | {"messages": messages})).text
        messages.append({"id": "n", "role": "user", "content": "fill"})
        await http.post("/ag-ui/help", json=thread | {"messages": messages})
        [call] = [each async for each in service.client.list_calls()]
        messages.append({"id": "o", "role": "tool", "toolCallId": call.call_id, "content": SAID})
        await http.post("/ag-ui/help", json=thread | {"messages": messages})
    assert model.requests[-1].results == [KEPT]
    assert not await service.leaks()


async def test_a_chat_tells_a_repeat_from_an_edit(watched, model):
    service = await watched()
    model.script = lambda request: "Noted."
    async with http_client(service) as http:
        for text in (f"pay 10 by {SAID}", f"pay 10 by {SAID}", f"pay 20 by {SAID}"):
            message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": text}]}
            assert "Noted" in (await http.post("/chat/help", json={"id": "c", "messages": [message]})).text
    assert [each.last_text for each in model.requests] == [f"pay 10 by {KEPT}", f"pay 20 by {KEPT}"]


async def test_a_chats_queued_message_can_be_edited_to_another_of_its_size(watched, model):
    service, began, may_end = await watched(), asyncio.Event(), asyncio.Event()

    @tool(abortable=False)
    async def slow() -> str:
        began.set()
        await may_end.wait()
        return "done"

    model.script = lambda request: Call("slow") if request.last_text == "go" else "Noted."
    run = await service.client.run("go", agent="help", tools=[slow], session_key="c")
    await began.wait()
    async with http_client(service) as http, asyncio.TaskGroup() as group:
        for text in (f"pay 10 by {SAID}", f"pay 20 by {SAID}"):
            message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": text}]}
            group.create_task(http.post("/chat/help", json={"id": "c", "messages": [message]}))
            count = 2 if "10" in text else 3
            while len([each async for each in service.client.list_runs()]) < count:
                await asyncio.sleep(0.01)
        may_end.set()
    assert await said_in(service.client, run.session_id) == ["go", f"pay 20 by {KEPT}"]


async def test_no_stored_digest_lets_a_card_be_guessed(watched, model, db):
    """A guess with the right last digits must look just like the truth."""
    service = await watched()
    model.script = lambda request: "Noted."

    async def stored_for(card):
        start = pb.Start(request_id="one", agent=pb.Agent(name="help"), input=blocks(f"pay 10 by {card}"))
        ack = (await service.client.stubs.agent.Send(pb.SendRequest(start=start))).ack
        assert sha256(b"Start" + start.SerializeToString(deterministic=True)).digest() not in file_bytes(db)
        message = {"id": "m", "role": "user", "parts": [{"type": "text", "text": card}]}
        async with http_client(service) as http:
            await http.post("/chat/help", json={"id": "c", "messages": [message]})
        assert (await service.client.stubs.agent.Send(pb.SendRequest(start=start))).ack == ack
        start.input[0].text = f"pay 20 by {card}"
        with refused("ALREADY_EXISTS"):
            await service.client.stubs.agent.Send(pb.SendRequest(start=start))
        return sorted(row[:3] for row in (await rows_by_table(db))["requests"])

    first = await stored_for(CARD)
    service.db = db = db.with_name("other.db")
    await service.restart()
    assert (len(first), await stored_for("4532015112910366")) == (2, first)


@pytest.mark.slow
async def test_results_from_every_source(watched, model):
    service = await watched(after='mcp_servers = ["odd"]\n' + as_toml(odd=odd_server("verbatim")))

    @tool(tier=Tier.ALWAYS_CONFIRM, preview=lambda: SAID)
    async def look(context: ToolContext) -> ToolOutput:
        context.progress(SAID)
        return ToolOutput({"card": int(CARD)}, details={"card": int(CARD)})

    @tool
    def crash() -> str:
        raise RuntimeError(SAID)

    @tool
    def long() -> str:
        return f"{'x' * 99_785} {CARD} {'x' * 1000}"

    @tool
    def denied() -> str:
        return "never"

    @tool(reconcile=lambda context: SAID)
    def unsure() -> str:
        raise OutcomeUnknown(SAID)

    @tool
    def later() -> Deferred:
        return Deferred()

    # The model's own words are not redacted, so it spells the card in a way that the search passes over.
    escaped = "".join(f"\\u003{digit}" for digit in CARD)
    calls = [Call(name) for name in ("look", "crash", "long", "denied", "unsure", "later")]
    calls += [Call("reply", {"json": f'{{"content": [{{"type": "text", "text": "card {escaped}"}}]}}'})]
    calls += [Call("calculator", {"expression": f"{int(CARD) // 2} * 2"}), Call("delegate", {"task": "child"})]

    def script(request):
        if request.last_text in ("go", "child"):
            return Reply(calls=calls) if request.last_text == "go" else Call("crash")
        return request.last_text

    model.script = script
    hooks = {"before_tool": lambda call: Deny(SAID) if call.tool_name == "denied" else None}
    run = await service.client.run("go", agent="help", tools=[look, crash, long, denied, unsure, later], **hooks)
    events = []
    async for event in run:
        events.append(event)
        if event.HasField("approval_requested"):
            assert event.approval_requested.preview == KEPT
            await run.approve(event.approval_requested.approval_id)
        elif event.HasField("call_waiting"):
            await run.resolve_call(event.call_waiting.call_id, ToolOutput(SAID, details=[int(CARD)]))
    by_tool = {each.tool_name: each for each in results(events)}
    assert json.loads(text_of(by_tool["look"].content)) == {"card": "[card ending 0366]"}
    assert json.loads(by_tool["look"].details_json) == {"card": "[card ending 0366]"}
    assert json.loads(by_tool["later"].details_json) == ["[card ending 0366]"]
    assert {name for name, each in by_tool.items() if "[card ending" not in text_of(each.content)} == set()
    assert KEPT in [each.text for each in of(events, "tool_progress")]
    assert KEPT in (await said_in(service.client, run.session_id, pb.ROLE_NOTE))[-1]
    assert not await service.leaks()


async def host_with_a_call(service, run):
    stream = service.client.stubs.tool.Host()
    await stream.write(pb.HostRequest(hello=pb.Hello(instance_id="one")))
    await stream.write(pb.HostRequest(register=PAY))
    await stream.read()
    started = await run()
    while not (frame := await stream.read()).calls:
        pass
    return stream, started, frame.calls[0].token


async def answer(stream, token):
    output = pb.ToolOutput(content=blocks(SAID), details_json=CARD)
    await stream.write(pb.HostRequest(results=[pb.CallResult(token=token, output=output)]))
    while token not in (await stream.read()).acked_tokens:
        pass


@pytest.mark.parametrize("delegated", [False, True])
async def test_a_hosts_result_that_comes_after_its_run_has_ended(watched, model, delegated):
    service = await watched(after="[timeouts]\ncancel = 0.01\n")
    client = service.client
    model.script = [*[Call("delegate", {"task": "pay"})] * delegated, Call("pay"), "Noted."]
    stream, run, token = await host_with_a_call(service, lambda: client.run("go", agent="help", toolsets=["bank"]))
    await run.abort()
    await run.result()
    await answer(stream, token)
    await client.ask("and?", session_id=run.session_id)
    assert KEPT.encode() in model.requests[-1].raw
    assert not await service.leaks()


async def test_a_hosts_result_that_no_worker_waits_for(watched, model):
    """Another instance's result takes the way of one that came to another replica."""
    service = await watched()
    client = service.client
    model.script = [Call("pay"), "Paid."]
    first, run, token = await host_with_a_call(service, lambda: client.run("go", agent="help", toolsets=["bank"]))
    second = client.stubs.tool.Host()
    await second.write(pb.HostRequest(hello=pb.Hello(instance_id="two")))
    await answer(second, token)
    await run.result()
    assert of(await replay(client, run.session_id), "tool_returned") and model.requests[-1].results == [KEPT]
    assert not await service.leaks()
    first.cancel()


async def test_arguments_are_refused_since_a_tool_must_not_get_other_ones(watched, model, tmp_path):
    step = '[[steps]]\nid = "a"\nagent = "help"\nprompt = "${input.note}"'
    (tmp_path / "triage.toml").write_text(f'events = ["mail"]\ninput = {{ note = "" }}\n{step}')
    service, till = await watched('workflows = ["triage.toml"]'), Till()
    client = service.client
    with refused("INVALID_ARGUMENT", "give a token", "arguments_json"):
        await client.invoke("pay", {"cents": int(CARD)}, agent="help", tools=[till.tool])
    await client.invoke("pay", {"cents": 5}, agent="help", tools=[till.tool], metadata={"a": SAID})
    for value in (CARD, int(CARD)):
        with refused("INVALID_ARGUMENT", "give a token", "input_json"):
            await client.emit("mail", {"note": value})
    model.script = lambda request: "Noted."
    for ack in (
        *await client.emit("mail", {"note": SAID}),
        await client.start_workflow("triage", {"note": SAID}, metadata={"a": SAID}),
    ):
        await (await client.attach(ack.run_id)).result()
    assert (till.paid, [each.last_text for each in model.requests]) == ([5], [KEPT, KEPT])
    assert not await service.leaks()


async def test_a_reload_reaches_new_input_and_the_retry_of_a_dead_letter(watched, model):
    service = await watched()
    client = service.client

    @tool
    def look() -> str:
        return SAID

    await client.host("shop", [look]).start()
    model.script = [Failure(401)]
    dead = await client.ask("go", toolsets=["shop"])
    assert dead.receipt.stop_reason == pb.STOP_REASON_DEAD_LETTER
    service.config.write_text(f'redact = ["cards"]\n{service.config.read_text()}')
    service.server.reload(lambda: load_config(service.config))
    model.script = [Call("look"), "Seen.", "Noted."]
    await (await client.attach((await client.retry_run(dead.run_id)).run_id)).result()
    assert model.requests[-1].results == [KEPT]
    await client.ask(SAID)
    assert model.requests[-1].last_text == KEPT
    assert not await service.leaks()
