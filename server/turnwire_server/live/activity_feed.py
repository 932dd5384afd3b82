"""Live activity: one task for each server numbers new items and wakes the readers that wait for them."""

import asyncio
import logging
from contextlib import suppress
from typing import NoReturn

from grpc import StatusCode

from turnwire_server.session.transaction import Transaction
from turnwire_server.store.databases.base import Database
from turnwire_server.store.log import SessionRef
from turnwire_server.store.reports import activity
from turnwire_server.store.reports.activity import Page, Selection, Span
from turnwire_server.util.errors import Refused, StoreUnavailable, shutting_down

POLL_SECONDS = 0.25
"""How soon a reader hears of what another server wrote."""
IDLE_SECONDS = 5
"""With no reader, items are numbered in batches, so that they cost a run no commit of their own."""
logger = logging.getLogger(__name__)


class ActivityFeed:
    """Gives each tenant's activity to its readers, as it comes."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._newest: dict[str, int] = {}
        self._waiting: dict[asyncio.Event, str] = {}
        """The tenant of each reader that waits."""
        self._look = asyncio.Event()
        self._closed = False

    async def span(self, tenant: str) -> Span:
        """The tenant's positions, with all that has been committed so far."""
        await activity.number_new(self._database)
        return await activity.span_of(self._database, tenant)

    async def next_page(self, selection: Selection, after: int) -> Page:
        """Waits until the stream has gone past a position. The page is empty if the selection wants none of it."""
        while (newest := self._newest.get(selection.tenant, 0)) <= after and not self._closed:
            grown = asyncio.Event()
            self._waiting[grown] = selection.tenant
            self._look.set()
            try:
                await grown.wait()
            finally:
                del self._waiting[grown]
        if self._closed:
            raise shutting_down()
        return await activity.read(self._database, selection, after, newest)

    def committed(self, key: SessionRef, tx: Transaction) -> None:
        if self._waiting and activity.events_in(tx):
            self._look.set()

    def close(self) -> None:
        """End every reader, since the server is stopping."""
        self._closed = True
        for grown in self._waiting:
            grown.set()

    async def run(self) -> NoReturn:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS if self._waiting else IDLE_SECONDS):
                    await self._look.wait()
            self._look.clear()
            try:
                await activity.number_new(self._database)
                if self._waiting:
                    self._wake_readers(await activity.newest_positions(self._database))
            except StoreUnavailable as error:
                logger.debug("cannot look for activity: %s", error)

    def _wake_readers(self, newest: dict[str, int]) -> None:
        for grown, tenant in self._waiting.items():
            if newest.get(tenant) != self._newest.get(tenant):
                grown.set()
        self._newest = newest


def starting_position(tenant: str, span: Span, cursor: str) -> int:
    """Where a reader with this cursor goes on. With none, that is before the oldest item that is kept."""
    if not cursor:
        return span.expired_through
    position = activity.position_of(tenant, cursor)
    if position < span.expired_through:
        raise activity.CursorExpired
    if position > span.newest:
        message = "the cursor is ahead of this tenant's activity; it may have come from another database"
        raise Refused(StatusCode.OUT_OF_RANGE, "CURSOR_OUT_OF_RANGE", message, "cursor")
    return position
