"""Workers of a task queue, each with a server in its process, on one database."""

import asyncio
import signal
import sys

import pytest

from tests.support import jobs
from tests.support.events import until
from tests.support.jobs import JOBS, bank, deliver
from tests.support.promises import check_session
from tests.support.servers import write_config
from turnwire import Client
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply

pytestmark = pytest.mark.slow

PATIENT = "[retries]\nfirst_execution_wait = 600\nmax_execution_wait = 600\ncapacity_waits = [600]\n"
PATIENT += "[timeouts]\nhost_reconnect = 600\nlease = 600\n"
"""Whoever waits for one of these when it need not fails the test."""


async def runs_in(client, state):
    return [run async for run in client.list_runs(state=state)]


def pay_once(request):
    task = request.messages[0].text
    if request.results or task == "no tools":
        return "done"
    if task.endswith("child") and "delegate" in request.tools:
        return Call("delegate", {"task": task})
    return Call("pay", {"job": task})


@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGINT], ids=["killed", "interrupted"])
async def test_a_job_that_is_delivered_again_finishes_its_run(death, serve, model, db, tmp_path):
    books = tmp_path / "books"
    books.touch()
    held = {task: Gate() for task in [*JOBS, "no tools"] if task.endswith(("model", "child", "no tools"))}

    def stall(request):
        task, reply = request.messages[0].text, pay_once(request)
        if task in held and (reply == "done" or reply.name == "pay"):
            return Reply("done", hold=held[task])
        return Failure(500) if task.endswith("retry") else reply

    model.script = stall
    service = await serve(PATIENT)
    operator = service.client
    brief = tmp_path / "brief.toml"
    brief.write_text(service.config.read_text().replace("lease = 600", "lease = 1"))
    worker = await asyncio.create_subprocess_exec(sys.executable, jobs.__file__, brief, db, books, stderr=-1)
    try:
        await asyncio.gather(*(gate.reached(60) for gate in held.values()))
        while (
            len(books.read_text().splitlines()),
            len(retrying := await runs_in(operator, "awaiting_retry")),
            len(approvals := [each async for each in operator.list_approvals()]),
        ) != (3, 2, 3):
            await asyncio.sleep(0.05)
    finally:
        worker.send_signal(death)
        await worker.communicate()
    assert worker.returncode == -death
    model.script = pay_once
    held["no tools"].open()  # The full server may have taken that run while the worker was exiting.

    def local():
        return Client.local(config=service.config, db=db)

    async with local() as sibling:
        # Every lease has run out by the time that the full server has finished the one run that it may take.
        [free] = [run async for run in operator.list_runs() if "turnwire.local" not in run.metadata]
        assert (await (await operator.attach(free.run_id)).result()).text == "done"
        assert (await sibling.ask("no tools")).text == "done"
        for job in JOBS:
            if job.endswith("approval") and not job.startswith("run"):
                async with local() as early:
                    assert (await deliver(early, job, books)).pending_approvals
        await operator.approve(approvals[0].approval_id)
        await sibling.approve(approvals[1].approval_id)

        async def finish(client, job):
            result = await deliver(client, job, books)
            if result.pending_approvals:
                await decided.wait()
            return await client.wait(result)

        decided = asyncio.Event()
        async with local() as second, local() as third:
            both = asyncio.gather(*(finish(client, job) for client in (second, third) for job in JOBS))
            while len(books.read_text().splitlines()) < 9:
                await asyncio.sleep(0.05)
            await operator.approve(approvals[2].approval_id)
            decided.set()
            for run in retrying:
                await operator.retry_run(run.run_id)
            results = await both

        assert sorted(books.read_text().splitlines()) == sorted(JOBS)
        for job, result, other in zip(JOBS, results, results[len(JOBS) :], strict=False):
            assert result.receipt == other.receipt == (await deliver(sibling, job, books)).receipt
            assert (result.receipt.tools.unknown, result.receipt.tools.error) == (job.endswith("tool"), 0), job
            assert result.stop_reason == "completed" or job == "invoke tool"
            await check_session(operator, result.session_id)


async def test_only_a_client_with_its_tools_goes_on_with_a_run(serve, model, db, tmp_path, caplog):
    books = tmp_path / "books"
    model.script = pay_once
    config = write_config(tmp_path, model, PATIENT)
    async with Client.local(config=config, db=db) as first:
        waited, attached = [await first.ask(f"{name} approval", tools=[bank(books)]) for name in ("wait", "attach")]
        model.script = [Reply("Hm", hold=(gate := Gate()))]
        abandoned = await first.run("abandoned", tools=[bank(books)])
        await gate.reached()
    model.script = pay_once
    async with Client.local(config=config, db=db) as first, first.host("bank", [bank(books)]):
        named = await first.ask("named approval", toolsets=["bank"])

    operator = (await serve(PATIENT)).client
    async with Client.local(config=config, db=db) as second, Client.local(config=config, db=db) as watcher:
        for result in (waited, attached, named):
            await operator.approve(result.pending_approvals[0].approval_id)
            await until(await watcher.attach(result.run_id), "approval_decided")
            assert f"run {result.run_id} needs tools that this process does not host" in caplog.text
        assert (await second.wait(waited)).text == "done"
        assert len(await runs_in(operator, "ready")) == 2
        assert (await (await second.attach(attached.run_id, tools=[bank(books)])).result()).text == "done"
        async with second.host("bank", [bank(books)]):
            assert (await second.wait(named)).text == "done"
    assert books.read_text().splitlines() == ["wait approval", "attach approval", "named approval"]

    run = await operator.attach(abandoned.run_id)
    await run.abort()
    assert (await run.result()).receipt.stop_reason == pb.STOP_REASON_ABORTED


async def test_a_repeated_start_goes_on_alone_and_later_turns_are_left_to_the_full_server(serve, model, db, tmp_path):
    def look() -> None:
        """Look."""

    config = write_config(tmp_path, model, PATIENT)
    options = {"tools": [look], "builtin_tools": ["schedule_turn"], "request_id": "job"}
    gate = Gate()
    model.script = [Reply("Hm", hold=gate), Call("schedule_turn", {"when": "1s", "note": "Again."}), "done", "later"]
    async with Client.local(config=config, db=db) as first:
        ack = await first.start("go", **options)
        await gate.reached()
    async with Client.local(config=config, db=db) as second, second.watch(ack.session_id) as events:
        await second.start("go", **options)
        assert (await until(events, "run_ended")).text == "done"
    async with (await serve(PATIENT)).client.watch(ack.session_id, events.cursor) as events:
        assert (await until(events, "run_ended")).text == "later"


@pytest.mark.parametrize("on_busy", ["steer", "queue"])
async def test_a_start_in_a_busy_session_goes_on_with_a_run_that_was_left(on_busy, model, db, tmp_path, caplog):
    books = tmp_path / "books"
    config = write_config(tmp_path, model, PATIENT)
    gates = [Gate(), Gate()]
    model.script = [Reply("Hm", hold=gate) for gate in gates]
    async with Client.local(config=config, db=db) as first:
        free, bound = await first.start("free"), await first.start("bound", tools=[bank(books)])
        await asyncio.gather(*(gate.reached() for gate in gates))
    model.script = lambda request: "done"
    async with Client.local(config=config, db=db) as second:
        assert (await second.ask("more", session_id=free.session_id, on_busy=on_busy)).text == "done"
        waiting = await second.start("more", session_id=bound.session_id, on_busy=on_busy)
        assert f"run {bound.run_id} needs tools that this process does not host" in caplog.text
        await second.attach(bound.run_id, tools=[bank(books)])
        assert (await (await second.attach(waiting.run_id)).result()).text == "done"
