"""Token counts without a tokenizer. The provider's reported usage corrects them."""

import re
from collections.abc import Iterable

from turnwire import v1 as pb
from turnwire_server.session import documents

IMAGE_TOKENS = 1200
_FRAMING_TOKENS = 4
_SAMPLE_LENGTH = 20_000
_CJK = re.compile(
    "[\u1100-\u11ff\u2e80-\u9fff\ua960-\ua97f\uac00-\ud7ff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003ffff]+"
)


def estimate_text(text: str) -> int:
    """One token for each CJK character, and one for every four others."""
    narrow = len(text)
    if not text.isascii():
        # A long text is judged by a sample. The step is odd, since a text may alternate between two scripts.
        sample = text[:: len(text) // _SAMPLE_LENGTH | 1]
        narrow = len(_CJK.sub("", sample)) * len(text) // len(sample)
    return (narrow + 3) // 4 + len(text) - narrow


def estimate(messages: Iterable[pb.Message]) -> int:
    """The tokens of the messages that a model is shown."""
    return sum(_FRAMING_TOKENS + estimate_blocks(each.content) for each in messages if each.role != pb.ROLE_APP)


def estimate_blocks(blocks: Iterable[pb.Block]) -> int:
    total = 0
    for block in blocks:
        match block.WhichOneof("kind"):
            case "text":
                total += estimate_text(block.text)
            case "thinking":
                total += estimate_text(block.thinking)
            case "tool_call":
                total += _FRAMING_TOKENS + estimate_text(block.tool_call.tool_name + block.tool_call.arguments_json)
            case "tool_result":
                total += _FRAMING_TOKENS + estimate_blocks(block.tool_result.content)
            case "document" if documents.is_pdf(block) and not block.document.extracted_text:
                total += IMAGE_TOKENS * block.document.page_count
            case "document":
                total += _FRAMING_TOKENS + estimate_text(documents.contents(block.document))
            case "provider_tool_use":
                total += estimate_text(block.replay_json)
            case "blob" if block.blob.media_type == "text/plain":
                total += block.blob.size_bytes // 4
            case "image" | "blob":
                total += IMAGE_TOKENS
    return total


def clip(text: str, tokens: int) -> str:
    """`text` if it fits in `tokens`, or else a start of it that does, ending in an ellipsis."""
    if len(text) <= tokens * 4 and estimate_text(text) <= tokens:
        return text
    room = max(tokens - 1, 0)
    text = text[: room * 4]
    while (excess := estimate_text(text) - room) > 0:
        text = text[:-excess]
    return text + "…"
