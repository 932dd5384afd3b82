"""One end user's limits, which leave room for the others."""

import asyncio
import json
from contextlib import AsyncExitStack
from functools import partial

import grpc
import psutil
import pytest

from tests.admin.conftest import postgres, postgres_url  # noqa: F401
from tests.support.clock import ManualClock
from tests.support.events import until
from tests.support.gating import principal, refused
from tests.support.greedy import MIB, bulky_png, chat_body, endless_pdf
from tests.support.pdfs import pdf
from tests.support.stores import eventually, rows_by_table
from tests.support.web import ANY_PORT, JWT, enveloped, http_client, signed
from turnwire import Client, Document, TurnwireError
from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply
from turnwire_server.api.http import request_checks
from turnwire_server.files import readers
from turnwire_server.scheduling import attempts

CONFIG = principal("shop") + JWT + '[agents.help]\nbuiltin_tools = ["ask_user", "delegate"]\n'
ASK = Call("ask_user", {"question": "Sure?"})
on_both_stores = pytest.mark.parametrize(
    "db", ["sqlite", pytest.param("postgresql", marks=pytest.mark.fleet)], indirect=True
)


@pytest.fixture
def db(request, tmp_path):
    return (
        request.getfixturevalue("postgres_url") if getattr(request, "param", "") == "postgresql" else tmp_path / "t.db"
    )


@pytest.fixture
def serve(serve):
    return partial(serve, token="shop", http=ANY_PORT)


@pytest.fixture
async def user():
    async with AsyncExitStack() as clients:
        yield lambda service, name, **claims: clients.enter_async_context(
            Client(service.address, token=signed(name, **claims))
        )


@on_both_stores
async def test_fifty_waiting_chats_on_two_servers_leave_room_in_the_tenant(serve, model, user):
    services = [await serve(CONFIG + "[tenants.default]\nmax_concurrent_runs = 50") for _ in range(2)]
    anns, model.script = [await user(each, "ann") for each in services], lambda request: ASK
    asked = await asyncio.gather(*(anns[n % 2].ask("hi", agent="help") for n in range(50)), return_exceptions=True)
    refusals = [each for each in asked if isinstance(each, TurnwireError)]
    assert len(refusals) == 30 and "their limit of 20 runs" in refusals[0].message
    assert (await (await user(services[0], "bob")).ask("hi", agent="help")).pending_calls
    assert (await services[0].client.ask("a service has no such limit", agent="help", user_key="ann")).pending_calls


async def test_a_user_gets_half_of_a_small_tenant_and_can_still_steer_and_stop(serve, model, user):
    service = await serve(CONFIG + "[tenants.default]\nmax_concurrent_runs = 5")
    ann = await user(service, "ann")
    model.script = lambda request: ASK if request.last_text == "ask" else Call("delegate", {"task": "ask"})
    first, second = [await ann.ask("hi", agent="help", return_on_wait=True) for _ in range(2)]
    for options in ({}, {"session_id": first.session_id, "on_busy": "aside"}):
        with refused("RESOURCE_EXHAUSTED", "limit of 2 runs"):
            await ann.ask("hi", agent="help", **options)
    async with http_client(service, "shop") as relay:
        replies = [await relay.post("/chat/help?user_key=bob", json=chat_body(chat_id)) for chat_id in "abc"]
        assert [each.status_code for each in replies] == [200, 200, 429]
    await ann.ask("hi", agent="help", session_id=first.session_id, on_busy="steer")
    run = await ann.attach(second.run_id)
    await run.abort()
    await run.result()
    assert (await ann.ask("hi", agent="help")).pending_calls


async def test_a_users_streams_leave_room_on_the_port(serve, model, user):
    service, model.script = await serve(CONFIG + "[limits]\nmax_http_requests = 20"), lambda request: "hello"
    ann = await user(service, "ann")
    watch = pb.WatchRequest(session_id=(await ann.ask("hi", agent="help")).session_id)
    framed = {"content": enveloped(watch.SerializeToString()), "headers": {"content-type": "application/connect+proto"}}
    async with http_client(service, signed("ann")) as http, http_client(service, signed("bob")) as bob:
        async with AsyncExitStack() as streams:
            pieces, firsts = [], []
            for _ in range(40):
                response = await streams.enter_async_context(
                    http.stream("POST", "/turnwire.v1.AgentService/Watch", **framed)
                )
                pieces.append(response.aiter_raw())
                firsts.append(await anext(pieces[-1]))
            assert [b"limit of 10 open requests" in each for each in firsts] == [False] * 10 + [True] * 30
            assert (await http.post("/chat/help", json=chat_body("c"))).status_code == 429
            with refused("RESOURCE_EXHAUSTED", "open requests"):
                await ann.ask("hi", agent="help")
            assert "hello" in (await bob.post("/chat/help", json=chat_body("c"))).text

        async def is_served():
            return (await http.post("/chat/help", json=chat_body("c"))).status_code == 200

        await eventually(is_served)


async def test_starts_steers_and_forks_share_a_pace_that_a_tenant_can_set(serve, model, user):
    limits = (
        "[end_user_limits]\nmax_starts_per_minute = 50\n[tenants.default.end_user_limits]\nmax_starts_per_minute = 3"
    )
    service, model.script = await serve(CONFIG + limits, clock=(clock := ManualClock())), lambda request: ASK
    ann = await user(service, "ann")
    run = await ann.run("hi", agent="help", request_id="first")
    await until(run, "run_waiting")
    await run.follow_up("and")
    await ann.fork_session(run.session_id)
    for request in (ann.ask("hi", agent="help"), run.steer("now"), ann.fork_session(run.session_id)):
        with refused("RESOURCE_EXHAUSTED", "3 messages a minute; try again in 20 s"):
            await request
    async with http_client(service, signed("ann")) as http:
        assert (await http.post("/chat/help", json=chat_body("c"))).headers["retry-after"] == "20"
    assert (await ann.run("hi", agent="help", request_id="first")).run_id == run.run_id
    await run.abort()
    await (await user(service, "bob")).ask("hi", agent="help")
    clock.advance(20)
    await ann.ask("hi", agent="help")


@pytest.mark.slow
async def test_bytes_are_limited_by_the_hour_and_in_a_session(serve, model, user):
    limits = "[end_user_limits]\nmax_mib_per_hour = 3\nmax_session_mib = 1\n"
    service, model.script = await serve(CONFIG + limits, clock=(clock := ManualClock())), lambda request: "seen"
    ann, picture = await user(service, "ann"), bulky_png(MIB * 9 // 10)
    chat = {"agent": "help", "session_id": (await ann.ask(picture, agent="help")).session_id}
    for _ in range(5):
        await ann.fork_session(chat["session_id"])
    await service.restart()
    with refused("RESOURCE_EXHAUSTED", "holds up to 1 MiB"):
        await ann.ask(picture, **chat)
    assert (await ann.ask("a plain message", **chat)).text == "seen"
    await ann.ask(picture, agent="help")
    text = await ann.ask("word " * 40_000, agent="help")
    with refused("RESOURCE_EXHAUSTED", "3 MiB an hour"):
        for _ in range(6):
            await ann.fork_session(text.session_id)
    with refused("RESOURCE_EXHAUSTED", "3 MiB an hour"):
        await ann.ask(picture, agent="help")
    clock.advance(1200)
    await ann.ask(picture, agent="help")


@on_both_stores
async def test_forks_store_a_file_once_and_it_goes_with_the_last_session_that_has_it(serve, model, db):
    client, model.script = (await serve(CONFIG)).client, lambda request: "seen"
    first = await client.ask("hello")
    before_file = await client.fork_session(first.session_id)
    await client.ask(picture := bulky_png(2 * MIB), session_id=first.session_id)
    *forks, last = await asyncio.gather(*(client.fork_session(first.session_id) for _ in range(20)))
    assert (
        sum(
            len(value)
            for rows in (await rows_by_table(db)).values()
            for row in rows
            for value in row
            if isinstance(value, bytes)
        )
        < 3 * MIB
    )
    *_, newest = await asyncio.gather(
        *(client.delete_session(each.session_id) for each in (first, *forks)), client.fork_session(last.session_id)
    )
    await client.delete_session(last.session_id)
    [blob] = [
        block.blob
        async for each in client.list_messages(newest.session_id)
        for block in each.content
        if block.HasField("blob")
    ]
    assert await client.blob(newest.session_id, blob) == picture.data
    await client.delete_session(newest.session_id)
    assert (await rows_by_table(db))["files"] == []
    await client.ask("more", session_id=before_file.session_id)


@pytest.mark.parametrize("greedy", ["a user", "a tenant"])
async def test_slow_pdfs_hold_up_only_their_sender(serve, model, user, greedy):
    service, model.script = await serve(CONFIG), lambda request: "read"
    endless = endless_pdf()
    senders = [await user(service, "ann" if greedy == "a user" else f"ann{number}") for number in range(10)]
    slow = [asyncio.create_task(each.ask(endless, agent="help")) for each in senders]
    running = 1 if greedy == "a user" else 2

    async def readers_are(number):
        # Unlike `children`, this passes over a process that ends while it is asked about.
        seen = [each.info for each in psutil.process_iter(["ppid", "cmdline"])]
        ours = psutil.Process().pid
        return sum(each["ppid"] == ours and "document_process" in str(each["cmdline"]) for each in seen) == number

    await eventually(partial(readers_are, running))
    other = await user(service, "bob", tenant="default" if greedy == "a user" else "other")
    assert (await other.ask(Document(pdf("An invoice")), agent="help")).text == "read"
    assert not any(each.done() for each in slow) and await readers_are(running)
    for each in slow:
        each.cancel()
    await eventually(partial(readers_are, 0))


@pytest.mark.slow
async def test_a_files_time_begins_with_its_turn(serve, model, user, monkeypatch):
    service, model.script = await serve(CONFIG), lambda request: "read"
    ann = await user(service, "ann")
    monkeypatch.setattr(readers, "READ_SECONDS", 4)
    slow = asyncio.gather(*(ann.ask(endless_pdf(), agent="help") for _ in range(2)), return_exceptions=True)
    await asyncio.sleep(0.2)
    assert (await ann.ask(Document(pdf("An invoice")), agent="help")).text == "read"
    assert all("too much time" in each.message for each in await slow)


async def test_a_users_large_sessions_take_turns_and_others_go_on(serve, model, user, monkeypatch):
    monkeypatch.setattr(attempts, "USERS_WORKING_BYTES", MIB)
    service, gate = await serve(CONFIG), Gate()
    model.script = lambda request: Reply("seen", hold=gate if "hold" in request.last_text else None)
    ann, bob, picture = await user(service, "ann"), await user(service, "bob"), bulky_png(MIB)
    held = await ann.run(["hold", picture], agent="help")
    await gate.reached()
    second, third = [await ann.run(picture, agent="help") for _ in range(2)]
    await asyncio.gather(bob.ask(picture, agent="help"), ann.ask("a small one", agent="help"))
    assert (await ann.get_run(second.run_id)).state == pb.RUN_STATE_READY
    await third.abort()
    assert (await third.result()).receipt.stop_reason == pb.STOP_REASON_ABORTED
    gate.open()
    assert [(await each.result()).text for each in (held, second)] == ["seen"] * 2


async def test_a_user_has_few_run_streams(serve, model, user):
    service, model.script = await serve(CONFIG), lambda request: ASK
    *anns, another = [await user(service, "ann") for _ in range(11)]
    runs = [await ann.run("hi", agent="help") for ann in anns]
    with refused("RESOURCE_EXHAUSTED", "10 Run streams"):
        await another.run("hi", agent="help")
    with pytest.raises(grpc.RpcError, match="10 Run streams"):
        await another.stubs.agent.Run().read()
    assert (await anns[0].ask("hi", agent="help")).pending_calls
    await asyncio.gather(*(run.follow_up(bulky_png(MIB)) for run in runs))


async def test_a_chat_at_its_limit_can_interrupt_and_a_services_runs_do_not_count(serve, model):
    service, model.script = await serve(CONFIG + "[end_user_limits]\nmax_live_runs = 2"), lambda request: ASK
    for _ in range(2):
        await service.client.ask("for her", agent="help", user_key="ann")
    async with http_client(service, signed("ann")) as http:
        sent = [("a", "hi"), ("b", "hi"), ("c", "hi"), ("a", "never mind")]
        statuses = [(await http.post("/chat/help", json=chat_body(*each))).status_code for each in sent]
    assert statuses == [200, 200, 429, 200]


async def test_a_sessions_limit_holds_for_requests_that_race_and_across_servers(serve, model, user):
    services = [await serve(CONFIG + "[end_user_limits]\nmax_session_mib = 1") for _ in range(2)]
    anns, model.script = [await user(each, "ann") for each in services], lambda request: ASK
    run_id = (await anns[0].ask("hi", agent="help")).run_id
    runs = [await each.attach(run_id) for each in anns]
    await runs[1].follow_up("so that both servers have the session")
    sending = (runs[number % 2].follow_up(bulky_png(450_000, number)) for number in range(6))
    assert [isinstance(each, pb.Ack) for each in await asyncio.gather(*sending, return_exceptions=True)].count(
        True
    ) == 2


async def test_stalled_uploads_hold_up_no_modest_request_and_are_cut_off(serve, model, monkeypatch):
    service, model.script = await serve(CONFIG), lambda request: "seen"
    sent, silence = [asyncio.Event() for _ in range(4)], asyncio.Event()

    async def stalling(begun):
        yield b" " * 400_000
        begun.set()
        await silence.wait()

    async def upload(number):
        headers = {"content-type": "application/json", "content-length": str(25 * MIB)}
        async with http_client(service, signed(f"phone{number}")) as http:
            await http.post("/chat/help", content=stalling(sent[number]), headers=headers)

    async def chunked(body):
        yield json.dumps(body).encode()

    uploads = [asyncio.create_task(upload(number)) for number in range(4)]
    await asyncio.gather(*(each.wait() for each in sent))
    async with http_client(service, signed("ann")) as http:
        body, headers = chat_body("c", file=bulky_png(200_000)), {"content-type": "application/json"}
        assert "seen" in (await http.post("/chat/help", content=chunked(body), headers=headers)).text
        for each in uploads:
            each.cancel()
        body = chat_body("d", file=bulky_png(3 * MIB))
        assert "seen" in (await http.post("/chat/help", content=chunked(body), headers=headers)).text

    monkeypatch.setattr(request_checks, "STALL_SECONDS", 0.05)
    reader, writer = await asyncio.open_connection(*service.http_address.split(":"))
    writer.write(b"POST /chat/help HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer shop\r\n")
    writer.write(b"content-type: application/json\r\ncontent-length: 9000000\r\n\r\n{")
    assert b" 408 " in await reader.readline()
    writer.close()
