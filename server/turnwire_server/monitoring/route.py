"""Serves `/metrics` to Prometheus, behind credentials of its own."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from turnwire_server.api.auth.authenticator import Authenticator
from turnwire_server.api.http.callers import credentials_of
from turnwire_server.monitoring.observers import RenderMetrics


def metrics_route(render: RenderMetrics, authenticator: Authenticator) -> Route:
    async def serve(request: Request) -> Response:
        authenticator.check_metrics_reader(*credentials_of(request))
        return Response(await render(), media_type="text/plain; version=0.0.4")

    return Route("/metrics", serve)
