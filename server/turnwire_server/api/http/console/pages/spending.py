"""Spending: a chart by day, and a table by day, model, agent, version or user."""

from collections import defaultdict
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.api.http.console.visit import PAGE_SIZE, Page, Visit
from turnwire_server.util.wording import word

PERIODS = (7, 14, 30, 90)
GROUPINGS = {word(pb.UsageGrouping, grouping): grouping for grouping in pb.UsageGrouping.values()[1:]}


class Day(NamedTuple):
    """One bar of the chart."""

    date: date
    cost: Decimal
    row: pb.UsageRow


async def spending(visit: Visit) -> Page:
    length = int(visit.choice("days", [str(period) for period in PERIODS], "14"))
    by = visit.choice("by", GROUPINGS, "model")
    today = datetime.now(UTC).date()
    dates = [today - timedelta(ago) for ago in reversed(range(length))]
    request = pb.GetUsageRequest(first_day=dates[0].isoformat(), last_day=today.isoformat(), page_size=length)
    daily: pb.GetUsageResponse = await visit.call(request)
    request.MergeFrom(pb.GetUsageRequest(group_by=GROUPINGS[by], page_size=PAGE_SIZE, page_token=visit.text("page")))
    rows = defaultdict(pb.UsageRow, {row.key: row for row in daily.rows})
    days = [Day(each, Decimal(rows[str(each)].cost_usd or 0), rows[str(each)]) for each in dates]
    quota = Decimal(daily.daily_quota_usd or 0)
    greatest = max(day.cost for day in days)
    values = {
        "days": days,
        "quota": quota,
        "used": days[-1].cost + Decimal(days[-1].row.unreported_cost_usd or 0),
        # A quota far above all spending would flatten the bars.
        "top": (max(greatest, quota) if quota <= 3 * greatest else greatest) or Decimal(1),
        "report": await visit.call(request),
        "by": by,
        "groupings": GROUPINGS,
        "periods": PERIODS,
    }
    return Page("spending.html", values)
