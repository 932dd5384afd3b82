"""How refusals and streams are written in HTTP."""

from base64 import b64encode
from collections.abc import Awaitable, Callable
from typing import Any

from grpc import StatusCode
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from turnwire_server.api.refusals import FAULTS, as_refused, error_info, refusal_of
from turnwire_server.util.errors import Refused

Write = Callable[[bytes], Awaitable[None]]
"""Sends more of a streamed body, and waits while the client is behind."""
_STATUS_BY_CODE = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.OUT_OF_RANGE: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.ABORTED: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}
"""The Connect protocol's table."""
_STATUS_BY_REASON = {"BODY_TOO_SLOW": 408, "BODY_TOO_LARGE": 413, "UNSUPPORTED_MEDIA_TYPE": 415, "UNKNOWN_RPC": 404}


def error_json(error: Refused) -> dict[str, Any]:
    """A refusal in Connect's JSON. `debug` repeats the detail for those who have no protobuf library."""
    info = error_info(error)
    detail = {
        "type": info.DESCRIPTOR.full_name,
        "value": b64encode(info.SerializeToString()).decode().rstrip("="),
        "debug": {"reason": info.reason, "domain": info.domain, "metadata": dict(info.metadata)},
    }
    return {"code": error.code.name.lower(), "message": refusal_of(error).message, "details": [detail]}


def status_of(error: Refused) -> int:
    return _STATUS_BY_REASON.get(error.reason) or _STATUS_BY_CODE.get(error.code, 500)


def error_response(error: Refused) -> Response:
    headers = {"turnwire-reason": error.reason}
    if error.code is StatusCode.UNAUTHENTICATED:
        headers["www-authenticate"] = "Bearer"
    if error.retry_after is not None:
        headers["retry-after"] = str(error.retry_after)
    return JSONResponse(error_json(error), status_of(error), headers)


def streamed(
    produce: Callable[[Write], Awaitable[None]], encode_error: Callable[[Refused], bytes], headers: dict[str, str]
) -> ASGIApp:
    """A response that `produce` writes. Its headers go out with the first write, even an empty one.

    A refusal before its first write is an ordinary error response. A later one is written by `encode_error`.
    """
    # Without the last header, nginx would hold the stream back.
    raw_headers = Headers({**headers, "x-accel-buffering": "no"}).raw

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        begun = False

        async def write(data: bytes) -> None:
            nonlocal begun
            if not begun:
                begun = True
                await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
            await send({"type": "http.response.body", "body": data, "more_body": True})

        try:
            await produce(write)
        except FAULTS as fault:
            if not begun:
                raise
            await write(encode_error(as_refused(fault)))
        await send({"type": "http.response.body"})

    return respond
