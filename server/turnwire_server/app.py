"""A server from start to drain: its ports, its background work and its reload."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import SecretStr

from turnwire_server.api.auth.authenticator import LOCAL, PrincipalSettings
from turnwire_server.api.grpc.listener import Listener, is_loopback
from turnwire_server.config import Config, load_config
from turnwire_server.monitoring.observed import Observed
from turnwire_server.monitoring.observers import RenderMetrics, observe
from turnwire_server.policy.caller import ALL_SCOPES, DEFAULT_TENANT
from turnwire_server.runs.memory_review import LiveReviews
from turnwire_server.store.address import DatabaseAddress
from turnwire_server.telemetry import Telemetry
from turnwire_server.util.clock import Clock
from turnwire_server.util.errors import ConfigError, StoreUnavailable
from turnwire_server.util.tasks import every
from turnwire_server.wiring import Parts, wire

if TYPE_CHECKING:
    from turnwire_server.api.http.listener import HttpListener

HOLD_POLL_SECONDS = 1


class Server:
    """`async with Server(config) as server:` serves at `server.address`, and drains on leaving.

    An `embedded` server is for the process that starts it: it listens on a free loopback port, takes only `token`,
    which is `tenant`'s, executes only the runs that it is asked for (see `commands/embedded.py`), fires no triggers or
    later starts, and migrates no store. If it is also `read_only`, it does none of a store's upkeep either.
    """

    address: str
    http_address: str | None = None

    def __init__(
        self,
        config: Config,
        *,
        db: str | Path | None = None,
        listen: str | None = None,
        http: str | None = None,
        embedded: bool = False,
        read_only: bool = False,
        tenant: str = DEFAULT_TENANT,
        insecure: bool = False,
        clock: Clock | None = None,
        telemetry: Telemetry | None = None,
    ) -> None:
        self._workflows = config.load_workflows()
        self.token = secrets.token_urlsafe() if embedded else None
        flags = {"db": db and DatabaseAddress.from_argument(db), "listen": listen, "http_listen": http}
        self._overrides: dict[str, object] = {key: value for key, value in flags.items() if value}
        if self.token is not None:
            only = PrincipalSettings(tenant=tenant, scopes=sorted(ALL_SCOPES), token=SecretStr(self.token))
            self._overrides |= {"listen": "127.0.0.1:0", "http_listen": None, "tls": None, "temporal": None}
            if config.per_user_servers() and not read_only:  # A browser comes back there from a sign-in.
                self._overrides |= {"http_listen": "127.0.0.1:0", "public_url": None}
            self._overrides |= {"principals": {LOCAL.principal: only}, "jwt": None}
        self._config = config = config.model_copy(update=self._overrides)
        if not (config.asks_for_credentials or insecure):
            for address in filter(None, (config.listen, config.http_listen)):
                if not is_loopback(address):
                    raise ConfigError(
                        f"listening on {address} would let anyone who can reach it run agents; "
                        "add [principals] or [jwt] to the config, or pass --insecure"
                    )
        self._embedded = embedded
        self._read_only = read_only
        self._clock = clock or Clock()
        self._telemetry = telemetry or Telemetry()
        self._cleanup = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as cleanup:
            await self._start(cleanup)
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanup.aclose()

    def reload(self, read_config: Callable[[], Config]) -> None:
        """Takes up the config as it is now, and logs what came of that. A bad one changes nothing."""
        self._live_config.reload(lambda: read_config().model_copy(update=self._overrides))

    async def _start(self, cleanup: AsyncExitStack) -> None:
        config = self._config
        cleanup.push_async_callback(asyncio.to_thread, self._telemetry.close)
        parts = await wire(
            config,
            self._workflows,
            self._clock,
            self._telemetry,
            cleanup,
            embedded=self._embedded,
            read_only=self._read_only,
        )
        self._live_config = live = parts.live_config
        metrics = self._monitor(parts)
        listener = Listener(config.listen, live.certificates, self._telemetry, parts.health)
        self.address = listener.address
        await listener.start(parts.api, live.authenticator)
        http = await cleanup.enter_async_context(AsyncExitStack())
        cleanup.push_async_callback(self._drain, listener, parts)
        if config.http_listen:
            web = await self._start_http(parts, metrics)
            http.push_async_callback(web.stop)  # After the drain, which ends its streams.
            cleanup.callback(web.drain)
        if not self._read_only:
            await self._start_work(parts, cleanup)

    async def _start_work(self, parts: Parts, cleanup: AsyncExitStack) -> None:
        """Starts the scheduler and the background tasks."""
        journals = parts.journals
        background = parts.background
        if self._embedded:
            journals.observers.append(reviews := LiveReviews())
            cleanup.push_async_callback(reviews.wait, self._config.timeouts.drain)
        await parts.scheduler.start()
        background.spawn(journals.follow_other_servers())
        background.spawn(journals.activity.run())
        background.spawn(every(HOLD_POLL_SECONDS, parts.restores.refresh, StoreUnavailable))
        if not self._embedded:
            parts.webhooks.start()
            background.spawn(parts.health.watch())
            background.spawn(parts.retention.run())
            cleanup.callback(background.spawn(parts.later_starts.run()).cancel)
            if not self._config.temporal:
                ticking = background.spawn(parts.triggers.run_locally())
                cleanup.callback(ticking.cancel)  # No tick fires during the drain.

    def _monitor(self, parts: Parts) -> RenderMetrics | None:
        live = parts.live_config
        observed = Observed(
            parts.journals,
            parts.hosts.directory,
            parts.health,
            parts.hold,
            live.authenticator,
            tenants=lambda: live.config.known_tenants(),
            last_reload_failed=lambda: live.last_reload_failed,
        )
        scraped = bool(self._config.http_listen) and not self._embedded
        return observe(observed, self._telemetry, parts.background, embedded=self._embedded, scraped=scraped)

    async def _start_http(self, parts: Parts, metrics: RenderMetrics | None) -> "HttpListener":
        from turnwire_server.api.http.listener import HttpListener
        from turnwire_server.api.http.routes import routes
        from turnwire_server.api.http.sign_in import SignInPages
        from turnwire_server.monitoring.route import metrics_route

        config = self._config
        authenticator = parts.live_config.authenticator
        paths = routes(parts.api, authenticator)
        paths += [metrics_route(metrics, authenticator)] if metrics else []
        paths += SignInPages(parts.accounts, parts.journals).routes() if parts.accounts else []
        web = HttpListener(
            config,
            parts.live_config.certificates,
            paths,
            parts.health.is_ready,
            config.limits.max_http_requests,
            self._telemetry,
        )
        await web.start()
        self.http_address = web.address
        if parts.accounts:
            on_loopback = f"{'https' if config.tls else 'http'}://{web.address}" if is_loopback(web.address) else ""
            parts.accounts.public_url = config.public_url or on_loopback
        return web

    async def _drain(self, listener: Listener, parts: Parts) -> None:
        """Streams stay open while steps finish, and the hosts' go last, since those steps need them."""
        grace = 0 if self._embedded else self._config.timeouts.drain
        stopping = asyncio.create_task(listener.stop(grace + 60))
        await parts.attempts.drain(grace)
        await parts.scheduler.stop()
        parts.journals.feeds.close()
        parts.journals.activity.close()
        await parts.hosts.close(grace)
        await asyncio.wait([stopping], timeout=1)
        await listener.stop(None)
        await stopping


def local_server(config_file: str | Path | None, db: str | Path | None, tenant: str | None) -> Server:
    """The server of the SDK's `Client.local`, which finds this function by its name."""
    config = load_config(config_file)
    return Server(config, db=db, embedded=True, tenant=choose_tenant(config, tenant, "tenant"))


def choose_tenant(config: Config, asked: str | None, argument: str) -> str:
    """For an embedded server. Never a guess: a kill switch on the wrong tenant would stop nothing."""
    with_workflows = {workflow.tenant for workflow in config.load_workflows().values()}
    tenants = sorted({each.tenant for each in config.principals.values()} | with_workflows) or [DEFAULT_TENANT]
    if asked in (*tenants, DEFAULT_TENANT):
        return asked
    if asked or len(tenants) > 1:
        raise ConfigError(f"{argument}: name one of the config's tenants: {', '.join(tenants)}")
    return tenants[0]
