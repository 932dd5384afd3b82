"""Compaction through a real server, against a provider that enforces its window."""

import json

import pytest

from tests.support.events import of, replay
from turnwire import v1 as pb
from turnwire.testing import Call, Failure

pytestmark = pytest.mark.slow


WINDOW = 16_000


def read(page: int) -> str:
    """Reads a page."""
    return f"Page {page}. " + "The ledger balances. " * 12 + "장부의 잔액이 맞습니다. " * 12


class Reader:
    """Reads page after page, and is the summariser too."""

    def __init__(self, pages, summary="Goal: read the ledger."):
        self.pages, self.summary = iter(pages), summary

    def __call__(self, request):
        if not request.tools:
            return self.summary
        page = next(self.pages, None)
        return "Done." if page is None else Call("read", {"page": page})


def compactions(events):
    return of(events, "compacted")


def forgive_overflows(model):
    model.rejections[:] = [each for each in model.rejections if "exceeds the context window" not in each]


def window(tokens):
    return f'[models."scripted:m"]\ncontext_window = {tokens}\n'


async def test_a_thousand_steps_in_a_small_window(serve, model):
    model.context_window, session_id = WINDOW, None
    service = await serve()
    client = service.client
    for half in (range(499), range(500, 999)):
        model.script = Reader(half)
        result = await client.ask("장부를 read it all.", tools=[read], max_steps=600, session_id=session_id)
        assert (result.text, result.receipt.steps) == ("Done.", 500)
        session_id = result.session_id
        await service.restart()
    events = await replay(client, session_id)

    requests, previous, compacted, prefixes = iter(model.requests), [], False, set()
    for event in events:
        compacted |= event.HasField("compacted")
        if event.HasField("model_call_started"):
            body = json.loads(next(requests).raw)
            if not event.model_call_started.auxiliary:
                if (prefix := json.dumps([body["messages"][0], body["tools"]])) not in prefixes:
                    assert compacted or not prefixes
                    prefixes.add(prefix)
                assert (body["messages"][: len(previous)] == previous) != compacted
                previous, compacted = body["messages"], False
    assert len(prefixes) == 2  # The first compaction brings `read_result`.
    assert 10 < len(compactions(events)) < 60
    assert {bool(each.summary) for each in compactions(events)} == {True, False}
    quarters = [sum(event.ByteSize() for event in events[n * len(events) // 4 :][: len(events) // 4]) for n in range(4)]
    assert max(quarters) < min(quarters) * 1.15


async def test_an_overflow_compacts_and_tries_again(serve, model):
    model.script = Reader(range(60))
    client = (await serve(window(200_000))).client
    model.context_window = 4000
    result = await client.ask("Read it all.", tools=[read])
    assert (result.text, result.receipt.steps) == ("Done.", 61)
    assert len(compactions(await replay(client, result.session_id))) == len(model.rejections) > 0
    forgive_overflows(model)


async def test_a_result_larger_than_the_window_becomes_a_stub(serve, model):
    def dump() -> str:
        return "잔액 " * 5000

    model.context_window, model.script = 4000, [Call("dump"), "Too long."]
    client = (await serve()).client
    assert (await client.ask("Dump it.", tools=[dump])).text == "Too long."
    assert "The rest of result 1 was removed. read_result has it." in model.requests[-1].last_text


async def test_input_that_cannot_fit_ends_its_run_and_not_the_session(serve, model):
    model.context_window, model.script = 4000, lambda request: "Fine."
    client = (await serve()).client
    result = await client.ask("word " * 8000)
    assert result.receipt.error.cause == pb.FAILURE_CAUSE_CONTEXT_OVERFLOW
    assert (await client.ask("Something shorter.", session_id=result.session_id)).text == "Fine."
    forgive_overflows(model)


async def test_a_failed_summary_is_a_digest_and_a_warning_in_a_run_and_a_failure_on_request(serve, model):
    model.context_window = 8000
    model.script = ["Notes. " * 3000, "Nothing more.", Failure(500), Failure(500), "Ready."]
    client = (await serve()).client
    session_id = (await client.ask("Read it all.")).session_id
    await client.ask("Anything else?", session_id=session_id)
    refused = await client.compact_session(session_id)
    assert not refused.HasField("compacted") and "no summary could be written" in refused.receipt.error.message

    assert (await client.ask("word " * 2000, session_id=session_id)).text == "Ready."
    events = await replay(client, session_id)
    [compacted], [warning] = of(events, "compacted"), of(events, "warning")
    assert "User: Read it all." in compacted.summary and "a digest" in warning.message and "500" in warning.message


async def test_compaction_on_request_keeps_todos_and_the_log(serve, model):
    todos = [{"id": "a", "text": "합계 확인"}, {"id": "b", "text": "Open the book"}]
    model.script = [
        Call("todo", {"todos": todos}),
        Call("todo", {"todos": [{"id": "b", "status": "completed"}], "merge": True}),
        "Notes. " * 2000,
        "Nothing more.",
        "Goal: read.",
        Call("todo"),
        "Ready.",
    ]
    client = (await serve()).client
    session_id = (await client.ask("Read it all.", builtin_tools=["todo"])).session_id
    await client.ask("Anything else?", session_id=session_id, builtin_tools=["todo"])
    before = [message async for message in client.list_messages(session_id)]
    response = await client.compact_session(session_id)
    assert response.compacted.tokens_after < response.compacted.tokens_before / 2
    assert "Goal: read." in response.compacted.summary
    assert [message async for message in client.list_messages(session_id)] == before
    await client.ask("Go on.", session_id=session_id, builtin_tools=["todo"])
    assert "Unfinished todos:\n- a (pending): 합계 확인\n\n" in model.requests[-1].messages[0].text + "\n\n"
    assert model.requests[-1].last_text == "- a (pending): 합계 확인\n- b (completed): Open the book"


async def test_signals_are_said_again_after_a_compaction(serve, model):
    model.context_window, model.script = 4000, Reader(range(40))
    client = (await serve()).client
    result = await client.ask("Read it all.", tools=[read], signals={"locale": "ko-KR"})
    assert compactions(await replay(client, result.session_id))
    assert {request.raw.count(b"ko-KR") for request in model.requests if request.tools} == {1}
