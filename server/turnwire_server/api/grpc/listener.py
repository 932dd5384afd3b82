"""The gRPC server itself: where it listens, its options, health and reflection."""

import ipaddress
import socket

import grpc
from grpc_health.v1 import health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from turnwire_server.api.api import Api
from turnwire_server.api.auth.authenticator import Authenticator
from turnwire_server.api.auth.certificates import Certificates
from turnwire_server.api.grpc.handlers import serve
from turnwire_server.api.grpc.multiplex import Multiplexer
from turnwire_server.api.health import Health
from turnwire_server.api.intake import MAX_REQUEST_BYTES
from turnwire_server.telemetry import Telemetry
from turnwire_server.util.errors import ConfigError

OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # Left to size its windows, gRPC takes in many megabytes of each request that waits to be read.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 256 << 10),
    # Without this, two servers silently share a port.
    ("grpc.so_reuseport", 0),
    # Let clients ping through a long wait for approval.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 250),
    # And notice a host that has vanished without closing its connection.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    # A burst of starts waits its turn instead of being cancelled.
    ("grpc.server.max_pending_requests", 50_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
)


def split_address(listen: str) -> tuple[str, int]:
    host, _, port = listen.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and int(port) < 65536):
        raise ConfigError(f"cannot listen on {listen!r}: write it as HOST:PORT")
    return host, int(port)


def is_loopback(listen: str) -> bool:
    host = split_address(listen)[0].strip("[]")
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def bind(listen: str) -> socket.socket:
    host, port = split_address(listen)
    try:
        return socket.create_server((host.strip("[]"), port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(f"cannot listen on {listen}: {str(error.strerror).partition(' (while')[0]}") from None


class Listener:
    """The gRPC port."""

    def __init__(self, listen: str, tls: Certificates | None, telemetry: Telemetry, health: Health) -> None:
        self._server = grpc.aio.server(options=OPTIONS, interceptors=telemetry.interceptors())
        self._telemetry = telemetry
        self._health = health
        host, port = split_address(listen)
        # gRPC would log its own noise and give no cause, so let the system say what is wrong.
        bind(listen).close()
        try:
            port = (
                self._server.add_secure_port(listen, tls.grpc_credentials)
                if tls
                else self._server.add_insecure_port(listen)
            )
        except RuntimeError:
            raise ConfigError(
                f"cannot listen on {listen}: {'check the files in [tls]' if tls else 'it is in use'}"
            ) from None
        self.address = f"{host}:{port}"

    async def start(self, api: Api, authenticator: Authenticator) -> None:
        self._multiplexer = Multiplexer(api, authenticator, self._telemetry)
        services = serve(self._server, api, authenticator, self._multiplexer)
        health_pb2_grpc.add_HealthServicer_to_server(self._health.servicer, self._server)
        names = [*services, "grpc.health.v1.Health", reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)
        await self._health.start(services)
        await self._server.start()

    async def stop(self, grace: float | None) -> None:
        """Takes no new call, and returns once all have ended, which it makes them do after the grace."""
        await self._health.servicer.enter_graceful_shutdown()
        self._multiplexer.drain()
        await self._server.stop(grace)
