"""Tools that a provider runs inside a reply: which models have them, and which of their blocks can be sent back."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import orjson

from turnwire import v1 as pb
from turnwire_server.models.interface import ModelRequest, Turn
from turnwire_server.models.profiles import ModelProfile
from turnwire_server.models.settings import ProviderSettings

ProviderToolName = Literal["web_search"]
WEB_SEARCH: ProviderToolName = "web_search"
_GO_ON = Turn("user", [pb.Block(text="Go on.")])


class _Uses(NamedTuple):
    """The provider's own ids in one turn. Messages gives a search and its result as two blocks."""

    begun: frozenset[str]
    answered: frozenset[str]
    as_plain: Turn
    """The turn with nothing that the provider gave with it."""


def has_provider_tools(provider: ProviderSettings, profile: ModelProfile) -> bool:
    return provider.api in ("anthropic", "openai-responses") and profile.searches_web


def fit(request: ModelRequest, model_name: str, *, offered: bool) -> ModelRequest:
    """The request with only those uses of provider tools that the provider will take back.

    `offered` says whether the request has such tools. A turn that cannot go back whole goes as its text and calls
    alone, since signed thinking is refused once a block beside it is missing.
    """
    turns = request.turns
    uses = {at: found for at, turn in enumerate(turns) if turn.issuer == model_name and (found := _uses(turn))}
    is_paused = turns[-1].role == "assistant"
    if not (uses or is_paused):
        return request
    kept = _paired(uses, turns) if offered else ()
    fitted = [uses[at].as_plain if at in uses and at not in kept else turn for at, turn in enumerate(turns)]
    if is_paused and not (offered and fitted[-1].issuer == model_name):
        # Only the model that paused can take up its own turn.
        fitted.append(_GO_ON)
    return replace(request, turns=fitted)


def _paired(uses: dict[int, _Uses], turns: Sequence[Turn]) -> Collection[int]:
    """The turns in which each search has its result, and each result its search. A steer or a cut can part them."""
    only_results_follow = turns[-1].role == "user" and all(block.HasField("tool_result") for block in turns[-1].blocks)
    still_running = len(turns) - (2 if only_results_follow else 1)
    kept = uses
    while True:
        begun = set().union(*(each.begun for each in kept.values()))
        answered = set().union(*(each.answered for each in kept.values()))
        whole = {
            at: each
            for at, each in kept.items()
            if each.answered <= begun and (each.begun <= answered or at == still_running)
        }
        if len(whole) == len(kept):
            return kept
        kept = whole


def _uses(turn: Turn) -> _Uses | None:
    """None for a turn with none. The answer is kept on the turn, which never changes."""
    if __name__ not in turn.cache:
        blocks = [block for block in turn.blocks if block.HasField("provider_tool_use")]
        given = [orjson.loads(block.replay_json or "{}").get("block", {}) for block in blocks]
        begun = frozenset(each["id"] for each in given if "id" in each)
        answered = frozenset(each["tool_use_id"] for each in given if "tool_use_id" in each)
        turn.cache[__name__] = _Uses(begun, answered, Turn(turn.role, turn.blocks)) if blocks else None
    found: _Uses | None = turn.cache[__name__]
    return found
