"""What the async client reports when there is no server, or one that refuses every call as it opens."""

import socket

import grpc
import pytest
from google.protobuf.any_pb2 import Any
from google.rpc import error_details_pb2, status_pb2

from turnwire import Client, TurnwireError, tool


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
