"""`turnwire webhooks`: lists the config's webhooks, and how far behind each is."""

from turnwire import v1 as pb
from turnwire_server.cli import formatting
from turnwire_server.cli.connecting import EMBEDDED, Target, connect
from turnwire_server.cli.listing import Json
from turnwire_server.cli.terminal import note, show_json, show_table


async def webhooks(*, json: Json = False, target: Target = EMBEDDED) -> None:
    """List the config's webhooks, and how far behind each is."""
    async with connect(target) as client:
        listed = await client.list_webhooks()
    if json:
        for webhook in listed:
            show_json(webhook)
    elif listed:
        show_table(["ADDRESS", "BACKLOG", "SINCE", "LAST ERROR"], [_row(webhook) for webhook in listed])
    else:
        note("The config has no webhooks for this tenant.")


def _row(webhook: pb.Webhook) -> list[object]:
    since = formatting.when(webhook.oldest_time) if webhook.backlog else ""
    return [webhook.address, webhook.backlog, since, webhook.last_error]
