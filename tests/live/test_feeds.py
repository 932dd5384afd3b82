"""What a server's feeds tell other replicas."""

from types import SimpleNamespace

from turnwire_server.live import feeds
from turnwire_server.store.databases.bus import Bus
from turnwire_server.store.log import SessionRef
from turnwire_server.store.note_pb2 import Notes


async def test_a_reader_that_joins_a_reply_written_here_is_announced_in_case_the_run_moves(monkeypatch):
    monkeypatch.setattr(feeds, "REPEAT_SECONDS", 0.01)
    bus = Bus()
    here = feeds.Feeds(SimpleNamespace(database=SimpleNamespace(bus=bus)))
    here.drafts["ses_1"] = lambda: feeds.EventBatch(1)
    with here.open(SessionRef("default", "ses_1")):
        sent = Notes.FromString(bytes(await bus.take_unsent()))
    assert sent.notes[0].reading.session_ids == ["ses_1"]
