import asyncio
import json
import os
import signal
import socket
import sys
from decimal import Decimal
from pathlib import Path

import grpc
import httpx
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from google.protobuf import json_format
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from tests.support.events import until
from tests.support.gating import Till
from tests.support.web import ANY_PORT, http_client
from turnwire import Client, Tier, TurnwireError
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply, Usage
from turnwire_server.telemetry import Telemetry, from_environment
from turnwire_server.telemetry.gen_ai import GenAiTelemetry
from turnwire_server.util.errors import ConfigError

PRICES = """
[models."scripted:m"]
input_price = "3"
output_price = "15"
[models."scripted:spare"]
input_price = "1"
output_price = "5"
"""


class Collector:
    """An OTLP endpoint."""

    def __init__(self):
        self.spans, self.metrics = [], {}

    async def Export(self, request, context):
        if isinstance(request, trace_service_pb2.ExportTraceServiceRequest):
            self.spans += [
                span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans
            ]
            return trace_service_pb2.ExportTraceServiceResponse()
        for each in request.resource_metrics:
            self.metrics |= {metric.name: metric for scope in each.scope_metrics for metric in scope.metrics}
        return metrics_service_pb2.ExportMetricsServiceResponse()


@pytest.fixture
async def collector():
    server, collector = grpc.aio.server(), Collector()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(collector, server)
    collector.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"}
    await server.start()
    yield collector
    await server.stop(None)


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


@pytest.mark.slow
async def test_one_trace_runs_from_the_caller_into_its_tool_and_adds_up_to_the_receipt(spawn, model, collector):
    model.script = [
        Reply("half a reply", usage=Usage(50, 2), fault=Failure(529)),
        Reply(calls=[Call("lookup", {"_i": "a private reason", "key": "a private key"})], usage=Usage(100, 10)),
        Reply("a private answer", usage=Usage(200, 20)),
    ]
    server = await spawn(PRICES, api="anthropic", env=collector.env)
    caller = await asyncio.create_subprocess_exec(
        sys.executable, Path(__file__).with_name("caller.py"), server.address, stdout=-1, env=os.environ | collector.env
    )
    receipt = json_format.Parse((await caller.communicate())[0], pb.Receipt())
    assert await server.kill(signal.SIGTERM) == 0
    assert "Traceback" not in server.log.read_text()

    by_id = {span.span_id: span for span in collector.spans}
    [span] = [span for span in collector.spans if span.name == "the caller's database"]
    chain = [span]
    while chain[0].parent_span_id:
        chain.insert(0, by_id[chain[0].parent_span_id])
    rpc = "/turnwire.v1.AgentService/Run"
    assert [span.name for span in chain[:5]] == [
        "the caller's request",
        rpc,
        rpc,
        "invoke_agent",
        "execute_tool lookup",
    ]
    assert attributes(chain[3])["turnwire.stop_reason"] == "completed"

    chats = [attributes(span) for span in collector.spans if span.parent_span_id == chain[3].span_id]
    chats = [each for each in chats if each["gen_ai.operation.name"] == "chat"]
    assert [each.get("error.type") for each in chats] == ["capacity", None, None]
    assert len(chats) == receipt.model_calls
    assert sum(each["gen_ai.usage.input_tokens"] for each in chats) == receipt.usage.input_tokens == 350
    assert sum(each["gen_ai.usage.output_tokens"] for each in chats) == receipt.usage.output_tokens
    assert sum(Decimal(each["turnwire.cost_usd"]) for each in chats) == Decimal(receipt.cost.usd) > 0
    assert "private" not in "".join(map(str, collector.spans))

    spent = sum(point.as_double for point in collector.metrics["turnwire.cost"].sum.data_points)
    assert spent == pytest.approx(float(receipt.cost.usd))
    assert {"gen_ai.client.token.usage", "turnwire.tool.duration", "turnwire.runs"} <= set(collector.metrics)


@pytest.fixture
def in_memory():
    spans, metrics, tracers = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    return GenAiTelemetry(tracers, MeterProvider([metrics]), record_content=True), spans, metrics


@pytest.mark.parametrize(
    ("api", "first_id"), [("openai-chat", "chatcmpl-1"), ("openai-responses", "resp_1"), ("anthropic", "msg_1")]
)
async def test_a_chat_span_has_the_conventions_finish_reason_and_names_the_response(
    serve, model, in_memory, api, first_id
):
    telemetry, spans, _ = in_memory
    service = await serve(telemetry=telemetry, api=api)
    model.script = [Call("absent"), "Done.", Reply("Cut", stop="length"), Reply(stop="refusal"), Failure(404)]
    for _ in range(4):
        await service.client.ask("hi")
    await service.stop()
    chats = [span.attributes for span in spans.get_finished_spans() if span.name == "chat m"]
    reasons = ["tool_call", "stop", "length", "content_filter", "error"]
    assert [list(each["gen_ai.response.finish_reasons"]) for each in chats] == [[reason] for reason in reasons]
    assert [json.loads(each["gen_ai.output.messages"])[0]["finish_reason"] for each in chats] == reasons
    assert (chats[0]["gen_ai.response.id"], chats[0]["gen_ai.response.model"]) == (first_id, "m")
    assert "gen_ai.response.id" not in chats[-1]


async def test_a_run_that_is_started_over_http_joins_the_callers_trace(serve, model, in_memory):
    telemetry, spans, _ = in_memory
    service, model.script = await serve(telemetry=telemetry, http=ANY_PORT), ["hello"]
    async with http_client(service) as http:
        parent = {"traceparent": f"00-{7:032x}-{1:016x}-01"}
        await http.post("/turnwire.v1.AgentService/Ask", json={"start": {"input": [{"text": "hi"}]}}, headers=parent)
    await service.stop()
    assert {span.name for span in spans.get_finished_spans() if span.context.trace_id == 7} >= {"POST", "chat m"}


async def test_content_is_recorded_on_request_and_a_key_never_is(serve, model, in_memory):
    telemetry, spans, _ = in_memory
    key = "sk-0123456789abcdef0123456789"
    provider = f'[providers.keyed]\nbase_url = "{model.base_url}"\napi_keys = ["{key}"]'
    client = (await serve(provider, telemetry=telemetry)).client
    model.script = [Call("calculator", {"expression": "6*7"}), Failure(401, f"Incorrect API key: {key}")]
    await client.ask("what is six sevens", model="keyed:m", builtin_tools=["calculator"])
    recorded = "".join(span.to_json() for span in spans.get_finished_spans())
    assert all(each in recorded for each in ("six sevens", "6*7", "Incorrect API key"))
    assert key not in recorded


async def test_retries_and_dead_letters_are_counted(serve, model, in_memory):
    telemetry, _, metrics = in_memory
    client = (await serve("[retries]\ncapacity_waits = [0]", telemetry=telemetry)).client
    model.script = [Failure(503), Failure(400)]
    await until(await client.run("go"), "run_ended")
    [scope] = metrics.get_metrics_data().resource_metrics[0].scope_metrics
    counted = {metric.name: metric.data.data_points[0] for metric in scope.metrics if metric.data.data_points}
    for name, cause in (("turnwire.retries", "capacity"), ("turnwire.dead_letters", "invalid_request")):
        assert (counted[name].value, counted[name].attributes) == (
            1,
            {"error.type": cause, "turnwire.tenant": "default"},
        )


def finished(spans, prefix):
    return [span for span in spans.get_finished_spans() if span.name.startswith(prefix)]


async def test_calls_that_are_never_sent_have_spans_under_their_attempt(serve, model, in_memory):
    telemetry, spans, _ = in_memory
    service, gate = await serve(telemetry=telemetry), Gate()
    await service.client.set_kill_switch("pay")
    model.script = [Reply(calls=[Call("pay"), Call("no_such_tool")]), Reply(calls=[Call("look")], hold=gate), "done"]
    tools = [Till(tier=Tier.CONFIRM_ONCE).tool, Till("look", tier=Tier.READ_ONLY).tool]
    run = await service.client.run("go", tools=tools)
    await gate.reached()
    await run.steer("never mind")
    gate.open()
    await until(run, "run_ended")
    await service.stop()
    [attempt] = finished(spans, "invoke_agent")
    calls = finished(spans, "execute_tool")
    assert sorted((span.attributes["gen_ai.tool.name"], span.attributes["turnwire.tool.status"]) for span in calls) == [
        ("look", "skipped"),
        ("no_such_tool", "error"),
        ("pay", "blocked"),
    ]
    assert {span.parent.span_id for span in calls} == {attempt.context.span_id}
    assert attempt.status.status_code is StatusCode.UNSET


async def test_failed_attempts_and_a_dead_letter_are_errors_and_quote_no_provider(serve, model):
    spans, tracers = InMemorySpanExporter(), TracerProvider()
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    service = await serve("[retries]\ncapacity_waits = [0]", telemetry=GenAiTelemetry(tracers))
    model.script = [Failure(503), Failure(400, "cannot read 'a private prompt'")]
    await service.client.ask("go")
    await service.stop()
    assert [
        (span.status.status_code, span.attributes["error.type"], span.attributes.get("turnwire.stop_reason"))
        for span in finished(spans, "invoke_agent")
    ] == [(StatusCode.ERROR, "capacity", None), (StatusCode.ERROR, "invalid_request", "dead_letter")]
    assert "private" not in "".join(span.to_json() for span in spans.get_finished_spans())


async def test_a_run_that_ends_with_no_attempt_has_its_stop_reason_too(serve, model, in_memory):
    telemetry, spans, _ = in_memory
    client, model.script = (await serve(telemetry=telemetry)).client, [Reply("first", hold=Gate())]
    first = await client.run("go")
    queued = await client.run("next", session_id=first.session_id, on_busy="queue")
    await queued.abort()
    [span] = finished(spans, "invoke_agent")
    assert (span.attributes["turnwire.run.id"], span.attributes["turnwire.stop_reason"]) == (queued.run_id, "aborted")
    await first.abort()


@pytest.mark.slow
async def test_traces_go_over_http_while_prometheus_exporter_serves_the_metrics(spawn, model):
    collector = Collector()

    async def receive(request):
        await collector.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(await request.read()), None)
        return web.Response()

    app = web.Application()
    app.router.add_post("/v1/traces", receive)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    async with TestServer(app) as endpoint:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": str(endpoint.make_url("")), "OTEL_METRICS_EXPORTER": "prometheus"}
        env |= {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf", "OTEL_EXPORTER_PROMETHEUS_PORT": str(port)}
        server, model.script = await spawn(env=env), ["hello"]
        async with Client(server.address) as client, httpx.AsyncClient(trust_env=False) as http:
            await client.ask("go")
            assert 'turnwire_stop_reason="completed"' in (await http.get(f"http://localhost:{port}/metrics")).text
        with pytest.raises(AssertionError, match="the exporter cannot listen: Address already in use"):
            await spawn(env=env)
        assert await server.kill(signal.SIGTERM) == 0
    assert {"invoke_agent", "chat m"} <= {span.name for span in collector.spans}


async def test_a_refusal_keeps_its_details_under_tracing(serve, in_memory):
    client = (await serve(telemetry=in_memory[0])).client
    with pytest.raises(TurnwireError) as refused:
        await client.run("go", session_id="nope")
    assert (refused.value.reason, refused.value.field) == ("SESSION_NOT_FOUND", "session_id")


def test_telemetry_is_off_unless_the_environment_asks(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    assert type(from_environment()) is Telemetry
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "carrier-pigeon")
    with pytest.raises(ConfigError, match="'carrier-pigeon' is not installed"):
        from_environment()
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    assert type(from_environment()) is Telemetry
