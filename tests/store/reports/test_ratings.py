import asyncio
import math
from datetime import UTC, date, datetime

import pytest

from tests.support.clock import ManualClock
from tests.support.events import kind, of, replay, until
from tests.support.gating import Till, principal, refused
from tests.support.receiver import Receiver
from tests.support.stores import rows_by_table
from tests.support.web import JWT, signed
from turnwire import Client, OutcomeUnknown, Tier, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure

CONFIG = principal("staff") + JWT + '[agents.help]\nbuiltin_tools = ["delegate"]\n'


async def scores(client, by="agent", **options):
    report = await client.get_usage(by, **options)
    rows = {row.key: row for row in report.rows} | {"total": report.total}
    return {key: (row.ratings, row.mean_score) for key, row in rows.items() if row.HasField("mean_score")}


async def rated(client, which, **filters):
    return [run.run_id async for run in client.list_runs(rated=which, **filters)]


async def rating_items(client):
    async with client.activity(types=["run_rated"], stop_at_end=True) as stream:
        return [item async for item in stream]


async def test_lists_and_means_follow_a_replacement_a_deletion_and_an_erasure(serve, model, db):
    clock = ManualClock(datetime(2031, 5, 1, tzinfo=UTC).timestamp())
    client, model.script = (await serve("[agents.help]\n[agents.sales]", clock=clock)).client, lambda request: "Hello."
    results = []
    for agent, user, score in (("help", "ann", -1), ("help", "bob", 0.5), ("sales", "bob", 0), ("sales", "eve", 1)):
        clock.advance(1)
        results.append(await client.ask("hi", agent=agent, user_key=user))
        await client.rate_run(results[-1].run_id, score, f"said {user}")
    anns, bobs, _, eves = (each.run_id for each in results)
    await client.ask("hi")
    assert (await rated(client, "down"), await rated(client, "up")) == ([anns], [eves, bobs])
    assert await rated(client, "up", name="help") == await rated(client, "up", user_key="bob") == [bobs]
    assert await scores(client) == {"help": (2, -0.25), "sales": (2, 0.5), "total": (4, 0.125)}
    assert await scores(client, user_key="bob") == {"help": (1, 0.5), "sales": (1, 0), "total": (2, 0.25)}
    assert await scores(client, first_day=date(2031, 5, 2)) == await scores(client, "model") == {}

    await client.rate_run(bobs, -0.5)
    assert (await rated(client, "down"), await rated(client, "up")) == ([bobs, anns], [eves])
    assert (await scores(client))["help"] == (2, -0.75)
    assert "said ann" in repr([frame.event async for frame in client.export_user("ann")])
    await client.erase_user("ann", skip_rewrite=True)
    await client.delete_session(results[3].session_id)
    assert await scores(client) == {"help": (1, -0.5), "sales": (1, 0), "total": (2, -0.25)}
    assert "said ann" not in (stored := repr(await rows_by_table(db))) and "said eve" not in stored


async def test_a_call_is_its_own_agent_versions_and_a_rating_is_that_of_each_that_had_the_run(serve, model):
    client = (await serve()).client
    await client.put_agent("billing", builtin_tools=["delegate"])
    await client.put_agent("desk")
    model.script = ["Hello."]
    await client.rate_run((await client.ask("hi", agent="desk", user_key="ann")).run_id, 1)
    await client.put_agent("desk", handoffs=["billing"])
    await client.put_agent("billing", builtin_tools=["delegate"], handoffs=["desk"])
    to_billing, back = (Call("hand_off", {"agent": name, "note": "Yours."}) for name in ("billing", "desk"))
    model.script = [to_billing, Call("delegate", {"task": "look"}), "Seen.", back, "Done."]
    await client.rate_run((await client.ask("hi", agent="desk", user_key="ann")).run_id, -0.5)

    for options in ({}, {"user_key": "ann"}):
        for by, calls in (
            ("agent_version", {"desk@1": 1, "desk@2": 2, "billing@2": 3}),
            ("agent", {"desk": 3, "billing": 3}),
        ):
            assert {row.key: row.model_calls for row in (await client.get_usage(by, **options)).rows} == calls
    total = {"total": (2, 0.25)}
    assert await scores(client, "agent_version") == total | {
        "desk@1": (1, 1),
        "desk@2": (1, -0.5),
        "billing@2": (1, -0.5),
    }
    assert await scores(client) == total | {"desk": (2, 0.25), "billing": (1, -0.5)}
    request = pb.GetUsageRequest(group_by=pb.USAGE_GROUPING_AGENT_VERSION, page_size=2)
    request.page_token = (await client.stubs.agent.GetUsage(request)).next_page_token
    assert [(row.key, row.ratings) for row in (await client.stubs.agent.GetUsage(request)).rows] == [("desk@2", 1)]


async def test_a_memory_review_costs_the_version_that_it_reviews(serve, model):
    client, model.script = (await serve("[agents.help]\nreview_memory = true")).client, ["Hello.", "NONE"]
    run = await client.get_run((await client.ask("hi", agent="help", user_key="ann")).run_id)
    await (await client.attach((await anext(client.list_runs())).run_id)).result()
    [row] = (await client.get_usage("agent_version")).rows
    assert (row.key, row.model_calls) == (f"help@{run.agent_version}", 2)


async def test_a_resend_changes_nothing_on_either_replica(serve, model):
    one, other = [(await serve()).client for _ in range(2)]
    model.script = ["Hello."]
    result = await one.ask("hi")
    await asyncio.gather(*(each.rate_run(result.run_id, 1, "good") for each in (one, other) * 3))
    delayed = pb.RateRunRequest(request_id="once", run_id=result.run_id, score=0.5)
    await one.stubs.agent.RateRun(delayed)
    await other.rate_run(result.run_id, 1, "good")
    await one.stubs.agent.RateRun(delayed)
    logged = of(await replay(other, result.session_id), "run_rated")
    assert [each.score for each in logged] == [1, 0.5, 1]
    assert (await one.get_run(result.run_id)).rating == logged[-1] and logged[-1].create_time.seconds


async def test_a_refusal_changes_nothing(serve, model):
    client, model.script = (await serve()).client, ["Hello.", Call("ask_user", {"question": "Which?"})]
    ended = await client.ask("hi")
    waiting = await client.ask("go", session_id=ended.session_id, builtin_tools=["ask_user"])
    before = await replay(client, ended.session_id)
    for score in (math.nan, math.inf, 1.01, -1.01, None):
        with refused("INVALID_ARGUMENT", "from -1 to 1", "score"):
            await client.rate_run(ended.run_id, score)
    for comment in ("é" * 2049, "\0"):
        with refused("INVALID_ARGUMENT", "4096 bytes", "comment"):
            await client.rate_run(ended.run_id, 1, comment)
    with refused("FAILED_PRECONDITION", "has not ended"):
        await client.rate_run(waiting.run_id, 1)
    with refused("NOT_FOUND", field="run_id"):
        await client.rate_run("", 1)
    with refused("INVALID_ARGUMENT", field="rated"):
        await rated(client, "Down")
    assert await replay(client, ended.session_id) == before


async def test_a_rating_disturbs_no_live_run_follower_or_fork(serve, model):
    async with Receiver() as receiver:
        service, till = await serve(receiver.config(events=["run_rated"])), Till(tier=Tier.ALWAYS_CONFIRM)
        client = service.client
        model.script = [Call("delegate", {"task": "look"}), "Seen.", "Hello.", Call("pay"), "Not yet.", "Paid."]
        first = await client.ask("hi", builtin_tools=["delegate"], metadata={"ticket": "31"})
        [child] = [run async for run in client.list_runs() if run.parent_run_id]
        live = await client.run("pay", session_id=first.session_id, tools=[till.tool])
        [approval_id] = (await until(live, "run_suspended")).approval_ids
        aside = await client.ask("any news?", session_id=first.session_id, on_busy="aside")
        for run in (first, aside, child):
            await client.rate_run(run.run_id, -1, "a remark")
        sent = await receiver.next()
    assert (sent["run_id"], sent["metadata"], sent["data"]["score"]) == (first.run_id, {"ticket": "31"}, -1)
    assert [(item.run_id, item.session_id) for item in await rating_items(client)] == [
        (first.run_id, first.session_id),
        (aside.run_id, first.session_id),
        (child.run_id, child.session_id),
    ]
    await client.approve(approval_id)
    assert (await live.result()).text == "Paid." and "a remark" not in repr(model.requests)
    frames = client.stubs.agent.Run(iter([pb.RunRequest(attach={"run_id": first.run_id})]))
    assert [kind(event) async for frame in frames for event in frame.events][-1] == "run_ended"
    fork = await client.fork_session(first.session_id)
    assert of(await replay(client, fork.session_id), "run_rated") == []


async def test_a_dead_letters_state_its_late_settlement_and_its_rating_keep_each_other(serve, model):
    @tool
    def wire() -> str:
        raise OutcomeUnknown("the bank did not answer")

    client, model.script = (await serve()).client, [Call("wire"), Failure(404)]
    dead = await client.ask("go", tools=[wire])
    [unknown] = [each async for each in client.list_calls()]
    await client.rate_run(dead.run_id, -1)
    await client.resolve_call(dead.session_id, unknown.call_id, "sent")
    run = await client.get_run(dead.run_id)
    assert (run.state, run.rating.score, len(run.receipt.settlements)) == (pb.RUN_STATE_DEAD_LETTER, -1, 1)
    await client.dismiss_run(dead.run_id)
    await client.rate_run(dead.run_id, 1)
    run = await client.get_run(dead.run_id)
    assert (run.state, run.rating.score, len(run.receipt.settlements)) == (pb.RUN_STATE_ENDED, 1, 1)


async def test_a_run_that_called_no_model_has_its_row(serve):
    client = (await serve()).client
    invoked = await client.invoke("calculator", {"expression": "1"}, builtin_tools=["calculator"])
    await client.rate_run(invoked.run_id, 1)
    assert await scores(client, "agent_version") == {"calculator": (1, 1), "total": (1, 1)}


@pytest.mark.parametrize("shown", ["false", "true"])
async def test_an_end_user_is_sent_only_their_own_rating(serve, model, shown):
    service, model.script = await serve(f"{CONFIG}show_internals_to_end_users = {shown}", token="staff"), ["Hello."]
    async with Client(service.address, token=signed("ann")) as ann:
        result = await ann.ask("hi", agent="help")
        await ann.rate_run(result.run_id, 1, "thanks")
        assert (await ann.get_run(result.run_id)).rating.comment == "thanks"
        await service.client.rate_run(result.run_id, -1, "she was misled")
        runs = [await ann.get_run(result.run_id), *[each async for each in ann.list_runs(result.session_id)]]
        assert [run.HasField("rating") for run in runs] == [False, False]
        assert [each.comment for each in of(await replay(ann, result.session_id), "run_rated")] == ["thanks"]
        with refused("PERMISSION_DENIED", field="rated"):
            await rated(ann, "down")
    assert [item.event.run_rated.principal for item in await rating_items(service.client)] == ["jwt:ann", "staff"]


async def test_an_end_users_ratings_count_towards_their_pace(serve, model):
    limits = "[end_user_limits]\nmax_starts_per_minute = 3"
    service, model.script = await serve(CONFIG + limits, token="staff", clock=ManualClock()), ["Hello."]
    async with Client(service.address, token=signed("ann")) as ann:
        result = await ann.ask("hi", agent="help")
        for score in (1, -1):
            await ann.rate_run(result.run_id, score)
        with refused("RESOURCE_EXHAUSTED", "a minute"):
            await ann.stubs.agent.RateRun(pb.RateRunRequest(run_id=result.run_id, score=0))
        assert (await ann.get_run(result.run_id)).rating.score == -1
