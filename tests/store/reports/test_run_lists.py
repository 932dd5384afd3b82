import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest

from tests.support.clock import ManualClock
from tests.support.gating import refused
from tests.support.stores import open_database
from turnwire import v1 as pb
from turnwire.testing import Failure, Reply
from turnwire_server.store import sessions
from turnwire_server.store.reports import run_lists


async def test_each_filter_alone_and_with_others(serve, model):
    clock = ManualClock()
    client = (await serve("[agents.help]\n[agents.sales]", clock=clock)).client
    model.script = ["one", Reply("no", stop="refusal"), "three", Failure(401)]
    long = "x" * 10_000
    times, results = [], []
    for options in (
        {"agent": "help", "user_key": "ann", "metadata": {"shop": "7", "note": long}},
        {"agent": "sales", "user_key": "ann", "metadata": {"shop": "7", "plan": "?$1{}"}},
        {"user_key": "bob", "metadata": {"sho": "p7"}},
        {"agent": "help"},
    ):
        clock.advance(3600)
        times.append(datetime.fromtimestamp(clock.now(), UTC))
        results.append(await client.ask("hi", **options))
    ids = [result.run_id for result in results]

    async def found(*session, **filters):
        return [ids.index(run.run_id) async for run in client.list_runs(*session, **filters)]

    assert await found(since=times[1], before=times[3]) == [2, 1]
    assert await found(stop_reasons=["refused", "dead_letter"]) == [3, 1]
    assert (await found(name="help"), await found(name="")) == ([3, 0], [2])
    assert (await found(user_key="ann"), await found(user_key="")) == ([1, 0], [3])
    assert await found(metadata={"shop": "7"}) == [1, 0]
    assert await found(metadata={"shop": "7", "note": long}) == [0]
    assert await found(metadata={"shop": "7", "plan": "?$1{}"}, user_key="ann", since=times[1], state="ended") == [1]
    assert await found(results[0].session_id, metadata={"shop": "7"}, stop_reasons=["completed"]) == [0]
    assert (await client.get_run(ids[2])).user_key == "bob"
    assert len([hit async for hit in client.search_sessions("hi", all_users=True)]) == 4

    request = pb.ListRunsRequest(page_size=2, before_time=times[3])
    request.page_token = (await client.stubs.agent.ListRuns(request)).next_page_token
    assert [run.run_id for run in (await client.stubs.agent.ListRuns(request)).runs] == ids[:1]
    with refused("INVALID_ARGUMENT", field="stop_reasons"):
        await found(stop_reasons=[99])
    with refused("INVALID_ARGUMENT", field="metadata"):
        await found(metadata={str(number): "" for number in range(9)})
    await client.delete_session(results[0].session_id)
    assert await found(metadata={"shop": "7"}) == [1]


class CountingReader:
    """Reads a SQLite store, and counts the instructions that it takes: a cost that no load on the machine changes."""

    dialect = "sqlite"

    def __init__(self, connection):
        self.instructions = 0
        self._connection = connection
        connection.set_progress_handler(self._count, 1)

    def _count(self):
        self.instructions += 1

    async def query(self, sql, *values):
        return self._connection.execute(sql.replace("$", "?"), values).fetchall()


def add_runs(connection, numbers):
    """The oldest twenty have a rare value for every filter, so that a list with no index reads all the others."""
    for number in numbers:
        rare = number < 20
        info = pb.RunInfo(run_id=f"run_{number:06}", create_time={"seconds": number})
        key, name, session = run_lists.sort_key(info), "rare" if rare else "usual", f"ses_{number:06}"
        connection.execute(
            "INSERT INTO runs (run_id, tenant, session_id, parent_id, state, info, sort_key, user_key, name, "
            "stop_reason, rated) VALUES (?, 't', ?, '', ?, x'', ?, ?, ?, ?, ?)",
            (info.run_id, session, 7 if rare else 6, key, name, name, 12 if rare else 1, "down" if rare else "up"),
        )
        connection.execute(
            "INSERT INTO sessions (session_id, tenant, user_key, parent_id, sequence, info) "
            "VALUES (?, 't', ?, '', 1, x'')",
            (session, name),
        )
        connection.execute(
            "INSERT INTO run_metadata (tenant, pair_digest, sort_key, session_id) VALUES ('t', ?, ?, ?)",
            (run_lists._digest("k", name), key, session),
        )


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_a_page_costs_the_same_in_a_store_ten_times_as_large(db):
    await (await open_database(str(db))).close()
    filters = [{}, {"state": 7}, {"state": 6}, {"stop_reasons": [8, 12]}, {"stop_reasons": [1, 12]}]
    filters += [{"before_time": {"seconds": 20}}, {"session_id": "ses_000001"}, {"rated": "down"}, {"rated": "up"}]
    for value in ("rare", "usual"):
        filters += [{"user_key": value}, {"name": value}, {"metadata": {"k": value}}]
    lists = [(run_lists.list_runs, pb.ListRunsRequest(page_size=10, **each)) for each in filters]
    lists += [(sessions.list_sessions, pb.ListSessionsRequest(page_size=10, user_key=key)) for key in (None, "rare")]
    costs = []
    with closing(sqlite3.connect(db)) as connection:
        for numbers in (range(200), range(200, 2000)):
            add_runs(connection, numbers)
            costs.append([])
            for list_them, request in lists:
                reader = CountingReader(connection)
                assert (await list_them(reader, "t", request)).ByteSize()
                costs[-1].append(reader.instructions)
            connection.set_progress_handler(None, 1)
    assert [request for (_, request), small, large in zip(lists, *costs, strict=True) if large > 1.2 * small] == []


async def test_a_run_is_found_by_the_last_of_many_keys_and_its_session_by_the_last_of_many_words(serve, model):
    model.script = ["ok"]
    client = (await serve('[models."scripted:m"]\ncontext_window = 1_000_000')).client
    metadata = {f"key{number:03}": "" for number in range(300)} | {"order": "7"}
    result = await client.ask("word " * 39_999 + "Straddling Ｅnd", metadata=metadata)
    assert [hit.session_id async for hit in client.search_sessions("word straddling end")] == [result.session_id]
    assert [run.run_id async for run in client.list_runs(metadata={"order": "7"})] == [result.run_id]
