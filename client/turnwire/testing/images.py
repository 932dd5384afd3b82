"""Images in a request, and the sizes that providers hold them to."""

import struct
from base64 import b64decode
from typing import Any, NamedTuple


class SentImage(NamedTuple):
    """An image as it was sent. Its sides are 0 unless it is a PNG, a JPEG or a GIF with a whole header."""

    width: int
    height: int
    size_bytes: int


def read_image(part: dict[str, Any]) -> SentImage:
    """From a content part of any of the three APIs."""
    if "source" in part:
        encoded = part["source"].get("data", "")
    else:
        url = part["image_url"]
        encoded = (url if isinstance(url, str) else url["url"]).partition("base64,")[2]
    try:
        data = b64decode(encoded)
    except ValueError:
        data = b""
    try:
        return SentImage(*_sides(data), len(data))
    except (struct.error, IndexError):
        return SentImage(0, 0, len(data))


def _sides(data: bytes) -> tuple[int, int]:
    if data.startswith(b"\x89PNG") and data[12:16] == b"IHDR":
        return struct.unpack_from(">II", data, 16)
    if data.startswith(b"GIF"):
        return struct.unpack_from("<HH", data, 6)
    if not data.startswith(b"\xff\xd8"):
        return 0, 0
    position = 2
    while data[position + 1] not in (0xC0, 0xC1, 0xC2):  # The segments that give a JPEG's size.
        position += 2 + struct.unpack_from(">H", data, position + 2)[0]
    height, width = struct.unpack_from(">HH", data, position + 5)
    return width, height
