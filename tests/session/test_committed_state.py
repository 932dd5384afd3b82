"""Only what is stored is ever seen, and a log is folded whole or not worked on."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.events import replay, until
from tests.support.gating import Till, pays, refused
from turnwire import Client
from turnwire import v1 as pb
from turnwire.testing import Gate, Reply
from turnwire_server.session.fold import fold
from turnwire_server.session.record_pb2 import Record, Records
from turnwire_server.session.run_states import IllegalEvent
from turnwire_server.session.state import SessionState
from turnwire_server.store.log import Log

STARTED = {"run_started": {"run_id": "r", "kind": pb.RUN_KIND_AGENT}}
A_FIELD_FROM_THE_FUTURE = b"\xf8\x3f\x01"


async def test_a_refused_interruption_leaves_no_trace(serve, model):
    service = await serve("[tenants.default]\nmax_concurrent_runs = 1\n[timeouts]\ndrain = 0.3")
    model.script = [Reply("Half", hold=(gate := Gate())), "Whole."]
    run = await service.client.run("go")
    await gate.reached()
    with refused("RESOURCE_EXHAUSTED"):
        await service.client.run("no, this", session_id=run.session_id, on_busy="interrupt")
    await service.restart()
    result = await run.result()
    assert (result.receipt.stop_reason, result.text) == (pb.STOP_REASON_COMPLETED, "Whole.")


async def test_a_denial_by_the_store_reads_nothing_of_the_log_again(client, model, monkeypatch):
    till, model.script = Till(), pays(5)
    first = await client.ask("go", tools=[till.tool])
    await client.set_kill_switch("pay")
    records, cursors = Log.records, []
    monkeypatch.setattr(Log, "records", lambda log, key, after=0: cursors.append(after) or records(log, key, after))
    second = await client.ask("again", session_id=first.session_id, tools=[till.tool])
    assert (second.receipt.tools.blocked, till.paid, cursors) == (1, [5], [])


@pytest.mark.parametrize(
    ("events", "words"),
    [
        ([{"step_started": {}}], r"event 1 \(step_started\) cannot apply: the run 'r' is not live"),
        ([STARTED, {"run_suspended": {}}], r"run_suspended.*not legal in RUN_STATE_READY"),
        ([STARTED, {"tool_dispatched": {"call_id": "c"}}], "it names 'c', which is not open"),
        ([STARTED, {"input_applied": {"input_id": "i"}}], "it names 'i', which is not open"),
        ([STARTED, {"model_call_ended": {}}], "no model call is open"),
        ([STARTED, {"text_delta": {}}], "no such event is ever stored"),
        ([STARTED, {"warning": {}, "sequence": 5}], "the log has reached event 1"),
    ],
)
def test_an_event_that_cannot_apply_is_named(events, words):
    state = SessionState()
    with pytest.raises(IllegalEvent, match=words):
        for sequence, event in enumerate(events, 1):
            fold(state, Record(event={"sequence": sequence, "run_id": "r"} | event, plan={}))


@pytest.mark.parametrize("place", ["record", "event", "body"])
async def test_a_session_that_a_newer_server_wrote_to_is_left_alone(serve, model, db, place):
    service = await serve()
    model.script = ["one", "another session"]
    session_id = (await service.client.ask("go")).session_id
    events = await replay(service.client, session_id)
    await service.stop()
    record = Record(event={"sequence": len(events) + 1, **({} if place == "event" else {"todos_changed": {}})})
    holder = record.event.todos_changed if place == "body" else record.event if place == "event" else record
    holder.MergeFromString(A_FIELD_FROM_THE_FUTURE)
    with closing(sqlite3.connect(db)) as connection, connection:
        row = (session_id, len(events) + 1, Records(records=[record]).SerializeToString())
        connection.execute("INSERT INTO session_log (session_id, sequence, records) VALUES (?, ?, ?)", row)
        connection.execute("UPDATE sessions SET sequence = sequence + 1")
    await service.start()
    async with Client(service.address, reconnect_timeout=0) as client:
        with refused("UNAVAILABLE", "written by a newer Turnwire"):
            await client.ask("more", session_id=session_id)
        assert len(await replay(client, session_id)) == len(events) + 1
        assert (await client.ask("hello")).text == "another session"


PRINT_STATE = """
import sqlite3, sys
from turnwire_server.session.fold import fold
from turnwire_server.session.record_pb2 import Records
from turnwire_server.session.state import SessionState
state = SessionState()
for (row,) in sqlite3.connect(sys.argv[1]).execute("SELECT records FROM session_log ORDER BY sequence"):
    for record in Records.FromString(row).records:
        fold(state, record)
print(state.last_run.repeats)
"""


async def test_a_log_folds_to_the_same_state_in_every_process(client, model, db):
    model.script = pays(5, 6)
    await until(await client.run("go", tools=[Till().tool]), "run_ended")
    states = {
        subprocess.check_output([sys.executable, "-c", PRINT_STATE, db], env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert [state.count(b"Repeats(") for state in states] == [1]
