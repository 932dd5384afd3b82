"""Commands and disconnects at arbitrary points of runs with mixed batches. TURNWIRE_SEEDS=N tries more seeds."""

import asyncio
import os
import random
from collections import Counter

import grpc
import pytest

from tests.support.events import kind, of, statuses
from tests.support.promises import check_session
from turnwire import Tier, ToolContext, TurnwireError, text_of, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Reply

pytestmark = pytest.mark.slow


SEEDS = int(os.environ.get("TURNWIRE_SEEDS", 24))
AT_ONCE = 6
APIS = ("openai-chat", "openai-responses", "anthropic")
TOOLS = {
    "read": {"tier": Tier.READ_ONLY},
    "files.write": {"exclusive": True},
    "post": {},
    "commit": {"abortable": False},
    "pay": {"tier": Tier.ALWAYS_CONFIRM},
    "login": {"tier": Tier.CONFIRM_ONCE},
    "fail": {},
}
INVALID = (Call("no such tool"), Call("read", '{"n": '), Call("post", {"n": "text"}), Call("pay", "[]"))
MOVES = ("steer", "steer", "follow_up", "follow_up", "append_message", "disconnect", "disconnect", "abort", "pause")


def toolset(received):
    async def work(n: int, context: ToolContext) -> str:
        received.setdefault(context.session_id, []).append((context.call_id, f'{{"n":{n}}}'))
        context.progress("working")
        await asyncio.sleep(n % 4 * 0.01)
        if context.tool_name == "fail":
            raise RuntimeError("it broke")
        return f"done {n}"

    return [tool(work, name=name, **options) for name, options in TOOLS.items()]


def script(request, outages):
    if "Last question." in request.last_text:
        return "Last answer."
    rng = random.Random(f"{request.system} {request.step}")
    calls = [
        rng.choice(INVALID) if rng.random() < 0.15 else Call(name, {"_i": "why", "n": rng.randrange(10**6)})
        for name in rng.choices(request.tools, k=rng.randint(1, 5) if request.step < 6 and rng.random() < 0.75 else 0)
    ]
    fault = rng.choice(["cut", "end", Failure(529)])
    down = outages and request.api == rng.choice(APIS)
    text = rng.choice(["", "\n", "Let me see."]) if calls else "That is all for now."
    return Reply(text, calls, rng.choice(["", "I wonder."]), delay=0.001, fault=fault if down else None)


class Meddler:
    """Follows one run over the raw stub, and interferes with it."""

    def __init__(self, client, rng):
        self.client, self.rng = client, rng
        self.seen, self.accepted, self.in_stream = [], [], {}
        self.ack = None

    async def follow(self, start):
        first = pb.RunRequest(start=start)
        while not of(self.seen, "run_ended"):
            self.stream = self.client.stubs.agent.Run()
            await self.stream.write(first)
            await self._read_until_disconnect()
            self.stream.cancel()
            cursor = self.seen[-1].sequence if self.seen else self.ack.after_sequence
            first = pb.RunRequest(attach=pb.Attach(run_id=self.ack.run_id, after_sequence=cursor))

    async def _read_until_disconnect(self):
        async for frame in self.stream:
            self.ack = self.ack or frame.acks[0]
            for ack in frame.acks:
                if ack.HasField("error"):
                    assert ack.error.reason == "RUN_ENDED"
                elif command := self.in_stream.pop(ack.request_id, None):
                    self.accepted.append((command, ack))
            for event in frame.events:
                self.seen += [event] if event.sequence else []
                if kind(event) == "approval_requested":
                    await self._answer(event.approval_requested)
                if self.rng.random() < 0.06:
                    if (move := self.rng.choice(MOVES)) == "disconnect":
                        return
                    await self._send(move, in_stream=self.rng.random() < 0.5 and not of(frame.events, "run_ended"))

    async def _answer(self, approval):
        if (move := self.rng.choice(["approve"] * 6 + ["deny", "deny", "steer", "abort"])) in ("steer", "abort"):
            await self._send(move, in_stream=False)
            return
        try:
            await getattr(self.client, move)(approval.approval_id)
        except TurnwireError as error:
            assert error.reason == "APPROVAL_SETTLED"

    async def _send(self, move, in_stream):
        name = f"{self.ack.run_id} {self.rng.random()}"
        body = {} if move in ("abort", "pause") else {"content": [pb.Block(text=f"<{move} {name}>")]}
        command = pb.Command(request_id=name, run_id=self.ack.run_id, **{move: body})
        try:
            if in_stream:
                self.in_stream[name] = command
                await self.stream.write(pb.RunRequest(command=command))
            else:
                self.accepted.append((command, await self.client.send(command)))
        except TurnwireError as error:
            assert error.reason == "RUN_ENDED"
        except (asyncio.InvalidStateError, grpc.RpcError):
            assert (await self.client.get_run(self.ack.run_id)).HasField("receipt")


async def try_seed(client, model, seed, models, received):
    rng = random.Random(seed)
    agent = pb.Agent(model=models[0], fallback_models=models[1:], instructions=f"Seed {seed}.", toolsets=["kit"])
    agent.interrupt_mode = rng.choice([pb.INTERRUPT_MODE_IMMEDIATE, pb.INTERRUPT_MODE_WAIT])
    agent.reasoning_effort, agent.sequential_tools = "low", rng.random() < 0.2
    start, meddlers = pb.Start(input=[pb.Block(text="Go.")], agent=agent, merge_deltas_ms=0), []
    while True:
        meddlers.append(meddler := Meddler(client, rng))
        await meddler.follow(start)
        if meddler.seen[-1].run_ended.receipt.stop_reason != pb.STOP_REASON_PAUSED:
            break
        start = pb.Start(session_id=meddler.ack.session_id, agent=agent, merge_deltas_ms=0)

    session_id = meddler.ack.session_id
    last = await client.ask("Last question.", session_id=session_id, agent=agent, model=rng.choice(models))
    assert last.receipt.stop_reason == pb.STOP_REASON_COMPLETED
    events = await check_session(client, session_id, idempotent={"read"}, received=received.get(session_id, []))
    shown = next(each for each in reversed(model.requests) if f"Seed {seed}." in each.system).raw.decode()
    assert "<append_message" not in shown
    applied = {each.input_id for each in of(events, "input_applied")}
    for queued in of(events, "input_queued"):
        assert shown.count(text_of(queued.content)) == (queued.input_id in applied)
    for meddler in meddlers:
        check_run(meddler, [event for event in events if event.run_id == meddler.ack.run_id])
    return events


def check_run(meddler, events):
    assert meddler.seen == events
    reason = events[-1].run_ended.receipt.stop_reason
    assert reason in (pb.STOP_REASON_COMPLETED, pb.STOP_REASON_ABORTED, pb.STOP_REASON_PAUSED)
    assert (reason == pb.STOP_REASON_ABORTED) == bool(of(events, "abort_requested"))
    for command, ack in meddler.accepted:
        match kind(command):
            case "steer" | "follow_up":
                assert ack.input_id in [each.input_id for each in of(events, "input_queued")]
            case "append_message":
                assert command.append_message.content in [each.content for each in of(events, "message_added")]
            case stop:
                assert of(events, f"{stop}_requested")
    stopped, steers = False, set()
    for event in events:
        stopped = stopped or kind(event) == "abort_requested"
        steers |= {event.input_queued.input_id} if event.input_queued.steer else set()
        steers -= {event.input_applied.input_id}
        if kind(event) in ("tool_dispatched", "step_started"):
            assert not stopped and not steers, f"{kind(event)} came after an abort or a steer"


@pytest.mark.parametrize("apis", [*([api] for api in APIS), APIS], ids=[*APIS, "switching"])
@pytest.mark.timeout(120 + SEEDS)
async def test_the_promises_hold_whatever_callers_do(serve, model, apis):
    client, received = (await serve("\n".join(model.config(f"via-{api}", api) for api in apis))).client, {}
    model.script = lambda request: script(request, outages=len(apis) > 1)
    models, tally = [f"via-{api}:model-{api}" for api in apis], Counter()
    seeds = iter(range(SEEDS))

    async def lane():
        for seed in seeds:
            try:
                async with asyncio.timeout(90):
                    events = await try_seed(client, model, seed, models, received)
            except BaseException as error:
                error.add_note(f"seed {seed}")
                raise
            tally.update([*map(kind, events), *statuses(events)])

    async with client.host("kit", toolset(received)), asyncio.TaskGroup() as lanes:
        for _ in range(AT_ONCE):
            lanes.create_task(lane())
    print(dict(tally))
    assert {"ok", "error", "skipped", "input_applied", "approval_decided", "abort_requested"} <= set(tally)
    assert bool(tally["model_switched"]) == (len(apis) > 1)
