"""Orders of events that a real server gives only to a slow reader, or after a leak."""

import pytest

from turnwire import v1 as pb
from turnwire_server.cli import formatting
from turnwire_server.cli.terminal import safe
from turnwire_server.cli.views import LiveView
from turnwire_server.session.blobs import for_readers


def delta(text, offset):
    return pb.Event(text_delta=pb.Delta(text=text, offset=offset))


@pytest.mark.parametrize(
    ("previews", "shown"),
    [
        ([], "one two three\n"),
        ([delta("one ", 0), delta("three", 8)], "one two three\n"),
        ([delta("bad", 0), pb.Event(preview_discarded={}), delta("one", 0)], "bad\none two three\n"),
        ([delta("one two leak", 0)], "one two leak\none two three\n"),
    ],
)
def test_the_logged_reply_settles_what_was_streamed(previews, shown, capsys):
    view = LiveView()
    reply = pb.Message(role=pb.ROLE_ASSISTANT, content=[pb.Block(text="one two three")])
    for event in [*previews, pb.Event(message_added=reply)]:
        view.show(event)
    printed = capsys.readouterr()
    assert printed.out == shown
    assert ("discarded" in printed.err) == (shown.count("\n") == 2)


def test_a_document_too_large_for_its_event_is_still_shown_by_name():
    report = pb.Document(media_type="text/csv", name="orders.csv", data=b"x" * 2_000_000)
    event = for_readers(pb.Event(message_added=pb.Message(content=[pb.Block(document=report)])))
    assert event.message_added.content[0].HasField("blob")
    assert formatting.content(event.message_added.content) == "[orders.csv, 2,000,000 bytes]"


def test_a_tools_text_cannot_forge_or_reorder_a_line_of_an_approval():
    request = pb.Approval(tool_name="pay", arguments_json='{"to": "\u202ebob"}', preview="x\r\n  arguments  {}")
    lines = safe(formatting.approval(request)).splitlines()
    assert [line for line in lines if line.startswith("  arguments")] == ['  arguments  {"to": "\\u202ebob"}']
