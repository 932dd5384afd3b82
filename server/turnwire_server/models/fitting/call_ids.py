"""A turn's blocks under the call ids that their provider issued."""

from collections.abc import Iterator, Sequence
from typing import Any

from turnwire import v1 as pb


class RenamedCalls(Sequence[pb.Block]):
    """Renamed copies of blocks. A turn is encoded once and outlives that, so they can be dropped, and made again."""

    __slots__ = ("_blocks", "_call_ids", "_copies")

    def __init__(self, blocks: Sequence[pb.Block], call_ids: Sequence[str | None]) -> None:
        """`call_ids` has the new id of each block's call or result, or None."""
        self._blocks = blocks
        self._call_ids = call_ids
        self._copies: list[pb.Block] | None = list(map(_renamed, blocks, call_ids))

    def drop_copies(self) -> None:
        self._copies = None

    def __len__(self) -> int:
        return len(self._blocks)

    def __iter__(self) -> Iterator[pb.Block]:
        return iter(self._copies or map(_renamed, self._blocks, self._call_ids))

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


def _renamed(block: pb.Block, call_id: str | None) -> pb.Block:
    if call_id is None:
        return block
    renamed = pb.Block()
    renamed.CopyFrom(block)
    (renamed.tool_call if block.HasField("tool_call") else renamed.tool_result).call_id = call_id
    return renamed
