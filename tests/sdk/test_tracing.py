"""The caller's trace, out in its requests and back into its tools."""

import asyncio

import grpc
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from turnwire import v1 as pb
from turnwire.v1 import agent_service_pb2_grpc, multiplex_service_pb2_grpc, tool_service_pb2_grpc


class Relay(agent_service_pb2_grpc.AgentServiceServicer, tool_service_pb2_grpc.ToolServiceServicer):
    """Makes one call a run, with the trace context that the run came with."""

    def __init__(self):
        self.answered = asyncio.Event()

    async def Host(self, requests, context):
        self.host = context
        async for request in requests:
            if request.HasField("register"):
                await context.write(pb.HostResponse(toolset_ack={}))
            elif request.results:
                await context.write(pb.HostResponse(acked_tokens=[request.results[0].token]))
                self.answered.set()

    async def Multiplex(self, requests, context):
        assert "traceparent" not in dict(context.invocation_metadata())
        await context.write(pb.MultiplexResponse())
        [part] = (await context.read()).parts
        toolset = pb.RunRequest.FromString(part.begin.request).start.agent.toolsets[0]
        call = pb.Call(token="t", tool_name="look", toolset=toolset, trace_context=part.begin.metadata)
        await self.host.write(pb.HostResponse(calls=[call]))
        await self.answered.wait()
        events = [pb.Event(sequence=1, run_started={}), pb.Event(sequence=2, run_ended={})]
        response = pb.RunResponse(acks=[{}], events=events).SerializeToString()
        await context.write(pb.MultiplexResponse(parts=[{"id": part.id, "response": response, "ended": True}]))

    async def GetRun(self, request, context):
        return pb.GetRunResponse(run={"name": dict(context.invocation_metadata())["traceparent"]})


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # The public setter works once a process.
    return exporter


async def test_one_trace_runs_from_the_caller_into_a_thread_tool(spans, connect):
    server, relay, tracer = grpc.aio.server(), Relay(), trace.get_tracer("test")
    agent_service_pb2_grpc.add_AgentServiceServicer_to_server(relay, server)
    multiplex_service_pb2_grpc.add_MultiplexServiceServicer_to_server(relay, server)
    tool_service_pb2_grpc.add_ToolServiceServicer_to_server(relay, server)
    client = connect(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    await server.start()

    def look():
        tracer.start_span("inside").end()

    with tracer.start_as_current_span("caller") as caller:
        await (await client.run("Go", tools=[look])).result()
        assert f"{caller.context.trace_id:032x}" in (await client.get_run("r")).name
    await client.close()
    await server.stop(0)
    by_name = {span.name: span for span in spans.get_finished_spans()}
    chain = [by_name[name] for name in ("caller", "/turnwire.v1.AgentService/Run", "tool look", "inside")]
    assert [span.parent.span_id for span in chain[1:]] == [span.context.span_id for span in chain[:-1]]
