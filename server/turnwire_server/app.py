"""The one place where the parts are wired together."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import SecretStr

from turnwire import v1 as pb
from turnwire_server.admission import asides
from turnwire_server.admission.admission import Admission
from turnwire_server.admission.caller import ALL_SCOPES, DEFAULT_TENANT
from turnwire_server.admission.planning import Planner
from turnwire_server.admission.sub_agents import SubAgents
from turnwire_server.admission.tool_resolution import ToolResolver
from turnwire_server.clock import Clock
from turnwire_server.config import Config
from turnwire_server.errors import ConfigError
from turnwire_server.loop.compact import CompactWorker
from turnwire_server.loop.invoke import InvokeWorker
from turnwire_server.loop.memory_review import LiveReviews, MemoryReviewWorker
from turnwire_server.loop.model_turns import DailyQuotas
from turnwire_server.loop.services import Services
from turnwire_server.models.catalog import Models
from turnwire_server.monitoring.observed import Observed
from turnwire_server.monitoring.observers import RenderMetrics, observe, observe_embedded
from turnwire_server.plugins import Plugins
from turnwire_server.reloading import LiveConfig
from turnwire_server.rpc.admin_service import AdminService
from turnwire_server.rpc.agent_service import AgentService
from turnwire_server.rpc.api import Api
from turnwire_server.rpc.auth import LOCAL, Authenticator, PrincipalSettings
from turnwire_server.rpc.certificates import Certificates
from turnwire_server.rpc.health import Health
from turnwire_server.rpc.listener import Listener, is_loopback
from turnwire_server.rpc.session_service import SessionService
from turnwire_server.rpc.tool_service import ToolService
from turnwire_server.rpc.user_service import UserService
from turnwire_server.rpc.workflow_service import WorkflowService
from turnwire_server.scheduling.after_commit import AfterCommit
from turnwire_server.scheduling.attempts import Attempts, Workers
from turnwire_server.scheduling.local import LocalScheduler
from turnwire_server.scheduling.scheduler import Scheduler
from turnwire_server.scheduling.temporal.loading import temporal_scheduler
from turnwire_server.settings import database_address
from turnwire_server.store import search
from turnwire_server.store.erasure import Eraser
from turnwire_server.store.hold import Hold
from turnwire_server.store.journal import Journals
from turnwire_server.store.limits import list_switches
from turnwire_server.store.log import Log
from turnwire_server.store.memories import Memories
from turnwire_server.store.opening import open_database
from turnwire_server.store.retention import Retention
from turnwire_server.tasks import Tasks
from turnwire_server.telemetry import Telemetry
from turnwire_server.tools.builtins import BuiltinSource
from turnwire_server.tools.deferred import DeferredSource
from turnwire_server.tools.hosts import Hosts
from turnwire_server.tools.mcp.source import McpSource
from turnwire_server.tools.source import BUILTIN, DEFERRED, DELEGATE, HOST, MCP, Source
from turnwire_server.webhooks.delivery import Webhooks
from turnwire_server.workflows import plans
from turnwire_server.workflows.triggers import Triggers
from turnwire_server.workflows.worker import WorkflowWorker

if TYPE_CHECKING:
    from turnwire_server.web.listener import HttpListener


class Server:
    """`async with Server(config) as server:` serves at `server.address`, and drains on leaving.

    An `embedded` server is for the process that starts it: it listens on a free loopback port, takes only `token`,
    which is `tenant`'s, executes only the runs that it was asked for, and fires no triggers.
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
        tenant: str = DEFAULT_TENANT,
        insecure: bool = False,
        clock: Clock | None = None,
        telemetry: Telemetry | None = None,
    ) -> None:
        self._workflows = config.load_workflows()
        self.token = secrets.token_urlsafe() if embedded else None
        flags = {"db": db and database_address(str(db)), "listen": listen, "http_listen": http}
        self._overrides: dict[str, object] = {key: value for key, value in flags.items() if value}
        if self.token is not None:
            only = PrincipalSettings(tenant=tenant, scopes=sorted(ALL_SCOPES), token=SecretStr(self.token))
            self._overrides |= {"listen": "127.0.0.1:0", "http_listen": None, "tls": None, "temporal": None}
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
        clock = self._clock
        timeouts = self._config.timeouts
        cleanup.push_async_callback(asyncio.to_thread, self._telemetry.close)
        authenticator = Authenticator(config.credentials())
        certificates = Certificates(config.tls) if config.tls else None
        plugins = Plugins(config.plugins, timeouts.hook, config.folder)
        models = Models(config.providers, config.models, clock)
        cleanup.push_async_callback(models.close)
        database = await open_database(config.db)
        cleanup.push_async_callback(database.close)
        mcp = McpSource(config.mcp_servers)
        cleanup.push_async_callback(mcp.close)
        writes = Tasks()
        chores = Tasks()
        cleanup.push_async_callback(writes.close, timeouts.cancel)
        cleanup.push_async_callback(chores.close)

        metered = config.daily_quotas()
        journals = Journals(Log(database, timeouts.lease, metered), clock, writes)
        hosts = Hosts(journals, timeouts, writes)
        memories = Memories(database)
        sub_agents = SubAgents(journals, lambda delivery: plans.for_child(planner, delivery))
        builtins = BuiltinSource(memories, partial(search.search, database))
        sources: dict[str, Source] = {
            HOST: hosts,
            MCP: mcp,
            BUILTIN: builtins,
            DELEGATE: sub_agents,
            DEFERRED: DeferredSource(),
        }
        services = Services(
            models=models,
            sources=sources,
            hosts=hosts,
            plugins=plugins,
            feeds=journals.feeds,
            memories=memories,
            telemetry=self._telemetry,
            clock=clock,
            timeouts=timeouts,
            compaction=config.compaction,
            tool_rules=lambda tenant: planner.policies.rules_for(tenant),
            kill_switches=partial(list_switches, database),
            daily_quotas=DailyQuotas(database, clock, metered),
        )
        eraser = Eraser(journals, plugins)
        hold = Hold(database)
        await hold.refresh()
        attempts = Attempts(
            journals, services, _workers(journals), config.retries, config.limits.max_running_runs, hold
        )
        planner: Planner = Planner(config, ToolResolver(hosts, mcp, config.mcp_servers), database, services)
        self._live_config = live = LiveConfig(config, authenticator, certificates, models, planner, metered)
        admission = Admission(journals, planner, services)
        triggers = Triggers(admission, self._workflows)
        scheduler = (
            temporal_scheduler(config.temporal, journals, attempts, triggers)
            if config.temporal
            else LocalScheduler(journals, attempts, own_runs_only=self._embedded)
        )
        journals.observers.append(AfterCommit(scheduler, sub_agents, journals.log, services, writes))
        webhooks = Webhooks(config.webhooks, journals)
        cleanup.push_async_callback(webhooks.close)
        await webhooks.register()
        servicers = [
            AgentService(admission, models, chores, timeouts.disconnect),
            ToolService(admission, hosts),
            SessionService(admission, eraser),
            UserService(journals.log, eraser),
            WorkflowService(triggers),
            AdminService(admission, models, webhooks, hosts, mcp),
        ]
        api = Api(servicers, admission, authenticator, timeouts.heartbeat)

        await models.warm()
        health = Health(database, scheduler.check)
        observed = Observed(
            journals,
            hosts.directory,
            health,
            hold,
            authenticator,
            tenants=lambda: live.config.known_tenants(),
            last_reload_failed=lambda: live.last_reload_failed,
        )
        metrics = self._monitor(observed, chores)
        listener = Listener(config.listen, certificates, self._telemetry.interceptors(), health)
        self.address = listener.address
        await listener.start(api, authenticator)
        http = await cleanup.enter_async_context(AsyncExitStack())
        cleanup.push_async_callback(self._drain, listener, attempts, scheduler, journals, hosts)
        if config.http_listen:
            web = await self._start_http(api, authenticator, metrics, health)
            http.push_async_callback(web.stop)  # After the drain, which ends its streams.
            cleanup.callback(web.drain)
        if self._embedded:
            journals.observers.append(reviews := LiveReviews())
            cleanup.push_async_callback(reviews.wait, timeouts.drain)
        await scheduler.start()
        chores.spawn(journals.follow_other_servers())
        chores.spawn(journals.activity.run())
        chores.spawn(hold.watch())
        if not self._embedded:
            webhooks.start()
            chores.spawn(health.watch())
            chores.spawn(Retention(journals, eraser, hold, lambda tenant: live.config.retention_for(tenant)).run())
            if not config.temporal:
                cleanup.callback(chores.spawn(triggers.run_locally()).cancel)  # No tick fires during the drain.

    def _monitor(self, observed: Observed, chores: Tasks) -> RenderMetrics | None:
        if self._embedded:
            observe_embedded(observed, self._telemetry)
            return None
        return observe(observed, self._telemetry, chores, scraped=bool(self._config.http_listen))

    async def _start_http(
        self, api: Api, authenticator: Authenticator, metrics: RenderMetrics | None, health: Health
    ) -> "HttpListener":
        from turnwire_server.web.listener import HttpListener
        from turnwire_server.web.metrics import metrics_route
        from turnwire_server.web.routes import routes

        config = self._config
        paths = routes(api, authenticator)
        paths += [metrics_route(metrics, authenticator)] if metrics else []
        web = HttpListener(
            config,
            self._live_config.certificates,
            paths,
            health.is_ready,
            config.limits.max_http_requests,
            self._telemetry,
        )
        await web.start()
        self.http_address = web.address
        return web

    async def _drain(
        self, listener: Listener, attempts: Attempts, scheduler: Scheduler, journals: Journals, hosts: Hosts
    ) -> None:
        """Streams stay open while steps finish, and the hosts' go last, since those steps need them."""
        grace = 0 if self._embedded else self._config.timeouts.drain
        stopping = asyncio.create_task(listener.stop(grace + 60))
        await attempts.drain(grace)
        await scheduler.stop()
        journals.feeds.close()
        journals.activity.close()
        await hosts.close(grace)
        await asyncio.wait([stopping], timeout=1)
        await listener.stop(None)
        await stopping


def _workers(journals: Journals) -> Workers:
    """What carries each kind of run forward."""
    return {
        pb.RUN_KIND_AGENT: partial(asides.agent_worker, journals),
        pb.RUN_KIND_INVOKE: InvokeWorker,
        pb.RUN_KIND_COMPACT: CompactWorker,
        pb.RUN_KIND_MEMORY_REVIEW: MemoryReviewWorker,
        pb.RUN_KIND_WORKFLOW: WorkflowWorker,
    }
