"""Runs that are broken at each of their writes in turn: one with calls, an approval and a steer, and a hand-off."""

import asyncio
import itertools
import logging
from collections import Counter
from contextlib import AsyncExitStack, suppress

import pytest

from tests.support.clock import ManualClock
from tests.support.events import kind, of, replay, statuses
from tests.support.faults import LEASE, QUICK_STOP, Crash, at
from tests.support.gating import blocks
from tests.support.promises import check
from tests.support.servers import Service, write_config
from turnwire import Tier, ToolContext, TurnwireError, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Reply, Usage
from turnwire_server.live.attempt import Attempt
from turnwire_server.live.journal import Journal
from turnwire_server.session.run_states import IllegalEvent
from turnwire_server.store.log import Log
from turnwire_server.util.clock import Clock

pytestmark = pytest.mark.slow


STEPS = [
    [Call("look"), Call("notify"), Call("migrate"), Call("refund", {"cents": 1250})],
    [Call("linger")],
    [],
]
FEWEST_APPENDS = 12


class Story:
    """The run, the caller that drives it, and what really happened outside the server."""

    after_tool = None

    def __init__(self, folder, model):
        self.folder, self.model, self.effects, self.seen = folder, model, [], []
        self.config = write_config(folder, model, f"{QUICK_STOP}[retries]\nfirst_execution_wait = 0")
        model.requests.clear()
        model.script = lambda request: Reply("done", STEPS[request.step], usage=Usage(100, 10))

    def service(self, clock):
        return Service(self.config, self.folder / "turnwire.db", clock=clock)

    def tools(self):
        async def act(context: ToolContext, cents: int = 0) -> str:
            self.effects.append((context.tool_name, context.call_id, context.arguments))
            if context.tool_name == "linger":
                await asyncio.Event().wait()
            return "ok"

        return [
            tool(name="look", tier=Tier.READ_ONLY)(act),
            tool(name="notify")(act),
            tool(name="migrate", exclusive=True)(act),
            tool(name="refund", tier=Tier.ALWAYS_CONFIRM)(act),
            tool(name="linger", idempotent=True)(act),
        ]

    async def play(self, client):
        self.run = run = await client.run("go", toolsets=["desk"])
        async for event in run:
            if event.sequence:
                self.seen.append(event)
            if kind(event) == "approval_requested":
                await run.approve(event.approval_requested.approval_id)
            elif event.tool_started.tool_name == "linger":
                self.steer = await run.steer("wrap up")

    async def check(self, client):
        events = await replay(client, self.run.session_id)
        ran = Counter(name for name, _, _ in self.effects)
        assert max(ran["notify"], ran["migrate"], ran["refund"]) <= 1, f"a side effect was repeated: {ran}"
        assert self.seen == events, "what was heard live is not what is stored"
        check(events, idempotent={"look", "linger"})
        receipt = events[-1].run_ended.receipt
        assert receipt.stop_reason == pb.STOP_REASON_COMPLETED, receipt.error
        assert len([each async for each in client.list_runs()]) == 1
        assert statuses(events)[:4] == ["ok"] * 4 and statuses(events)[4] in ("aborted", "skipped")
        [approval] = of(events, "approval_requested")
        assert ("refund", approval.call_id, {"cents": 1250}) in self.effects
        assert [name for name, _, _ in self.effects][2:4] == ["migrate", "refund"]
        assert [each.input_id for each in of(events, "input_applied")] == [self.steer.input_id]
        assert "wrap up" in self.model.requests[-1].last_text
        assert receipt.model_calls >= len(self.model.requests), "a request to the model is not on the receipt"
        assert receipt.usage.input_tokens == 100 * (receipt.model_calls - receipt.usage.unreported_calls)


class HandOff(Story):
    """Triage hands off to billing, which pays. A queued message and a steer or an abort race with the hand-off."""

    def __init__(self, folder, model, command, races_at=None):
        """They come between the tool's answer and its commit, or else just before the worker's nth append."""
        self.folder, self.model, self.command, self.races_at = folder, model, command, races_at
        self.paid, self.racing, self.started = [], None, asyncio.Event()
        agents = '[agents.triage]\ninstructions = "triage"\ntoolsets = ["desk"]\nhandoffs = ["billing"]\n'
        agents += '[agents.billing]\ninstructions = "billing"\ntoolsets = ["desk"]\n'
        self.config = write_config(folder, model, f"{QUICK_STOP}[retries]\nfirst_execution_wait = 0\n{agents}")
        model.requests.clear()
        model.script = self.script

    def script(self, request):
        if request.system == "triage":
            return Call("hand_off", {"agent": "billing"})
        return "billing's answer" if any("paid" in each for each in request.results) else Call("pay")

    def tools(self):
        async def pay() -> str:
            self.paid.append(True)
            return "paid"

        return [tool(pay)]

    async def after_tool(self, context, output):
        if context.tool_name == "hand_off" and self.races_at is None:
            await self.race()

    async def race(self):
        async def send():
            await self.started.wait()
            session = {"agent": "triage", "session_id": self.run.session_id}
            self.queued = await self.client.start("also this", on_busy="queue", **session)
            command = {"abort": pb.Stop(), "steer": pb.Input(content=blocks("wait"))}[self.command]
            try:
                return await self.client.send(pb.Command(run_id=self.run.run_id, **{self.command: command}))
            except TurnwireError as error:
                assert error.reason == "RUN_ENDED"

        self.racing = self.racing or asyncio.create_task(send())
        return await asyncio.shield(self.racing)

    async def play(self, client, racer=None):
        self.client = racer or client
        self.run = await client.run("go", agent="triage")
        self.started.set()
        await self.run.result()
        self.ack = await self.race()
        await (await client.attach(self.queued.run_id)).result()

    async def check(self, client):
        events = await replay(client, self.run.session_id)
        check(events, idempotent={"hand_off"})
        first, second = of(events, "run_ended")
        stopped = self.command == "abort" and self.ack
        assert first.receipt.stop_reason == (pb.STOP_REASON_ABORTED if stopped else pb.STOP_REASON_COMPLETED)
        assert (second.text, len(self.paid)) == ("billing's answer", 1)

        [call] = [e for e in events if e.tool_ended.result.tool_name == "hand_off" and statuses([e]) == ["ok"]]
        handed_off = next(event for event in events if kind(event) == "handed_off")
        assert handed_off.sequence == call.sequence + 2, "the result and the hand-off are one commit"
        speakers = [each.system for each in self.model.requests]
        assert speakers == sorted(speakers, reverse=True), "triage spoke after it had handed off"
        heard = [each.text for each in self.model.requests[-1].messages if each.role == "user"]
        assert " ".join(heard).split().count("wait") == bool(self.command == "steer" and self.ack)
        assert " ".join(heard).count("also this") == 1


@pytest.fixture
def story(tmp_path, model, caplog):
    """Gives a new story, with a database of its own, on each call."""
    numbers = itertools.count()

    def begin(kind=Story, *arguments):
        (folder := tmp_path / str(next(numbers))).mkdir()
        return kind(folder, model, *arguments)

    yield begin
    assert not faults(caplog)


def faults(caplog):
    return [each.getMessage() for each in caplog.get_records("call") if each.levelno >= logging.ERROR]


def nth(number):
    appends = itertools.count(1)
    return lambda kinds: next(appends) == number


async def crash(story, when, after):
    """Returns whether the run got as far as the crash."""
    clock = ManualClock()
    with pytest.MonkeyPatch.context() as patch:
        fault = Crash(patch, when, after=after)
        async with asyncio.timeout(30), story.service(clock) as service:
            await service.client.host("desk", story.tools(), after_tool=story.after_tool).start()
            recovery = asyncio.create_task(fault.recover(service, clock))
            try:
                await story.play(service.client)
            finally:
                recovery.cancel()
            await story.check(service.client)
    return fault.happened.is_set()


async def stall(story, when):
    """A worker stalls on its way to the log, and goes on once a second server has taken its run."""
    append, stalled, taken, second_clock = Log.append, [], asyncio.Event(), ManualClock()

    async def append_late(log, key, sequence, tx):
        kinds = [kind(record.event) for record in tx.appended.records]
        by_caller = kinds[0] in ("run_started", "approval_decided", "input_queued")
        if not stalled and not by_caller and when(kinds):
            stalled.append(log)
            second_clock.advance(LEASE)
            await taken.wait()
        size = await append(log, key, sequence, tx)
        if stalled and log not in stalled and "attempt_started" in kinds:
            taken.set()
        return size

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Log, "append", append_late)
        async with asyncio.timeout(30), AsyncExitStack() as stack:
            for clock in (second_clock, ManualClock(second_clock.now())):
                service = await stack.enter_async_context(story.service(clock))
                await service.client.host("desk", story.tools()).start()
            await story.play(service.client)
            await story.check(service.client)
    return bool(stalled)


@pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
async def test_the_promises_hold_through_a_crash_at_each_append(story, after):
    number = 1
    while await crash(story(), nth(number), after):
        number += 1
    assert number > FEWEST_APPENDS


@pytest.mark.parametrize("command", ["steer", "abort"])
@pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
async def test_a_hand_off_that_races_with_commands_holds_through_a_crash_at_each_append(story, command, after):
    number = 1
    while await crash(story(HandOff, command), nth(number), after):
        number += 1
    assert number > FEWEST_APPENDS


@pytest.mark.parametrize("command", ["steer", "abort"])
async def test_a_hand_off_holds_wherever_another_replicas_commands_land(story, command, monkeypatch):
    append = Log.append

    async def race_first(log, key, sequence, tx):
        kinds = [kind(record.event) for record in tx.appended.records]
        if tx.committed.run and kinds[0] not in ("run_queued", "input_queued", "abort_requested") and is_time(kinds):
            await told.race()
        return await append(log, key, sequence, tx)

    monkeypatch.setattr(Log, "append", race_first)
    for number in range(1, 8):
        told, is_time, clock = story(HandOff, command, number), nth(number), Clock()
        async with asyncio.timeout(30), told.service(clock) as first, told.service(clock) as second:
            for service in (first, second):
                await service.client.host("desk", told.tools()).start()
            await told.play(first.client, second.client)
            await told.check(first.client)


async def test_the_promises_hold_when_a_stale_worker_wakes_at_each_append(story):
    number = 1
    while await stall(story(), nth(number)):
        number += 1
    assert number > FEWEST_APPENDS - 3


async def test_the_check_fails_without_the_dispatch_record(story, monkeypatch):
    records = Log.records

    async def without_dispatches(log, *arguments, **options):
        async for record in records(log, *arguments, **options):
            if record.event.HasField("tool_dispatched"):
                record.event.warning.SetInParent()
            yield record

    def while_the_refund_runs():
        approved = []

        def when(kinds):
            approved.extend(name for name in kinds if name == "approval_decided")
            return approved and "tool_ended" in kinds

        return when

    assert await crash(story(), while_the_refund_runs(), after=False)
    monkeypatch.setattr(Log, "records", without_dispatches)
    with pytest.raises(AssertionError, match="a side effect was repeated"):
        await crash(story(), while_the_refund_runs(), after=False)


async def test_the_check_fails_without_the_fence(story, monkeypatch, caplog):
    """The stale worker's reply then reaches the fold, and the `story` fixture fails on the fault that is logged."""
    assert await stall(story(), at("model_call_ended"))
    update = Journal.update
    monkeypatch.setattr(Journal, "update", lambda journal, change, fence=0, **_: update(journal, change))
    monkeypatch.setattr(Attempt, "run", property(lambda attempt: attempt.state.run))
    assert not faults(caplog)
    # Whether the run then survives depends on who is quicker, so it proves nothing either way.
    with suppress(AssertionError):
        await stall(story(), at("model_call_ended"))
    first_fault = next(each for each in caplog.records if each.levelno >= logging.ERROR).exc_info[1]
    assert isinstance(first_fault, IllegalEvent) and "(model_call_ended) cannot apply" in str(first_fault)
    caplog.clear()
