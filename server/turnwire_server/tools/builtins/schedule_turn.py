"""Lets a model give itself a later turn in its conversation."""

import re
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from datetime import UTC, datetime
from functools import partial
from typing import Any

from turnwire import v1 as pb
from turnwire_server.session.changes.runs import MAX_SCHEDULED_RUNS, NewRun, later_plan, schedule_run
from turnwire_server.session.state import Run, SessionState
from turnwire_server.session.transaction import Transaction
from turnwire_server.tools.builtins.definition import define
from turnwire_server.tools.source import Answered, Delivery, text_answer

MAX_TURNS = 10
"""Of those that wait, and of those since the user last spoke, or else turns could follow each other for ever."""
MAX_DAYS = 90

_DELAY = re.compile(r"(?:in +)?([0-9]{1,9}(?:\.[0-9]+)?) *(s|sec|second|m|min|minute|h|hour|d|day|w|week)s?(?<!ms)")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_FORMS = 'a delay such as "30 minutes" or "3 days", or a time with its zone such as "2030-01-31T09:00+01:00"'

DEFINITION = define(
    "schedule_turn",
    "Give yourself a later turn in this conversation, to follow something up. You will be shown your note then.",
    {
        "when": {"type": "string", "description": f"Give {_FORMS}."},
        "note": {"type": "string", "pattern": "\\S", "maxLength": 4000, "description": "What to do then."},
    },
    ["when", "note"],
    intent="Schedule a turn: {when}",
    tier=pb.TIER_UNSPECIFIED,
    exclusive=True,
)


def schedule(delivery: Delivery, arguments: Mapping[str, Any], now: float) -> Answered:
    """The turn is stored in the same commit as the call's result, so a crash neither loses nor doubles it."""
    state, run = delivery.attempt.state, delivery.attempt.run
    at = _time(arguments["when"].strip(), now)
    if at is None or not now <= at <= now + MAX_DAYS * 86400:
        return _refusal(f"`when` must be {_FORMS}, within {MAX_DAYS} days. It is now {_as_text(now)}")
    note = [pb.Block(text=arguments["note"])]
    waiting = [each for each in state.scheduled.values() if each.plan.scheduling_call_id]
    for each in waiting:
        if list(each.plan.input) == note:
            return _refusal(f"a turn with this note is already scheduled, for {_as_text(each.due_at() or 0)}")
    if problem := _obstacle(state, run, len(waiting)):
        return _refusal(problem)
    answer = text_answer(f"Scheduled for {_as_text(at)}.")
    return answer._replace(then=partial(_store, delivery.logged_id, note, at))


def _obstacle(state: SessionState, run: Run, waiting: int) -> str:
    if waiting >= MAX_TURNS or len(state.scheduled) >= MAX_SCHEDULED_RUNS:
        return "this conversation already has its limit of scheduled turns"
    if state.turns_since_input >= MAX_TURNS:
        return f"you have scheduled {MAX_TURNS} turns since the user last spoke"
    if any(hook.owner for hook in run.plan.hooks):
        return "this run's caller checks each of its calls, and will not be there then"
    return ""


def _store(call_id: str, note: list[pb.Block], at: float, tx: Transaction) -> None:
    run = tx.run
    asked = copy(run.plan.asked)
    # A page's tools, and those that the caller hosts for this run alone, will be gone.
    asked.toolsets[:] = [name for name in asked.toolsets if name not in run.plan.private_toolsets]
    if run.plan.from_page:
        asked.ClearField("deferred_tools")
    plan = later_plan(run.plan, asked, note, withholds_grants=True)
    plan.scheduling_call_id = call_id
    session = pb.Session(session_id=run.info.session_id)
    schedule_run(tx, session, NewRun(pb.RUN_KIND_AGENT, plan, run.info.principal, run.info.metadata), at)


def _time(when: str, now: float) -> float | None:
    if delay := _DELAY.fullmatch(when.lower()):
        return now + float(delay[1]) * _UNIT_SECONDS[delay[2][0]]
    with suppress(ValueError, OverflowError):
        if (time := datetime.fromisoformat(when)).tzinfo:
            return time.timestamp()
    return None


def _as_text(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _refusal(problem: str) -> Answered:
    return text_answer(f"Not scheduled: {problem}.", is_error=True)
