"""Getting in: no server, one that refuses every call as it opens, tokens and TLS."""

import socket

import grpc
import pytest
import trustme
from google.protobuf.any_pb2 import Any
from google.rpc import error_details_pb2, status_pb2

from turnwire import Client, Tls, TurnwireError, tool
from turnwire import v1 as pb


def ping(): ...


class Refuser(grpc.GenericRpcHandler):
    def service(self, details):
        return grpc.stream_stream_rpc_method_handler(self.refuse)

    async def refuse(self, requests, context):
        detail = Any()
        detail.Pack(error_details_pb2.ErrorInfo(reason="FORBIDDEN", metadata={"field": "agent"}))
        trailer = ("grpc-status-details-bin", status_pb2.Status(details=[detail]).SerializeToString())
        await context.abort(grpc.StatusCode.PERMISSION_DENIED, "not for you", (trailer,))


async def test_the_real_status_survives_a_write_that_races_with_it():
    """grpc#36066. A large frame is still being written when the refusal comes."""
    server = grpc.aio.server(handlers=[Refuser()])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    large = "x" * 3_000_000
    try:
        async with Client(f"127.0.0.1:{port}") as client:
            for tools in [[], [ping], [tool(ping, description=large)]] * 10:
                with pytest.raises(TurnwireError, match="not for you") as caught:
                    await client.run(large, tools=tools)
                error = caught.value
                assert (error.code, error.reason, error.field) == (
                    grpc.StatusCode.PERMISSION_DENIED,
                    "FORBIDDEN",
                    "agent",
                )
    finally:
        await server.stop(0)


@pytest.mark.parametrize("tools", [[], [ping]])
async def test_a_first_connection_that_fails_is_not_waited_for(tools):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        async with Client(address, reconnect_timeout=3600) as client:
            with pytest.raises(TurnwireError, match=f"cannot reach a Turnwire server at {address}") as caught:
                await client.run("hi", tools=tools)
    assert caught.value.reason == "UNREACHABLE"


async def test_a_token_goes_with_every_kind_of_call(serve, connect, model):
    model.script = ["hello"]
    server = await serve('[principals.shop]\ntoken = "a-long-enough-secret-token"\nscopes = ["run", "read", "host"]')
    known = connect(server.address, token="a-long-enough-secret-token\n")
    result = await (await known.run("Hi", tools=[ping])).result()
    assert (await known.get_run(result.run_id)).principal == "shop"
    with pytest.raises(TurnwireError) as caught:
        await connect(server.address, token="wrong").run("Hi", tools=[ping])
    assert caught.value.code is grpc.StatusCode.UNAUTHENTICATED
    async with Client(server.address, token="a-long-enough-secret-token") as client:
        assert (await client.stubs.agent.GetRun(pb.GetRunRequest(run_id=result.run_id))).run.run_id == result.run_id


async def test_mutual_tls(serve, connect, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    mine = authority.issue_cert("shop", common_name="shop")
    server = await serve(
        '[tls]\ncertificate = "server.pem"\nkey = "server.pem"\nclient_ca = "ca.pem"\n'
        '[principals.shop]\ncertificate = "shop"\nscopes = ["read"]'
    )
    tls = Tls(tmp_path / "ca.pem", mine.cert_chain_pems[0].bytes(), mine.private_key_pem.bytes())
    assert [run async for run in connect(server.address, tls=tls).list_runs()] == []
    with pytest.raises(TurnwireError, match="cannot reach"):
        await connect(server.address, tls=Tls()).get_run("any")
