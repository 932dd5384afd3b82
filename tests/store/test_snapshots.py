"""Snapshots are a cache of the fold, and bulky parts of records are stored once."""

import dataclasses
import os
import pickle
import random
import sqlite3
from contextlib import closing

import pytest

from tests.support.clock import ManualClock
from tests.support.events import of, replay
from tests.support.stores import open_database
from turnwire import Deferred, Document, OutcomeUnknown, Tier, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Reply
from turnwire_server.session.fold import fold
from turnwire_server.session.state import SessionState
from turnwire_server.store import snapshots
from turnwire_server.store.log import Log, SessionRef


def query(db, sql, *values):
    with closing(sqlite3.connect(db)) as connection, connection:
        return connection.execute(sql, values).fetchall()


def plain(value):
    """A state as values that compare by content."""
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return [(key, plain(each)) for key, each in value.items()]
    return list(map(plain, value)) if isinstance(value, list) else value


async def act(how: str):
    if how == "unknown":
        raise OutcomeUnknown("no answer")
    return Deferred() if how == "defer" else 1 / (how != "fail")


@pytest.mark.parametrize("seed", range(3))
async def test_a_snapshot_and_the_rest_of_the_log_fold_to_the_whole_state(serve, model, db, seed):
    chance, service = random.Random(seed), await serve()
    client, session_id = service.client, None
    tools = [tool(act), tool(act, name="gated", tier=Tier.CONFIRM_ONCE)]

    def script(request):
        kinds = chance.choices(["ok", "fail", "unknown", "defer"], k=chance.randrange(4) * bool(request.tools))
        return Reply("So.", [Call(chance.choice(["act", "gated"]), {"how": how}) for how in kinds])

    model.script = script
    for _ in range(6):
        result = await client.ask(
            "go", session_id=session_id, tools=tools, max_steps=3, signals={"n": str(chance.random())}
        )
        session_id = result.session_id
        while waits := [*result.pending_approvals, *result.pending_calls]:
            if chance.random() < 0.2:
                await client.send(pb.Command(run_id=result.run_id, **{chance.choice(["abort", "pause"]): {}}))
            elif isinstance(waits[0], pb.Approval):
                await chance.choice([client.approve, client.deny])(waits[0].approval_id)
            else:
                call = chance.choice([each async for each in client.list_calls()])
                await client.resolve_call(session_id, call.call_id, "done")
            result = await client.wait(result)
        if chance.random() < 0.4:
            await client.compact_session(session_id)
    await service.stop()

    database = await open_database(str(db))
    records = [each async for each in Log(database, 5).records(SessionRef("default", session_id))]
    await database.close()
    whole, copied = SessionState(), SessionState()
    assert len(records) > 80
    for record in records:
        fold(whole, record)
        # Going through a snapshot at every event covers a snapshot at any one.
        before, kept = copied, plain(copied)
        copied = snapshots.decode(pickle.dumps(before))
        fold(copied, record)
        fold(before.copy(), record)
        assert plain(copied) == plain(whole) and plain(before) == kept


@pytest.mark.parametrize("snapshot", ["as written", "of another version", "damaged", "hostile"])
async def test_a_long_session_opens_from_its_snapshot_or_else_from_its_log(
    serve, model, db, tmp_path, monkeypatch, snapshot
):
    service = await serve()
    model.script = [Reply(calls=[Call("calculator", {"expression": f"{n}+1"}) for n in range(80)]), "one", "two"]
    session_id = (await service.client.ask("go", builtin_tools=["calculator"])).session_id
    await service.stop()
    hostile = f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode()
    changes = {"of another version": ("fold_digest", b"0"), "damaged": ("data", b"\x80"), "hostile": ("data", hostile)}
    if snapshot in changes:
        query(db, f"UPDATE snapshots SET {changes[snapshot][0]} = ?", changes[snapshot][1])
    records, cursors = Log.records, []
    monkeypatch.setattr(
        Log, "records", lambda log, key, after=0, **rest: cursors.append(after) or records(log, key, after, **rest)
    )
    await service.start()
    assert (await service.client.ask("more", session_id=session_id)).text == "two"
    assert (len(model.requests[-1].results), cursors[0] > 240) == (80, snapshot == "as written")
    assert not (tmp_path / "ran").exists()
    await service.client.delete_session(session_id)
    await service.stop()
    assert query(db, "SELECT * FROM snapshots") == []


async def test_a_compaction_replaces_the_snapshot(serve, model, db):
    service = await serve()
    sums = Reply(calls=[Call("calculator", {"expression": f"{n}+1"}) for n in range(80)])
    model.script = [sums, "one", "two", "A summary."]
    session_id = (await service.client.ask("go", builtin_tools=["calculator"])).session_id
    await service.client.ask("more", session_id=session_id)
    await service.client.compact_session(session_id)
    await service.stop()
    [(data,)] = query(db, "SELECT data FROM snapshots")
    assert snapshots.decode(data).history[0].label == "summary"


async def test_a_set_of_schemas_is_stored_once_and_goes_after_its_last_session(serve, model, db):
    service = await serve(clock=(clock := ManualClock()))
    tools = [tool(act, name=f"tool_{n}", description=f"Number {n} is marvellous. " * 40) for n in range(50)]
    model.script = lambda request: "Done."
    first, second = [(await service.client.ask("go", tools=tools)).session_id for _ in range(2)]
    for _ in range(19):
        await service.client.ask("again", session_id=first, tools=tools)
    assert query(db, "SELECT count(*) FROM tool_definitions") == [(1,)]
    assert query(db, "SELECT sum(length(records)) < 120000 FROM session_log") == [(1,)]
    for session_id, left in ((first, 1), (second, 0)):
        await service.client.delete_session(session_id)
        clock.advance(3 * 86400)
        await service.restart()
        await service.client.ask("go")
        assert query(db, "SELECT count(*) FROM tool_definitions") == [(left,)]
        assert not left or (await service.client.ask("again", session_id=second, tools=tools)).text == "Done."


async def test_a_file_is_stored_once_in_a_session_and_read_back_whole(serve, model, db):
    service = await serve()
    document = Document(os.urandom(20_000).hex().encode(), "text/plain", name="notes.txt")

    async def fetch() -> Document:
        return document

    model.script = [Call("fetch"), "one", "two"]
    session_id = (await service.client.ask(["read", document], tools=[fetch])).session_id
    await service.restart()
    await service.client.ask([document], session_id=session_id)
    assert model.requests[-1].raw.count(document.data) == 3
    events = await replay(service.client, session_id)
    assert of(events, "tool_ended")[0].result.content[0].document.data == document.data
    assert query(db, "SELECT length(data) FROM files") == [(40_000,)]
    assert query(db, "SELECT sum(length(records)) < 10000 FROM session_log") == [(1,)]
