"""Cleans a tool's output and cuts it to size, so that it can be stored, streamed and shown to any model."""

from collections.abc import Sequence

from turnwire import v1 as pb
from turnwire_server import schemas
from turnwire_server.session import documents
from turnwire_server.session.content import copy_blocks
from turnwire_server.session.file_types import IMAGE_TYPES, UnusableFile, has_mark, image_type
from turnwire_server.util.redaction import mask_credentials

MAX_CHARACTERS = 100_000
MAX_FILE_BYTES = 3 << 20
"""Images and documents together."""
MAX_DETAILS_BYTES = 256 << 10
MAX_BLOCKS = 1000
_NOTICE_LENGTH = 200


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


def coerce(output: pb.ToolOutput, made_from: pb.ToolOutput | None = None) -> pb.ToolOutput:
    """The output without its malformed parts, and cut to the limits.

    `made_from` is the output that a hook made this one from. If that was truncated or in doubt, so is this.
    """
    in_doubt = output.is_error and (output.in_doubt or bool(made_from and made_from.in_doubt))
    parts, details, was_malformed = _well_formed_parts(output)
    blocks = _long_text_files_as_text(parts)
    kept = pb.ToolOutput(details_json=details, is_error=output.is_error, in_doubt=in_doubt)
    characters = MAX_CHARACTERS
    file_bytes = MAX_FILE_BYTES
    cuts = []
    if sum(len(block.text) for block in blocks) > MAX_CHARACTERS:
        # The notice must fit too, since a result is coerced again after each hook.
        characters -= _NOTICE_LENGTH
    for block in blocks:
        if block.HasField("image"):
            file_bytes -= len(block.image.data)
            if file_bytes >= 0:
                kept.content.add(image=block.image)
        elif block.HasField("document"):
            file_bytes -= len(block.document.data)
            if file_bytes >= 0:
                kept.content.append(block)
        elif text := block.text:
            if characters > 0:
                kept.content.add(text=text[:characters])
            characters -= len(text)
    if characters < 0:
        cuts.append(f"{-characters} characters")
    if file_bytes < 0:
        cuts.append(f"images and documents past {MAX_FILE_BYTES >> 20} MiB")
    if len(details.encode()) > MAX_DETAILS_BYTES:
        kept.details_json = ""
        cuts.append("its details")
    kept.truncated = bool(cuts or was_malformed or output.truncated or (made_from and made_from.truncated))
    if cuts:
        kept.content.add(text=f"[The result was too large and was cut. Left out: {', '.join(cuts)}.]")
    mask_error(kept)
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


def cut_extracted_text(output: pb.ToolOutput) -> None:
    """Workbooks and Word files reach every model as text, so once they are read they share the limit on characters."""
    room = MAX_CHARACTERS - sum(len(block.text) for block in output.content)
    for block in output.content:
        if block.HasField("document") and not documents.is_pdf(block):
            text = documents.contents(block.document)
            if documents.needs_extraction(block) and len(text) > room:
                kept = text[: max(room - _NOTICE_LENGTH, 0)]
                block.document.extracted_text = (
                    f"{kept}\n[The result was too large. The rest of this file is left out.]"
                )
                output.truncated = True
            room -= len(text)


def mask_error(output: pb.ToolOutput) -> None:
    """A failure's text is seldom written for a reader, and often quotes the request that failed. A success is data."""
    room = MAX_CHARACTERS if output.is_error else 0  # `coerce` cuts the rest.
    for block in output.content:
        if room <= 0:
            break
        if text := block.text:
            block.text = mask_credentials(text[:room]) + text[room:]
            room -= len(text)


def _long_text_files_as_text(blocks: Sequence[pb.Block]) -> Sequence[pb.Block]:
    """Text files share the limit on characters. Past it they become plain text, which can be cut."""
    plain = [
        pb.Block(text=documents.as_text(block.document)) if documents.is_text_file(block) else block for block in blocks
    ]
    return plain if sum(len(block.text) for block in plain) > MAX_CHARACTERS else blocks


def _well_formed_parts(output: pb.ToolOutput) -> tuple[list[pb.Block], str, bool]:
    """Its blocks, its details, and whether any part was left out.

    The call keeps its status: if a payment with a malformed receipt were an error, the model would pay again.
    """
    blocks, problems = [], []
    for block in output.content[:MAX_BLOCKS]:
        try:
            blocks.append(accepted(block))
        except UnusableFile as problem:
            problems.append(str(problem))
    if len(output.content) > MAX_BLOCKS:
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
