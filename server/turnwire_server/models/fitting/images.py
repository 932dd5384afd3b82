"""Makes an image fit a model's limits. Only its header is read here."""

import asyncio
import json
from hashlib import sha256
from io import BytesIO
from typing import NamedTuple

from cachetools import LRUCache

from turnwire import v1 as pb
from turnwire_server.files import readers
from turnwire_server.session.file_types import HEIC, image_type

_TURNED = range(2, 9)
_CACHE_BYTES = 64 << 20
_ENTRY_BYTES = 1024


class ImageLimits(NamedTuple):
    """What a model takes of one image."""

    side: int
    size_bytes: int
    types: tuple[str, ...]
    must_decode: bool
    """Whether a broken image is left out. Otherwise it is the provider's to judge."""


class FittedImage(NamedTuple):
    """What became of an image. With no field set, it fits as it is."""

    replacement: pb.Image | None = None
    shrunk: str = ""
    """Such as "from 200 x 9000 to 44 x 2000 pixels"."""
    left_out: str = ""
    """Why it cannot be sent."""

    @property
    def weight(self) -> int:
        return _ENTRY_BYTES + (self.replacement.ByteSize() if self.replacement else 0)


_fitted = LRUCache[tuple[bytes, ImageLimits], FittedImage](_CACHE_BYTES, getsizeof=lambda fitted: fitted.weight)
"""Every run of a session sends the same images again."""


async def fit_image(image: pb.Image, limits: ImageLimits) -> FittedImage:
    data = image.data
    key = (sha256(data).digest(), limits)
    if (fitted := _fitted.get(key)) is None:
        fitted = await _fit(data, limits)
        if fitted.weight <= _CACHE_BYTES:
            _fitted[key] = fitted
    return fitted


async def _fit(data: bytes, limits: ImageLimits) -> FittedImage:
    fits = len(data) <= limits.size_bytes and await asyncio.to_thread(_header_fits, data, limits)
    if fits and not limits.must_decode:
        return FittedImage()
    options = {"side": limits.side, "size_bytes": limits.size_bytes, "types": limits.types, "only_check": fits}
    try:
        line, _, file = (await readers.run("image_process", data, json.dumps(options))).partition(b"\n")
    except readers.TooCostly:
        return FittedImage(left_out="it is too large")
    outcome = json.loads(line)
    replacement = pb.Image(media_type=outcome["media_type"], data=file) if file else None
    return FittedImage(replacement, outcome.get("shrunk", ""), outcome.get("left_out", ""))


def _header_fits(data: bytes, limits: ImageLimits) -> bool:
    from PIL import ExifTags, Image

    if (media_type := image_type(data)) == HEIC:
        return False
    try:
        picture = Image.open(BytesIO(data), formats=("PNG", "JPEG", "GIF", "WEBP"))
        if max(picture.size) > limits.side or media_type not in limits.types:
            return False
        # Models ignore the tag that turns a photo upright. A PNG's own `getexif` would decode all of it.
        return Image.Image.getexif(picture).get(ExifTags.Base.Orientation) not in _TURNED
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        return False
    except Exception:  # Pillow raises many kinds. What it cannot read, a provider may.
        return True
