"""Finds out who makes an HTTP request, from its token or its client certificate, and reads their body."""

from contextlib import AsyncExitStack

from starlette.requests import Request

from turnwire_server.api.api import Api
from turnwire_server.api.auth.authenticator import Authenticator
from turnwire_server.api.http.compression import names_gzip, unpacked
from turnwire_server.policy.caller import Caller


def credentials_of(request: Request) -> tuple[str | None, list[bytes], str]:
    """What the authenticator is given: the `authorization` header, the certificate's names and the peer."""
    peer = f"{request.client.host}:{request.client.port}" if request.client else ""
    return request.headers.get("authorization"), request.state.certificate_names, peer


async def caller_of(request: Request, authenticator: Authenticator) -> Caller:
    return await authenticator.caller(*credentials_of(request))


async def read_body(api: Api, caller: Caller, request: Request, held: AsyncExitStack) -> bytes:
    """Unlike `request.body()`, it waits for room and keeps no copy."""
    if names_gzip(request, "Content-Encoding"):
        return await api.intake.read_body(caller, unpacked(request.stream()), None, held)
    size = None if "transfer-encoding" in request.headers else int(request.headers.get("content-length", 0))
    return await api.intake.read_body(caller, request.stream(), size, held)
