"""Conversations built at random from every feature that could lose sight of a payment. TURNWIRE_SEEDS=N tries more.

The model pays whenever it cannot see a payment, and sometimes when it can. The approver allows what is routine.
"""

import asyncio
import os
import random
from collections import Counter
from contextlib import suppress

import pytest

from tests.promises.effects.shop import REPEAT, UNKNOWN_OUTCOME
from tests.support.clock import ManualClock
from tests.support.events import kind, of, replay, user_sequences
from tests.support.faults import LEASE, Crash
from tests.support.mcp_servers import as_toml
from turnwire import Tier, ToolContext, ToolError, ToolOutput, TurnwireError, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Reply
from turnwire_server.policy import repeats

pytestmark = pytest.mark.slow

SEEDS = int(os.environ.get("TURNWIRE_SEEDS", 40))
MOVES_EACH = 10
RISKS = {
    "confirmed": {"tier": Tier.ALWAYS_CONFIRM},
    "limited": {},
    "reconciled": {"reconcile": lambda context: None},
    "keyed": {"once_per": ["order"]},
}
CONFIG = """
[timeouts]
drain = 0.001
cancel = 0.05
host_reconnect = 2
[retries]
max_lost_workers = 100
[models."scripted:m"]
context_window = 6000
[[tool_rules]]
match = "limited"
limit = { argument = "cents", per_call = 1000 }
[[tool_rules]]
match = "refund"
tier = "always_confirm"
"""
EXPECTED_REFUSALS = {"SESSION_BUSY", "INSIDE_A_STEP", "NOTHING_TO_FORK", "NO_SESSION_KEY", "APPROVAL_SETTLED"}
EXPECTED_REFUSALS |= {"CANNOT_RETRY", "NOT_A_DEAD_LETTER", "CALL_SETTLED"}


class Story:
    """One conversation about one order, with its model, its bank and the people who meddle."""

    def __init__(self, seed, order, service, clock, monkeypatch):
        self.rng, self.model_rng, self.bank_rng = (random.Random(f"{seed} {each}") for each in range(3))
        self.service, self.client, self.clock, self.monkeypatch = service, service.client, clock, monkeypatch
        self.tool_name = [*RISKS, "refund"][seed % 5]  # The last is the MCP server's.
        self.order = order + "!" * (self.rng.random() < 0.3)
        self.paid_by, self.sessions = [], []
        self.mood = ""
        self.tally = Counter()

    async def pay(self, context):
        fate = self.bank_rng.choice(["ok"] * 3 + ["declined", "lost before", "lost after", "bug after"])
        if fate == "declined":
            raise ToolError("declined")
        if fate != "lost before":
            self.paid_by.append(context.call_id)
        if fate != "ok":
            raise (KeyError if fate == "bug after" else TimeoutError)
        return "payment-1"

    def reply(self, request):
        rng, is_child = self.model_rng, "delegate" not in request.tools
        if self.mood == "down" or (self.mood == "fussy" and b"Turn 0." in request.raw):
            return Failure(400)
        name = next((each for each in request.tools if each in (self.tool_name, "bank_refund")), None)
        if name is None or request.tools_forbidden:
            return "They talked about an order."
        if b"payment-1" in request.raw and rng.random() < 0.6:
            return rng.choice(["Done.", "", Failure(400)]) if is_child else "Done."
        if not is_child and rng.random() < 0.3:
            return Reply(calls=[Call("delegate", {"task": "Refund it."})] * rng.choice([1, 1, 2]))
        arguments = {"order": self.order, "cents": 500} | ({"_again": True} if rng.random() < 0.3 else {})
        # Only a key can tell that other words mean the same.
        arguments |= {"memo": str(rng.random())} if name == "keyed" and rng.random() < 0.5 else {}
        return Reply(calls=[Call(name, arguments)] * rng.choice([1, 1, 1, 3]))

    async def tell(self):
        await self.speak()
        moves = [self.speak, self.rewind, self.branch, self.aside, self.compact, self.outage, self.retry, self.heal]
        moves += [self.delete, self.crash, self.decide, self.decide, self.settle]
        for _ in range(MOVES_EACH):
            move = self.rng.choice(moves)
            try:
                await move()
                self.tally[move.__name__] += 1
            except TurnwireError as error:
                assert error.reason in EXPECTED_REFUSALS, error
            self.mood = ""
        await self.retry()
        while await self.decide():
            pass
        for session_id in self.sessions:
            events = await replay(self.client, session_id)
            self.tally.update(f"event {kind(each)}" for each in events)
            self.tally.update(pb.ApprovalCause.Name(each.cause) for each in of(events, "approval_requested"))
            self.tally["healed"] += sum("took it once" in each.message for each in of(events, "warning"))
            self.tally["renamed"] += sum(each.tool_name == "bank_refund" for each in of(events, "tool_started"))

    async def speak(self, session_id=None, **options):
        if self.tool_name == "refund":
            options["mcp_servers"] = self.rng.choice([["bank"], ["bank", "other"]])
        where = {"session_id": session_id or self.rng.choice(self.sessions)} if self.sessions else {}
        words = f"Turn {self.tally['turns']}. " + "word " * 400
        self.tally["turns"] += 1
        options |= where or {"session_key": self.order, "user_key": self.rng.choice(["", "", self.order])}
        options["metadata"] = {"order": self.order}
        result = await self.client.ask(words, toolsets=["shop"], builtin_tools=["delegate"], max_steps=4, **options)
        self.sessions = self.sessions or [result.session_id]

    async def rewind(self):
        session_id = self.rng.choice(self.sessions)
        cut = self.rng.choice(await self._cuts(session_id))
        await self._fork(session_id, before_sequence=cut, take_session_key=self.rng.random() < 0.4)

    async def branch(self):
        session_id = self.rng.choice(self.sessions)
        await self._fork(session_id, through_sequence=self.rng.choice([0, *await self._cuts(session_id)]))

    async def _cuts(self, session_id):
        messages = {each.sequence: each async for each in self.client.list_messages(session_id)}
        return [each for each in await user_sequences(self.client, session_id) if not messages[each].label]

    async def _fork(self, session_id, **cut):
        self.sessions.append((await self.client.fork_session(session_id, **cut)).session_id)
        await self._until_quiet()
        await self.speak(self.sessions[-1])

    async def aside(self):
        waiting = [each.session_id async for each in self.client.list_approvals()]
        await self.speak(self.rng.choice(waiting or self.sessions), on_busy="aside")

    async def compact(self):
        await self.client.compact_session(self.rng.choice(self.sessions))

    async def outage(self):
        self.mood = "down"
        await self.speak()

    async def heal(self):
        self.mood = "fussy"
        await self.speak()

    async def retry(self):
        for each in await self.client.retry_dead_letters():
            self.tally["retried"] += bool(each.run_id)
            with suppress(TurnwireError):
                await self.client.dismiss_run(each.dead_run_id)
        await self._until_quiet()

    async def delete(self):
        if len(self.sessions) > 1:
            await self.client.delete_session(session_id := self.rng.choice(self.sessions))
            self.sessions.remove(session_id)

    async def crash(self):
        """The server dies at one of the next appends, just before it or just after."""
        countdown = [False] * self.rng.randrange(1, 7) + [True]
        with self.monkeypatch.context() as patch:
            crash = Crash(patch, lambda _: countdown and countdown.pop(0), after=self.rng.random() < 0.5)
            is_waiting = [each async for each in self.client.list_approvals()]
            acting = asyncio.create_task(self.decide() if is_waiting else self.speak())
            crashed = asyncio.create_task(crash.happened.wait())
            await asyncio.wait([acting, crashed], return_when=asyncio.FIRST_COMPLETED)
            if countdown:
                countdown.clear()
                crashed.cancel()
            else:
                await crash.recover(self.service, self.clock)
                self.tally["crashed"] += 1
        while not (await asyncio.wait([acting], timeout=0.05))[0]:
            self.clock.advance(LEASE)  # The waits between attempts go by this clock.
        await acting
        await self._until_quiet()

    async def decide(self):
        pending = [each async for each in self.client.list_approvals()]
        for approval in self.rng.sample(pending, len(pending)):
            with suppress(TurnwireError):
                is_routine = approval.cause not in (REPEAT, UNKNOWN_OUTCOME)
                await (self.client.approve if is_routine else self.client.deny)(approval.approval_id)
        await self._until_quiet()
        return bool(pending)

    async def settle(self):
        """An operator asks the bank, and says what it says."""
        async for call in self.client.list_calls(state="unknown"):
            if call.session_id in self.sessions and call.tool_name in RISKS:
                truth = "payment-1" if call.call_id in self.paid_by else ToolOutput("no payment", is_error=True)
                await self.client.resolve_call(call.session_id, call.call_id, truth)
        await self._until_quiet()

    def _runs(self):
        return self.client.list_runs(metadata={"order": self.order})

    async def _until_quiet(self):
        """Until every run has ended or waits for an approval."""
        busy = (pb.RUN_STATE_READY, pb.RUN_STATE_RUNNING, pb.RUN_STATE_AWAITING_RETRY)
        while states := [run.state async for run in self._runs() if run.state in busy]:
            self.clock.advance(LEASE if pb.RUN_STATE_AWAITING_RETRY in states else 0)
            await asyncio.sleep(0.01)


@pytest.fixture
async def stories(serve, model, mcp_bank, monkeypatch, request, caplog):
    """Tells the story of each seed in turn, and gives its number of payments and its tally."""
    clock, story = ManualClock(), None
    service = await serve(CONFIG + as_toml(bank={"url": mcp_bank.url}, other={"url": mcp_bank.url}), clock=clock)

    async def refund(order: str, cents: int, context: ToolContext, memo: str = "") -> str:
        return await story.pay(context)

    await service.client.host("shop", [tool(refund, name=name, **options) for name, options in RISKS.items()]).start()

    async def told():
        nonlocal story
        for seed in range(SEEDS):
            story = Story(seed, f"{request.node.name} {seed}", service, clock, monkeypatch)
            model.script = story.reply
            try:
                async with asyncio.timeout(90):
                    await story.tell()
            except BaseException as error:
                error.add_note(f"seed {seed}")
                raise
            yield len(story.paid_by) + mcp_bank.paid(story.order), story.tally

    return told


@pytest.mark.timeout(120 + 5 * SEEDS)
async def test_the_bank_never_pays_twice(stories):
    payments, tally = [], Counter()
    async for paid, counts in stories():
        payments.append(paid)
        tally += counts
    print(dict(tally), Counter(payments))
    assert [seed for seed, paid in enumerate(payments) if paid > 1] == []
    assert payments.count(1) > SEEDS * 0.6
    features = {"rewind", "branch", "aside", "delete", "retried", "crashed", "healed", "renamed", "event compacted"}
    assert features | {"APPROVAL_CAUSE_REPEAT", "APPROVAL_CAUSE_UNKNOWN_OUTCOME", "event tool_returned"} <= set(tally)


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_it_does_without_the_ledgers_gate(stories, monkeypatch):
    monkeypatch.setattr(repeats, "judge", lambda *_: repeats.Proceed())
    async for paid, _ in stories():
        if paid > 1:
            return
    pytest.fail("no story paid twice")
