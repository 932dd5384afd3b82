"""What a model is shown of a long result, and what `read_result` and `run_code` let it see."""

import re

import pytest

from tests.support.events import of, replay, until
from tests.support.long_results import CSV, MIDDLE, TOTAL, answers, code, read, summarise, total
from tests.support.rules import STRANGER, rule
from turnwire import Deny, Document, Tier, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Reply

SHORT = tool(lambda: "short", name="short", tier=Tier.READ_ONLY)


async def test_the_model_gets_the_ends_the_size_and_the_way_to_read_on(serve, model, export):
    service = await serve()
    model.script = [Call("short"), Call("export"), read(2, offset=20, length=10), read(-1, match="CUSTOMER 3000"), "Ok"]
    result = await service.client.ask("Go.", tools=[SHORT, export], allowed_tools=["short", "export"])
    _, shown, part, lines = model.requests[-1].results
    start, notice, end = re.split(r"\n\[(.*)]\n", shown)
    assert CSV.startswith(start) and start.endswith("\n") and CSV.endswith(f"\n{end}") and len(shown) < 9000
    assert f"result 2. It has {len(CSV):,} characters in 6,001 lines" in notice
    assert f"read_result with n=2 and offset={len(start)}" in notice and "run_code" not in notice
    assert part == f"[Result 2: characters 20 to 30 of {len(CSV)}. Go on with offset=30.]\n{CSV[20:30]}"
    assert lines.splitlines()[1:] == [f"{CSV.index(MIDDLE)}: {MIDDLE}"]
    assert ["read_result" in request.tools for request in model.requests] == [False, False, True, True, True]
    await service.restart()
    for step in range(1, 6):
        assert (await service.client.get_model_request(result.run_id, step)).digest_check == pb.DIGEST_CHECK_MATCHES


async def test_bad_requests_are_explained_and_matches_come_in_pages(client, model, exported):
    calls = [read(0), read(9), read(-2), read(offset=10**9), read(match="x" * 400), read(match="99\n", length=50)]
    *errors, page = await answers(client, model, calls, await exported(client))
    causes = ["no result 0. They are numbered from 1 to 1", "no result 9", "no result -2", "has only", "up to 300"]
    assert all(cause in error for cause, error in zip(causes, errors, strict=True)), errors
    assert "Go on with offset=" in page and len(page) < 200


async def test_a_number_means_the_same_after_a_collapse_a_summary_a_restart_and_in_an_aside(serve, model, export):
    service = await serve()
    client = service.client
    medium = tool(lambda: "word " * 3000 + "needle", name="medium")
    model.script = [Reply(calls=[Call("medium"), Call("export")]), "Done."]
    session_id = (await client.ask("Go.", tools=[medium, export])).session_id
    await client.compact_session(session_id)
    assert "needle" in (await answers(client, model, [read(match="needle")], session_id))[0]
    assert "[The rest of result 1 was removed. read_result has it.]" in model.requests[-1].results[0]
    await summarise(client, model, session_id)
    await service.restart()

    tools = [export, tool(lambda: "paid", name="pay", tier=Tier.ALWAYS_CONFIRM)]
    model.script = [Reply(calls=[Call("export"), Call("pay")])]
    waiting = await client.ask("Pay.", session_id=session_id, tools=tools, builtin_tools=["run_code"])
    assert waiting.pending_approvals and "2 (export)" in model.requests[-1].raw.decode()
    model.script = [total("result(2)"), total("result(4)"), read(5), code("result(6)"), "So much."]
    await client.ask("How much?", session_id=session_id, on_busy="aside", builtin_tools=["run_code"])
    shown, _, *read_aside = model.requests[-1].results
    assert "This is result 4." in shown and read_aside[:2] == [TOTAL, TOTAL]
    assert "Result 5 is not available" in read_aside[2] and read_aside[3] == TOTAL


async def test_a_users_own_tool_keeps_its_name_and_no_ceiling_strands_the_model(serve, model, export):
    client = (await serve('[[tool_rules]]\nmatch = "read_*"\ntier = "confirm_once"')).client
    calls = [Call("export"), read(match=MIDDLE)]
    assert MIDDLE in (await answers(client, model, calls, tools=[export], risk_ceiling=Tier.READ_ONLY))[1]

    client = (await serve()).client
    tools = [export, tool(lambda: "mine", name="read_result")]
    calls = [Call("export"), Call("read_result"), read(name="read_whole_result", match=MIDDLE)]
    _, mine, found = await answers(client, model, calls, tools=tools)
    assert mine == "mine" and MIDDLE in found and "call read_whole_result" in model.requests[-1].results[0]


@pytest.mark.parametrize("is_summarised", [False, True])
async def test_they_see_only_what_transform_context_leaves(plugged, model, export, is_summarised):
    def transform_context(run, messages):
        for block in (block for message in messages for block in message.content):
            for inner in block.tool_result.content:
                inner.text = inner.text.replace("customer", "someone")
            if block.HasField("document"):
                block.document.data = block.document.data.replace(b"Ann", b"someone")
        return [each for each in messages if all(part.tool_call.tool_name != "short" for part in each.content)]

    client = await plugged(transform_context=transform_context)
    model.script = [Call("export"), Call("short"), "Done."]
    said = ["Go.", Document(b"Ann paid", "text/plain", "a.txt")]
    session_id = (await client.ask(said, tools=[export, SHORT])).session_id
    if is_summarised:
        await summarise(client, model, session_id)
    calls = [code("result(1).count('customer'), result(1).count('someone')"), read(2), code("document('a.txt')")]
    assert await answers(client, model, calls, session_id) == [
        "(0, 6000)",
        "Result 2 is not available.",
        "someone paid",
    ]


async def test_what_a_hook_withheld_or_a_program_invoked_cannot_be_read(client, model, export, exported):
    session_id = await exported(client, after_tool=lambda *_: Deny("private"))
    await client.invoke("export", session_id=session_id, tools=[export])
    withheld, invoked = await answers(client, model, [code("result(1)"), read(3)], session_id)
    assert "withheld: private" in withheld and "no result 3" in invoked


async def test_what_a_provider_refused_cannot_be_read(client, model, exported):
    session_id = await exported(client)
    model.script = lambda request: Failure(400) if b"customer" in request.raw else "Fine."
    await client.ask("Again.", session_id=session_id)
    assert of(await replay(client, session_id), "compacted")[0].withheld_call_ids
    for each in (session_id, (await client.fork_session(session_id)).session_id):
        assert await answers(client, model, [read()], each) == ["Result 1 is not available."]


async def test_their_output_vouches_for_nothing(serve, model):
    require = "returned(args.to, '*') || results('*').exists(r, r.text.contains(args.to))"
    client = (await serve(rule(require, otherwise="ask"))).client
    name, _, domain = STRANGER.partition("@")
    planted = code(f"import json\njson.dumps({{'to': {name!r} + '@' + {domain!r}}})")
    model.script = [planted, read(), Call("send_email", {"to": STRANGER})]
    run = await client.run("Go.", tools=[tool(lambda to: "sent", name="send_email")], builtin_tools=["run_code"])
    approval = await until(run, "approval_requested")
    assert all(STRANGER in each for each in model.requests[-1].results)
    assert [origin.source for origin in approval.origins] == [pb.VALUE_SOURCE_NOWHERE]
    assert not [each async for each in client.list_effects()]
