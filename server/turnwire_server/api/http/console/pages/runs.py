"""The list of runs, one run's timeline, and the request that a step sent to its model."""

from datetime import UTC, datetime, timedelta

from turnwire import v1 as pb
from turnwire_server.api.http.console.pages.inbox import Waiting
from turnwire_server.api.http.console.timeline import Timeline, parts
from turnwire_server.api.http.console.visit import PAGE_SIZE, Page, Visit
from turnwire_server.session.asides import is_aside
from turnwire_server.util.errors import invalid
from turnwire_server.util.wording import still_unknown, word

STEPS_SHOWN = 100
PERIODS = {"hour": timedelta(hours=1), "day": timedelta(days=1), "week": timedelta(weeks=1)}
STATES = {word(pb.RunState, state): state for state in pb.RunState.values()[1:]}
_MEANT_TO_STOP = (pb.STOP_REASON_COMPLETED, pb.STOP_REASON_PAUSED, pb.STOP_REASON_ABORTED)
STOP_REASONS = {
    "any failure": [reason for reason in pb.StopReason.values()[1:] if reason not in _MEANT_TO_STOP],
    **{word(pb.StopReason, reason): [reason] for reason in pb.StopReason.values()[1:]},
}
_FILTERS = ("time", "from", "through", "state", "stop", "rated", "agent", "user", "metadata", "session")


async def run_list(visit: Visit) -> Page:
    request = _chosen_runs(visit)
    # A run may wait for days before it fails, so a question about endings goes by when they came.
    by_end = bool(request.stop_reasons) or request.state in (pb.RUN_STATE_ENDED, pb.RUN_STATE_DEAD_LETTER)
    since, before = _chosen_time(visit)
    if since:
        (request.ended_since_time if by_end else request.since_time).FromDatetime(since)
    if before:
        (request.ended_before_time if by_end else request.before_time).FromDatetime(before)
    values = {
        "listed": await visit.call(request),
        "agents": await visit.call_if_allowed(pb.ListAgentsRequest()),
        "states": STATES,
        "stop_reasons": STOP_REASONS,
        "by_end": by_end,
        "is_filtered": any(map(visit.text, _FILTERS)),
    }
    return Page("runs.html", values)


def _chosen_runs(visit: Visit) -> pb.ListRunsRequest:
    request = pb.ListRunsRequest(
        session_id=visit.text("session"),
        name=visit.text("agent") or None,
        user_key=visit.text("user") or None,
        rated=visit.choice("rated", ("up", "down")),
        page_size=PAGE_SIZE,
        page_token=visit.text("page"),
    )
    request.state = STATES.get(visit.choice("state", STATES), pb.RUN_STATE_UNSPECIFIED)
    request.stop_reasons.extend(STOP_REASONS.get(visit.choice("stop", STOP_REASONS), ()))
    if pair := visit.text("metadata"):
        key, equals, value = pair.partition("=")
        if not equals:
            raise invalid("metadata", "write it as key=value")
        request.metadata[key] = value
    return request


def _chosen_time(visit: Visit) -> tuple[datetime | None, datetime | None]:
    """Days take the place of a period."""
    period = visit.choice("time", PERIODS)
    since, before = visit.days()
    if period and not (since or before):
        since = datetime.now(UTC) - PERIODS[period]
    return since, before


async def run(visit: Visit) -> Page:
    """The latest steps are shown, unless the address names the last one to show."""
    asking = pb.GetRunRequest(run_id=visit.path["run_id"])
    info: pb.RunInfo = (await visit.call(asking)).run
    timeline = Timeline()
    has_ended = False

    async def take(frame: pb.WatchResponse) -> bool:
        nonlocal has_ended
        for event in frame.events:
            if has_ended:
                timeline.take_late_result(event.message_added)
            elif event.run_id == info.run_id or is_aside(event.message_added):
                timeline.add(event)
                has_ended = event.HasField("run_ended")
        # What follows the end is about other runs, but for the late results of unknown calls.
        return has_ended and not info.receipt.tools.unknown

    await visit.stream(
        pb.WatchRequest(session_id=info.session_id, after_sequence=info.after_sequence, stop_at_end=True), take
    )
    # The page goes on from the timeline's last event, so what it says of the run must be no older than that.
    info = (await visit.call(asking)).run
    timeline.settle(info.receipt.settlements)
    last = min(visit.number("through", timeline.step), timeline.step)
    first = max(1, last - STEPS_SHOWN + 1)
    values = {
        "run": info,
        "timeline": timeline,
        "is_live": not has_ended,
        # What settles either may be in another session's log, or in none.
        "awaits_person": bool(still_unknown(info.receipt)) or info.state == pb.RUN_STATE_DEAD_LETTER,
        "entries": [entry for entry in timeline.entries if first <= max(entry.step, 1) <= max(last, 1)],
        "steps": range(first, last + 1),
        "pending": await Waiting.read(visit, info.session_id),
        "audit": await visit.call_if_allowed(pb.ListAuditRequest(run_id=info.run_id, page_size=PAGE_SIZE)),
    }
    return Page("run.html", values)


async def model_request(visit: Visit) -> Page:
    request = pb.ModelRequest()
    run_id = visit.path["run_id"]
    asking = pb.GetModelRequestRequest(run_id=run_id, step=visit.number("step", 1), model_call=visit.number("call", 0))

    async def take(frame: pb.GetModelRequestResponse) -> None:
        request.MergeFrom(frame.request)

    await visit.stream(asking, take)
    values = {"request": request, "run_id": run_id, "parts": parts, "last_step_shown": request.step + STEPS_SHOWN - 1}
    return Page("request.html", values)
