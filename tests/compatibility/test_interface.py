"""A program written against the released SDK, protocol, config or CLI keeps working."""

import json

import pytest

from tests.compatibility.versions import RELEASES

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(300)]

# One of each kind, to show that the description reaches it.
SAMPLES = {
    "turnwire.Client.ask(max_steps=)",
    "turnwire.SyncClient.deny(reason at position 2)",
    "turnwire.ToolContext.call_id",
    "turnwire.testing.Reply.__init__(hold=)",
    "turnwire.v1.Event.sequence = 1, of type 3",
    "turnwire_server.app.Server.__init__(embedded=)",
    "turnwire_server.evals.Report",
    "plugin hook after_model",
    "before_model: request.turns[].role",
    "before_model: request.tools[].name",
    "config.tenants.*.tool_rules.*.limit.per_day",
    "config.scan_input takes 'block'",
    "$ turnwire run --mcp-config",
    "$ turnwire run reads $TURNWIRE_TOKEN",
    "$ turnwire sessions fork --through",
}


@pytest.mark.parametrize("release", RELEASES[:1], ids=str)
def test_today_offers_all_that_was_released_and_requires_no_more(released, today):
    before = json.loads(released.run("describe_interface.py"))
    now = json.loads(today.run("describe_interface.py"))
    assert not SAMPLES - set(before["offered"])

    removed = sorted(set(before["offered"]) - set(now["offered"]))
    assert not removed, "No longer offered:\n" + "\n".join(removed)

    newly_required = [
        f"{path}: {name}"
        for path, names in before["required"].items()
        for name in now["required"].get(path, ())
        if name not in names
    ]
    assert not newly_required, "Now required:\n" + "\n".join(newly_required)
