"""The stored form of a plan's tools: their definitions in sets that plans share, and the rest compressed."""

import threading
import zlib
from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from hashlib import sha256
from typing import NamedTuple

from cachetools import LRUCache, cached

from turnwire_server.session.record_pb2 import BoundTool, Plan

MIN_OWN_SET = 32
"""A toolset or an MCP server with this many tools has its own set, which is shared whatever else a run has."""
KEPT_BYTES = 32 << 20


class DefinitionSet(NamedTuple):
    """Some tools' definitions, as they are stored."""

    data: bytes
    user_key: str
    """Set if any was listed for one user. Then only that user's plans share it, and it is erased with them."""


class Packed(NamedTuple):
    """How the tools are bound, and the sets of their definitions."""

    bindings: bytes
    sets: Sequence[bytes]
    are_per_user: Sequence[bool]


def pack(plan: Plan) -> tuple[bytes, list[DefinitionSet]]:
    """Takes the tools out of the plan."""
    only_tools = copy(plan)  # Many times faster than going through them.
    for field, _ in plan.ListFields():
        if field.name != "tools":
            only_tools.ClearField(field.name)  # type: ignore[arg-type]
    plan.ClearField("tools")
    packed, owner = _packed(only_tools), Plan(user_key=plan.user_key).SerializeToString()
    return packed.bindings, [
        DefinitionSet(data + owner, plan.user_key) if is_per_user else DefinitionSet(data, "")
        for data, is_per_user in zip(packed.sets, packed.are_per_user, strict=True)
    ]


@cached(
    LRUCache(KEPT_BYTES, lambda packed: len(packed.bindings) + sum(map(len, packed.sets))),
    key=lambda plan: sha256(plan.SerializeToString()).digest(),
    lock=threading.Lock(),
)
def _packed(plan: Plan) -> Packed:
    sets, are_per_user = [], []
    for tools in _in_sets(plan.tools):
        are_per_user.append(any(tool.per_user for tool in tools))
        declared = Plan()
        for tool in tools:
            kept = declared.tools.add(origin_name=tool.origin_name)
            kept.definition.CopyFrom(tool.definition)
            tool.ClearField("definition")
            tool.ClearField("origin_name")
        sets.append(declared.SerializeToString(deterministic=True))
    return Packed(zlib.compress(plan.SerializeToString()), sets, are_per_user)


def unpack(plan: Plan, bindings: bytes, sets: Sequence[bytes]) -> None:
    plan.MergeFromString(zlib.decompress(bindings))
    for tools, data in zip(_in_sets(plan.tools), sets, strict=True):
        for tool, declared in zip(tools, Plan.FromString(data).tools, strict=True):
            tool.MergeFrom(declared)


def _in_sets(tools: Sequence[BoundTool]) -> list[list[BoundTool]]:
    """Stored rows rely on this grouping, so it cannot change."""
    by_origin = defaultdict[str, list[BoundTool]](list)
    for tool in tools:
        by_origin[tool.origin].append(tool)
    rest = [tool for each in by_origin.values() if len(each) < MIN_OWN_SET for tool in each]
    return [each for each in by_origin.values() if len(each) >= MIN_OWN_SET] + ([rest] if rest else [])
