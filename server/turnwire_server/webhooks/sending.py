"""Sends each webhook's activity in order and at least once, from whichever server holds its lease."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from turnwire import v1 as pb
from turnwire_server.live.journal import Journals
from turnwire_server.store import webhooks
from turnwire_server.store.reports import activity
from turnwire_server.store.webhooks import Progress
from turnwire_server.util.errors import StoreUnavailable, conflict
from turnwire_server.util.ids import new_id
from turnwire_server.util.tasks import Tasks
from turnwire_server.webhooks.settings import WebhookSettings

RETRY_WAITS = (1, 2, 5, 10, 30, 60, 120, 300)
"""In seconds. The last one repeats for as long as the address fails."""
RELEASE_SECONDS = 2
logger = logging.getLogger(__name__)


class Webhooks:
    """A server's webhooks. Each has its own tasks and its own place in the stream, so none waits for another."""

    def __init__(self, settings: Sequence[WebhookSettings], journals: Journals) -> None:
        self._settings = settings
        self._database = journals.database
        self._feed = journals.activity
        self._clock = journals.clock
        self._lease = journals.log.lease_seconds
        self._server_id = new_id("srv")
        self._tasks = Tasks()

    async def register(self) -> None:
        """A webhook that is new to the database is sent what happens from now on."""
        for webhook in self._settings:
            await webhooks.register(self._database, webhook.id, (await self._feed.span(webhook.tenant)).newest)

    def start(self) -> None:
        for webhook in self._settings:
            self._tasks.spawn(self._send_while_leased(webhook))

    async def close(self) -> None:
        await self._tasks.close()
        if self._settings:
            with suppress(StoreUnavailable, TimeoutError):
                await asyncio.wait_for(webhooks.release(self._database, self._server_id), RELEASE_SECONDS)

    async def describe(self, tenant: str) -> list[pb.Webhook]:
        """How far behind each of a tenant's webhooks is."""
        await activity.number_new(self._database)
        described = []
        for webhook in (each for each in self._settings if each.tenant == tenant):
            progress = await webhooks.progress(self._database, webhook.id)
            backlog, oldest = await activity.backlog(self._database, webhook.selection, progress.position)
            status = pb.Webhook(address=webhook.address, types=webhook.events, backlog=backlog)
            status.failures = progress.failures
            status.last_error = progress.last_error
            status.disabled = await webhooks.is_disabled(self._database, webhook.id)
            if oldest is not None:
                status.oldest_time.FromMicroseconds(int(oldest * 1e6))
            described.append(status)
        return described

    async def resume(self, tenant: str) -> None:
        for webhook in (each for each in self._settings if each.tenant == tenant):
            await webhooks.resume(self._database, webhook.id)

    async def _send_while_leased(self, webhook: WebhookSettings) -> NoReturn:
        sending: asyncio.Task[None] | None = None
        while True:
            now = self._clock.now()
            leased = False
            # Before the renewal, since a task that ends during it may have given the lease up.
            is_idle = sending is None or sending.done()
            with suppress(StoreUnavailable):
                leased = await webhooks.lease(self._database, webhook.id, self._server_id, now, now + self._lease)
            if leased and is_idle:
                sending = self._tasks.spawn(self._send_all(webhook))
            elif not leased and sending is not None:
                sending.cancel()
            await asyncio.sleep(self._lease / 4)

    async def _send_all(self, webhook: WebhookSettings) -> None:
        """Goes on from the stored position, until the lease or the database is lost."""
        progress = await webhooks.progress(self._database, webhook.id)
        while True:
            page = await self._next_page(webhook, progress.position)
            for item in page.items:
                progress = await self._send(webhook, item, progress)
            if progress.position != page.position:
                progress = await self._save(webhook, Progress(page.position))

    async def _next_page(self, webhook: WebhookSettings, after: int) -> activity.Page:
        try:
            return await self._feed.next_page(webhook.selection, after)
        except activity.CursorExpired:
            logger.warning("webhook to %s: some activity expired before it could be delivered", webhook.host)
            return activity.Page([], (await self._feed.span(webhook.tenant)).expired_through)

    async def _send(self, webhook: WebhookSettings, item: pb.Activity, progress: Progress) -> Progress:
        """Tries until the item is accepted, or is no longer stored."""
        from turnwire_server.webhooks.request import post

        position = activity.position_of(webhook.tenant, item.cursor)
        while await activity.is_stored(self._database, webhook.tenant, position):
            if (failure := await post(webhook, item)) is None:
                break
            wait = RETRY_WAITS[min(progress.failures, len(RETRY_WAITS) - 1)]
            failed_at = self._clock.now()
            progress = Progress(progress.position, progress.failures + 1, failure.cause)
            if failure.asked_seconds > wait:
                logger.warning("webhook to %s: %s", webhook.host, failure.cause)
                await webhooks.suspend(
                    self._database, webhook.id, self._server_id, progress, failed_at + failure.asked_seconds
                )
                raise conflict("LEASE_LOST", "no server sends the webhook while it is suspended")
            logger.warning("webhook to %s: %s; trying again in %s s", webhook.host, failure.cause, wait)
            await self._save(webhook, progress)
            await self._clock.wait(asyncio.Event(), failed_at + wait)
        return await self._save(webhook, Progress(position))

    async def _save(self, webhook: WebhookSettings, progress: Progress) -> Progress:
        if not await webhooks.save(self._database, webhook.id, self._server_id, progress):
            raise conflict("LEASE_LOST", "another server sends the webhook now")
        return progress
