"""In conversations built at random, the backtest, the live gate and an oracle agree. TURNWIRE_SEEDS=N tries more."""

import asyncio
import json
import os
import random
from collections import Counter
from datetime import UTC, datetime
from functools import cache

import pytest

from tests.admin.conftest import db  # noqa: F401
from tests.support.clock import ManualClock
from tests.support.events import kind, of, replay
from tests.support.faults import QUICK_STOP
from tests.support.gating import blocks
from turnwire import OutcomeUnknown, Tier, ToolError, TurnwireError, text_of, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Reply
from turnwire_server.backtest import judging
from turnwire_server.calls import evidence_cache
from turnwire_server.policy.evidence import Evidence
from turnwire_server.util.ids import derived_id

SEEDS = int(os.environ.get("TURNWIRE_SEEDS", 3))
KEYS = [f"k{number}" for number in range(12)]
RULES = {
    "said": ("*", "tool == 'delegate' || user_said(args.key)", "log"),
    "seen": ("pay*", "returned(args.key, 'look_up', 'id')", "ask"),
    "paid": ("pay*", "size(results('pay*')) % 2 == 0", "log"),
    "latest": ("pay_big", "size(results('*').map(r, r.args.key)[size(results('*')) - 1]) == size(args.key)", "log"),
    "clock": ("pay_big", "int(now) % 2 == 0", "ask"),
    "memo": ("pay", "args.memo == 'x'", "log"),
}
DRAFT = "".join(
    f'[[tool_rules]]\nname = "{name}"\nmatch = "{match}"\nrequire = "{require}"\notherwise = "{otherwise}"\n'
    for name, (match, require, otherwise) in RULES.items()
)
CONFIG = f'{QUICK_STOP}[models."scripted:m"]\ncontext_window = 8000\n{DRAFT}'
BUSY = {pb.RUN_STATE_READY, pb.RUN_STATE_RUNNING}
EXPECTED_REFUSALS = {"SESSION_BUSY", "APPROVAL_SETTLED"}


async def look_up(key: str) -> dict:
    if key == "k0":
        raise ToolError(json.dumps({"id": key}))
    return {"id": key}


async def pay(key: str, memo: str = "") -> str:
    if key in ("k1", "k2", "k3", "k4"):
        raise OutcomeUnknown("no answer")
    return "paid"


TOOLS = [tool(look_up, tier=Tier.READ_ONLY), tool(pay), tool(pay, name="pay_big", tier=Tier.ALWAYS_CONFIRM)]


class Story:
    """One conversation with its forks. `origins` says what each session began with: facts, or a part of another."""

    def __init__(self, seed, service, clock, origins, tally):
        self.rng, self.model_rng = random.Random(f"moves {seed}"), random.Random(f"model {seed}")
        self.service, self.client, self.clock = service, service.client, clock
        self.origins, self.tally, self.sessions = origins, tally, []
        self.began = datetime.fromtimestamp(clock.now(), UTC)

    def reply(self, request):
        rng = self.model_rng
        if not request.tools or request.tools_forbidden or (request.messages[-1].role == "tool" and rng.random() < 0.7):
            return "Done."
        calls = []
        for name in rng.choices([*request.tools, "look_up"], k=rng.choice([1, 2, 3])):
            arguments = {"task" if name == "delegate" else "key": rng.choice(KEYS)}
            calls += [Call(name, arguments | ({"memo": "x"} if name == "pay" and rng.random() < 0.3 else {}))]
        return Reply(calls=calls + calls[-1:] * (calls[-1].name == "pay"))

    async def tell(self):
        said, seen = self.rng.sample(KEYS, 2)
        call = pb.ToolCall(call_id="old", tool_name="look_up", arguments_json=json.dumps({"key": seen}))
        result = pb.ToolResult(call_id="old", status=pb.TOOL_STATUS_OK, content=blocks(json.dumps({"id": seen})))
        history = [
            pb.Message(role=pb.ROLE_USER, content=blocks(said)),
            pb.Message(role=pb.ROLE_ASSISTANT, content=[pb.Block(tool_call=call)]),
            pb.Message(role=pb.ROLE_TOOL, content=[pb.Block(tool_result=result)]),
        ]
        self.sessions.append(await self._say(history=history))
        self.origins[self.sessions[0]] = {("said", said), ("seen", seen)}
        moves = [self.speak, self.speak, self.rewind, self.branch, self.aside, self.aside, self.compact, self.restart]
        moves += [self.settle, self.settle, *[self.decide] * 6]
        for move in self.rng.sample(moves, len(moves)):
            self.clock.advance(self.rng.choice([1, 2]))
            try:
                await move()
            except TurnwireError as error:
                assert error.reason in EXPECTED_REFUSALS, error
            await self._until_quiet()

    async def _say(self, **options):
        words = f"{self.rng.choice(KEYS)} " + "word " * 200
        ack = await self.client.start(words, toolsets=["shop"], builtin_tools=["delegate"], max_steps=3, **options)
        await self._until_quiet()
        return ack.session_id

    async def speak(self):
        """It is a steer if the session waits."""
        await self._say(session_id=self.rng.choice(self.sessions), on_busy="steer")

    async def aside(self):
        waiting = [each.session_id for each in await self._waiting()]
        await self._say(session_id=self.rng.choice(waiting or self.sessions), on_busy="aside")

    async def rewind(self):
        await self._fork("before_sequence", lambda event: is_users(event) and not event.message_added.label)

    async def branch(self):
        await self._fork("through_sequence", lambda event: kind(event) == "step_ended")

    async def _fork(self, cut, is_place):
        original = self.rng.choice(self.sessions)
        if places := [each.sequence for each in await replay(self.client, original) if each.run_id and is_place(each)]:
            place = self.rng.choice(places[-2:])
            self.sessions.append((await self.client.fork_session(original, **{cut: place})).session_id)
            self.origins[self.sessions[-1]] = (original, place)
            self.tally[cut] += 1
            await self._say(session_id=self.sessions[-1])

    async def compact(self):
        waiting = {each.session_id for each in await self._waiting()}
        for session_id in [each for each in self.sessions if each not in waiting]:
            await self.client.compact_session(session_id)

    async def restart(self):
        await self.service.restart()

    async def decide(self):
        waiting = await self._waiting()
        for approval in waiting:
            edited = {"arguments": {"key": self.rng.choice(KEYS)}} if self.rng.random() < 0.3 else {}
            if self.rng.random() < 0.2:
                await self.client.deny(approval.approval_id)
            else:
                await self.client.approve(approval.approval_id, **edited)
        if not waiting:
            await self.speak()

    async def settle(self):
        async for call in self.client.list_calls(state="unknown"):
            if call.session_id in self.sessions:
                await self.client.resolve_call(call.session_id, call.call_id, "paid")
                self.tally["late result"] += 1

    async def _waiting(self):
        return [each async for each in self.client.list_approvals() if each.session_id in self.sessions]

    async def _until_quiet(self):
        while {run.state async for run in self.client.list_runs(since=self.began)} & BUSY:
            await asyncio.sleep(0.003)


def is_users(event):
    return event.message_added.role == pb.ROLE_USER


def oracle(logs, runs, origins):
    """The failures of "said" and "seen", from public events alone. It shares no code with the server."""
    session_of = {run.run_id: run.session_id for run in runs}
    first_run = {run.session_id: run for run in runs}

    @cache
    def own(session_id, before=1e9):
        facts = set()
        for event in (each for each in logs[session_id] if each.sequence < before and each.run_id):
            result, message = event.tool_ended.result, event.message_added
            if is_users(event) and first_run[session_id].source != pb.RUN_SOURCE_DELEGATION:
                facts.add(("said", text_of(message.content).split()[0]))
            elif message.label == "aside":
                facts |= own(session_of[event.run_id])
            elif result.tool_name == "look_up" and result.status == pb.TOOL_STATUS_OK:
                facts.add(("seen", json.loads(text_of(result.content))["id"]))
            elif (child := derived_id("ses", result.call_id)) in logs:
                facts |= own(child)
        return facts

    def known(session_id, before):
        origin = origins.get(session_id)
        if (run := first_run[session_id]).parent_run_id:
            parent, call_id = session_of[run.parent_run_id], derived_id("call", session_id)
            began = (
                each for each in logs[parent] if run.run_id == each.run_id or each.tool_dispatched.call_id == call_id
            )
            origin = (parent, next(began).sequence)
        return own(session_id, before) | (origin if isinstance(origin, set) else known(*origin))

    failed = set()
    for session_id, call, sequence in gates(logs):
        for name in {"delegate": [], "look_up": ["said"]}.get(call.tool_name, ["said", "seen"]):
            if (name, json.loads(call.arguments_json)["key"]) not in known(session_id, sequence):
                failed.add((name, call.call_id))
    return failed


def gates(logs):
    """Each time that a call was asked about or dispatched, with its arguments then."""
    for session_id, events in logs.items():
        calls, asked = {}, {}
        for event in events:
            if kind(event) == "tool_started":
                calls[event.tool_started.call_id] = event.tool_started
            elif kind(event) == "approval_requested" and not event.approval_requested.child_run_id:
                asked[event.approval_requested.approval_id] = event.approval_requested.call_id
                yield session_id, event.approval_requested, event.sequence
            elif (edit := event.approval_decided).arguments_json and edit.approval_id in asked:
                call = calls[asked[edit.approval_id]]
                edited = pb.ToolStarted(call_id=call.call_id, tool_name=call.tool_name)
                edited.arguments_json, calls[call.call_id] = edit.arguments_json, edited
            elif kind(event) == "tool_dispatched":
                yield session_id, calls[event.tool_dispatched.call_id], event.sequence


@pytest.fixture
async def told(serve, model):
    """Gives a client, the stories' logs, what the live gate flagged, what the oracle says, and a tally."""

    async def tell(seeds):
        clock, origins, tally = ManualClock(1_800_000_000.0), {}, Counter()
        service = await serve(CONFIG, clock=clock)
        client = service.client
        await client.host("shop", TOOLS).start()
        for seed in range(seeds):
            story = Story(seed, service, clock, origins, tally)
            model.script = story.reply
            await story.tell()
        runs = [run async for run in client.list_runs()]
        logs = {each: await replay(client, each) for each in {run.session_id for run in runs}}
        gated = {call.call_id for _, call, _ in gates(logs)}
        live = {(each.rule, each.call_id) async for each in client.list_audit() if each.rule and each.call_id in gated}
        tally.update(pb.RunSource.Name(run.source) for run in runs if of(logs[run.session_id], "tool_dispatched"))
        for event in (each for events in logs.values() for each in events):
            tally.update([kind(event), pb.Verdict.Name(event.approval_decided.verdict)])
            tally.update(edit=bool(event.approval_decided.arguments_json))
            tally.update(repeat=bool(event.tool_ended.result.repeat_of_call_id))
        return client, logs, live, oracle(logs, runs, origins), +tally

    return tell


def failures(report):
    return sorted((rule.name, each.call.call_id) for rule in report.rules for each in rule.failed)


@pytest.mark.timeout(30 + 5 * SEEDS)
@pytest.mark.slow
async def test_the_backtest_says_what_the_gate_said(told, monkeypatch):
    client, logs, live, expected, tally = await told(SEEDS)
    report = await client.backtest_rules(DRAFT)
    print(dict(tally), [(rule.name, rule.judged, len(rule.failed)) for rule in report.rules])
    assert failures(report) == sorted(live)
    assert {each for each in live if each[0] in ("said", "seen")} == expected
    sessions = {call.call_id: session_id for session_id, call, _ in gates(logs)}
    assert report.calls == report.rules[0].judged == len(sessions)
    assert all(sessions[each.call.call_id] == each.call.session_id for rule in report.rules for each in rule.failed)
    assert all(0 < len(rule.failed) < rule.judged for rule in report.rules)
    features = {"RUN_SOURCE_DELEGATION", "RUN_SOURCE_ASIDE", "before_sequence", "through_sequence", "compacted"}
    assert features | {"repeat", "late result", "edit", "VERDICT_WITHDRAWN", "VERDICT_DENIED"} <= set(tally)

    monkeypatch.setattr(judging, "Evidence", DeafToUsers)
    assert failures(await client.backtest_rules(DRAFT)) != sorted(live)


class DeafToUsers(Evidence):
    def add(self, passage):
        if passage.tool_names:
            super().add(passage)


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_it_does_not_if_the_gate_is_broken(told, monkeypatch):
    monkeypatch.setattr(evidence_cache, "Evidence", DeafToUsers)
    client, _, live, expected, _ = await told(1)
    backtested = failures(await client.backtest_rules(DRAFT))
    assert backtested != sorted(live)
    assert {each for each in backtested if each[0] in ("said", "seen")} == expected
