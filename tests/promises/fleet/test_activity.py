"""Activity on PostgreSQL, where transactions commit in another order than they began."""

import asyncio
import random

import pytest

from tests.support.gating import Till, pays
from tests.support.receiver import Receiver
from turnwire import Tier
from turnwire_server.store.reports import activity

pytestmark = pytest.mark.fleet
RUNS = 60
TYPES = ["approval_requested", "approval_decided", "run_ended"]


async def test_a_reader_that_reconnects_at_random_misses_nothing(serve, model, monkeypatch):
    chance, write, written = random.Random(1), activity.write, []

    async def write_and_linger(connection, tenant, session_id, tx):
        await write(connection, tenant, session_id, tx)
        if events := activity.events_in(tx):
            written.extend((session_id, event.sequence) for event in events)
            await asyncio.sleep(chance.choice([0, 0, 0.02, 0.3]))

    async def refund(number):
        await asyncio.sleep(number * 0.02)
        waiting = await clients[number % 2].ask("refund", tools=[Till(tier=Tier.ALWAYS_CONFIRM).tool])
        await chance.choice(clients).deny(waiting.pending_approvals[0].approval_id)
        return (await clients[number % 2].wait(waiting)).run_id

    async def read():
        items, cursor = [], ""
        while len(items) < RUNS * len(TYPES):
            async with chance.choice(clients).activity(cursor) as stream:
                for _ in range(min(chance.randint(1, 8), RUNS * len(TYPES) - len(items))):
                    items.append(await anext(stream))
                cursor = stream.cursor
        return items

    monkeypatch.setattr(activity, "write", write_and_linger)
    model.script = pays(5)
    async with Receiver() as receiver:
        clients = [(await serve("[timeouts]\nlease = 30\n" + receiver.config())).client for _ in range(2)]
        items, other_readers, *run_ids = await asyncio.gather(read(), read(), *map(refund, range(RUNS)))
        ids = [item.activity_id for item in items]
        assert [(await receiver.next())["activity_id"] for _ in items] == ids
    assert items == other_readers and len(set(ids)) == len(ids)
    heard = [(item.session_id, item.event.sequence) for item in items]
    assert sorted(heard) == sorted(set(written)) and heard != written, "some commits must have overtaken others"
    for run_id in run_ids:
        assert [item.type for item in items if item.run_id == run_id] == TYPES
