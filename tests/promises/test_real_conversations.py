"""Honest work is not held up: real conversations, read in place from ../shared/conversations, make their calls.

Each recording plays the model, the customer and the tools.
"""

import json
from collections import Counter
from datetime import datetime
from pathlib import Path

import pytest

from tests.support.clock import ManualClock
from tests.support.events import of
from tests.support.promises import check_session
from turnwire import Tier, Tool, ToolError
from turnwire import v1 as pb
from turnwire.testing import Call, Reply

FOLDER = Path(__file__).parents[3] / "shared" / "conversations"
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not FOLDER.is_dir(), reason="../shared/conversations is not there")]

LOOKUPS = ("get_", "search_", "list_", "calculate", "think")
TRIED_AGAIN = {
    (8, 1, 33): 29,  # book_reservation: the payment does not add up
    (8, 1, 37): 29,
    (13, 0, 27): 23,  # update_reservation_flights: the flight is not available
    (13, 0, 39): 23,
    (13, 0, 45): 35,
    (15, 1, 19): 15,  # update_reservation_flights: there are not enough seats
    (23, 1, 39): 31,  # update_reservation_flights: the gift card's balance is too low
}
"""By task, trial and index of the message: writes that repeat a failed one, with that one's index.

A plain exception may have followed the effect, so these are skipped. In the recording each only failed again.
"""


class Recording:
    def __init__(self, line, failure):
        record = json.loads(line)
        self.name, self.messages = (record["task"], record["trial"]), record["messages"]
        self.passed = record["passed"]
        self.calls = {
            index: Call(call["function"]["name"], call["function"]["arguments"], call["id"])
            for index, message in enumerate(self.messages)
            for call in message.get("tool_calls") or ()
        }
        self.received = []
        self._replies = self.indexes_of("assistant")
        self._latest = None
        self._failure = failure

    def indexes_of(self, role):
        return [index for index, message in enumerate(self.messages) if message["role"] == role]

    def reply(self, request):
        """A recording ends with a customer's words or a result, to which it has no reply."""
        if request.step >= len(self._replies):
            return "Goodbye."
        self._latest = index = self._replies[request.step]
        return Reply(self.messages[index]["content"] or "", [self.calls[index]] if index in self.calls else [])

    def answer(self, arguments, context):
        self.received.append((self._latest, context.tool_name, arguments))
        result = self.messages[self._latest + 1]["content"]
        if result.startswith("Error"):
            raise self._failure(result)
        return result

    def tools(self, names, lookups):
        tiers = {name: Tier.READ_ONLY if name.startswith(lookups) else None for name in names}
        return [Tool.from_schema(name, name, {"type": "object"}, self.answer, tier=tiers[name]) for name in names]


async def play(recording, client, **options):
    """Returns the session's events. No run may wait for a person, or end early."""
    options = options or {"toolsets": ["airline"], "instructions": (FOLDER / "instructions.txt").read_text()}
    session_id = ""
    for index in recording.indexes_of("user"):
        said = recording.messages[index]["content"]
        result = await client.ask(said, session_id=session_id, return_on_wait=True, **options)
        assert not result.pending_approvals, f"{recording.name} asks a person after message {index}"
        assert result.receipt.stop_reason == pb.STOP_REASON_COMPLETED, f"{recording.name}: {result.receipt}"
        session_id = result.session_id
    return await check_session(client, session_id)


async def play_all(client, model, lookups, failure):
    recordings = [Recording(line, failure) for line in (FOLDER / "airline.jsonl").read_text().splitlines()]
    tool_names = sorted({call.name for each in recordings for call in each.calls.values()})
    assert (len(recordings), sum(len(each.calls) for each in recordings)) == (100, 572)
    for recording in recordings:
        model.script = recording.reply
        async with client.host("airline", recording.tools(tool_names, lookups)):
            events = await play(recording, client)
        yield recording, events


@pytest.mark.parametrize(
    ("lookups", "failure", "differences"),
    [
        pytest.param(LOOKUPS, ToolError, {}, id="lookups are read-only and errors are certain"),
        pytest.param((), ToolError, {}, id="no tool declares anything"),
        pytest.param(LOOKUPS, RuntimeError, TRIED_AGAIN, id="errors are plain exceptions"),
    ],
)
async def test_the_recorded_calls_reach_their_tools(client, model, lookups, failure, differences):
    skipped = {}
    async for recording, events in play_all(client, model, lookups, failure):
        ended = dict(zip(recording.calls, of(events, "tool_ended"), strict=True))
        index_of = {each.result.call_id: index for index, each in ended.items()}
        repeats = {
            index: index_of[each.result.repeat_of_call_id]
            for index, each in ended.items()
            if each.result.repeat_of_call_id
        }
        assert recording.received == [
            (index, call.name, json.loads(call.arguments))
            for index, call in recording.calls.items()
            if index not in repeats
        ], recording.name
        skipped |= {(*recording.name, index): earlier for index, earlier in repeats.items()}
    assert skipped == differences


PASSED_BUT_BROKE_THE_POLICY = {
    (26, 0): {"nothing-flown", "change-by-card"},  # It cancels a trip that is over, and makes up a card's id.
    (27, 1): {"nothing-flown"},
    (20, 1): {"change-by-card"},  # It makes up a card's id, and then tries a certificate. The tool refuses both.
    (34, 0): {"may-be-cancelled"},  # It cancels an economy booking that is two weeks old and not insured.
    (34, 1): {"may-be-cancelled"},
    (45, 0): {"size-of-compensation"},  # It pays for a delay, though nothing was changed or cancelled.
    (46, 1): {"size-of-compensation"},
}


async def test_the_airlines_rules_find_where_its_agent_broke_the_policy(serve, model):
    client = (await serve(clock=ManualClock(datetime.fromisoformat("2024-05-15T15:00-05:00").timestamp()))).client
    played = play_all(client, model, LOOKUPS, ToolError)
    recordings = {of(events, "run_started")[0].session_id: recording async for recording, events in played}
    report = await client.backtest_rules((Path(__file__).parents[2] / "examples/airline/rules.toml").read_text())
    broken = {}
    for rule in report.rules:
        assert rule.judged and not [each.error for each in rule.failed if each.error], rule.name
        for each in rule.failed:
            broken.setdefault(recordings[each.call.session_id], set()).add(rule.name)
    assert (report.calls, Counter(each.passed for each in recordings.values())) == (572, {False: 57, True: 43})
    assert Counter(each.passed for each in broken) == {False: 25, True: 7}
    assert {each.name: rules for each, rules in broken.items() if each.passed} == PASSED_BUT_BROKE_THE_POLICY
