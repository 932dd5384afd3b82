"""`turnwire usage`: what model calls used and cost."""

from datetime import date
from typing import Annotated, Literal

from cyclopts import Parameter

from turnwire import v1 as pb
from turnwire_server.cli.connecting import EMBEDDED, Target, connect
from turnwire_server.cli.listing import Json
from turnwire_server.cli.terminal import note, show_json, show_table
from turnwire_server.util import costs
from turnwire_server.util.wording import count

Day = Annotated[date | None, Parameter(metavar="YYYY-MM-DD")]


async def usage(
    *,
    by: Literal["day", "model", "agent", "agent_version", "user"] = "day",
    first_day: Day = None,
    last_day: Day = None,
    user_key: Annotated[str | None, Parameter(metavar="KEY")] = None,
    json: Json = False,
    target: Target = EMBEDDED,
) -> None:
    """Show what model calls used and cost. Each call counts once, and deleting a session changes nothing.

    Parameters
    ----------
    by
        What each row stands for. An agent's or a version's has its ratings too.
    first_day
        The first day to include, in UTC.
    last_day
        The last day to include.
    user_key
        Only this user's sessions.
    """
    async with connect(target) as client:
        report = await client.get_usage(by, first_day=first_day, last_day=last_day, user_key=user_key or "")
    if json:
        for row in report.rows:
            show_json(row)
        return
    if not report.rows:
        note("There are no such model calls.")
        return
    subject = by.removesuffix("_version")
    named = [*((row.key or f"(no {subject})", row) for row in report.rows), ("total", report.total)]
    is_rated = bool(report.total.ratings)
    headings = [
        subject.upper(),
        "CALLS",
        "TOKENS IN",
        "CACHED",
        "TOKENS OUT",
        "USD",
        *(["RATINGS", "MEAN"] if is_rated else []),
    ]
    show_table(headings, [_cells(name, row) + (_rating_cells(row) if is_rated else []) for name, row in named])
    if unpriced := report.total.unpriced_calls:
        note(f"The cost leaves out {count(unpriced, 'call')} to models with no known price.")
    if unreported := report.total.usage.unreported_calls:
        note(f"{count(unreported, 'call')} reported no usage.")
    if estimate := report.total.unreported_cost_usd:
        note(f"What was not reported cost an estimated {estimate} USD more, which quotas count.")
    if report.daily_quota_usd:
        note(f"The tenant's daily quota is {report.daily_quota_usd} USD.")


def _cells(name: str, row: pb.UsageRow) -> list[object]:
    counts = (row.model_calls, row.usage.input_tokens, row.usage.cache_read_tokens, row.usage.output_tokens)
    qualifier = costs.qualifier(row)
    cost = qualifier if qualifier == "unknown" else f"{qualifier} {row.cost_usd}".strip()
    return [name, *(f"{each:,}" for each in counts), cost]


def _rating_cells(row: pb.UsageRow) -> list[object]:
    return [f"{row.ratings:,}", f"{row.mean_score:.2f}" if row.ratings else ""]
