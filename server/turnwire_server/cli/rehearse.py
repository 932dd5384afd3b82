"""`turnwire rehearse`: how stored runs would have gone under another version of their agent."""

from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Annotated, Literal

from cyclopts import Parameter

from turnwire import v1 as pb
from turnwire_server.cli import formatting
from turnwire_server.cli.connecting import EMBEDDED, Target, connect
from turnwire_server.cli.rules import Link, linker, progress_line, time_of
from turnwire_server.cli.terminal import note, one_line, show, show_json, show_table
from turnwire_server.util.errors import ConfigError
from turnwire_server.util.wording import count, word

NOTHING_PAST = (
    "A rehearsal tells nothing past a run's first divergence: a write that was not reached may still be made."
)


async def rehearse(
    *,
    agent: Annotated[str, Parameter(metavar="NAME@VERSION")],
    since: Annotated[str | None, Parameter(metavar="AGE|TIME")] = None,
    rated: Literal["up", "down"] | None = None,
    max_cost_usd: Annotated[str | None, Parameter(metavar="DOLLARS")] = None,
    json: bool = False,
    target: Target = EMBEDDED,
) -> None:
    """Run a version of an agent on that agent's stored runs. It calls models, which costs money, and no tool.

    Parameters
    ----------
    agent
        The candidate, which may be a draft. With no version, it is the published one, or the config's.
    since
        Only the runs of the last 7d, 12h, 15m or 2w, or since a time such as 2026-03-01. With no zone, it is local.
    rated
        Only the runs that were rated so.
    max_cost_usd
        Begin no model call once this much is spent.
    json
        Print one JSON object, which has every run.
    """
    if max_cost_usd == "":
        raise ConfigError("--max-cost-usd cannot be empty")
    start = None if since is None else time_of(since)
    async with connect(target) as client:
        with progress_line() as tell:

            def on_progress(progress: pb.RehearsalProgress) -> None:
                line = f"Rehearsed {progress.runs_done:,} of {count(progress.runs, 'run')}"
                cost = f", for ${usd:,.4f}" if (usd := Decimal(progress.cost_usd)) else ""  # A model may have no price.
                tell(f"{line}{cost}.", progress.runs_done == progress.runs)

            report = await client.rehearse(
                agent, since=start, rated=rated or "", max_cost_usd=max_cost_usd, on_progress=on_progress
            )
    if json:
        show_json(report)
    else:
        _show_text(report, linker(target))
    if report.stopped_because:
        note(f"It stopped early, since {one_line(report.stopped_because, 1000)}.", "yellow")


def _show_text(report: pb.RehearsalReport, link: Link) -> None:
    cases = report.cases
    for case in cases:
        if case.outcome != pb.REHEARSAL_OUTCOME_SAME or case.real.answer != case.rehearsed.answer:
            _show_case(case, link)
    outcomes = _tally(word(pb.RehearsalOutcome, each.outcome) for each in cases)
    show(f"{one_line(report.agent)}@{report.agent_version} on {count(len(cases), 'run')}: {outcomes}.", "bold")
    changes = _tally(word(pb.WriteChange, write.change) for each in cases for write in each.writes)
    show(f"Writes that differ: {changes}.")
    real, rehearsed = _totals([each.real for each in cases]), _totals([each.rehearsed for each in cases])
    show_table(["", "REAL", "REHEARSED"], [(name, real[name], rehearsed[name]) for name in real])
    show(NOTHING_PAST, "dim")


def _show_case(case: pb.RehearsalCase, link: Link) -> None:
    outcome = word(pb.RehearsalOutcome, case.outcome)
    show(f"{formatting.when(case.create_time)}  {outcome}  {one_line(case.input)}", "bold")
    if case.reason:
        show(f"  Stopped: {one_line(case.reason, 500)}", "yellow")
    for write in case.writes:
        arguments = " -> ".join(one_line(each) for each in (write.real_arguments, write.rehearsed_arguments) if each)
        is_known = write.change != pb.WRITE_CHANGE_NOT_REACHED
        show(f"  {word(pb.WriteChange, write.change)}: {write.tool_name} {arguments}", "red" if is_known else "dim")
    for name, side in {"real:     ": case.real, "rehearsed:": case.rehearsed}.items():
        facts = [word(pb.StopReason, side.stop_reason) if side.stop_reason else "stopped", count(side.steps, "step")]
        facts += [_dollars([side])] if side.cost_usd else []
        facts += [f"asked about {', '.join(side.approvals)}"] if side.approvals else []
        facts += [f"broke {', '.join(side.broken_rules)}"] if side.broken_rules else []
        show(f"  {name} {one_line('; '.join(facts), 500)}")
        if side.answer:
            show(f"             {one_line(side.answer, 500)}")
    show(f"  {link(case.run_id)}\n", "dim")


def _tally(words: Iterable[str]) -> str:
    return ", ".join(f"{times:,} {each}" for each, times in Counter(words).most_common()) or "none"


def _dollars(sides: Sequence[pb.RehearsalSide]) -> str:
    costs = [Decimal(side.cost_usd) for side in sides if side.cost_usd]
    return f"${sum(costs):,.4f}" if costs else "-"


def _totals(sides: Sequence[pb.RehearsalSide]) -> dict[str, object]:
    return {
        "writes": sum(side.writes for side in sides),
        "approvals": sum(len(side.approvals) for side in sides),
        "rules broken": sum(len(side.broken_rules) for side in sides),
        "steps": sum(side.steps for side in sides),
        "cost": _dollars(sides),
    }
