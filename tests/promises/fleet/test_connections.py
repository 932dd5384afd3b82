"""Reaching PostgreSQL as it is hosted: by the URL that a service prints, through a pooler, and over TLS."""

import asyncio
from urllib.parse import quote

import asyncpg
import pytest
import trustme

from tests.promises.fleet.programs import PgBouncer, TlsPostgres
from tests.support.events import of
from tests.support.gating import Till, pays
from tests.support.servers import Service, write_config
from tests.support.stores import opened
from turnwire_server.store.note_pb2 import Note
from turnwire_server.util.errors import ConfigError

pytestmark = pytest.mark.fleet


async def setting(url, name):
    async with opened(url) as database:
        return (await database.query("SELECT current_setting($1)", name))[0][0]


async def test_the_parameters_that_services_print_are_understood(db, caplog):
    for query, name, value in (
        ("connect_timeout=10&channel_binding=prefer&gssencmode=disable", "application_name", "turnwire"),
        ("keepalives=1&keepalives_idle=30&sslsni=1&client_encoding=latin1", "client_encoding", "UTF8"),
        ("application_name=shop+one&supa=base-pooler.x", "application_name", "shop one"),
        ("options=-c%20search_path%3Dagents", "search_path", "agents"),
        ("schema=agents&connection_limit=1&pool_timeout=5", "search_path", "agents"),
        ("statement_timeout=90s&synchronous_commit=off", "statement_timeout", "90s"),
        ("synchronous_commit=off", "synchronous_commit", "on"),
        ("synchronous_commit=remote_write", "synchronous_commit", "on"),
        ("options=-c%20synchronous_commit%3Doff", "synchronous_commit", "on"),
        ("synchronous_commit=remote_apply", "synchronous_commit", "remote_apply"),
        ("options=-c%20synchronous_commit%3Dremote_apply", "synchronous_commit", "remote_apply"),
        ("sslcertmode=allow&gssdelegation=0&max_protocol_version=latest", "application_name", "turnwire"),
    ):
        assert await setting(f"{db}?{query}", name) == value
    assert not caplog.records
    for query, cause in (
        ("connect_timeout=soon", "whole number of seconds"),
        ("pgbouncer=true", "transaction mode"),
        ("synchronous_commit=remote_aply", "synchronous_commit"),
        ("sslmode=verify", "this sslmode"),
        ("requiressl=1", "rejected SSL"),
        ("host=localhost&hostaddr=127.0.0.1&sslmode=verify-full", "hostaddr"),
        ("conect_timeout=10", 'unrecognized configuration parameter "conect_timeout"'),
    ):
        with pytest.raises(ConfigError, match=cause):
            await setting(f"{db}?{query}", "port")


async def test_a_database_that_waits_for_its_standbys_to_apply_keeps_doing_so(db):
    async with opened(db) as database:
        await database.execute(f"ALTER DATABASE {db.rpartition('/')[2]} SET synchronous_commit = remote_apply")
    for query in ("", "?synchronous_commit=on", "?Synchronous_Commit=off"):
        assert await setting(db + query, "synchronous_commit") == "remote_apply"


async def test_the_address_may_be_in_the_query_or_in_a_service(postgres, db, tmp_path):
    port, name = postgres.port, db.rpartition("/")[2]
    login = f"postgresql://turnwire:{postgres.password}@"
    (services := tmp_path / "services").write_text(f"[shop]\nhostaddr=127.0.0.1\nport={port}\ndbname={name}\n")
    nowhere = quote(str(tmp_path), safe="")
    for rest in (
        f"{nowhere}:{port}/{name}?hostaddr=127.0.0.1",
        f"{nowhere}:{port}/{name}?host=127.0.0.1",
        f"{nowhere}/postgres?host=127.0.0.1&port={port}&dbname={name}",
        f"{nowhere},127.0.0.1:{port}/{name}",
        f"{nowhere}?service=shop&servicefile={services}",
    ):
        async with opened(login + rest) as database:
            assert (await database.query("SELECT current_database()"))[0][0] == name


@pytest.mark.parametrize(
    ("name", "value", "variable"),
    [
        ("require_auth", "scram-sha-256", "PGREQUIREAUTH"),
        ("sslcertmode", "disable", "PGSSLCERTMODE"),
        ("sslcrldir", "lists", "PGSSLCRLDIR"),
        ("requirepeer", "postgres", "PGREQUIREPEER"),
        ("sslsni", "0", "PGSSLSNI"),
        ("channel_binding", "required", "PGCHANNELBINDING"),
    ],
)
async def test_a_protection_that_the_driver_lacks_is_refused_before_connecting(
    tmp_path, monkeypatch, name, value, variable
):
    (services := tmp_path / "services").write_text(f"[shop]\n{name}={value}\n")
    nowhere = f"postgresql:///shop?host={tmp_path}"
    for query in (f"&{name}={value}", f"&service=shop&servicefile={services}", ""):
        if not query:
            monkeypatch.setenv(variable, value)
        with pytest.raises(ConfigError, match=f"cannot honour this {name}"):
            await setting(nowhere + query, "port")


async def test_two_replicas_work_through_pgbouncer_in_session_mode(postgres, db, model, tmp_path):
    till, model.script = Till(), pays(5)
    with PgBouncer(postgres) as pooler:
        url = db.replace(f":{postgres.port}/", f":{pooler.port}/") + "?connect_timeout=10"
        config = write_config(tmp_path, model)
        async with Service(config, url) as one, Service(config, url) as other, other.client.host("bank", [till.tool]):
            events = [event async for event in await one.client.run("pay", toolsets=["bank"])]
        assert (till.paid, of(events, "run_ended")[0].text) == ([5], "paid")
        assert await setting(url, "idle_in_transaction_session_timeout") == "5s"

        async with opened(url) as first, opened(url) as second:
            heard = {first: [], second: []}

            async def listen(database):
                database.bus.handlers["connected"] = lambda note: heard[database].append(note.tenant)
                async for _ in database.foreign_appends():
                    database.bus.send(Note(tenant="first" if database is first else "second", connected=True))
                    if min(map(len, heard.values())) >= 2:
                        return

            await asyncio.gather(listen(first), listen(second))
            assert [set(notes) for notes in heard.values()] == [{"second"}, {"first"}], "a replica heard itself"


async def test_tls_is_used_and_the_certificate_is_checked(model, tmp_path, monkeypatch):
    authority, ours, foreign = trustme.CA(), tmp_path / "ours.pem", tmp_path / "foreign.pem"
    authority.cert_pem.write_to_path(ours)
    trustme.CA().cert_pem.write_to_path(foreign)
    monkeypatch.setenv("SSL_CERT_FILE", str(ours))
    monkeypatch.setenv("HOME", str(tmp_path))
    model.script = ["hello"]
    with TlsPostgres(authority) as postgres:
        url = postgres.url().replace("127.0.0.1", "localhost")
        async with Service(write_config(tmp_path, model), f"{url}?sslmode=verify-full&sslrootcert={ours}") as service:
            assert (await service.client.ask("hi")).text == "hello"
        for query in ("sslmode=require&channel_binding=require", "sslrootcert=system", "ssl=true", "sslmode=no-verify"):
            assert await setting(f"{url}?{query}", "ssl") == "on"
        assert await setting(f"{postgres.url()}?sslmode=verify-ca&sslrootcert={ours}", "ssl") == "on"
        for wrong, cause in (
            (f"{url}?sslmode=disable", "no encryption"),
            (f"{url}?sslmode=verify-full&sslrootcert={foreign}", "certificate verify failed"),
            (f"{url}?sslrootcert={foreign}", "certificate verify failed"),
            (f"{postgres.url()}?sslrootcert={ours}", "not valid for '127.0.0.1'"),
            (f"{postgres.url()}?sslrootcert=system", "not valid for '127.0.0.1'"),
            (f"{postgres.url()}?sslmode=require&channel_binding=require", "not valid for '127.0.0.1'"),
            (f"{url}?gssencmode=require&sslmode=disable&sslrootcert={foreign}", "certificate verify failed"),
            (f"{url}?sslmode=verify-full", "add sslrootcert=system"),
        ):
            with pytest.raises(ConfigError, match=cause):
                await setting(wrong, "ssl")


async def test_another_role_hears_nothing_of_what_replicas_pass_to_each_other(serve, db, model):
    till, model.script = Till(), pays(5)
    heard = asyncio.Queue()
    async with opened(db) as database:
        await database.execute("CREATE ROLE neighbour LOGIN PASSWORD 'made-up'")
    neighbour = await asyncpg.connect(db, user="neighbour", password="made-up")
    try:
        await neighbour.add_listener("turnwire", lambda *notification: heard.put_nowait(notification[-1]))
        one, other = await serve(), await serve()
        async with other.client.host("bank", [till.tool]):
            assert ((await one.client.ask("pay", toolsets=["bank"])).text, till.paid) == ("paid", [5])
        await neighbour.execute("NOTIFY turnwire, '1 last'")
        assert await heard.get() == "1 last"
    finally:
        await neighbour.close()
