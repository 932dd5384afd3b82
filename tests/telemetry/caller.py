"""A traced caller, as its own process: caller.py ADDRESS. Prints the receipt as JSON."""

import asyncio
import sys

from google.protobuf import json_format
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from turnwire import Client

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(provider)
tracer = trace.get_tracer("caller")


async def lookup(key: str) -> str:
    with tracer.start_as_current_span("the caller's database"):
        return "a private value"


async def main():
    async with Client(sys.argv[1]) as client:
        with tracer.start_as_current_span("the caller's request"):
            run = await client.run("a private prompt", tools=[lookup], fallback_models=["scripted:spare"])
            print(json_format.MessageToJson((await run.result()).receipt))


asyncio.run(main())
