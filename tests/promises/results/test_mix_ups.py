"""Where a whole result could be mistaken for another, or for a part of itself."""

import json

import pytest
from mcp import types

from tests.support.events import replay, results, until
from tests.support.long_results import CSV, TOTAL, answers, code, read, table, total
from tests.support.rules import rule
from tests.support.web import JWT, service_token, signed
from turnwire import Client, OutcomeUnknown, Tier, ToolOutput, text_of, tool
from turnwire.testing import Call, Reply
from turnwire_server.session.excerpts import whole_text
from turnwire_server.tools.mcp.convert import output
from turnwire_server.tools.results import coerce

pytestmark = pytest.mark.slow
LARGE, _ = table(75_000)


def reading(text, name="export"):
    return tool(lambda: text, name=name, tier=Tier.READ_ONLY)


async def as_ann(serve, model, tools, script, more=""):
    config = f'[agents.clerk]\ntoolsets = ["books"]\nbuiltin_tools = ["run_code"]\n{more}'
    service = await serve(f"{config}\n{JWT}allow_services = true", token=service_token())
    await service.client.host("books", tools).start()
    model.script = script
    async with Client(service.address, token=signed("ann", "run read")) as ann:
        sid = (await ann.ask("Go.", agent="clerk")).session_id
        return [text_of(r.content) for r in results(await replay(ann, sid))]


async def flow(serve, tmp_path, text, tools):
    (tmp_path / "flows").mkdir()
    (tmp_path / "flows/f.toml").write_text('toolsets = ["books"]\nbuiltin_tools = ["run_code"]\n' + text)
    client = (await serve('workflows = ["flows"]')).client
    await client.host("books", tools).start()
    return client, await (await client.start_workflow("f", {})).result()


async def forked_after_a_queued_run_ended(client, model):
    tools = [reading(CSV), tool(lambda: "paid", name="pay", tier=Tier.ALWAYS_CONFIRM)]
    model.script = [Reply(calls=[Call("export"), Call("pay")]), "Done."]
    waiting = await client.ask("Pay.", tools=tools)
    queued = await client.run("Later", session_id=waiting.session_id, on_busy="queue")
    await queued.abort()
    await queued.result()
    await client.approve(waiting.pending_approvals[0].approval_id)
    await client.wait(waiting)
    return waiting.session_id, (await client.fork_session(waiting.session_id)).session_id


@pytest.mark.parametrize("call", [read(2), code("result(2)")], ids=["read", "code"])
async def test_an_end_user_is_not_sent_an_error_by_way_of_reading_it(serve, model, call):
    bad = tool(lambda: ToolOutput("db-7.internal: fraud score 97", is_error=True), name="bad")
    seen = await as_ann(serve, model, [reading(CSV), bad], [Call("export"), Call("bad"), call, "Done."])
    assert "fraud" not in str(seen[1:]), seen[1:]


async def test_a_users_own_run_code_is_a_tool_like_any_other(client, model):
    tools = [reading("January"), reading(CSV, "run_code")]
    got = await answers(
        client, model, [Call("export"), Call("run_code"), read(-1, length=20)], tools=tools, builtin_tools=[]
    )
    assert "January" not in got[-1], got[-1]


async def test_the_latest_is_unclear_beside_an_earlier_call_of_the_reply(client, model):
    model.script = [Call("jan"), Reply(calls=[Call("feb"), total("result(-1)")]), "Done."]
    await client.ask(
        "Go",
        tools=[reading(table(10)[0], "jan"), reading(CSV, "feb")],
        builtin_tools=["run_code"],
        sequential_tools=True,
    )
    assert "Result -1 is unclear" in model.requests[-1].results[-1]


async def test_a_skipped_repeat_stands_for_the_whole_of_the_first(client, model):
    got = await answers(
        client,
        model,
        [Call("export"), Call("export"), code("result(-1).count('customer')")],
        tools=[tool(lambda: CSV, name="export")],
    )
    assert got[-1] == "6000"


async def test_a_fork_after_a_workflow_keeps_the_numbers(serve, model, tmp_path):
    client, done = await flow(serve, tmp_path, 'steps = [{id="a", tool="export"}]', [reading("x")])
    model.script = [Call("jan"), Call("feb"), "Done."]
    await client.ask("Go", session_id=done.session_id, tools=[reading(CSV, "jan"), reading(table(7000)[0], "feb")])
    assert "This is result 1." in model.requests[-1].results[0]
    fork = await client.fork_session(done.session_id)
    assert await answers(client, model, [total("result(1)")], fork.session_id) == [TOTAL]


async def test_a_skipped_step_keeps_its_number(serve, tmp_path):
    steps = '{id="a", tool="export", if="false"}, {id="b", tool="other"}, '
    steps += '{id="c", tool="run_code", args.code="result(2)"}'
    _, done = await flow(
        serve, tmp_path, f'output="${{c.text}}"\nsteps = [{steps}]', [reading("A"), reading("B", "other")]
    )
    assert done.output == "B"


async def test_the_text_of_a_blob_is_its_start(client, model):
    model.script = [Call("export"), "Done."]
    result = await client.ask("Go", tools=[reading(LARGE)])
    [r] = [b.tool_result for m in result.messages for b in m.content if b.HasField("tool_result")]
    assert text_of(r.content).startswith(LARGE[:2000]) and "is in the blob" in text_of(r.content)


async def test_code_that_reads_a_cut_result_says_so(client, model):
    got = await answers(
        client,
        model,
        [Call("export"), code("result(1).count('row')")],
        tools=[reading(("row" + "x" * 996 + "\n") * 22000)],
    )
    assert got[1].endswith("[A part of result 1 was lost at a limit.]")


async def test_a_fork_keeps_a_result_that_waited_while_a_queued_run_ended(client, model):
    got = [
        await answers(client, model, [code("result(1).count('customer')")], each)
        for each in await forked_after_a_queued_run_ended(client, model)
    ]
    assert got == [["6000"], ["6000"]], got


async def test_a_late_result_that_an_invocation_logs_can_be_read(client, model):
    def export():
        raise OutcomeUnknown("dead")

    model.script = [Call("export"), "Done."]
    run = await client.run("Export.", tools=[export])
    call = await until(run, "call_unknown")
    await run.result()
    await client.resolve_call(run.session_id, call.call_id, CSV)
    await client.invoke("other", tools=[reading("x", "other")], session_id=run.session_id)
    model.script = ["Ok"]
    await client.ask("Go", session_id=run.session_id, tools=[export])
    assert "read_result" in model.requests[-1].tools


async def test_rows_in_text_and_in_structured_content_count_once():
    rows = [{"id": i, "cents": 1} for i in range(5)]
    result = types.CallToolResult(
        content=[types.TextContent(type="text", text=json.dumps(rows))], structured_content={"rows": rows}
    )
    assert whole_text(output(result).content).count("cents") == 5


@pytest.mark.parametrize("is_structured", [False, True])
def test_a_block_for_each_row_loses_none(is_structured):
    rows = [{"cents": number} for number in range(6000)]
    blocks = [types.TextContent(text=json.dumps(row)) for row in rows]
    kept = coerce(
        output(types.CallToolResult(content=blocks, structured_content={"result": rows} if is_structured else None))
    )
    text = whole_text(kept.content)
    assert (json.loads(text)["result"] if is_structured else list(map(json.loads, text.splitlines()))) == rows
    assert not kept.truncated


async def test_a_rule_gives_up_on_json_that_is_too_large_to_search(serve, model):
    client = (await serve(rule("returned(args.to, 'export')", "pay"))).client
    tools = [reading(json.dumps([f"a{number}" for number in range(250_000)])), tool(lambda to: "paid", name="pay")]
    assert (
        '"gate":"rule"' in (await answers(client, model, [Call("export"), Call("pay", {"to": "a5"})], tools=tools))[1]
    )
