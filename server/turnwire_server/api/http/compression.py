"""Unpacks a request as it arrives, so that its unpacked size is what waits for room and meets the limits."""

import asyncio
import zlib
from collections.abc import AsyncIterator

from grpc import StatusCode
from starlette.requests import Request

from turnwire_server.api.http.request_checks import check_size
from turnwire_server.util.errors import Refused, invalid

PIECE_BYTES = 64 << 10
_GZIP = 16 + zlib.MAX_WBITS


def names_gzip(request: Request, header: str) -> bool:
    """Refuses any other compression."""
    encoding = request.headers.get(header, "").lower()
    if encoding not in ("", "identity", "gzip"):
        raise Refused(StatusCode.UNIMPLEMENTED, "UNSUPPORTED_MEDIA_TYPE", f"{header} may be gzip or identity")
    return encoding == "gzip"


async def unpacked(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """No bytes at all are an empty message, as Connect has it."""
    gzip = zlib.decompressobj(_GZIP)
    size = 0
    is_empty = True
    async for packed in pieces:
        is_empty = is_empty and not packed
        try:
            while piece := gzip.decompress(packed, PIECE_BYTES):
                check_size(size := size + len(piece))
                yield piece
                packed = b"" if gzip.eof else gzip.unconsumed_tail
                await asyncio.sleep(0)  # A few kilobytes can hold megabytes.
        except zlib.error:
            raise invalid("request", "it is said to be gzip, and is not") from None
        if gzip.unused_data:
            raise invalid("request", "it goes on after the end of its gzip data")
    if not (gzip.eof or is_empty):
        raise invalid("request", "its gzip data is cut short")
