"""`turnwire audit`: lists the decisions of gates, approvers and operators."""

from typing import Annotated

from cyclopts import Parameter

from turnwire_server.cli import formatting
from turnwire_server.cli.connecting import EMBEDDED, Target, connect
from turnwire_server.cli.listing import LIMIT, Json, Limit, show_list


async def audit(
    *,
    run: Annotated[str | None, Parameter(metavar="ID", help="Only this run's.")] = None,
    limit: Limit = LIMIT,
    json: Json = False,
    target: Target = EMBEDDED,
) -> None:
    """List the decisions of gates, approvers and operators, newest first."""
    async with connect(target) as client:
        await show_list(
            client.list_audit(run or ""),
            {
                "TIME": lambda entry: formatting.when(entry.time),
                "DECISION": lambda entry: entry.decision,
                "BY": lambda entry: entry.decided_by,
                "TOOL": lambda entry: entry.tool_name,
                "RUN": lambda entry: entry.run_id,
                "REASON": lambda entry: entry.reason,
            },
            json=json,
            limit=limit,
            empty="There are no entries.",
        )
