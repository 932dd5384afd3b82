"""Bounds a JSON body by how much work it is to parse."""

import re

from grpc import StatusCode

from turnwire_server.util.errors import Refused

MAX_VALUES = 200_000
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)


def checked_json(data: bytes) -> bytes:
    """The body less any BOM. Millions of tiny values fit in the limit on size, and would stall every run."""
    if data.count(b",") > MAX_VALUES:
        outside_strings = _STRING.sub(b"", data, count=2 * MAX_VALUES)
        if outside_strings.count(b",") > MAX_VALUES:
            problem = f"the request is over the limit of {MAX_VALUES:,} JSON values"
            raise Refused(StatusCode.RESOURCE_EXHAUSTED, "BODY_TOO_LARGE", problem)
    return data.removeprefix(b"\xef\xbb\xbf")
