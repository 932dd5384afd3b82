"""Loads the documents and images that `@file:` names, as if they had been attached."""

import asyncio
from pathlib import Path

from turnwire import v1 as pb
from turnwire_server.context import references
from turnwire_server.context.tokens import IMAGE_TOKENS
from turnwire_server.files import extraction
from turnwire_server.session import documents
from turnwire_server.session.file_types import HEAD_BYTES, UnusableFile, has_mark
from turnwire_server.util.folders import Unreadable, located


async def load(text: str, workspace: Path, token_budget: int) -> references.Loaded:
    """UTF-8 text is not among them: it may be of any size, since only its start is read."""
    loaded = await asyncio.to_thread(_open_all, text, workspace, token_budget)
    unread = [(path, file) for path, file in loaded.items() if isinstance(file, pb.Block)]
    unread = [(path, file) for path, file in unread if documents.needs_extraction(file)]
    for count, (path, file) in enumerate(unread, 1):
        if problem := await extraction.read(file.document, count):
            loaded[path] = Unreadable(problem)
    return loaded


def _open_all(text: str, workspace: Path, token_budget: int) -> dict[str, pb.Block | Unreadable]:
    loaded: dict[str, pb.Block | Unreadable] = {}
    room = documents.MAX_DOCUMENT_BYTES
    for path in references.named_files(text):
        try:
            if data := _marked_file(workspace, path, room):
                room -= len(data)
                loaded[path] = block = documents.file_block(data, "", "")
                # Half of the budget stays for the text.
                if block.HasField("image") and (token_budget := token_budget - 2 * IMAGE_TOKENS) < 0:
                    raise Unreadable("references may fill only half of the window")
        except (Unreadable, UnusableFile) as problem:
            loaded[path] = Unreadable(str(problem))
    return loaded


def _marked_file(workspace: Path, name: str, room: int) -> bytes:
    with located(workspace, name) as path:
        if not path.is_file():
            return b""
        with path.open("rb") as file:
            if not has_mark(head := file.read(HEAD_BYTES)):
                return b""
            data = head + file.read(room)
    if len(data) > room:
        limit = documents.MAX_DOCUMENT_BYTES >> 20
        raise Unreadable(f"the documents and images that an input names may have {limit} MiB in all")
    return data
