"""The list of runs, one run's timeline, and the request that a step sent to its model."""

from datetime import UTC, date, datetime, time, timedelta

from turnwire import v1 as pb
from turnwire_server.api.http.console.pages.inbox import Waiting
from turnwire_server.api.http.console.timeline import Timeline, parts
from turnwire_server.api.http.console.visit import PAGE_SIZE, Page, Visit
from turnwire_server.session.asides import is_aside
from turnwire_server.util.errors import invalid
from turnwire_server.util.wording import word

STEPS_SHOWN = 100
PERIODS = {"hour": timedelta(hours=1), "day": timedelta(days=1), "week": timedelta(weeks=1)}
STATES = {word(pb.RunState, state): state for state in pb.RunState.values()[1:]}
_MEANT_TO_STOP = (pb.STOP_REASON_COMPLETED, pb.STOP_REASON_PAUSED, pb.STOP_REASON_ABORTED)
STOP_REASONS = {
    "any failure": [reason for reason in pb.StopReason.values()[1:] if reason not in _MEANT_TO_STOP],
    **{word(pb.StopReason, reason): [reason] for reason in pb.StopReason.values()[1:]},
}
_FILTERS = ("time", "state", "stop", "agent", "user", "metadata", "session")


async def run_list(visit: Visit) -> Page:
    values = {"listed": await visit.call(_chosen_runs(visit)), "states": STATES, "stop_reasons": STOP_REASONS}
    agents = await visit.call_if_allowed(pb.ListAgentsRequest())
    return Page("runs.html", values | {"agents": agents, "is_filtered": any(map(visit.text, _FILTERS))})


def _chosen_runs(visit: Visit) -> pb.ListRunsRequest:
    request = pb.ListRunsRequest(
        session_id=visit.text("session"),
        name=visit.text("agent") or None,
        user_key=visit.text("user") or None,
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
    if (period := visit.text("time")) in PERIODS:
        request.since_time.FromDatetime(datetime.now(UTC) - PERIODS[period])
    elif period:
        try:
            midnight = datetime.combine(date.fromisoformat(period), time(), UTC)
            request.since_time.FromDatetime(midnight)
            request.before_time.FromDatetime(midnight + timedelta(days=1))
        except (ValueError, OverflowError):
            raise invalid("time", f"give a day as YYYY-MM-DD, or one of: {', '.join(PERIODS)}") from None
    return request


async def run(visit: Visit) -> Page:
    """The latest steps are shown, unless the address names the last one to show."""
    asking = pb.GetRunRequest(run_id=visit.path["run_id"])
    info: pb.RunInfo = (await visit.call(asking)).run
    timeline = Timeline()
    has_ended = False

    async def take(frame: pb.WatchResponse) -> bool:
        nonlocal has_ended
        for event in frame.events:
            if event.run_id == info.run_id or (not has_ended and is_aside(event.message_added)):
                timeline.add(event)
                has_ended |= event.HasField("run_ended")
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
        "entries": [entry for entry in timeline.entries if first <= max(entry.step, 1) <= max(last, 1)],
        "steps": range(first, last + 1),
        "pending": await Waiting.read(visit, info.session_id),
        "audit": await visit.call_if_allowed(pb.ListAuditRequest(run_id=info.run_id, page_size=PAGE_SIZE)),
    }
    return Page("run.html", values)


async def model_request(visit: Visit) -> Page:
    request = pb.ModelRequest()
    run_id = visit.path["run_id"]
    asking = pb.GetModelRequestRequest(run_id=run_id, step=visit.number("step", 1))

    async def take(frame: pb.GetModelRequestResponse) -> None:
        request.MergeFrom(frame.request)

    await visit.stream(asking, take)
    return Page("request.html", {"request": request, "run_id": run_id, "parts": parts})
