"""Finds out who makes an HTTP request, from its token or its client certificate."""

from starlette.requests import Request

from turnwire_server.api.auth.authenticator import Authenticator
from turnwire_server.policy.caller import Caller


async def caller_of(request: Request, authenticator: Authenticator) -> Caller:
    return await authenticator.caller(
        request.headers.get("authorization"), request.state.certificate_names, peer_of(request)
    )


def peer_of(request: Request) -> str:
    return f"{request.client.host}:{request.client.port}" if request.client else ""
