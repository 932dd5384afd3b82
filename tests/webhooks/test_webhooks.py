"""Webhooks, against receivers that verify them with the `standardwebhooks` library."""

import asyncio
from email.utils import formatdate

import pytest

from tests.admin.conftest import postgres, postgres_url  # noqa: F401
from tests.support.clock import ManualClock
from tests.support.gating import Till, pays, principal
from tests.support.receiver import SECRET, Receiver
from turnwire import Client, Tier
from turnwire_server.config import load_config
from turnwire_server.store import webhooks
from turnwire_server.util.errors import ConfigError


async def status_once(client, condition):
    """The first webhook's status, once a condition holds of it."""
    while not condition(status := (await client.list_webhooks())[0]):
        await asyncio.sleep(0.01)
    return status


async def test_each_address_gets_its_own_events_and_a_dead_one_holds_up_no_other(serve, model):
    model.script, till = pays(5), Till(tier=Tier.ALWAYS_CONFIRM)
    async with Receiver(None) as hung, Receiver() as every, Receiver() as ends, Receiver() as foreign:
        hooks = hung.config() + every.config() + ends.config(events=["run_ended"]) + foreign.config(tenant="b")
        service = await serve(principal("ann") + principal("bob", "b") + hooks, token="ann")
        ack = await service.client.start("refund", tools=[till.tool], metadata={"order": "7"})
        asked = await every.next()
        assert (asked["type"], asked["session_id"], asked["run_id"]) == (
            "approval_requested",
            ack.session_id,
            ack.run_id,
        )
        assert (asked["metadata"], asked["data"]["arguments_json"]) == ({"order": "7"}, '{"cents": 5}')
        assert asked["timestamp"].endswith("Z") and await hung.next() == asked
        await service.client.approve(asked["data"]["approval_id"])
        assert (await every.next())["data"]["verdict"] == "VERDICT_APPROVED"
        ended = await every.next()
        assert (ended["type"], ended["data"]["text"], await ends.next()) == ("run_ended", "paid", ended)

        async with Client(service.address, token="bob") as bob:
            own = await bob.ask("hi")
            assert (await foreign.next())["run_id"] == own.run_id
            assert len(await bob.list_webhooks()) == 1


@pytest.mark.parametrize("failure", [500, 307])
async def test_a_failed_delivery_is_repeated_with_backoff_and_across_a_restart(serve, model, failure, caplog):
    clock, model.script = ManualClock(), lambda request: "hello"
    earlier = await serve()
    await earlier.client.ask("before there was a webhook")
    await earlier.stop()
    async with Receiver(failure) as receiver:
        service = await serve(receiver.config(), clock=clock)
        client = service.client
        run_ids = [(await client.ask("hi")).run_id for _ in range(2)]
        first = await receiver.next()
        for failures, wait in ((1, 1), (2, 2)):
            await status_once(client, lambda status, failures=failures: status.failures == failures)
            clock.advance(wait)
            assert await receiver.next() == first
        status = await status_once(client, lambda status: status.failures == 3)
        assert (status.backlog, str(failure) in status.last_error, status.HasField("oldest_time")) == (2, True, True)
        assert "trying again in 5 s" in caplog.text and "private" not in f"{status} {caplog.text}"

        receiver.status = 200
        await service.restart()
        assert [(await receiver.next())["run_id"] for _ in run_ids] == run_ids
        assert (await status_once(client, lambda status: not status.backlog)).failures == 0


async def test_two_servers_send_each_item_once_and_one_takes_over_from_the_other(serve, model):
    model.script = lambda request: "hello"
    async with Receiver() as receiver:
        config = "[timeouts]\nlease = 2\n" + receiver.config()
        clock = ManualClock()
        first, second = await serve(config, clock=clock), await serve(config, clock=clock)
        for service in (first, second, first):
            run_id = (await service.client.ask("hi")).run_id
            assert (await receiver.next())["run_id"] == run_id
        await status_once(first.client, lambda status: not status.backlog)
        await first.stop()
        run_id = (await second.client.ask("hi")).run_id
        assert (await receiver.next())["run_id"] == run_id


async def test_a_deleted_sessions_activity_is_not_sent_again(serve, model):
    clock, model.script = ManualClock(), lambda request: "hello"
    async with Receiver(500) as receiver:
        client = (await serve(receiver.config(), clock=clock)).client
        deleted, kept = await client.ask("hi"), await client.ask("hi")
        await status_once(client, lambda status: status.failures)
        await client.delete_session(deleted.session_id)
        clock.advance(1)
        assert [(await receiver.next())["run_id"] for _ in range(2)] == [deleted.run_id, kept.run_id]


@pytest.fixture
def db(request, tmp_path):
    is_postgres = getattr(request, "param", "") == "postgresql"
    return request.getfixturevalue("postgres_url") if is_postgres else tmp_path / "turnwire.db"


@pytest.fixture
def lease_is_refused(monkeypatch):
    """Returns once each of two servers has next asked for a webhook's lease in vain."""
    refused, lease = asyncio.Queue(), webhooks.lease

    async def noting(database, webhook_id, server_id, *times):
        if not (leased := await lease(database, webhook_id, server_id, *times)):
            refused.put_nowait(server_id)
        return leased

    async def wait():
        nonlocal refused
        refused, servers = asyncio.Queue(), set()
        while len(servers) < 2:
            servers.add(await refused.get())

    monkeypatch.setattr(webhooks, "lease", noting)
    return wait


@pytest.mark.parametrize("db", ["sqlite", pytest.param("postgresql", marks=pytest.mark.fleet)], indirect=True)
async def test_an_address_that_is_gone_is_sent_nothing_until_it_is_resumed(serve, model, db, lease_is_refused):
    clock, model.script = ManualClock(), lambda request: "hello"
    async with Receiver(410) as receiver:
        config = "[timeouts]\nlease = 1\n" + principal("ann") + principal("bob", "b") + receiver.config()
        first, second = [await serve(config, token="ann", clock=clock) for _ in range(2)]
        run_ids = [(await first.client.ask("hi")).run_id for _ in range(2)]
        await receiver.next()
        status = await status_once(second.client, lambda status: status.failures)
        assert (status.disabled, status.backlog, "--resume" in status.last_error) == (True, 2, True)

        receiver.status = 204
        clock.advance(30 * 86400)
        await first.restart()
        async with Client(second.address, token="bob") as bob:
            await bob.resume_webhooks()
        await lease_is_refused()
        assert not receiver.has_unread()

        await second.client.resume_webhooks()
        assert [(await receiver.next())["run_id"] for _ in run_ids] == run_ids
        assert not (await status_once(second.client, lambda status: not status.backlog)).disabled


@pytest.mark.parametrize("as_a_date", [False, True])
async def test_every_server_waits_as_long_as_it_is_asked_to(serve, model, lease_is_refused, as_a_date):
    clock, model.script = ManualClock(), ["hello"]
    asked = formatdate(clock.now() + 3600, usegmt=True) if as_a_date else "3600"
    async with Receiver(429, {"retry-after": asked}) as receiver:
        first, second = [await serve("[timeouts]\nlease = 1\n" + receiver.config(), clock=clock) for _ in range(2)]
        await first.client.ask("hi")
        item = await receiver.next()
        status = await status_once(second.client, lambda status: status.failures)
        assert (status.disabled, "asked for a wait" in status.last_error) == (False, True)
        clock.advance(3400)
        await first.restart()
        await lease_is_refused()
        assert not receiver.has_unread()
        clock.advance(200)
        assert await receiver.next() == item


async def test_a_receiver_may_have_either_secret_while_one_is_rotated(serve, model):
    new, model.script = "whsec_" + "bmV3" * 8, lambda request: "hello"
    async with Receiver() as receiver:
        client = (await serve(receiver.config(secret=new, old_secrets=[SECRET]))).client
        for receiver.secret in (SECRET, new):
            run_id = (await client.ask("hi")).run_id
            assert (await receiver.next())["run_id"] == run_id


GOOD = f'[[webhooks]]\nurl = "https://shop.example.com/hook"\nsecret = "{SECRET}"\n'


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (GOOD.replace("https://", ""), "webhooks.0.url: give a URL"),
        (GOOD.replace(".com", ".com:port"), "webhooks.0.url"),
        (GOOD.replace(SECRET, "hunter2"), "webhooks.0.secret: give whsec_"),
        (GOOD.replace(SECRET, "env:NO_SUCH_SECRET"), "NO_SUCH_SECRET is not set"),
        (GOOD + 'events = ["run_finished"]', "webhooks.0.events.0: .*'run_ended'"),
        (GOOD + 'old_secrets = ["hunter2"]', "webhooks.0.old_secrets.0: give whsec_"),
        (GOOD + "events = []", "webhooks.0.events"),
        (GOOD + 'tenant = "nobody"', "webhooks.0.tenant"),
        (GOOD + GOOD, "webhooks.1.url"),
    ],
)
def test_a_bad_webhook_is_named(tmp_path, text, problem):
    (path := tmp_path / "turnwire.toml").write_text(text)
    with pytest.raises(ConfigError, match=problem) as raised:
        load_config(path)
    assert "hunter2" not in str(raised.value)
