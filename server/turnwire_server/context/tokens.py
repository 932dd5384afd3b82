"""Token counts without a tokenizer. The provider's reported usage corrects them."""

from collections.abc import Iterable

from turnwire import v1 as pb
from turnwire_server.session import documents

IMAGE_TOKENS = 1200
_FRAMING_TOKENS = 4
# The high bytes, in UTF-16, of CJK characters. Those past U+FFFF share theirs with emoji, which cost a token too.
_WIDE = bytes([0x11, *range(0x2E, 0xA0), *range(0xAC, 0xD9), 0xF9, 0xFA, 0xFF])


def estimate_text(text: str) -> int:
    """One token for each CJK character or emoji, and one for every four others."""
    high_bytes = b"" if text.isascii() else text.encode("utf-16-be", "surrogatepass")[::2]
    wide = len(high_bytes) - len(high_bytes.translate(None, _WIDE))
    return (len(text) - wide + 3) // 4 + wide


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
