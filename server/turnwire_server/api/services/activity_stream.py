"""Serves the WatchActivity RPC: a tenant's activity from a cursor on, page by page."""

from turnwire import v1 as pb
from turnwire_server.api.stream import Stream
from turnwire_server.live.activity_feed import ActivityFeed, starting_position
from turnwire_server.store.reports import activity
from turnwire_server.util.errors import invalid


async def stream_activity(feed: ActivityFeed, tenant: str, request: pb.WatchActivityRequest, stream: Stream) -> None:
    if not set(request.types).issubset(activity.TYPES):
        raise invalid("types", f"the types are {', '.join(activity.TYPES)}")
    if request.from_now and request.cursor:
        raise invalid("from_now", "give it or a cursor, not both")
    user_key = request.user_key if request.HasField("user_key") else None
    selection = activity.Selection(tenant, set(request.types), user_key)
    span = await feed.span(tenant)
    page = activity.Page([], span.newest if request.from_now else starting_position(tenant, span, request.cursor))
    while True:
        await stream.write(pb.WatchActivityResponse(items=page.items, cursor=activity.cursor_at(tenant, page.position)))
        if request.stop_at_end and page.position >= span.newest:
            return
        page = await feed.next_page(selection, page.position)
