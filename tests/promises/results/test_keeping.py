"""A long result is kept whole and once, and all who read results still get something that they can use."""

import asyncio
import json

import psutil
import pytest

from tests.support.events import of, replay, results, statuses, until
from tests.support.long_results import CSV, MIDDLE, TOTAL, answers, read, stored_bytes, summarise, table, total
from tests.support.rehearsals import gist, script, step
from tests.support.rules import rule
from tests.support.stores import file_bytes
from tests.support.web import ANY_PORT, JWT, http_client, service_token, signed
from turnwire import Client, Deferred, Document, OutcomeUnknown, Tier, ToolOutput, text_of, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Reply
from turnwire_server.tools import results as limits

LARGE, LARGE_TOTAL = table(45_000)
"""Too large for an event."""


@pytest.mark.parametrize("given", [CSV, Document(CSV.encode(), "text/csv", "a.csv")], ids=["text", "document"])
async def test_forks_of_forks_share_it_and_keep_it(client, model, db, given):
    model.script = [Call("export", {"_i": "To add it up"}), "Done."]
    session_id = (await client.ask("Export.", tools=[tool(lambda: given, name="export")], user_key="ann")).session_id
    await summarise(client, model, session_id)
    for _ in range(2):
        fork = await client.fork_session(session_id)
        assert await stored_bytes(db) < 2 * len(CSV)
        await client.delete_session(session_id)
        session_id = fork.session_id
    assert await answers(client, model, [total()], session_id) == [TOTAL]
    await client.erase_user("ann")
    assert MIDDLE.encode() not in file_bytes(db)


@pytest.mark.parametrize("is_late", [False, True])
async def test_a_supplied_or_late_result(client, model, db, is_late):
    def export():
        if is_late:
            raise OutcomeUnknown("the line went dead")
        return Deferred()

    model.script = [Call("export"), "Done."]
    run = await client.run("Export.", tools=[export])
    call = await until(run, "call_unknown" if is_late else "call_waiting")
    if is_late:
        await run.result()
    await client.resolve_call(run.session_id, call.call_id, CSV)
    await run.result()
    number = 1 + is_late
    assert await answers(client, model, [total(f"result({number})")], run.session_id) == [TOTAL]
    assert f"This is result {number}." in model.requests[-1].raw.decode()
    fork = await client.fork_session(run.session_id)
    assert await answers(client, model, [total(f"result({number})")], fork.session_id) == [TOTAL]
    assert MIDDLE.encode() not in model.requests[-1].raw and await stored_bytes(db) < 1.5 * len(CSV)


async def test_a_skip_and_a_recap_quote_only_its_start_and_rules_get_all(serve, model, db):
    client = (await serve(rule(f"results('export').exists(r, r.text.contains('{MIDDLE}'))", "pay"))).client
    tools = [tool(lambda: CSV, name="export"), tool(lambda: "paid", name="pay")]
    model.script = ["Hello.", Call("export"), Call("export"), "Done."]
    first = await client.ask("Hello.")
    cut = (await replay(client, first.session_id))[-1].sequence
    await client.ask("Export.", session_id=first.session_id, tools=tools)
    assert statuses(await replay(client, first.session_id)) == ["ok", "skipped"]
    assert "customer 1\\n" in json.dumps(model.requests[-1].results[1])
    fork = await client.fork_session(first.session_id, through_sequence=cut)
    await client.delete_session(first.session_id)
    assert await answers(client, model, [Call("pay")], fork.session_id, tools=tools) == ["paid"]
    assert b"customer 1" in model.requests[-1].raw and await stored_bytes(db) < 1.5 * len(CSV)


async def test_a_sub_agents_result_is_its_own(client, model, db, export):
    calls = [Call("delegate", {"task": "Add up."}), Call("export"), total(), "It is done.", read(match=MIDDLE), "Done."]
    model.script = calls
    result = await client.ask("Go.", tools=[export], builtin_tools=["delegate", "run_code"])
    assert model.requests[3].results[1] == TOTAL and "no line matches" in model.requests[-1].results[1]
    assert "read_result" not in model.requests[-1].tools
    await client.fork_session(result.session_id)
    assert await stored_bytes(db) < 1.5 * len(CSV)


async def test_hooks_and_redact_get_all_of_it(plugged, model):
    seen = []
    secret = CSV.replace(MIDDLE, "card 4242 4242 4242 4242, of Ann")

    def rewrite(_, output):
        seen.append(text_of(output.content))
        return pb.ToolOutput(content=[pb.Block(text=seen[-1].replace("Ann", "someone"))])

    client = await plugged('redact = ["cards"]', after_tool=rewrite)
    tools = [tool(lambda: secret, name="export")]
    _, found = await answers(client, model, [Call("export"), read(match="card")], tools=tools, after_tool=rewrite)
    assert all(text.endswith(CSV[-100:]) and "4242 4242" not in text for text in seen[:2])
    assert "of someone" in found and "4242 4242" not in found


async def test_a_long_failure_is_masked_all_through(client, model):
    def export():
        return ToolOutput("".join(f"GET /a?api_key=hunter{row}2 failed\n" for row in range(4000)), is_error=True)

    result = await client.invoke("export", tools=[export])
    assert "hunter" not in result.text and result.text.count("api_key=*** failed\n") == 4000


@pytest.mark.slow
async def test_past_the_limit_the_caller_is_warned(client, model):
    too_long = "é" * (limits.MAX_TEXT_BYTES // 2 + 1)
    model.script = [Call("export"), "Done."]
    result = await client.ask("Go.", tools=[tool(lambda: too_long, name="export")])
    log = await replay(client, result.session_id)
    assert results(log)[0].truncated and "result of export" in of(log, "warning")[0].message
    assert "was too large and was cut" in model.requests[-1].results[0]


async def test_a_host_that_takes_only_small_frames_has_seen_all_that_is_kept(client):
    stream = client.stubs.tool.Host()
    await stream.write(pb.HostRequest(hello=pb.Hello(instance_id="old")))
    await stream.write(pb.HostRequest(register=pb.Toolset(name="guard", after_tool_hook=True)))
    await stream.read()
    tools = [tool(lambda: "x" * (5 << 20), name="export")]
    invoking = asyncio.create_task(client.invoke("export", tools=tools, toolsets=["guard"]))
    frame = await stream.read()
    await stream.write(pb.HostRequest(hook_reply=pb.HookReply(hook_id=frame.hook_call.hook_id)))
    result = await invoking
    assert 3 << 20 < frame.ByteSize() < 4 << 20
    assert result.tool_result.truncated and result.text == text_of(frame.hook_call.output.content)


async def test_programs_get_it_whole_or_as_a_blob(serve, model):
    service = await serve('[agents.clerk]\ntoolsets = ["books"]', http=ANY_PORT)
    client = service.client
    await client.host("books", [tool(lambda: LARGE, name="export")]).start()
    invoked = await client.invoke("export", agent="clerk")
    assert (invoked.text, invoked.tool_result.truncated) == (LARGE, False)
    [block] = results(await replay(client, invoked.session_id))[0].content
    assert block.blob.text_start == LARGE[:2000] and await client.blob(invoked.session_id, block.blob) == LARGE.encode()

    model.script = [Call("export"), "Done."]
    async with http_client(service) as http:
        said = {"id": "1", "role": "user", "parts": [{"type": "text", "text": "Export."}]}
        streamed = await http.post("/chat/clerk", json={"id": "chat", "messages": [said]})
        page = await http.get(f"/console/runs/{invoked.run_id}")
    for response in (streamed, page):
        assert "customer 1" in response.text and len(response.text) < 50_000


async def test_an_end_user_gets_a_blob_and_it_does_not_fill_their_session(serve, model):
    config = '[agents.clerk]\ntoolsets = ["books"]\n[end_user_limits]\nmax_session_mib = 1'
    service = await serve(f"{config}\n{JWT}allow_services = true", token=service_token())
    await service.client.host("books", [tool(lambda: LARGE, name="export")]).start()
    model.script = [Call("export"), "Done.", "Still here."]
    async with Client(service.address, token=signed("ann", "run read")) as ann:
        session_id = (await ann.ask("Export.", agent="clerk")).session_id
        assert (await ann.ask("And now?", agent="clerk", session_id=session_id)).text == "Still here."
        [block] = results(await replay(ann, session_id))[0].content
        assert await ann.blob(session_id, block.blob) == LARGE.encode()
    exported = [frame.event async for frame in service.client.export_user("ann")]
    assert results(exported)[0].content == [block]


async def test_a_retry_of_a_dead_letter_reads_it(client, model, export):
    model.script = [Call("export"), Failure(401)]
    await client.host("books", [export]).start()
    dead = await client.ask("Go.", toolsets=["books"], builtin_tools=["run_code"])
    model.script = [total(), "Done."]
    await (await client.attach((await client.retry_run(dead.run_id)).run_id)).result()
    assert model.requests[-1].results[-1] == TOTAL and "read_result" in model.requests[-1].tools


async def test_a_workflow_reads_a_long_result_by_code(serve, tmp_path):
    (tmp_path / "flows").mkdir()
    source = json.dumps(total().arguments["code"])
    steps = f"""
        toolsets = ["books"]
        builtin_tools = ["run_code"]
        steps = [
            {{ id = "rows", tool = "export" }},
            {{ id = "sum", tool = "run_code", if = "rows.status == 'ok'", args.code = {source} }},
        ]"""
    (tmp_path / "flows/add.toml").write_text(f'output = "${{sum.text}}"\n{steps}')
    (tmp_path / "flows/quote.toml").write_text(f'output = "${{size(rows.text)}}"\n{steps}')
    client = (await serve('workflows = ["flows"]')).client
    await client.host("books", [tool(lambda: LARGE, name="export")]).start()
    added, quoted = [await (await client.start_workflow(name, {})).result() for name in ("add", "quote")]
    assert added.output == LARGE_TOTAL
    assert "the result of 'rows' is too long for an expression" in quoted.receipt.error.message


async def test_a_rehearsal_reads_results_of_its_own_run_and_of_earlier_ones(client, model, export):
    model.script = script
    await client.host("books", [export]).start()
    await client.put_agent("clerk", toolsets=["books"], builtin_tools=["run_code"])
    first = await client.ask(step("export") + step("run_code", **total().arguments), agent="clerk")
    await client.ask(step("read_result", n=1, match=MIDDLE), agent="clerk", session_id=first.session_id)
    real = {request.results[-1] for request in model.requests if request.results}
    del model.requests[:]
    assert [gist(case) for case in (await client.rehearse("clerk")).cases] == [["same"], ["same"]]
    assert {request.results[-1] for request in model.requests if request.results} == real > {TOTAL}


async def test_a_loop_on_one_long_result_is_still_noticed(client, model, export):
    model.script = lambda _: Reply(calls=[Call("export")])
    result = await client.ask("Go.", tools=[export], max_repeats=2, max_steps=10)
    assert result.receipt.steps < 10


@pytest.mark.slow
async def test_a_session_holds_none_of_them_in_memory(spawn, model):

    server = await spawn(env={"MALLOC_ARENA_MAX": "1"})
    text, sizes = "a,1\n" * (3 << 18), []

    @tool(tier=Tier.READ_ONLY)
    def export(page: int):
        sizes.append(psutil.Process(server.process.pid).memory_info().rss >> 20)
        return f"{page}\n{text}"

    model.script = [Reply(calls=[Call("export", {"page": page}) for page in range(24)]), "Done."]
    async with Client(server.address) as client:
        result = await client.ask("Go.", tools=[export], sequential_tools=True)
        await client.fork_session(result.session_id)  # It is past the limit of what a fork copies.
    assert min(sizes[-4:]) - min(sizes[4:8]) < 24, sizes
