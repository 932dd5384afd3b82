import asyncio
import socket
import sqlite3
import struct
from contextlib import closing

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from tests.support.events import until
from tests.support.gating import Till, principal, refused
from turnwire import Client, Tier, Tls
from turnwire import v1 as pb
from turnwire.testing import Gate, Reply
from turnwire_server.app import Server
from turnwire_server.config import Config, load_config
from turnwire_server.util.errors import ConfigError

TLS = '[tls]\ncertificate = "server.pem"\nkey = "server.key"\n'


@pytest.fixture
def authority(tmp_path):
    made = trustme.CA()
    leaf = made.issue_cert("127.0.0.1")
    made.cert_pem.write_to_path(tmp_path / "ca.pem")
    leaf.cert_chain_pems[0].write_to_path(tmp_path / "server.pem")
    leaf.private_key_pem.write_to_path(tmp_path / "server.key")
    return made


async def who(address, **options):
    async with Client(address, **options) as client:
        result = await client.invoke("calculator", {"expression": "1"}, builtin_tools=["calculator"])
        return (await client.get_run(result.run_id)).principal


async def test_tls(serve, authority):
    address = (await serve(TLS + principal("ann"))).address
    assert await who(address, token="ann", tls=Tls(authority.cert_pem.bytes())) == "ann"
    for tls in (None, Tls(trustme.CA().cert_pem.bytes())):
        with refused("UNAVAILABLE"):
            await who(address, token="ann", tls=tls)


async def test_mutual_tls(serve, authority):
    def showing(name, issuer=authority):
        leaf = issuer.issue_cert(name)
        return Tls(authority.cert_pem.bytes(), leaf.cert_chain_pems[0].bytes(), leaf.private_key_pem.bytes())

    billing = '[principals.billing]\ncertificate = "billing.test"\nscopes = ["run"]\n'
    address = (await serve(TLS + 'client_ca = "ca.pem"\n' + billing + principal("ann"))).address
    assert await who(address, tls=showing("billing.test")) == "billing"
    assert await who(address, tls=showing("billing.test"), token="ann") == "ann"
    for options in ({"tls": showing("other.test")}, {"tls": showing("billing.test"), "token": "wrong"}):
        with refused("UNAUTHENTICATED"):
            await who(address, **options)
    for tls in (showing("billing.test", trustme.CA()), Tls(authority.cert_pem.bytes())):
        with refused("UNAVAILABLE"):
            await who(address, tls=tls, token="ann")


@pytest.mark.parametrize("listen", ["0.0.0.0:0", "[::]:0", "192.0.2.1:0", "localhost.test:0"])
def test_with_no_credentials_only_loopback_is_served(listen):
    """A server binds nothing until it is entered, and none of these is."""
    with pytest.raises(ConfigError, match="--insecure"):
        Server(Config(), listen=listen)
    Server(Config(), listen=listen, insecure=True)
    Server(Config(principals={"ann": {"token": "ann", "scopes": []}}), listen=listen)
    assert Config().listen == "127.0.0.1:7420"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[limits]\nmax_runing_runs = 1", "limits.max_runing_runs: unknown key"),
        ('[[tool_rules]]\nmatch = "a"\ntier = "always"', "tool_rules.0.tier: .*always_confirm"),
        ('[[tool_rules]]\nmatch = "a"\nlimit = { argument = "a" }', "per_call, per_day or ask_above"),
        ('[[tool_rules]]\nmatch = "a"\nlimit = { argument = "a", per_day = nan }', "per_day: .*finite"),
        (principal("ann", "acme") + "[tenants.amce]", "tenants.amce: no principal"),
        ('[[tool_rules]]\nmatch = ""', "tool_rules.0.match"),
        (principal("ann", scopes=["write"]), "principals.ann.scopes.0"),
        ("[principals.ann]\nscopes = []", "give a token"),
        ('[principals.ann]\nscopes = []\ntoken = "two words"', "printable ASCII"),
        ('[principals.ann]\nscopes = []\ntoken = "env:TURNWIRE_UNSET"', "TURNWIRE_UNSET is not set"),
        (principal("ann") + '[principals.bob]\nscopes = []\ntoken = "ann"', "ann has the same credentials"),
        ('[principals.ann]\nscopes = []\ncertificate = "a"', "needs tls.client_ca"),
        (TLS + 'client_ca = "empty.pem"', "empty.pem: the file is empty"),
        (TLS.replace("server.key", "gone.key"), "gone.key: No such file"),
        (TLS.replace("server.key", "ca.pem"), r"files in \[tls\]"),
    ],
)
async def test_a_mistake_in_the_config_is_named(tmp_path, db, authority, text, cause):
    (tmp_path / "bad.toml").write_text(text)
    (tmp_path / "empty.pem").touch()
    with pytest.raises(ConfigError, match=cause):
        async with Server(load_config(tmp_path / "bad.toml"), db=db, listen="127.0.0.1:0"):
            pass


async def test_a_port_in_use_is_named_and_its_server_is_untouched(serve, db):
    service = await serve()
    with socket.create_server(("127.0.0.1", 0)) as other:
        for listen in (service.address, f"127.0.0.1:{other.getsockname()[1]}"):
            with pytest.raises(ConfigError, match=f"cannot listen on {listen}: Address already in use"):
                await Server(Config(), db=db, listen=listen).__aenter__()
    assert await who(service.address) == "local"


async def test_health_and_reflection_need_no_credentials_and_health_shows_a_drain(serve, model):
    service, gate = await serve(principal("ann"), token="ann"), Gate()
    async with grpc.aio.insecure_channel(service.address) as channel:
        asking = [reflection_pb2.ServerReflectionRequest(file_containing_symbol="turnwire.v1.AgentService")]
        stream = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(asking)
        assert b"AskRequest" in (await stream.read()).file_descriptor_response.file_descriptor_proto[0]
        health, status = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckResponse
        assert (await health.Check(health_pb2.HealthCheckRequest(service="turnwire.v1.ToolService"))).status == 1
        watch = health.Watch(health_pb2.HealthCheckRequest())
        assert (await watch.read()).status == status.SERVING

        model.script = [Reply("finished in the grace", hold=gate)]
        run = await service.client.run("go")
        events = service.client.stubs.agent.Watch(pb.WatchRequest(session_id=run.session_id))
        await events.read()
        await gate.reached()
        stopping = asyncio.create_task(service.stop())
        assert (await watch.read()).status == status.NOT_SERVING
        watch.cancel()
        gate.open()
        assert (await until(run, "run_ended")).text == "finished in the grace"
        with refused("UNAVAILABLE", "shutting down"):
            while True:
                await events.read()
        await stopping


async def test_a_database_of_a_newer_format_is_refused(serve, db):
    service = await serve()
    await service.stop()
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute("INSERT INTO turnwire_format VALUES (99)")
    with pytest.raises(ConfigError, match=r"format version 99.*upgrade Turnwire"):
        await service.start()


DATA, HEADERS, SETTINGS, PING, GOAWAY, ACK = 0, 1, 4, 6, 7, 1


async def ping_through_a_wait(address, run_id, seconds, count):
    """Speaks HTTP/2 itself, since gRPC's client pings once a second at most. Returns the server's GOAWAY, if any."""
    reader, writer = await asyncio.open_connection(*address.split(":"))

    def send(kind, flags, stream, payload):
        writer.write(len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload)

    async def receive(wanted, flags=0):
        while True:
            head = await reader.readexactly(9)
            payload = await reader.readexactly(int.from_bytes(head[:3]))
            if head[3] == GOAWAY:
                raise ConnectionAbortedError(payload[8:].decode())
            if (head[3], head[4]) == (wanted, flags):
                return payload
            if head[3] in (SETTINGS, PING) and not head[4]:
                send(head[3], ACK, 0, payload if head[3] == PING else b"")

    headers = {":method": "POST", ":scheme": "http", ":path": "/turnwire.v1.AgentService/Run", ":authority": address}
    headers |= {"content-type": "application/grpc", "te": "trailers"}
    request = pb.RunRequest(attach=pb.Attach(run_id=run_id)).SerializeToString()
    writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
    send(SETTINGS, 0, 0, b"")
    send(HEADERS, 4, 1, "".join(f"\0{len(key):c}{key}{len(text):c}{text}" for key, text in headers.items()).encode())
    send(DATA, 0, 1, struct.pack(">BI", 0, len(request)) + request)
    try:
        await receive(DATA)
        for _ in range(count):
            await asyncio.sleep(seconds)
            send(PING, 0, 0, bytes(8))
            await receive(PING, ACK)
    except ConnectionAbortedError as goaway:
        return str(goaway)
    finally:
        writer.close()
    return None


@pytest.mark.slow
async def test_a_client_may_ping_through_an_idle_wait_for_approval(serve):
    """By default gRPC hangs up at the fourth ping in five minutes. What passes here passes at any slower pace."""
    service, till = await serve(), Till(tier=Tier.ALWAYS_CONFIRM)
    waiting = await service.client.invoke("pay", tools=[till.tool])
    assert await ping_through_a_wait(service.address, waiting.run_id, 0.3, 6) is None
    assert await ping_through_a_wait(service.address, waiting.run_id, 0, 1000) == "too_many_pings"
