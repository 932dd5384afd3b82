"""`turnwire runs`: lists, shows, rates, retries, dismisses and aborts runs."""

import textwrap
from datetime import datetime
from typing import Annotated, Literal

from cyclopts import App, Parameter, validators

from turnwire import TurnwireError
from turnwire import v1 as pb
from turnwire_server.cli import formatting
from turnwire_server.cli.connecting import EMBEDDED, UNSERVED, LocalMcpConfig, Target, connect
from turnwire_server.cli.following import follow
from turnwire_server.cli.listing import NEWEST, Json, Listing, Session
from turnwire_server.cli.terminal import Exit, one_line, show, show_json
from turnwire_server.session.asides import is_aside
from turnwire_server.util.errors import ConfigError
from turnwire_server.util.wording import (
    duration,
    request_settings,
    run_state,
    settled,
    settlements,
    still_unknown,
    with_reason,
    word,
)

app = App(name="runs")
State = Literal[
    "scheduled", "queued", "ready", "running", "awaiting_approval", "awaiting_result", "awaiting_retry",
    "ended", "dead_letter",
]  # fmt: skip
Cause = Literal[
    "auth", "quota", "capacity", "context_overflow", "invalid_request", "not_found",
    "transport", "timeout", "bad_response", "worker_lost", "internal",
]  # fmt: skip
StopReason = Literal[
    "completed", "paused", "aborted", "step_limit", "loop_detected", "budget_exceeded",
    "model_error", "refused", "output_limit", "blocked", "failed", "dead_letter",
]  # fmt: skip
Time = Annotated[datetime | None, Parameter(metavar="TIME")]
DIGEST_CHECKS: dict[int, formatting.Line] = {
    pb.DIGEST_CHECK_UNSPECIFIED: ("no digest was stored, so this may not be what was sent", "yellow"),
    pb.DIGEST_CHECK_MATCHES: ("it matches the digest of what was sent", "green"),
    pb.DIGEST_CHECK_DIFFERS: ("it DIFFERS from what was sent; a plugin may have changed the request", "red"),
}


@app.default
@app.command(name="list")
async def list_runs(
    *,
    state: State | None = None,
    session: Session = None,
    since: Time = None,
    before: Time = None,
    ended_since: Time = None,
    ended_before: Time = None,
    stop_reason: tuple[StopReason, ...] = (),
    agent: Annotated[str | None, Parameter(metavar="NAME")] = None,
    user_key: Annotated[str | None, Parameter(metavar="KEY")] = None,
    metadata: Annotated[tuple[str, ...], Parameter(metavar="KEY=VALUE")] = (),
    rated: Literal["up", "down"] | None = None,
    listing: Listing = NEWEST,
) -> None:
    """List runs, newest first. This is the default.

    Parameters
    ----------
    state
        Only the runs in this state.
    since
        Only those that began at this time or later, such as 2026-03-01 or 2026-03-01T14:30. With no zone, it is local.
    before
        Only those that began before this time.
    ended_since
        Only those that ended at this time or later. The last to end comes first.
    ended_before
        Only those that ended before this time.
    stop_reason
        Only those that ended for this reason. Repeat it for several.
    agent
        Only those of this agent, workflow or invoked tool.
    user_key
        Only this user's.
    metadata
        Only those with this pair in their metadata. Repeat it for several.
    rated
        Only those whose score is above 0, or below.
    """
    if any("=" not in pair for pair in metadata):
        raise ConfigError("write --metadata as KEY=VALUE")
    by_end = ended_since or ended_before
    is_filtered = any((state, session, since, before, by_end, stop_reason, agent, user_key, metadata, rated))
    wanted = pb.RunState.Value(f"RUN_STATE_{(state or 'unspecified').upper()}")
    await listing.show(
        lambda client: client.list_runs(
            session or "",
            state=wanted,
            since=since,
            before=before,
            ended_since=ended_since,
            ended_before=ended_before,
            stop_reasons=stop_reason or None,
            name=agent,
            user_key=user_key,
            metadata=dict(pair.split("=", 1) for pair in metadata),
            rated=rated,
        ),
        {
            "RUN": lambda run: run.run_id,
            "ENDED" if by_end else "BEGAN": lambda run: formatting.when(run.end_time if by_end else run.create_time),
            "STATE": _state,
            "WHAT": _gist,
        },
        empty="There are no such runs." if is_filtered else "There are no runs.",
    )


def _state(run: pb.RunInfo) -> str:
    is_scheduled = run.state == pb.RUN_STATE_SCHEDULED
    return f"scheduled for {formatting.when(run.start_time)}" if is_scheduled else run_state(run)


def _gist(run: pb.RunInfo) -> str:
    unknown = f"{number:,} unknown" if (number := still_unknown(run.receipt)) else ""
    rated = f"rated {run.rating.score:g}" if run.HasField("rating") else ""
    parts = (f"{run.name} {run.model}".strip(), rated, unknown, *settlements(run.receipt), run.receipt.error.message)
    return " · ".join(filter(None, parts))


@app.command(name="show")
async def show_run(
    run: str,
    /,
    *,
    request: Annotated[int | None, Parameter(metavar="STEP", validator=validators.Number(gte=1, lt=2**31))] = None,
    json: Json = False,
    target: Target = EMBEDDED,
) -> None:
    """Show a run as a timeline.

    Parameters
    ----------
    request
        Show instead what this step sent to the model, rebuilt from the log.
    """
    async with connect(target) as client:
        if request is not None:
            (show_json if json else _show_request)(await client.get_model_request(run, request))
            return
        info = await client.get_run(run)
        if not json:
            _show_heading(info)
        async with client.watch(info.session_id, info.after_sequence, stop_at_end=True) as events:
            async for event in events:
                # An aside is another run's, but this run's model reads it.
                is_shown = event.run_id == run or (not json and is_aside(event.message_added))
                if not is_shown or not event.sequence:
                    continue
                if json:
                    show_json(event)
                elif line := _timeline_entry(event):
                    elapsed = (event.time.ToMilliseconds() - info.create_time.ToMilliseconds()) / 1000
                    show(f"{event.sequence:>5} {elapsed:>9.2f}s  {line[0]}", line[1])
                if event.HasField("run_ended"):
                    if not json:
                        _show_later_settlements(info.receipt, event.run_ended.receipt)
                    break


def _show_later_settlements(now: pb.Receipt, at_the_end: pb.Receipt) -> None:
    """These come from the receipt, since a sub-agent's call is settled in its parent's log."""
    for each in now.settlements:
        if each not in at_the_end.settlements:
            told = with_reason(f"{each.tool_name} {each.call_id} {settled(each)}", each.text)
            show(f"{'later':>16}  {one_line(told, 2000)}")


def _show_request(request: pb.ModelRequest) -> None:
    show(one_line(f"step {request.step}, model call {request.model_call}, to {request.model}"), "bold")
    show(*DIGEST_CHECKS[request.digest_check])
    for name, value in request_settings(request).items():
        show(f"{name}: {value}")
    sections = [("system", text) for text in request.system]
    sections += [(f"tool {tool.name}", f"{tool.description}\n{tool.input_schema_json}") for tool in request.tools]
    sections += [(word(pb.Role, each.role), formatting.content(each.content)) for each in request.messages]
    for heading, text in sections:
        show(f"\n[{heading}]", "cyan")
        show(textwrap.indent(text, "  "))  # So that no text can pass for a heading.


def _show_heading(run: pb.RunInfo) -> None:
    facts = {
        "run": run.run_id,
        "session": run.session_id,
        "state": run_state(run),
        "what": " ".join(
            filter(None, (word(pb.RunKind, run.kind), _versioned(run.name, run.agent_version), run.model))
        ),
        "handed to": ", then ".join(_versioned(each.to_agent, each.to_version) for each in run.hand_offs),
        "began": f"{formatting.when(run.create_time)}, by {run.principal} ({word(pb.RunSource, run.source)})",
        "ended": formatting.when(run.end_time) if run.HasField("end_time") else "",
        "due": formatting.when(run.start_time) if run.HasField("start_time") else "",
        "parent": run.parent_run_id,
        "retry of": run.retry_of_run_id,
        "retried": run.retried_as_run_id and f"as {run.retried_as_run_id}",
        "receipt": formatting.spending(run.receipt) if run.HasField("receipt") else "",
        "rating": formatting.rating(run.rating) if run.HasField("rating") else "",
    }
    for label, value in facts.items():
        if value:
            show(f"{label:<9} {one_line(value, 1000)}")
    show()


def _versioned(name: str, version: int) -> str:
    return f"{name}@{version}" if version else name


def _timeline_entry(event: pb.Event) -> formatting.Line | None:
    match event.WhichOneof("kind"):
        case "attempt_started":
            return f"attempt {event.attempt_started.attempt}", "dim"
        case "step_ended":
            return f"step {event.step_ended.number} ended", "dim"
        case "model_call_ended":
            call = event.model_call_ended
            how = formatting.failure(call.error) if call.HasField("error") else word(pb.ModelStop, call.stop)
            return f"model call {call.model_call}, {duration(call.latency_ms)}: {how}", "dim"
        case "message_added" if not event.message_added.HasField("late_result"):
            message = event.message_added
            text = formatting.content(block for block in message.content if not block.HasField("tool_call"))
            speaker = word(pb.Role, message.role) + (" (aside)" if is_aside(message) else "")
            return (one_line(f"{speaker}: {text}"), "plain") if text else None
        case "tool_dispatched" if event.tool_dispatched.delivery > 1:
            return f"call {event.tool_dispatched.call_id} was sent again", "yellow"
        case "approval_requested":
            approval = event.approval_requested
            earlier = "".join(
                f"; {each.call_id} was {formatting.effect_state(each)}" for each in approval.earlier_effects
            )
            rules = "".join(f"; it breaks {each.name}" for each in approval.broken_rules)
            line = f"{formatting.needs_approval(approval)}: {approval.approval_id}{rules}{earlier}"
            return one_line(line, 1000), "yellow"
        case "run_ended":
            return formatting.outcome(event.run_ended.receipt)
    return formatting.event_line(event)


@app.command
async def rate(run: str, score: float, /, *, comment: str | None = None, target: Target = EMBEDDED) -> None:
    """Keep a score with a run that has ended, in place of any earlier one.

    Parameters
    ----------
    score
        From -1, the worst, to 1.
    comment
        Kept with the score.
    """
    async with connect(target) as client:
        await client.rate_run(run, score, comment or "")
    show(f"rated {run}")


@app.command
async def retry(run: str, /, *, mcp_config: LocalMcpConfig = None, target: Target = EMBEDDED) -> Exit:
    """Retry a dead letter as a new run, or end a run's wait for its next attempt."""
    async with connect(target, mcp_config=mcp_config) as client:
        ack = await client.retry_run(run)
        if target.server:
            show(f"retrying as {ack.run_id}")
        elif ack.run_id == run:
            show(f"ended the wait. {UNSERVED}")
        else:  # The new run is this process's own, and would stop with it.
            return await follow(client, await client.attach(ack.run_id), target)
    return Exit.OK


@app.command(name="retry-all")
async def retry_all(
    *, cause: tuple[Cause, ...] = (), mcp_config: LocalMcpConfig = None, target: Target = EMBEDDED
) -> Exit:
    """Retry many dead letters, each as a new run.

    Parameters
    ----------
    cause
        Only those with this cause. Repeat it for several. By default, all but worker_lost.
    """
    async with connect(target, mcp_config=mcp_config) as client:
        retries = await client.retry_dead_letters(*cause)
        for each in retries:
            outcome = f"retrying as {each.run_id}" if each.run_id else f"not retried: {one_line(each.error.message)}"
            show(f"{each.dead_run_id} {outcome}")
        if not retries:
            show("There are no such dead letters.")
        exits = [Exit.OK if each.run_id else Exit.FAILED for each in retries]
        # With no server, the new runs are this process's own, and would stop with it.
        for run_id in [each.run_id for each in retries if each.run_id and not target.server]:
            exits.append(await follow(client, await client.attach(run_id), target))
    return max(exits, default=Exit.OK)


@app.command
async def dismiss(run: str, /, *, target: Target = EMBEDDED) -> None:
    """Take a dead letter off the list."""
    async with connect(target) as client:
        await client.dismiss_run(run)
    show(f"dismissed {run}")


@app.command
async def abort(run: str, /, *, reason: str | None = None, target: Target = EMBEDDED) -> None:
    """End a run now, and wait until it has ended.

    Parameters
    ----------
    reason
        For the log.
    """
    async with connect(target) as client:
        await client.send(pb.Command(run_id=run, abort=pb.Stop(reason=reason or "")))
        try:
            result = await (await client.attach(run)).result()
        except TurnwireError as error:
            if error.code.name != "PERMISSION_DENIED":
                raise
            show(f"aborting {run}; waiting for its end needs the scope read")
            return
    show(f"{formatting.outcome(result.receipt)[0]} {run}")
