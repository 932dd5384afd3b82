"""A search of the ledger. A key is looked up in all of it, and a value is looked for in the newest effects."""

import json
import re
from copy import copy
from dataclasses import dataclass, field

from turnwire import v1 as pb
from turnwire_server.api.http.console.visit import PAGE_SIZE, Page, Visit
from turnwire_server.session.arguments import MAX_KEY_PARTS
from turnwire_server.util.wording import word

EFFECTS_READ = 1000
"""For one page of a search by value, since each is read from the log."""
STATES = {word(pb.EffectState, state): state for state in pb.EffectState.values()[1:]}
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/nrt])+')
_FILTERS = ("tool", "user", "state", "from", "through")


@dataclass
class Search:
    """The effects that mention some values, and how far the search went."""

    effects: list[pb.Effect] = field(default_factory=list)
    read: int = 0
    unreadable: int = 0
    """Those whose session is deleted."""
    oldest: pb.Effect | None = None
    next_page_token: str = ""


async def effects(visit: Visit) -> Page:
    chosen = _chosen_effects(visit)
    values: dict[str, object] = {"states": STATES, "is_filtered": any(map(visit.text, _FILTERS)), "keyed": None}
    if query := visit.text("q"):
        parts = [part for each in query.split(",") if (part := each.strip())] or [query]
        keyed = await _with_key(visit, chosen, [query])
        if not keyed.effects and 1 < len(parts) <= MAX_KEY_PARTS:
            keyed = await _with_key(visit, chosen, parts)
        values |= {"keyed": keyed, "listed": await _search(visit, chosen, parts, keyed)}
    else:
        values["listed"] = await visit.call(chosen)
    tool = chosen.tool_name
    values["is_tool_unknown"] = (
        tool and not (await visit.call(pb.ListEffectsRequest(tool_name=tool, page_size=1))).effects
    )
    return Page("effects.html", values)


def _chosen_effects(visit: Visit) -> pb.ListEffectsRequest:
    request = pb.ListEffectsRequest(
        tool_name=visit.text("tool"), user_key=visit.text("user"), page_size=PAGE_SIZE, page_token=visit.text("page")
    )
    request.state = STATES.get(visit.choice("state", STATES), pb.EFFECT_STATE_UNSPECIFIED)
    since, before = visit.days()
    if since:
        request.since_time.FromDatetime(since)
    if before:
        request.before_time.FromDatetime(before)
    return request


async def _with_key(visit: Visit, chosen: pb.ListEffectsRequest, key: list[str]) -> pb.ListEffectsResponse:
    request = copy(chosen)
    request.key.extend(key)
    request.page_token = visit.text("key_page")
    found: pb.ListEffectsResponse = await visit.call(request)
    return found


async def _search(
    visit: Visit, chosen: pb.ListEffectsRequest, parts: list[str], shown: pb.ListEffectsResponse
) -> Search:
    """Each part must stand whole, so that order 7 is not found in order 71."""
    patterns = [re.compile(rf"(?<![a-z0-9]){re.escape(part)}(?![a-z0-9])", re.IGNORECASE) for part in parts]
    already = {each.call_id for each in shown.effects}
    request = copy(chosen)
    search = Search()
    while True:
        page: pb.ListEffectsResponse = await visit.call(request)
        for effect in page.effects:
            search.read += 1
            search.oldest = effect
            if effect.call_id not in already:
                search.unreadable += not effect.arguments_json
                text = f"{effect.arguments_json}\n{effect.result_text}"
                text += f"\n{_unescaped(text)}"
                if all(each.search(text) for each in patterns):
                    search.effects.append(effect)
        search.next_page_token = request.page_token = page.next_page_token
        if not page.next_page_token or search.read >= EFFECTS_READ or len(search.effects) >= PAGE_SIZE:
            return search


def _unescaped(text: str) -> str:
    """With JSON's escapes as the characters that a person would type. The JSON may have been cut."""
    return _ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), text)
