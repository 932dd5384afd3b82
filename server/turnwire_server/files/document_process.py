"""The program that parses one document, whose media type it is given.

The file comes on stdin. On stdout goes JSON with `pages` and `text`, or `problem`.
"""

import json
import sys
from io import BytesIO
from zipfile import ZipFile

from turnwire_server.files.extracted_text import ExtractedText
from turnwire_server.files.limited import MAX_MEMORY_BYTES, read_stdin
from turnwire_server.session.file_types import PDF, XLSX, UnusableFile


def read(data: bytes, media_type: str) -> dict[str, object]:
    try:
        extract = _extract(BytesIO(data), media_type)
        return {"pages": extract.pages, "text": extract.text()}
    except UnusableFile as problem:
        return {"problem": str(problem)}
    except MemoryError:
        return {"problem": f"it needs over {MAX_MEMORY_BYTES >> 20} MiB of memory to read"}
    except Exception as error:  # The libraries raise errors of many kinds on a damaged file.
        return {"problem": f"it is damaged or too complex ({str(error)[:200] or type(error).__name__})"}


def _extract(file: BytesIO, media_type: str) -> ExtractedText:
    """Each library takes a while to import, so only the one that is needed is."""
    if media_type == PDF:
        from turnwire_server.files.pdf_text import read_pdf

        return read_pdf(file)
    # No part unpacks to more than its stated size.
    if sum(part.file_size for part in ZipFile(file).infolist()) > MAX_MEMORY_BYTES:
        raise UnusableFile(f"it unpacks to over {MAX_MEMORY_BYTES >> 20} MiB")
    if media_type == XLSX:
        from turnwire_server.files.workbook_text import read_workbook

        return read_workbook(file)
    from turnwire_server.files.word_text import read_word_file

    return read_word_file(file)


if __name__ == "__main__":
    json.dump(read(read_stdin(), sys.argv[1]), sys.stdout)
