"""Takes the texts of a long result out of a record, as one file, and puts them back.

A result has the same file in each place that it can be: as its host gave it, in its event, and in a passage.
"""

from collections.abc import Iterator, Sequence

from turnwire import v1 as pb
from turnwire_server.session.excerpts import MAX_SHOWN_LENGTH
from turnwire_server.session.record_pb2 import Passage, Record

IN_EVENT, RETURNED, FIRST_PASSAGE = range(3)
"""The places, which stored rows rely on."""


def of(record: Record) -> Iterator[tuple[int, bytes]]:
    """The file for each place that has a long result. A lone text is the same file as a document that holds it."""
    for place, texts in _long_ones(record):
        yield place, texts[0].encode() if len(texts) == 1 else Passage(texts=texts).SerializeToString()


def has_any(record: Record) -> bool:
    return any(_long_ones(record))


def _long_ones(record: Record) -> Iterator[tuple[int, list[str]]]:
    passages = record.passages.passages
    for place in range(FIRST_PASSAGE + len(passages)):
        if place < FIRST_PASSAGE:
            texts = [block.text for block in _blocks(record, place)]
        else:
            texts = list(passages[place - FIRST_PASSAGE].texts)
        # Each text but the last is followed by a new line.
        if sum(map(len, texts)) + len(texts) - 1 > MAX_SHOWN_LENGTH:
            yield place, texts


def replace(record: Record, place: int, digest: bytes) -> None:
    record.text_digests[place] = digest
    if place >= FIRST_PASSAGE:
        texts = record.passages.passages[place - FIRST_PASSAGE].texts
        texts[:] = [""] * len(texts)
    for block in _blocks(record, place):
        block.text = ""


def restore(record: Record, place: int, data: bytes) -> None:
    del record.text_digests[place]
    if place >= FIRST_PASSAGE:
        texts = record.passages.passages[place - FIRST_PASSAGE].texts
        texts[:] = _texts_in(data, len(texts))
    elif blocks := _blocks(record, place):
        for block, text in zip(blocks, _texts_in(data, len(blocks)), strict=True):
            block.text = text


def is_folded(record: Record, place: int) -> bool:
    """Whether a session's state depends on the texts in this place."""
    return place == RETURNED or (place == IN_EVENT and not record.HasField("excerpt"))


def _texts_in(data: bytes, count: int) -> Sequence[str]:
    return [data.decode()] if count == 1 else Passage.FromString(data).texts


def _blocks(record: Record, place: int) -> list[pb.Block]:
    content: Sequence[pb.Block] = ()
    message = record.event.message_added
    if place == RETURNED:
        content = record.returned.output.content
    elif place == IN_EVENT and message.HasField("late_result"):
        content = message.content[1:]
    elif place == IN_EVENT:
        content = message.content[0].tool_result.content if message.content else record.event.tool_ended.result.content
    return [block for block in content if block.HasField("text")]
