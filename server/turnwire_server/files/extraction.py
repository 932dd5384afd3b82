"""Reads each PDF, workbook and Word file once, before it is logged: it gets its text, or is found to be broken."""

import json
from collections.abc import Iterable

from turnwire import v1 as pb
from turnwire_server.files import readers
from turnwire_server.session.documents import describe, documents_in, needs_extraction
from turnwire_server.util.errors import invalid, over_limit

MAX_FILES = 20
"""In one request, or one tool's result."""
_MOST = f"{MAX_FILES} PDFs, workbooks and Word files"


def extractable(blocks: Iterable[pb.Block]) -> list[pb.Document]:
    return [block.document for block in documents_in(blocks) if needs_extraction(block)]


async def read_input(blocks: Iterable[pb.Block], field: str) -> None:
    """Completes the documents that a caller sent, or refuses the request."""
    files = extractable(blocks)
    if len(files) > MAX_FILES:
        raise over_limit(f"{field} has over {_MOST}", field)
    for count, file in enumerate(files, 1):
        if problem := await read(file, count):
            raise invalid(field, problem)


async def read_result(output: pb.ToolOutput) -> None:
    """Completes the documents that a tool gave. The tool has run, so one that is refused becomes a note."""
    for count, block in enumerate(filter(needs_extraction, output.content), 1):
        if problem := await read(block.document, count):
            block.text = f"[Left out: {problem}.]"
            output.truncated = True


async def read(file: pb.Document, count: int) -> str:
    """Completes the file that is number `count` of its group, or else says that it is damaged or past a limit."""
    if count > MAX_FILES:
        return f"{describe(file.name)} is past the limit of {_MOST}"
    try:
        found = json.loads(await readers.run("document_process", file.data, file.media_type))
    except readers.TooCostly:
        found = {"problem": "it takes too much time or memory"}
    if "problem" in found:
        return f"{describe(file.name)} cannot be read: {found['problem']}"
    file.page_count = found["pages"]
    file.extracted_text = found["text"]
    return ""
