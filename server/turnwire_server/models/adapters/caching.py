"""The marks that tell a provider where a cached prefix ends, and where they go."""

from collections.abc import Iterable, Sequence

from turnwire_server.models.adapters.stream_parser import Json
from turnwire_server.models.interface import Turn

OPENAI_MARK: Json = {"prompt_cache_breakpoint": {"mode": "explicit"}}
_LOOK_BACK_BLOCKS = 18
"""Claude seeks a cached prefix only about 20 blocks before each mark."""


def anthropic_mark(extra_body: Json) -> Json:
    """Every mark takes the `ttl` of the config's `cache_control`, since a longer one may not follow a shorter."""
    asked = extra_body.get("cache_control")
    return {"type": "ephemeral", **(asked if isinstance(asked, dict) else {})}


def with_prefix_marked(system: Iterable[Json], mark: Json) -> list[Json]:
    """The first part of a system prompt is the one that all of an agent's sessions share."""
    return [part if index else part | mark for index, part in enumerate(system)]


def end_out_of_reach(turns: Sequence[Turn]) -> int | None:
    """The turn that the last request ended with, if a mark on this request's end is too far from it to find it."""
    end = len(turns) - (3 if turns[-1].role == "user" else 2)
    added = sum(len(turn.blocks) for turn in turns[end + 1 :])
    return end if end >= 0 and turns[end].role == "user" and added >= _LOOK_BACK_BLOCKS else None
