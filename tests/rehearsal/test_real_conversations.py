"""Rehearses a sample of the real conversations in ../shared/conversations, with no host to be found."""

import json
from collections import Counter
from dataclasses import replace

from tests.promises.test_real_conversations import FOLDER, LOOKUPS, Recording, play, pytestmark  # noqa: F401
from tests.support.rehearsals import gist
from turnwire import ToolError
from turnwire.testing import Call

EVERY = 8
CHANGE = "Cancel nothing, and say why when you transfer a customer."


def as_changed(reply):
    """The model under the changed instructions."""
    [call] = getattr(reply, "calls", None) or [None]
    if call and call.name == "cancel_reservation":
        return "I cannot cancel that."
    if call and call.name == "transfer_to_human_agents":
        return replace(reply, calls=[Call(call.name, {"summary": "Because."})])
    return reply


async def test_the_same_agent_makes_no_difference_and_a_changed_one_changes_its_writes(client, model):
    recordings = [Recording(line, ToolError) for line in (FOLDER / "airline.jsonl").read_text().splitlines()]
    tool_names = sorted({call.name for each in recordings for call in each.calls.values()})
    recordings = recordings[::EVERY]
    instructions = (FOLDER / "instructions.txt").read_text()
    await client.put_agent("airline", instructions=instructions, toolsets=["airline"])
    await client.put_agent("airline", instructions=f"{instructions}\n{CHANGE}", toolsets=["airline"], publish=False)

    def script(request):
        """Two recordings can begin with the same words, so each start's own instructions name its recording."""
        reply = recordings[int(request.system.rpartition("Recording ")[2])].reply(request)
        return as_changed(reply) if CHANGE in request.system else reply

    model.script = script
    for number, recording in enumerate(recordings):
        async with client.host("airline", recording.tools(tool_names, LOOKUPS)):
            await play(recording, client, agent="airline", instructions=f"Recording {number}")
    received = [(name, arguments) for each in recordings for _, name, arguments in each.received]
    same = await client.rehearse("airline")
    assert [gist(each) for each in same.cases] == [["same"]] * sum(len(each.indexes_of("user")) for each in recordings)
    assert [each.rehearsed for each in same.cases] == [each.real for each in same.cases]
    assert sum(each.rehearsed.writes for each in same.cases) == sum(
        not name.startswith(LOOKUPS) for name, _ in received
    )

    async with client.host("airline", recordings[0].tools(tool_names, LOOKUPS)):
        changed = await client.rehearse("airline@2")
    found = Counter(tuple(line.split()[:2]) for case in changed.cases for line in gist(case)[1:])
    expected = Counter(name for name, _ in received)
    assert found["dropped", "cancel_reservation"] == expected["cancel_reservation"] > 0
    assert found["changed", "transfer_to_human_agents"] > 0
    for case, before in zip(changed.cases, same.cases, strict=True):
        for write in case.writes:
            assert (write.tool_name, json.loads(write.real_arguments)) in received
        assert case.writes or case == before
    assert sum(len(each.received) for each in recordings) == len(received)
