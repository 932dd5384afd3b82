"""The one error that the SDK raises for a refused or failed request, or a run that did not complete."""

from typing import Any, Self

import grpc
from google.rpc import error_details_pb2, status_pb2  # type: ignore[import-untyped, unused-ignore]

from turnwire import v1 as pb

_CODES = {code.value[0]: code for code in grpc.StatusCode}


class TurnwireError(Exception):
    """`code` is the gRPC status, `reason` a constant such as "RUN_ENDED", and `field` the field at fault."""

    retry_after: float | None = None
    """Seconds after which the server may grant the same request, if it said so."""

    def __init__(
        self, message: str, code: grpc.StatusCode = grpc.StatusCode.UNKNOWN, reason: str = "", field: str = ""
    ):
        super().__init__(message)
        self.message = message
        self.code = code
        self.reason = reason
        self.field = field

    @classmethod
    def from_refusal(cls, refusal: pb.Refusal) -> Self:
        return cls(refusal.message, _CODES.get(refusal.code, grpc.StatusCode.UNKNOWN), refusal.reason, refusal.field)

    @classmethod
    def from_rpc(cls, error: Any) -> Self:
        """Reads the error of a raw stub, sync or async."""
        if isinstance(error, cls):
            return error
        info = error_details_pb2.ErrorInfo()
        retry = error_details_pb2.RetryInfo()
        for key, value in error.trailing_metadata() or ():
            if key == "grpc-status-details-bin":
                for detail in status_pb2.Status.FromString(value).details:
                    detail.Unpack(info)
                    detail.Unpack(retry)
        refusal = cls(error.details() or error.code().name, error.code(), info.reason, info.metadata.get("field", ""))
        if retry.HasField("retry_delay"):
            refusal.retry_after = retry.retry_delay.ToMilliseconds() / 1000
        return refusal


def client_closed() -> TurnwireError:
    return TurnwireError("the client is closed", grpc.StatusCode.CANCELLED, "CLIENT_CLOSED")
