"""What a hook has done to the PDFs, workbooks and Word files that it was shown, which had been read."""

from collections.abc import Iterable

from turnwire import v1 as pb
from turnwire_server.files.extraction import extractable


class ShownFiles:
    """The files that a hook was shown, by their bytes."""

    def __init__(self, shown: Iterable[pb.Block]) -> None:
        self._known = {file.data: file for file in extractable(shown)}

    def rewritten(self, answer: Iterable[pb.Block]) -> list[pb.Block]:
        """The blocks whose file has another text. It must go on as that alone, since the file still holds the old."""
        found = []
        for block in answer:
            file = block.document
            # A hook that builds the document anew from its bytes leaves out the page count, and the text with it.
            known = self._known.get(file.data) if file.page_count or file.extracted_text else None
            if known and file.extracted_text != known.extracted_text:
                file.media_type = known.media_type
                found.append(block)
        return found

    def complete(self, blocks: Iterable[pb.Block]) -> bool:
        """Gives the files their text back, which validation takes off. False if one is new, and they must be read."""
        files = extractable(blocks)
        if any(file.data not in self._known for file in files):
            return False
        for file in files:
            known = self._known[file.data]
            file.page_count, file.extracted_text = known.page_count, known.extracted_text
        return True
