"""`turnwire webhooks`: lists the config's webhooks, and how far behind each is."""

from typing import Annotated

from cyclopts import Parameter

from turnwire import v1 as pb
from turnwire_server.cli import formatting
from turnwire_server.cli.connecting import EMBEDDED, Target, connect
from turnwire_server.cli.listing import Columns, Json, show_list

Resume = Annotated[bool, Parameter(help="First resume those that answered 410 Gone, or asked for a wait.")]
_COLUMNS: Columns[pb.Webhook] = {
    "ADDRESS": lambda webhook: webhook.address,
    "BACKLOG": lambda webhook: webhook.backlog,
    "SINCE": lambda webhook: formatting.when(webhook.oldest_time) if webhook.backlog else "",
    "LAST ERROR": lambda webhook: webhook.last_error,
}


async def webhooks(*, resume: Resume = False, json: Json = False, target: Target = EMBEDDED) -> None:
    """List the config's webhooks, and how far behind each is."""
    async with connect(target) as client:
        if resume:
            await client.resume_webhooks()
        listed = await client.list_webhooks()
    show_list(listed, _COLUMNS, json=json, empty="The config has no webhooks for this tenant.")
