"""Finds out who makes an HTTP request, from its token or its client certificate."""

from starlette.requests import Request

from turnwire_server.api.auth.authenticator import Authenticator
from turnwire_server.policy.caller import Caller


def credentials_of(request: Request) -> tuple[str | None, list[bytes], str]:
    """What the authenticator is given: the `authorization` header, the certificate's names and the peer."""
    peer = f"{request.client.host}:{request.client.port}" if request.client else ""
    return request.headers.get("authorization"), request.state.certificate_names, peer


async def caller_of(request: Request, authenticator: Authenticator) -> Caller:
    return await authenticator.caller(*credentials_of(request))
