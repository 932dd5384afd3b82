"""What one end user can send to take more than their share."""

import random
from base64 import b64encode
from functools import cache
from io import BytesIO

from PIL import Image as Pillow

from tests.support.pdfs import pdf
from turnwire import Document, Image

MIB = 1 << 20


@cache
def slow_pdf():
    """Valid, a few kilobytes, and seconds to read."""
    return Document(pdf(b"BT /F1 1 Tf " + b"(a) Tj " * 60_000 + b"ET"), name="slow.pdf")


@cache
def endless_pdf():
    """It is read until time runs out. No page is large enough for pypdf to give up, and none adds to the text."""
    return Document(pdf(*[b"BT /F1 1 Tf " + b"() Tj " * 60_000 + b"ET"] * 200), name="endless.pdf")


@cache
def vast_png(number=0):
    """6 KB, and 8100 by 6100. Each number gives another file, which no cache holds."""
    drawn, file = Pillow.new("1", (8100, 6100)), BytesIO()
    drawn.putpixel((number, 0), 1)
    drawn.save(file, "PNG")
    return Image(file.getvalue(), "image/png")


def bulky_png(size, seed=0):
    """A small picture, with noise after its end."""
    file = BytesIO()
    Pillow.new("RGB", (64, 64), "teal").save(file, "PNG")
    return Image(file.getvalue() + random.Random(seed).randbytes(size), "image/png")


def chat_body(chat_id, text="hello", file=None):
    """A request of the AI SDK's."""
    parts = [{"type": "text", "text": text}]
    if file is not None:
        url = f"data:{file.media_type};base64,{b64encode(file.data).decode()}"
        parts.append({"type": "file", "mediaType": file.media_type, "url": url})
    return {"id": chat_id, "messages": [{"id": f"{chat_id}-{text[:20]}", "role": "user", "parts": parts}]}
