"""Cleans a tool's output and cuts it to size, so that it can be stored and streamed."""

from collections.abc import Iterable
from itertools import groupby

from turnwire import v1 as pb
from turnwire_server import schemas
from turnwire_server.session import documents
from turnwire_server.session.content import clip, copy_blocks, data_of
from turnwire_server.session.excerpts import is_text, whole_text
from turnwire_server.session.file_types import IMAGE_TYPES, UnusableFile, has_mark, image_type
from turnwire_server.util import long_work
from turnwire_server.util.redaction import mask_credentials

MAX_TEXT_BYTES = documents.MAX_DOCUMENT_BYTES
"""Texts, text files, workbooks and Word files together. A model gets only an excerpt of a long one."""
MAX_FILE_BYTES = 3 << 20
"""Images and PDFs together, which a model gets whole."""
MAX_DETAILS_BYTES = 256 << 10
MAX_BLOCKS = 1000
_NOTICE_LENGTH = 200
_MASKED_AT_ONCE = 50_000
_OVERLAP = 4000


def accepted(block: pb.Block) -> pb.Block:
    """What is kept of a block from a caller or a tool: a document has only the fields that they may set.

    Raises `UnusableFile` if they may not send it.
    """
    match block.WhichOneof("kind"):
        case "text":
            return block
        case "image":
            data, label = block.image.data, block.image.media_type
            if label == image_type(data) != "":
                return block
            if not (has_mark(data) or (data and label in IMAGE_TYPES)):
                raise UnusableFile(f"an image needs data and one of the media types {', '.join(IMAGE_TYPES)}")
            return documents.file_block(data, label, "")
        case "document":
            return documents.file_block(block.document.data, block.document.media_type, block.document.name)
        case _:
            raise UnusableFile("a block must hold text, an image or a document")


def coerce(
    output: pb.ToolOutput, made_from: pb.ToolOutput | None = None, text_bytes: int = MAX_TEXT_BYTES
) -> pb.ToolOutput:
    """The output without its malformed parts, and cut to the limits.

    `made_from` is the output that a hook made this one from. If that was truncated or in doubt, so is this.
    """
    in_doubt = output.is_error and (output.in_doubt or bool(made_from and made_from.in_doubt))
    blocks, details, was_malformed = _well_formed_parts(output)
    kept = pb.ToolOutput(details_json=details, is_error=output.is_error, in_doubt=in_doubt)
    sized = [(block, len(data_of(block))) for block in blocks]
    file_bytes = MAX_FILE_BYTES
    cuts = []
    if sum(size for block, size in sized if is_text(block)) > text_bytes:
        # The notice must fit too, since a result is coerced again after each hook.
        text_bytes -= _NOTICE_LENGTH
    for block, size in sized:
        if not is_text(block):
            if (file_bytes := file_bytes - size) >= 0:
                copy_blocks([pb.Block(image=block.image) if block.HasField("image") else block], kept.content)
            continue
        if block.HasField("document") and size <= text_bytes:
            copy_blocks([block], kept.content)
        elif text_bytes > 0 and (text := clip(whole_text([block]), text_bytes)):
            kept.content.add().text = text
        text_bytes -= size
    if text_bytes < 0:
        cuts.append(f"the last {-text_bytes:,} bytes of its text")
    if file_bytes < 0:
        cuts.append(f"images and PDFs past {MAX_FILE_BYTES >> 20} MiB")
    if len(details.encode()) > MAX_DETAILS_BYTES:
        kept.details_json = ""
        cuts.append("its details")
    kept.truncated = bool(cuts or was_malformed or output.truncated or (made_from and made_from.truncated))
    if cuts:
        kept.content.add(text=f"[The result was too large and was cut. Left out: {', '.join(cuts)}.]")
    return kept


def well_formed(output: pb.ToolOutput) -> pb.ToolOutput:
    """The output without its malformed parts, and not yet cut."""
    blocks, details, was_malformed = _well_formed_parts(output)
    kept = pb.ToolOutput(details_json=details, is_error=output.is_error, in_doubt=output.in_doubt)
    kept.truncated = output.truncated or was_malformed
    copy_blocks(blocks, kept.content)
    return kept


def withheld(output: pb.ToolOutput, why: str) -> pb.ToolOutput:
    """What stands for a result that may not be shown. The call cannot be undone, so it keeps its status."""
    text = f"The tool ran, but its result was withheld: {why}"
    return pb.ToolOutput(content=[pb.Block(text=text)], is_error=output.is_error, in_doubt=output.in_doubt)


async def mask_error(output: pb.ToolOutput) -> None:
    """A failure's text is seldom written for a reader, and often quotes the request that failed. A success is data."""
    texts = [block.text for block in output.content] if output.is_error else []
    is_long = sum(map(len, texts)) > _MASKED_AT_ONCE
    masked = await long_work.run(lambda: list(map(_masked, texts)), on_thread=is_long) if texts else []
    for block, text, new in zip(output.content, texts, masked, strict=False):
        if new != text:
            block.text = new


def _masked(text: str) -> str:
    """In pieces, since a search holds the GIL. Each ends at a space if it can, and is searched with the last's end."""
    done, overlap, start = [], "", 0
    while start < len(text):
        stop = start + _MASKED_AT_ONCE
        if stop < len(text):
            stop = next((at + 1 for mark in "\n ," if (at := text.rfind(mark, stop - _OVERLAP, stop)) > 0), stop)
        piece = mask_credentials(overlap + text[start:stop])
        done.append(piece[:-_OVERLAP])
        overlap, start = piece[-_OVERLAP:], stop
    return "".join([*done, overlap])


def _texts_joined(content: Iterable[pb.Block]) -> list[pb.Block]:
    """A tool may give a block for each row."""
    joined: list[pb.Block] = []
    for are_texts, group in groupby(content, lambda block: block.HasField("text")):
        blocks = list(group)
        joined += [pb.Block(text=whole_text(blocks))] if are_texts else blocks
    return joined


def _well_formed_parts(output: pb.ToolOutput) -> tuple[list[pb.Block], str, bool]:
    """Its blocks, its details, and whether any part was left out.

    The call keeps its status: if a payment with a malformed receipt were an error, the model would pay again.
    """
    blocks, problems = [], []
    content = output.content if len(output.content) <= MAX_BLOCKS else _texts_joined(output.content)
    for block in content[:MAX_BLOCKS]:
        try:
            blocks.append(accepted(block))
        except UnusableFile as problem:
            problems.append(str(problem))
    if len(content) > MAX_BLOCKS:
        problems.append(f"it has over {MAX_BLOCKS} blocks")
    details = output.details_json
    if 0 < len(details) <= MAX_DETAILS_BYTES:
        try:
            schemas.parse(details)
        except ValueError:
            problems.append("details_json is not valid JSON")
            details = ""
    if problems:
        causes = "; ".join(dict.fromkeys(problems))
        note = pb.Block(text=f"[The tool ran, but a malformed part of its result is left out: {causes}.]")
        blocks = [*blocks[: MAX_BLOCKS - 1], note]
    return blocks, details, bool(problems)
