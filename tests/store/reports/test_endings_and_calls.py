"""Runs by their end, what became of dead letters, and the search of calls: as they are written, and as backfilled."""

import pytest

from tests.support.gating import principal
from tests.support.stores import opened
from tests.support.web import JWT, signed
from turnwire import Client, TurnwireError, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure
from turnwire_server.store import backfill

pytestmark = pytest.mark.slow


@tool
async def look_up(order: str) -> str:
    return "Parcel PX-31, paid with 4242 4242 4242 4242."


async def found(client, query, **fields):
    hits = client.search_sessions(query, **{"user_key": "mia", "include_calls": True} | fields)
    return [(hit.tool_name, hit.snippet) async for hit in hits]


async def test_calls_are_searched_only_on_request_and_as_redacted(serve, model):
    service = await serve('redact = ["cards"]\n' + principal("ann") + JWT, token="ann")
    client = service.client
    model.script = [Call("look_up", r'{"order": "Z\u00fcrich-7"}'), "Done."]
    await client.ask("Where is it?", tools=[look_up], user_key="mia")
    assert await found(client, "ZÜRICH-7") == [("look_up", '{"order": "Zürich-7"}')]
    assert await found(client, "px-31") == [("look_up", "Parcel PX-31, paid with [card ending 4242].")]
    assert await found(client, "px-31", include_calls=False) == await found(client, "px-31", user_key="bob") == []
    async with Client(service.address, token=signed("mia")) as user:
        with pytest.raises(TurnwireError, match="include_calls: an end user's token cannot set this"):
            await found(user, "px-31")
    await client.erase_user("mia")
    assert await found(client, "px-31", user_key="", all_users=True) == []


async def test_ends_and_dead_letters_are_told_alike_after_a_backfill(serve, model, db):
    client = (await serve()).client
    model.script = lambda request: Failure(404)
    retried, moved_on, forked, stuck = [await client.ask("Hi.", session_key=key) for key in "abcd"]
    model.script = lambda request: "Fine."
    retry = await client.retry_run(retried.run_id)
    await (await client.attach(retry.run_id)).result()
    await client.ask("Never mind.", session_id=moved_on.session_id)
    await client.fork_session(forked.session_id, before_sequence=2, take_session_key=True)
    runs = [await client.get_run(each.run_id) for each in (retried, moved_on, forked, stuck)]
    assert [(run.retried_as_run_id, run.can_retry) for run in runs] == [
        (retry.run_id, False),
        *[("", False)] * 2,
        ("", True),
    ]
    for each in (moved_on, forked):
        with pytest.raises(TurnwireError, match="moved on"):
            await client.retry_run(each.run_id)

    request = pb.ListRunsRequest(stop_reasons=[pb.STOP_REASON_DEAD_LETTER], page_size=1)
    request.ended_since_time.CopyFrom(runs[1].end_time)
    request.ended_before_time.CopyFrom(runs[3].end_time)
    first = await client.stubs.agent.ListRuns(request)
    request.page_token = first.next_page_token
    last = await client.stubs.agent.ListRuns(request)
    assert ([*first.runs, *last.runs], last.next_page_token) == ([runs[2], runs[1]], "")

    async with opened(db) as database:
        await database.execute("UPDATE runs SET end_key = NULL, retried_as = '', can_retry = 0")
        await database.transact(backfill.from_old_logs)
    for run in runs:
        again = await client.get_run(run.run_id)
        assert abs(again.end_time.ToMilliseconds() - run.end_time.ToMilliseconds()) <= 1
        assert (again.retried_as_run_id, again.can_retry) == (run.retried_as_run_id, run.can_retry)
