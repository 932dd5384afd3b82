"""Real image files of any size."""

import random
from base64 import b64decode
from functools import cache
from io import BytesIO

from PIL import Image as Pillow

from turnwire import Image

HEIC = b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAUJtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAAAAAAAAAAAA5waXRtAAAA"
    "AAABAAAAImlsb2MAAAAAREAAAQABAAAAAAFmAAEAAAAAAAAAKAAAACNpaW5mAAAAAAABAAAAFWluZmUCAAAAAAEAAGh2YzEAAAAAwmlwcnAAAACk"
    "aXBjbwAAAHhodmNDAQNwAAAAAAAAAAAAHvAA/P34+AAADwMgAAEAGEABDAH//wNwAAADAJAAAAMAAAMAHroCQCEAAQArQgEBA3AAAAMAkAAAAwAA"
    "AwAeoBAgQWW6kkprm4EBAwIAAAMAAgAAAwACECIAAQAHRAHBcrAiQAAAABRpc3BlAAAAAAAAAIAAAABAAAAAEHBpeGkAAAAAAwgICAAAABZpcG1h"
    "AAAAAAAAAAEAAQOBAoMAAAAwbWRhdAAAACQoAa8ZgPd8hTf/+KGH/mta/6/BXita7//cdrX62zX/hxPRrJg="
)
"""128 x 64 pixels, red on the left and blue on the right. The library that the server has cannot write one."""


@cache
def picture(width=8, height=8, file_format="PNG", noisy=False):
    """Noise does not compress, so it makes a large file."""
    size = (width, height)
    drawn = Pillow.frombytes("RGB", size, random.Random(0).randbytes(width * height * 3)) if noisy else None
    file = BytesIO()
    (drawn or Pillow.new("RGB", size, "teal")).save(file, file_format, compress_level=1)
    return Image(file.getvalue(), f"image/{file_format.lower()}")


def broken():
    """A PNG that was cut short."""
    return Image(picture(64, 64, noisy=True).data[:200])
