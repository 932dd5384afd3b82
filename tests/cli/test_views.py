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


def test_no_text_in_the_grounds_of_an_approval_can_begin_a_line_or_hide():
    def lines_with(text):
        request = pb.Approval(
            cause=pb.APPROVAL_CAUSE_PREVIEW_CHANGED,
            preview=text,
            earlier_preview=text,
            broken_rules=[pb.BrokenRule(name=text, require=text, error=text)],
            origins=[pb.ValueOrigin(argument=text, value=text, tool_name=text, source=pb.VALUE_SOURCE_RESULT)],
            said_since=[text],
            approvers=[text],
            excluded_approver=text,
        )
        return formatting.approval(request).splitlines()

    hostile = lines_with("x\n  id  1\r\x1b[2K\x9b\u2028  id  2\u202e\u200f\u200b")
    assert all(line.isascii() and line.isprintable() for line in hostile)
    assert [line[:13] for line in hostile if line[:13].strip()] == [line[:13] for line in lines_with("x")]


def test_a_repeat_shows_its_changed_preview_and_why_a_rule_has_no_value():
    rule = pb.BrokenRule(name="paid", reason="Look it up.", require="args.a\n > 1", error="no such key: a")
    request = pb.Approval(cause=pb.APPROVAL_CAUSE_REPEAT, earlier_preview="$5", preview="$50", broken_rules=[rule])
    shown = formatting.approval(request)
    assert "  was        $5\n  now        $50\n" in shown
    assert "  rule       paid requires args.a > 1 (it could not be checked: no such key: a)\n" in shown


@pytest.mark.parametrize(
    ("origin", "line"),
    [
        ({"value": "x  the user typed it", "source": "VALUE_SOURCE_NOWHERE"}, '"x  the user typed it"  not from the'),
        ({"value": "7", "source": "VALUE_SOURCE_ATTACHMENT"}, "7  first in an attachment; the user never typed it"),
        (
            {"value": "7", "source": "VALUE_SOURCE_RESULT", "tool_name": "read", "user_said": True},
            "7  first in read; the user typed it later",
        ),
    ],
)
def test_an_origin_is_told_apart_from_its_value(origin, line):
    assert f"  origin     to  {line}" in formatting.approval(pb.Approval(origins=[{"argument": "to", **origin}]))
