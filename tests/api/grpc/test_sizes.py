"""Every client here has gRPC's default limit, so any frame or page over 4 MiB fails its test."""

import asyncio
import random

from tests.support.events import of, replay
from tests.support.gating import Till, blocks, pays
from turnwire import Tier, tool
from turnwire import v1 as pb
from turnwire.testing import Gate, Reply
from turnwire_server.store.databases.sqlite import SqliteDatabase

MIB = 1 << 20
ROOMY = 'scan_input = "off"\n[models."scripted:m"]\ncontext_window = 100_000_000'


def image(size):
    return pb.Block(image=pb.Image(media_type="image/png", data=random.Random(size).randbytes(size)))


async def test_huge_input_comes_back_as_blobs(serve, model):
    client, gate, text, picture = (await serve(ROOMY)).client, Gate(), "é " * (3 * MIB // 2), image(5 * MIB)
    model.script = [Reply("one", hold=gate), "two"]
    run = await client.run([*blocks("look"), picture])
    await gate.reached()
    await run.steer(text)
    gate.open()
    live = [event async for event in run if event.sequence]
    assert live == await replay(client, run.session_id)
    assert (model.requests[1].messages[0].images, model.requests[1].last_text) == (1, text)

    messages = [each async for each in client.list_messages(run.session_id)]
    [small, large], [steer] = (each.content for each in messages if each.role == pb.ROLE_USER)
    assert (small.text, large.blob.media_type, large.blob.size_bytes) == ("look", "image/png", 5 * MIB)
    assert await client.blob(run.session_id, large.blob) == picture.image.data
    for block in (steer, of(live, "input_queued")[0].content[0]):
        assert await client.blob(run.session_id, block.blob) == text.encode()


async def test_a_step_of_large_results_can_be_asked_for_replayed_and_forked(serve, model):
    client, model.script = (await serve(ROOMY)).client, pays(*range(20))

    @tool
    async def pay(cents: int):
        return pb.ToolOutput(content=blocks(f"paid {cents}"), details_json=f'"{"a" * 250_000}"')

    result = await client.ask("go", tools=[pay])
    fork = await client.fork_session(result.session_id)
    copied = [each async for each in client.list_messages(fork.session_id)]
    for messages in (result.messages, copied, of(await replay(client, fork.session_id), "message_added")):
        details = [each.content[0].tool_result.details_json for each in messages if each.role == pb.ROLE_TOOL]
        assert list(map(len, details)) == [250_002] * 20
    assert (await client.ask("again", session_id=fork.session_id, tools=[Till().tool])).receipt.tools.ok == 20


async def test_many_approvals_with_long_previews(client, model):
    till = Till(tier=Tier.ALWAYS_CONFIRM, preview=lambda cents: "💸" * 16_000)
    model.script = pays(*range(70))
    waiting = await client.ask("go", tools=[till.tool])
    listed = [each async for each in client.list_approvals()]
    assert (len(listed), len(of(await replay(client, waiting.session_id), "approval_requested"))) == (70, 70)
    assert waiting.pending_approvals == listed[::-1][:32]


async def test_pages_are_bounded_by_bytes_and_miss_nothing(client, model):
    model.script = lambda request: "ok"
    options = {"metadata": {"a": "a" * 65_000}, "builtin_tools": ["calculator"]}
    made = await asyncio.gather(*(client.invoke("calculator", {"expression": "1"}, **options) for _ in range(70)))
    for listing, name in ((client.list_sessions(), "session_id"), (client.list_runs(), "run_id")):
        listed = [getattr(each, name) async for each in listing]
        assert listed == sorted((getattr(each, name) for each in made), reverse=True)

    history = [pb.Message(role=pb.ROLE_USER, content=blocks(f"word {'💸' * 300}"))] * 143
    for _ in range(7):
        ack = await client.start(history=history, title="a" * 1024)
    request = pb.SearchSessionsRequest(query="word", page_size=5000)
    page = await client.stubs.session.SearchSessions(request)
    request.page_token = page.next_page_token
    assert (len(page.hits), len((await client.stubs.session.SearchSessions(request)).hits)) == (1000, 1)
    assert (
        len((await client.stubs.session.ListMessages(pb.ListMessagesRequest(session_id=ack.session_id))).messages)
        == 100
    )


async def test_a_row_that_is_written_while_a_page_is_read_pushes_none_out(client, monkeypatch):
    await client.set_kill_switch("old")
    query = SqliteDatabase.query

    async def write_after_the_first_read(database, sql, *values):
        rows = await query(database, sql, *values)
        if "length(info) FROM audit_log" in sql:
            await client.set_kill_switch("new")
        return rows

    monkeypatch.setattr(SqliteDatabase, "query", write_after_the_first_read)
    assert [entry.tool_name async for entry in client.list_audit()] == ["old"]


async def test_the_largest_call_and_result_do_not_break_the_stream_of_a_host_with_a_hook(serve, model):
    client = (await serve(ROOMY + "\n[timeouts]\nhook = 20")).client

    @tool
    async def draw(text: str):
        return pb.ToolOutput(content=[image(3 * MIB), *blocks("💸" * 100_000)])

    asking = client.invoke("draw", {"text": "a" * 1_000_000}, tools=[draw], after_tool=lambda call, output: None)
    assert (await asking).text == "💸" * 100_000
