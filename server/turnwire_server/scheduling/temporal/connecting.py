"""Connects to Temporal as the config says."""

import asyncio
from datetime import timedelta
from functools import cache

from temporalio.client import Client
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import TLSConfig

from turnwire_server.scheduling.temporal.settings import TemporalSettings
from turnwire_server.util.settings import read_text

RPC_TIMEOUT = timedelta(seconds=5)


def load_tls(settings: TemporalSettings) -> TLSConfig | bool:
    files = (settings.ca, settings.certificate, settings.private_key)
    ca, certificate, key = (read_text(file).encode() if file else None for file in files)
    if not (settings.tls or settings.api_key or any(files)):
        return False
    return TLSConfig(server_root_ca_cert=ca, client_cert=certificate, client_private_key=key)


async def connect(settings: TemporalSettings, tls: TLSConfig | bool) -> Client:
    api_key = settings.api_key.get_secret_value() if settings.api_key else None
    async with asyncio.timeout(RPC_TIMEOUT.total_seconds()):
        return await Client.connect(
            settings.address, namespace=settings.namespace, api_key=api_key, tls=tls, runtime=_runtime()
        )


@cache
def _runtime() -> Runtime:
    """The default one prints coloured lines on stdout, at every retry. The health check logs what is wrong, once."""
    return Runtime(telemetry=TelemetryConfig(logging=None))
