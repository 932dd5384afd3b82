"""Turns any fault of a request into a refusal, and a refusal into the messages that gRPC and HTTP send."""

import asyncio
import logging

import grpc
from google.rpc import error_details_pb2

from turnwire import v1 as pb
from turnwire_server.util.errors import Refused

FAULTS = (Exception, asyncio.CancelledError)
MAX_MESSAGE_LENGTH = 1000
"""Clients refuse trailers over 8 KiB, and a status travels in them twice."""

logger = logging.getLogger(__name__)


def as_refused(fault: BaseException) -> Refused:
    """What to tell the caller. A CancelledError is a fault like any other, unless this task is being cancelled."""
    if isinstance(fault, Refused):
        # Its frames hold the request, which may be large, and would stay until the next full collection.
        fault.__context__ = None
        return fault.with_traceback(None)
    if (task := asyncio.current_task()) and task.cancelling():
        raise fault
    logger.error("a request failed", exc_info=fault)
    message = f"a fault in the server ({type(fault).__name__}); its log has the details"
    return Refused(grpc.StatusCode.INTERNAL, "INTERNAL", message)


def refusal_of(error: Refused) -> pb.Refusal:
    message = str(error).encode()[:MAX_MESSAGE_LENGTH].decode(errors="ignore")
    return pb.Refusal(code=error.code.value[0], message=message, reason=error.reason, field=error.field)


def resend_after(error: Refused) -> int | None:
    """When an SDK is to send again, in seconds. A user who is past their own limit should hear of it at once."""
    return None if error.reason == "LIMIT_EXCEEDED" else error.retry_after


def error_info(error: Refused) -> error_details_pb2.ErrorInfo:
    metadata = {"field": error.field} if error.field else {}
    return error_details_pb2.ErrorInfo(reason=error.reason, domain="turnwire", metadata=metadata)
