"""Keeps events small enough to stream. The log holds content whole; readers get a reference to what is too large."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.session.content import data_of
from turnwire_server.session.record_pb2 import Record

MAX_EVENT_BYTES = 1 << 20
START_LENGTH = 2000


class _MovableBlock(NamedTuple):
    """A block that a blob may replace, with its place among those of its event."""

    place: int
    block: pb.Block
    data_bytes: int
    total_bytes: int
    """Its data and any extracted text."""


def for_readers(event: pb.Event) -> pb.Event:
    """The event with blobs in place of what is too large. It may change `event`, since a copy would be slow."""
    movable = [_measured(*each) for each in enumerate(_movable(event))]
    largest_first = sorted(movable, key=lambda each: -each.total_bytes)
    # Measuring an event copies it twice, so first what must go in any case goes.
    rest = _replace(event, largest_first, sum(each.total_bytes for each in largest_first) - MAX_EVENT_BYTES)
    if rest:
        rest = _replace(event, rest, event.ByteSize() - MAX_EVENT_BYTES)
    if len(rest) == len(largest_first):
        return event
    for later in [each.block.blob for each in movable if each.block.blob.text_start][1:]:
        later.text_start = ""
    return pb.Event.FromString(event.SerializeToString())  # This one's memory still holds what was replaced.


def _measured(place: int, block: pb.Block) -> _MovableBlock:
    size = len(data_of(block))
    return _MovableBlock(place, block, size, size + len(block.document.extracted_text.encode()))


def _replace(event: pb.Event, blocks: list[_MovableBlock], excess: int) -> list[_MovableBlock]:
    """Puts blobs in place of the first blocks until the excess is gone, and returns the others."""
    for done, (place, block, size, total_bytes) in enumerate(blocks):
        if excess <= 0:
            return blocks[done:]
        blob = pb.Blob(blob_id=f"{event.sequence}.{place}", size_bytes=size)
        blob.media_type = block.image.media_type or block.document.media_type or "text/plain"
        if block.HasField("document"):
            blob.document_name = block.document.name
        excess += pb.Block(blob=blob).ByteSize() - total_bytes
        blob.text_start = block.text[:START_LENGTH]
        block.CopyFrom(pb.Block(blob=blob))
    return []


def queued_input(record: Record) -> pb.Event:
    """The input of a queued run, as an event. The log has it only in the run's plan, until the run begins."""
    event = pb.Event()
    event.CopyFrom(record.event)
    event.input_queued.CopyFrom(pb.InputQueued(input_id=event.run_id, content=record.plan.input))
    return event


def blob_data(event: pb.Event, index: int) -> bytes | None:
    blocks = list(_movable(event))
    return data_of(blocks[index]) if index < len(blocks) else None


def _movable(event: pb.Event) -> Iterator[pb.Block]:
    for content in (event.message_added.content, event.input_queued.content, event.tool_ended.result.content):
        yield from _leaves(content)


def _leaves(blocks: Iterable[pb.Block]) -> Iterator[pb.Block]:
    for block in blocks:
        if block.WhichOneof("kind") in ("text", "image", "document"):
            yield block
        yield from _leaves(block.tool_result.content)
