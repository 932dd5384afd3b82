"""Code that misbehaves gets a clear error, and costs nobody else anything."""

import asyncio
import sys

import psutil

from tests.support.events import replay, statuses
from tests.support.gating import principal, refused
from tests.support.long_results import TOTAL, answers, code, total
from tests.support.stores import eventually
from turnwire import Client, Document
from turnwire_server.tools import sandbox

LOOP = "while True: pass"


def workers():
    alive = (each for each in psutil.Process().children() if each.status() != psutil.STATUS_ZOMBIE)
    return [each for each in alive if each.name() == "monty"]


async def working(count):
    async def check():
        return len(workers()) == count

    await eventually(check)


async def test_it_gives_what_is_printed_and_the_last_value(client, model):
    sources = {
        "print('é'); x = 2\n'é', x * 3  # six": "é\n('é', 6)",
        "x = 1": "The code printed nothing, and its last line has no value.",
        "import time\ntime.sleep(600)\ndocument('a.csv')": "a,b",
    }
    model.script = ["Hello."]
    session_id = (await client.ask(["Look.", Document(b"a,b", "text/csv", "a.csv")])).session_id
    assert await answers(client, model, list(map(code, sources)), session_id) == list(sources.values())


async def test_each_fault_is_explained_and_the_result_is_still_there(client, model, exported, monkeypatch, tmp_path):
    (tmp_path / "private.txt").write_text("private")
    faults = {
        "print('so far')\n1 / 0": "so far\nTraceback",
        "def (": "SyntaxError",
        "x": "NameError",
        "def f(): f()\nf()": "RecursionError",
        "[0] * 10**10": "MemoryError",
        "while True: print('x' * 1000)": "its output is over 50,000 characters",
        "list(range(10**5))": "its output is over 50,000 characters",
        "raise ValueError('x' * 10**6)": "[…]",
        f"open({str(tmp_path / 'private.txt')!r}).read()": "PermissionError",
        "import socket": "ModuleNotFoundError",
        "result(99)": "There is no result 99",
        "document('none')": "There is no attachment named 'none'",
        "#" * 50_001: "the code is over 50,000 characters",
    }
    session_id = await exported(client)
    errors = await answers(client, model, list(map(code, faults)), session_id)
    for cause, error in zip(faults.values(), errors, strict=True):
        assert cause in error and len(error) < 51_000
    with monkeypatch.context() as patch:
        patch.setattr(sandbox, "SECONDS", 0.05)
        assert "time limit exceeded" in (await answers(client, model, [code(LOOP)], session_id))[0]
    assert statuses(await replay(client, session_id))[1:] == ["error"] * (len(faults) + 1)
    assert await answers(client, model, [total("result(-1)")], session_id) == [TOTAL]


async def test_a_crash_of_the_sandbox_is_an_error_and_an_abort_ends_its_process(client, model):
    model.script = [code(LOOP), code(LOOP)]
    run = await client.run("Go.", builtin_tools=["run_code"])
    await working(1)
    workers()[0].kill()

    async def asked_again():
        return len(model.requests) == 2

    await eventually(asked_again)
    assert "The sandbox crashed" in model.requests[1].results[0]
    await working(1)
    await run.abort()
    await run.result()
    await working(0)
    assert statuses(await replay(client, run.session_id)) == ["error", "aborted"]


async def test_no_user_and_no_tenant_takes_all_the_workers(serve, model, monkeypatch):
    monkeypatch.setattr(sandbox, "SECONDS", 600)
    monkeypatch.setattr(sandbox, "SECONDS_WITH_READS", 600)
    service = await serve(principal("greedy", "a") + principal("modest", "b"), token="greedy")
    model.script = lambda request: request.results[0] if request.results else code(request.last_text)

    async def loops(user):
        return [await service.client.run(LOOP, builtin_tools=["run_code"], user_key=user) for _ in range(3)]

    runs = await loops("ann")
    await working(1)
    assert (await service.client.ask("1 + 1", builtin_tools=["run_code"], user_key="bob")).text == "2"
    runs += await loops("bob") + await loops("eve")
    await working(2)
    async with Client(service.address, token="modest") as other:
        assert (await other.ask("2 + 2", builtin_tools=["run_code"])).text == "4"
    await asyncio.gather(*(run.abort() for run in runs))
    await working(0)


async def test_without_the_extra_a_start_names_it(client, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic_monty", None)
    with refused("INVALID_ARGUMENT", "its extra, `code`"):
        await client.ask("Go.", builtin_tools=["run_code"])
