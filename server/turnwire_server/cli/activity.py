"""`turnwire activity`: lists or follows what happens across a tenant's runs."""

from turnwire import v1 as pb
from turnwire_server.cli import formatting
from turnwire_server.cli.connecting import EMBEDDED, Target, connect
from turnwire_server.cli.listing import Json
from turnwire_server.cli.terminal import one_line, show, show_json
from turnwire_server.util.wording import word


async def activity(
    *, after: str | None = None, follow: bool = False, json: Json = False, target: Target = EMBEDDED
) -> None:
    """List the runs that ended or were rated, and the approvals and calls that waited or were settled, oldest first.

    Parameters
    ----------
    after
        Only what came after this cursor, which begins each line.
    follow
        Go on with new activity until interrupted.
    """
    async with connect(target) as client, client.activity(after, stop_at_end=not follow) as stream:
        async for item in stream:
            if json:
                show_json(item)
            else:
                columns = (item.cursor, formatting.when(item.event.time), item.run_id, item.type, _subject(item))
                show("  ".join(map(one_line, columns)))


def _subject(item: pb.Activity) -> str:
    event = item.event
    match item.type:
        case "run_ended":
            return word(pb.StopReason, event.run_ended.receipt.stop_reason)
        case "run_rated":
            return formatting.rating(event.run_rated)
        case "approval_requested":
            return f"{event.approval_requested.approval_id} {event.approval_requested.tool_name}"
        case "approval_decided":
            return f"{event.approval_decided.approval_id} {word(pb.Verdict, event.approval_decided.verdict)}"
        case "call_waiting" if (asked := event.call_waiting.question).kind:
            return f"{event.call_waiting.call_id} {word(pb.QuestionKind, asked.kind)} {asked.mcp_server}"
    return event.call_waiting.call_id or event.call_unknown.call_id or event.tool_returned.call_id
