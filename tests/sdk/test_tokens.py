"""Tokens that expire, functions that renew them, and hosts that are refused."""

import asyncio
import logging
import threading

import pytest

from tests.support.events import statuses
from tests.support.gating import principal, refused
from tests.support.web import JWT, expiry_of, service_token
from turnwire import Client, SyncClient, TurnwireError, _bearer
from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply


@pytest.fixture
async def server(serve):
    return await serve(JWT + "allow_services = true\n" + principal("no-host", scopes=["run", "read"]))


def ping(): ...


async def async_token():
    return service_token()


@pytest.mark.parametrize("function", [service_token, async_token, lambda: async_token()])
async def test_a_function_of_any_kind_is_asked(server, connect, model, function):
    model.script = [Call("ping", {}), "Done."]
    assert (await connect(server.address, token=function).ask("Hi", tools=[ping])).text == "Done."


async def test_the_stubs_ask_for_each_call(server):
    def tokens():
        return iter([service_token(-1), service_token(), service_token()]).__next__

    activity = pb.WatchActivityRequest(stop_at_end=True)
    async with Client(server.address, token=tokens()) as client:
        with refused("UNAUTHENTICATED", "expired"):
            await client.stubs.agent.ListRuns(pb.ListRunsRequest())
        await client.stubs.agent.ListRuns(pb.ListRunsRequest())
        assert [frame async for frame in client.stubs.agent.WatchActivity(activity)]

    def blocking():
        with SyncClient(server.address, token=tokens()) as client:
            with refused("UNAUTHENTICATED", "expired"):
                client.stubs.agent.ListRuns(pb.ListRunsRequest())
            assert list(client.stubs.agent.WatchActivity(activity))

    await asyncio.to_thread(blocking)


async def test_a_blocking_function_leaves_the_loop_free(server):
    loop = asyncio.get_running_loop()

    def needs_the_loop():
        return asyncio.run_coroutine_threadsafe(async_token(), loop).result(30)

    async with Client(server.address, token=needs_the_loop) as client:
        assert await client.list_agents() == []


@pytest.mark.slow
async def test_an_ask_its_tool_and_activity_outlast_several_tokens(server, connect, model):
    model.script = [Call("pay", {}), "Done."]
    payments = []

    async def pay():
        payments.append(1)
        async with Client(server.address, token=service_token) as other:
            [run] = [each async for each in other.list_runs()]
        for _ in range(2):
            await expiry_of(server, service_token(1.5), run.session_id)

    client = connect(server.address, token=lambda: service_token(1), reconnect_timeout=20)
    async with (
        Client(server.address, token=lambda: service_token(1)) as reader,
        reader.activity(from_now=True) as items,
    ):
        ended = asyncio.ensure_future(anext(items))
        result = await client.ask("Pay.", tools=[pay])
        assert (await ended).run_id == result.run_id
    events = [event async for event in await client.attach(result.run_id)]
    assert (result.text, payments, statuses(events)) == ("Done.", [1], ["ok"])
    assert len([run async for run in client.list_runs()]) == 1


async def test_a_request_with_no_id_is_sent_again_if_its_token_came_expired(server, connect, model):
    model.script = ["Hello."]
    session_id = (await connect(server.address, token=service_token).ask("Hi")).session_id
    client = connect(server.address, token=iter([service_token(-1), service_token()]).__next__)
    assert (await client.fork_session(session_id)).session_id != session_id


@pytest.mark.parametrize(
    ("function", "reason", "words"),
    [
        (lambda: service_token(-1), "TOKEN_EXPIRED", "has expired"),
        (lambda: 1 / 0, "TOKEN_FAILED", "ZeroDivisionError"),
        (iter(()).__next__, "TOKEN_FAILED", "StopIteration"),
        (lambda: None, "TOKEN_FAILED", "not NoneType"),
        (lambda: "two\nlines", "TOKEN_FAILED", "printable"),
    ],
)
async def test_a_function_with_no_good_token_is_an_error_that_says_why(server, connect, function, reason, words):
    client = connect(server.address, token=function, reconnect_timeout=0.2)
    for request in (client.list_agents, lambda: client.run("Hi"), client.host("shop", [ping]).serve):
        with pytest.raises(TurnwireError, match=words) as caught:
            await request()
        assert caught.value.reason == reason


async def test_a_function_that_hangs_is_given_up(server, connect, monkeypatch):
    monkeypatch.setattr(_bearer, "TOKEN_SECONDS", 0.05)
    release = threading.Event()
    with pytest.raises(TurnwireError, match="the token function failed: TimeoutError"):
        await connect(server.address, token=release.wait).list_agents()
    release.set()


@pytest.mark.slow
async def test_a_fixed_token_that_expires_stops_its_host_and_its_run_loudly(server, connect, model, caplog):
    gate = Gate()
    model.script = [Reply("Hello.", hold=gate)]
    client = connect(server.address, token=service_token(4))
    serving = asyncio.ensure_future(client.host("shop", [ping]).serve())
    for wait in (serving, (await client.run("Hi", tools=[ping])).result()):
        with pytest.raises(TurnwireError, match="has expired") as caught:
            await wait
        assert caught.value.reason == "TOKEN_EXPIRED"
    gate.open()
    [line] = [each.getMessage() for each in caplog.records if each.levelno == logging.ERROR]
    assert line.startswith("tools are not hosted: the bearer token has expired")


async def test_a_host_that_is_refused_at_first_says_so(server, connect, caplog):
    with refused("PERMISSION_DENIED", "host"):
        await connect(server.address, token="no-host").ask("Hi", tools=[ping])
    assert [each.name for each in caplog.records if each.levelno == logging.ERROR] == ["turnwire"]
