"""The program that makes one image fit a model's limits, which it is given as JSON.

The file comes on stdin. On stdout go a line of JSON, with `left_out` or `media_type`, and then the new file.
"""

import json
import sys
from collections.abc import Collection
from io import BytesIO
from math import ceil, sqrt

from PIL import ExifTags, Image, ImageOps

from turnwire_server.files.limited import read_stdin
from turnwire_server.session.file_types import HEIC, image_type

MAX_DECODED_PIXELS = 50_000_000
MAX_SHRUNK_PIXELS = 13_000_000
"""More than any model looks at."""
STRIP_PIXELS = 1_000_000

Fitted = tuple[dict[str, str], bytes]
_TOO_LARGE: Fitted = ({"left_out": "it is too large"}, b"")


def fit(data: bytes, side: int, size_bytes: int, types: Collection[str], only_check: bool) -> Fitted:
    """With `only_check` the image is within the limits, and is kept as it is if it is whole and still."""
    try:
        picture = _opened(data)
        width, height = picture.size
        picture.draft(None, (side, side))
        if picture.width * picture.height > MAX_DECODED_PIXELS:
            return _TOO_LARGE
        picture.load()
        if only_check and not getattr(picture, "is_animated", False):
            return {}, b""
        is_photo = picture.format in ("JPEG", "MPO", "HEIF")
        picture = _shrunk(picture, side)
        if (encoded := _encode_within(picture, size_bytes, types, is_photo)) is None:
            return _TOO_LARGE
    except (Image.DecompressionBombError, MemoryError):
        return _TOO_LARGE
    except Exception:  # Pillow's decoders raise many kinds, and no image may cost a session its turn.
        return {"left_out": "it cannot be read"}, b""
    shrunk = f"from {width} x {height} to {picture.width} x {picture.height} pixels"
    return {"media_type": encoded[0], "shrunk": shrunk if max(picture.size) < max(width, height) else ""}, encoded[1]


def _opened(data: bytes) -> Image.Image:
    if image_type(data) != HEIC:
        return Image.open(BytesIO(data), formats=("PNG", "JPEG", "GIF", "WEBP"))
    from pi_heif import register_heif_opener

    # Each thread would reserve memory of its own, which counts against the limit.
    register_heif_opener(decode_threads=0, thumbnails=False, depth_images=False, aux_images=False)
    return Image.open(BytesIO(data), formats=("HEIF",))


def _shrunk(picture: Image.Image, side: int) -> Image.Image:
    """Upright, and with no palette, from which Pillow would drop pixels and not blend them, and ruin any text.

    That takes up to four times the memory, so a large picture is converted and reduced a strip at a time.
    """
    mode = "RGBA" if picture.has_transparency_data else "L" if picture.mode in ("1", "L") else "RGB"
    factor = max(max(picture.size) // side, ceil(sqrt(picture.width * picture.height / MAX_SHRUNK_PIXELS)))
    reduced = Image.new(mode, (ceil(picture.width / factor), ceil(picture.height / factor)))
    rows = factor * max(1, STRIP_PIXELS // (picture.width * factor))
    for top in range(0, picture.height, rows):
        strip = picture.crop((0, top, picture.width, min(top + rows, picture.height)))
        reduced.paste(strip.convert(mode).reduce(factor), (0, top // factor))
    orientation = picture.getexif().get(ExifTags.Base.Orientation, 1)
    scale = min(1 / factor, side / max(picture.size))
    size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
    box = (0, 0, picture.width / factor, picture.height / factor)
    picture.close()
    reduced = reduced.resize(size, box=box)
    reduced.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(reduced, in_place=True)
    return reduced


def _encode_within(
    picture: Image.Image, size_bytes: int, types: Collection[str], is_photo: bool
) -> tuple[str, bytes] | None:
    """PNG keeps a screenshot's text sharp. Failing that JPEG, with the picture made smaller in place until it fits."""
    if "image/png" in types and not is_photo and len(png := _encoded(picture, "PNG")) <= size_bytes:
        return "image/png", png
    while "image/jpeg" in types:
        on_white = Image.new("RGB", picture.size, "white")
        on_white.paste(picture, mask=picture if picture.mode == "RGBA" else None)
        if len(jpeg := _encoded(on_white, "JPEG")) <= size_bytes:
            return "image/jpeg", jpeg
        if (side := max(picture.size) * 2 // 3) < 32:
            break
        picture.thumbnail((side, side))
    return None


def _encoded(picture: Image.Image, file_format: str) -> bytes:
    file = BytesIO()
    picture.save(file, file_format, quality=85, compress_level=3)
    return file.getvalue()


if __name__ == "__main__":
    outcome, file = fit(read_stdin(), **json.loads(sys.argv[1]))
    sys.stdout.buffer.write(json.dumps(outcome).encode() + b"\n" + file)
