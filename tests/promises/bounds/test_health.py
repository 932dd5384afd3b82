"""Ready means that the server can write."""

import resource

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from turnwire import Client, TurnwireError

Status = health_pb2.HealthCheckResponse


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
@pytest.mark.slow
async def test_a_full_disk_is_not_ready_but_alive_and_then_recovers(spawn, model, db):
    model.script = lambda request: "ok"
    server = await spawn()
    _, unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
    async with (
        grpc.aio.insecure_channel(server.address) as channel,
        Client(server.address, reconnect_timeout=0) as client,
    ):
        health = health_pb2_grpc.HealthStub(channel)
        ready = health.Watch(health_pb2.HealthCheckRequest())
        assert (await ready.read()).status == Status.SERVING

        # There is room for small writes, but not for this one.
        room = db.with_name(db.name + "-wal").stat().st_size + 500_000
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (room, unlimited))
        with pytest.raises(TurnwireError, match="the database is unavailable"):
            await client.start("word " * 200_000)
        assert (await ready.read()).status == Status.NOT_SERVING
        for name, status in (("readiness", Status.NOT_SERVING), ("liveness", Status.SERVING)):
            assert (await health.Check(health_pb2.HealthCheckRequest(service=name))).status == status

        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        assert (await ready.read()).status == Status.SERVING
        assert (await client.ask("hello")).text == "ok"
    assert "the readiness check fails" in server.log.read_text()
