from datetime import UTC, date, datetime
from decimal import Decimal

from tests.support.clock import ManualClock
from tests.support.events import until
from tests.support.gating import Till, refused
from tests.support.stores import open_database, opened
from turnwire import Tier
from turnwire import v1 as pb
from turnwire.testing import Call, Reply, Usage
from turnwire_server.store.migrations import migrate
from turnwire_server.store.reports import usage

PRICE = "0.123456789012345678"
EACH = Decimal(PRICE) * 1001 / 10**6
CONFIG = f"""
[models."scripted:m"]
input_price = "{PRICE}"
output_price = 0
[agents.help]
builtin_tools = ["delegate", "memory"]
review_memory = true
"""


def reply(*calls):
    return Reply("" if calls else "[]", calls, usage=Usage(1001, 7))


async def report(client, by, **options):
    rows = (await client.get_usage(by, **options)).rows
    return [(row.key, row.model_calls, Decimal(row.cost_usd)) for row in rows]


async def test_sub_agents_asides_reviews_and_compactions_count_once(serve, model):
    client, till = (await serve(CONFIG + "[tenants.default]\nmax_daily_usd = 5")).client, Till(tier=Tier.ALWAYS_CONFIRM)
    model.script = [reply(Call("delegate", {"task": "look"})), *[reply()] * 3]
    first = await client.ask("go " * 400, agent="help", user_key="ann")
    [review] = [run async for run in client.list_runs() if run.kind == pb.RUN_KIND_MEMORY_REVIEW]
    await (await client.attach(review.run_id)).result()
    model.script = lambda request: reply(Call("pay", {"cents": 5})) if request.last_text == "pay" else reply()
    waiting = await client.run("pay", tools=[till.tool], user_key="ann")
    await until(waiting, "run_suspended")
    await client.ask("any news?", session_id=waiting.session_id, on_busy="aside")
    for _ in range(3):
        await client.ask("go " * 2000, session_id=first.session_id)
    compacted = await client.compact_session(first.session_id)
    assert compacted.receipt.model_calls

    calls = len(model.requests)
    assert await report(client, "user") == [("ann", calls, calls * EACH)]
    assert await report(client, "model") == [("scripted:m", calls, calls * EACH)]
    whole = await client.get_usage("agent")
    assert sum(row.model_calls for row in whole.rows) == whole.total.model_calls == calls
    assert (whole.total.usage.output_tokens, whole.daily_quota_usd) == (7 * calls, "5")


async def test_totals_outlive_their_sessions_and_can_lose_their_user(serve, model, db):
    clock = ManualClock(datetime(2031, 5, 1, 23, 59, tzinfo=UTC).timestamp())
    client = (await serve(CONFIG, clock=clock)).client
    model.script = lambda request: reply()
    results = [await client.ask("hi", user_key=user) for user in ("ann", "bob", "bob", "")]
    clock.advance(60)
    await client.ask("hi", user_key="ann", model="scripted:unpriced")
    for result in results:
        await client.delete_session(result.session_id)

    assert await report(client, "day") == [("2031-05-02", 1, 0), ("2031-05-01", 4, 4 * EACH)]
    assert await report(client, "user") == [("", 1, EACH), ("bob", 2, 2 * EACH), ("ann", 2, EACH)]
    assert await report(client, "model", user_key="ann", last_day=date(2031, 5, 1)) == [("scripted:m", 1, EACH)]
    assert (await client.get_usage(first_day=date(2031, 5, 2))).total.unpriced_calls == 1
    request = pb.GetUsageRequest(group_by=pb.USAGE_GROUPING_USER, page_size=1)
    request.page_token = (await client.stubs.agent.GetUsage(request)).next_page_token
    assert [row.key for row in (await client.stubs.agent.GetUsage(request)).rows] == ["ann"]
    with refused("INVALID_ARGUMENT", field="last_day"):
        await client.get_usage(first_day=date(2031, 5, 2), last_day=date(2031, 5, 1))

    database = await open_database(db)
    await database.transact(lambda connection: usage.forget_user(connection, "default", "bob"))
    await database.close()
    assert await report(client, "user") == [("", 3, 3 * EACH), ("ann", 2, EACH)]


async def test_the_totals_of_format_2_stay_and_have_no_version(serve, model, db):
    async with opened(db) as database:
        await migrate(database, to=2)
        counts = "'scripted:m', 'help', 3, 0, 10, 0, 0, 0, 0, 0, 0, 2000000, 0, 0"
        await database.execute(f"INSERT INTO usage_totals VALUES ('default', 1, 0, {counts})")
        await database.execute(f"INSERT INTO usage_by_user VALUES ('default', 1, 'ann', {counts})")
    client, model.script = (await serve(CONFIG.replace("true", "false"))).client, [reply()]
    run = await client.get_run((await client.ask("hi", agent="help", user_key="ann")).run_id)
    for options in ({}, {"user_key": "ann"}):
        rows = [("help", 3, 2), (f"help@{run.agent_version}", 1, EACH)]
        assert await report(client, "agent_version", **options) == rows
        assert await report(client, "agent", **options) == [("help", 4, 2 + EACH)]
