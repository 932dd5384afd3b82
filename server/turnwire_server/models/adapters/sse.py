"""Server-sent events, split a whole network read at a time."""

from codecs import BOM_UTF8

from turnwire import v1 as pb
from turnwire_server.models.errors import ReplyTooLarge
from turnwire_server.models.interface import ModelError

MAX_EVENT_BYTES = 8 << 20
"""The last event of a Responses stream repeats the reply, the instructions and the tools."""
MAX_STRAY_BYTES = 64 << 10


class SseSplitter:
    """Takes a response's bytes as they arrive, and gives the data of each whole event."""

    def __init__(self) -> None:
        self.stray = bytearray()
        """Lines that are no part of any event: the body, if it is not a stream at all."""
        self._line = bytearray()
        self._data: bytes | bytearray = b""
        self._is_error = False
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes | bytearray]:
        """The data of each event that `chunk` completes."""
        if self._after_cr or 13 in chunk:
            ends_with_cr = chunk.endswith(b"\r")
            if self._after_cr:
                chunk = chunk.removeprefix(b"\n")
            self._after_cr = ends_with_cr
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = chunk.split(b"\n")
        rest = lines.pop()
        if self._line and lines:
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
        events: list[bytes | bytearray] = []
        data = self._data
        for line in lines:
            if not line:
                if data:
                    events.append(b'{"error":%b}' % bytes(data) if self._is_error else data)
                    data = b""
                self._is_error = False
            elif not data and line[:6] == b"data: ":
                data = line[6:]
            else:
                data = self._other_line(line, data)
        self._data = data
        if rest or data:
            self._line += rest
            if len(self._line) + len(data) > MAX_EVENT_BYTES:
                raise ReplyTooLarge(f"an event is over {MAX_EVENT_BYTES >> 20} MiB")
        return events

    def _other_line(self, line: bytes, data: bytes | bytearray) -> bytes | bytearray:
        field, colon, value = line.removeprefix(BOM_UTF8).partition(b":")
        if field == b"event":
            self._is_error = value.strip() == b"error"
        elif field in (b"data", b"error"):
            self._is_error |= field == b"error"
            if not data:
                return value.strip()
            data = data if isinstance(data, bytearray) else bytearray(data)
            data += b"\n" + value
        elif field and not (colon and field.isalpha()):
            self.stray += line + b"\n"
            if len(self.stray) > MAX_STRAY_BYTES:
                raise ModelError(pb.FAILURE_CAUSE_BAD_RESPONSE, "the response is not an event stream")
        return data
