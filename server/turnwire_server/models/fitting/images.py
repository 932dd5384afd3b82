"""Makes an image fit a model's limits, away from the event loop and in bounded memory."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from io import BytesIO
from typing import TYPE_CHECKING, NamedTuple

from cachetools import LRUCache

from turnwire import v1 as pb

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_DECODED_PIXELS = 50_000_000
_FORMATS = {"PNG": "image/png", "JPEG": "image/jpeg", "MPO": "image/jpeg", "GIF": "image/gif", "WEBP": "image/webp"}
_CACHE_BYTES = 64 << 20
_ENTRY_BYTES = 1024
_TOO_LARGE = "it is too large"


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


_threads = ThreadPoolExecutor(2, "images")
_fitted = LRUCache[tuple[bytes, ImageLimits], FittedImage](_CACHE_BYTES, getsizeof=lambda fitted: fitted.weight)
"""Every run of a session sends the same images again."""


async def fit_image(image: pb.Image, limits: ImageLimits) -> FittedImage:
    data = image.data
    key = (sha256(data).digest(), limits)
    if (fitted := _fitted.get(key)) is None:
        fitted = await asyncio.get_running_loop().run_in_executor(_threads, _fit, data, limits)
        if fitted.weight <= _CACHE_BYTES:
            _fitted[key] = fitted
    return fitted


def _fit(data: bytes, limits: ImageLimits) -> FittedImage:
    from PIL import Image, ImageOps

    fits = len(data) <= limits.size_bytes
    try:
        picture: Image.Image = Image.open(BytesIO(data), formats=("PNG", "JPEG", "GIF", "WEBP"))
        width, height = picture.size
        fits = fits and max(width, height) <= limits.side and _FORMATS[picture.format or ""] in limits.types
        if fits and not limits.must_decode:
            return FittedImage()
        picture.draft(None, (limits.side, limits.side))
        if picture.width * picture.height > MAX_DECODED_PIXELS:
            return FittedImage(left_out=_TOO_LARGE)
        picture.load()
        if fits and not getattr(picture, "is_animated", False):
            return FittedImage()
        if picture.mode in ("1", "P"):  # Pillow would drop pixels of these, not blend them, and ruin any text.
            picture = picture.convert("RGBA")
        picture.thumbnail((limits.side, limits.side))
        ImageOps.exif_transpose(picture, in_place=True)
        replacement = _encode_within(picture, limits)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        return FittedImage(left_out=_TOO_LARGE)
    except Exception:  # Pillow's decoders raise many kinds, and no image may cost a session its turn.
        return FittedImage() if fits and not limits.must_decode else FittedImage(left_out="it cannot be read")
    if replacement is None:
        return FittedImage(left_out=_TOO_LARGE)
    shrunk = f"from {width} x {height} to {picture.width} x {picture.height} pixels"
    return FittedImage(replacement, shrunk if max(picture.size) < max(width, height) else "")


def _encode_within(picture: "Image", limits: ImageLimits) -> pb.Image | None:
    """PNG keeps a screenshot's text sharp. Failing that JPEG, with the picture made smaller in place until it fits."""
    from PIL import Image

    if "image/png" in limits.types and picture.format != "JPEG":
        png = _encoded(picture.convert("RGBA" if picture.has_transparency_data else "RGB"), "PNG")
        if len(png.data) <= limits.size_bytes:
            return png
    while "image/jpeg" in limits.types:
        on_white = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        jpeg = _encoded(on_white.convert("RGB"), "JPEG")
        if len(jpeg.data) <= limits.size_bytes:
            return jpeg
        if (side := max(picture.size) * 2 // 3) < 32:
            break
        picture.thumbnail((side, side))
    return None


def _encoded(picture: "Image", file_format: str) -> pb.Image:
    file = BytesIO()
    picture.save(file, file_format, quality=85, compress_level=3)
    return pb.Image(media_type=_FORMATS[file_format], data=file.getvalue())
