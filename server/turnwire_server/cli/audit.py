"""`turnwire audit`: lists the decisions of gates, approvers and operators."""

from typing import Annotated

from cyclopts import Parameter

from turnwire_server.cli import formatting
from turnwire_server.cli.listing import NEWEST, Listing

Run = Annotated[str | None, Parameter(metavar="ID", help="Only this run's.")]


async def audit(*, run: Run = None, listing: Listing = NEWEST) -> None:
    """List the decisions of gates, approvers and operators, newest first."""
    await listing.show(
        lambda client: client.list_audit(run or ""),
        {
            "TIME": lambda entry: formatting.when(entry.time),
            "DECISION": lambda entry: entry.decision,
            "BY": lambda entry: entry.decided_by,
            "TOOL": lambda entry: entry.tool_name,
            "RUN": lambda entry: entry.run_id,
            "REASON": lambda entry: entry.reason,
        },
        empty="There are no entries.",
    )
