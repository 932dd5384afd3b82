"""The checker that the other tests lean on must itself be able to fail."""

import pytest

from tests.support.events import kind, of, until
from tests.support.promises import check, check_session
from turnwire import Tier
from turnwire.testing import Call

PAIRED = ("step", "model_call", "tool", "approval", "input", "run_ended")


def renumbered(events):
    copies = [type(event).FromString(event.SerializeToString()) for event in events]
    for sequence, event in enumerate(copies, 1):
        event.sequence = sequence
    return copies


async def test_the_checker_notices_a_lost_repeated_or_altered_event(client, model, held):
    pay = held("pay", tier=Tier.ALWAYS_CONFIRM)
    pay.release.set()
    model.script = [Call("pay"), "paid", "done"]
    run = await client.run("go", tools=[pay])
    approval = await until(run, "approval_requested")
    await run.follow_up("and then")
    await run.approve(approval.approval_id)
    await run.result()
    events = await check_session(client, run.session_id, received=[(approval.call_id, "{}")])

    broken = [events[1:]]
    for index, event in enumerate(events):
        if kind(event).startswith(PAIRED):
            broken.append(renumbered(events[:index] + events[index + 1 :]))
            broken.append(renumbered(events[: index + 1] + events[index:]))
    broken += [altered := renumbered(events), overcharged := renumbered(events)]
    of(altered, "approval_requested")[0].arguments_json = '{"cents":1}'
    of(overcharged, "run_ended")[0].receipt.usage.input_tokens += 1
    for each in broken:
        with pytest.raises(AssertionError):
            check(each)
    for received in ([(approval.call_id, "{}")] * 2, [(approval.call_id, '{"cents":1}')]):
        with pytest.raises(AssertionError):
            check(events, received=received)
