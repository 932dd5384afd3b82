from contextlib import AsyncExitStack

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from tests.support.web import enveloped, frames_in, http_client
from turnwire import TurnwireError
from turnwire import v1 as pb
from turnwire.v1.multiplex_service_pb2_grpc import MultiplexServiceStub


async def served_methods(channel):
    asking = [reflection_pb2.ServerReflectionRequest(list_services="")]
    [answer] = [each async for each in reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(asking)]
    names = [each.name for each in answer.list_services_response.service if not each.name.startswith("grpc.")]
    names.remove("turnwire.v1.MultiplexService")  # It only carries the others.
    return {m.name: m for name in names for m in descriptor_pool.Default().FindServiceByName(name).methods}


async def over_grpc(channel, path, data, headers):
    # On the wire this suits any RPC. A write to a two-way stream could race its refusal, and be reported as INTERNAL.
    stream = channel.unary_stream(path)(data, metadata=list(headers.items()), timeout=20)
    try:
        return [each async for each in stream]
    except grpc.RpcError as error:
        raise TurnwireError.from_rpc(error) from None


async def over_multiplex(channel, path, data, headers):
    stream = MultiplexServiceStub(channel).Multiplex(metadata=list(headers.items()), timeout=20)
    frames = []
    try:
        await stream.read()
        await stream.write(pb.MultiplexRequest(parts=[{"id": 1, "begin": {"method": path, "request": data}}]))
        while True:
            for part in (await stream.read()).parts:
                frames += [part.response] if part.HasField("response") else []
                if part.HasField("error"):
                    raise TurnwireError.from_refusal(part.error)
                if part.ended:
                    return frames
    except grpc.RpcError as error:
        raise TurnwireError.from_rpc(error) from None
    finally:
        stream.cancel()


async def over_http(http, path, data, headers, streams):
    kind = {"content-type": "application/connect+proto" if streams else "application/proto"}
    response = await http.post(path, content=enveloped(data) if streams else data, headers=headers | kind)
    frames, ending = frames_in(response.content) if streams else ([response.content], {})
    if error := response.json() if response.is_error else ending.get("error"):
        info = error["details"][0]["debug"]
        code = grpc.StatusCode[error["code"].upper()]
        raise TurnwireError(error["message"], code, info["reason"], info["metadata"].get("field", ""))
    return frames


@pytest.fixture(params=["grpc", "http", "multiplex"])
async def connect(request):
    """`await connect(service)` gives the names of the RPCs, and a function that calls one and gives its responses.

    The RPCs that stream both ways go over plain gRPC where they must.
    """
    async with AsyncExitStack() as clients:

        async def start(service):
            channel = await clients.enter_async_context(grpc.aio.insecure_channel(service.address))
            http = await clients.enter_async_context(http_client(service))
            methods = await served_methods(channel)

            async def call(name, authorization, /, **fields):
                method = methods[name]
                asked, answered = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
                path = f"/{method.containing_service.full_name}/{name}"
                data = asked(**fields).SerializeToString()
                headers = {"authorization": authorization} if authorization else {}
                if request.param == "multiplex" and name != "Host":
                    frames = await over_multiplex(channel, path, data, headers)
                elif request.param == "grpc" or method.client_streaming:
                    frames = await over_grpc(channel, path, data, headers)
                else:
                    frames = await over_http(http, path, data, headers, method.server_streaming)
                return [answered.FromString(each) for each in frames]

            return set(methods), call

        yield start
