"""The HTTP server itself: uvicorn on the server's own event loop, the probes, and the way from a socket to a route."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from typing import Any

import uvicorn
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse
from starlette.routing import BaseRoute, Router
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from turnwire_server.api.auth.certificates import Certificates
from turnwire_server.api.grpc.listener import bind, split_address
from turnwire_server.api.http.request_checks import RequestChecks
from turnwire_server.api.http.settings import HttpSettings
from turnwire_server.telemetry import Telemetry
from turnwire_server.util.errors import not_found

FIRST_REQUEST_SECONDS = 30
KEEP_ALIVE_SECONDS = 75
"""Longer than the 60 s for which load balancers usually reuse an idle connection."""


class HttpListener:
    """Serves `routes` behind `RequestChecks`. `/livez` and `/readyz` skip those, since a prober has no name for us."""

    address: str

    def __init__(
        self,
        settings: HttpSettings,
        tls: Certificates | None,
        routes: Sequence[BaseRoute],
        is_ready: Callable[[], bool],
        max_open_requests: int,
        telemetry: Telemetry,
    ) -> None:
        self._listen = settings.http_listen or ""
        self._tls = tls
        self._is_ready = is_ready
        self._telemetry = telemetry
        router = Router(routes, redirect_slashes=False, default=_no_route)
        self._checks = RequestChecks(router, settings, max_open_requests)
        self._app = CORSMiddleware(
            self._checks,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["*"],
        )

    async def start(self) -> None:
        config = uvicorn.Config(
            self._serve,
            interface="asgi3",
            http=_Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        config.load()
        config.ssl = self._tls.http_context() if self._tls else None
        listening = bind(self._listen)
        # Connections inherit it. Without it, a response's body waits 40 ms behind its headers.
        listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.address = f"{split_address(self._listen)[0]}:{listening.getsockname()[1]}"
        # `Server.serve` would take over the process's signals, so its steps are taken here.
        self._server = uvicorn.Server(config)
        self._server.lifespan = config.lifespan_class(config)
        await self._server.startup([listening])

    def drain(self) -> None:
        """Take no new request but the probes. Open ones go on."""
        self._checks.draining = True

    async def stop(self) -> None:
        await self._server.shutdown()
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()
        await asyncio.gather(*self._server.server_state.tasks, return_exceptions=True)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/livez":
            await PlainTextResponse("alive\n")(scope, receive, send)
        elif scope["path"] == "/readyz":
            ready = self._is_ready() and not self._checks.draining
            await PlainTextResponse("ready\n" if ready else "not ready\n", 200 if ready else 503)(scope, receive, send)
        else:
            with self._telemetry.http_request(scope["method"], scope["path"], Headers(scope=scope)):
                await self._app(scope, receive, send)


async def _no_route(scope: Scope, receive: Receive, send: Send) -> None:
    hint = "a chat is at /chat/AGENT, and an RPC is at a path such as /turnwire.v1.AgentService/Ask"
    raise not_found("path", scope["path"], "", hint)


class _Connection(H11Protocol):
    """Adds what uvicorn lacks: the names in a client's certificate, and a deadline for its first request."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {"certificate_names": _names_in(transport.get_extra_info("peercert") or {})}
        self._first_request_timer = self.loop.call_later(FIRST_REQUEST_SECONDS, self._close_if_unused)

    def connection_lost(self, exc: Exception | None) -> None:
        self._first_request_timer.cancel()
        super().connection_lost(exc)

    def _close_if_unused(self) -> None:
        if not self.cycle:
            self.transport.close()


def _names_in(certificate: dict[str, Any]) -> list[bytes]:
    """As gRPC reads them: the subject alternative names, or the common name if there are none."""
    names = [name for _, name in certificate.get("subjectAltName", ()) if isinstance(name, str)]
    common = [name for part in certificate.get("subject", ()) for key, name in part if key == "commonName"]
    return [name.encode() for name in names or common]
