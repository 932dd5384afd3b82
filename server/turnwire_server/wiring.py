"""The one place where the parts that admit and execute runs are wired together."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial

from turnwire import v1 as pb
from turnwire_server.admin.erasure import Eraser
from turnwire_server.admin.retention import Retention
from turnwire_server.api.api import Api
from turnwire_server.api.auth.authenticator import Authenticator
from turnwire_server.api.auth.certificates import Certificates
from turnwire_server.api.health import Health
from turnwire_server.api.intake import Intake
from turnwire_server.api.links import address_questions
from turnwire_server.api.services.admin import AdminService
from turnwire_server.api.services.agent import AgentService
from turnwire_server.api.services.session import SessionService
from turnwire_server.api.services.stored_agent import StoredAgentService
from turnwire_server.api.services.tool import ToolService
from turnwire_server.api.services.user import UserService
from turnwire_server.api.services.workflow import WorkflowService
from turnwire_server.backtest.running import Backtests
from turnwire_server.calls.evidence_cache import EvidenceCache
from turnwire_server.calls.services import Services
from turnwire_server.commands.admission import Admission
from turnwire_server.commands.dead_letters import DeadLetters
from turnwire_server.commands.embedded import EmbeddedJournals, may_work_on
from turnwire_server.commands.restores import Restores
from turnwire_server.config import Config
from turnwire_server.live.journal import Journals
from turnwire_server.models.routing.catalog import Models
from turnwire_server.planning.known_tools import KnownTools
from turnwire_server.planning.planner import Planner
from turnwire_server.planning.replanning import for_hand_off
from turnwire_server.planning.tools import ToolBinder
from turnwire_server.planning.workflows import for_child
from turnwire_server.plugins import Plugins
from turnwire_server.policy.daily_quotas import DailyQuotas
from turnwire_server.rehearsal.running import Rehearsals
from turnwire_server.rehearsal.scratch_server import RealServer
from turnwire_server.reloading import LiveConfig
from turnwire_server.runs.aside import agent_worker
from turnwire_server.runs.compact import CompactWorker
from turnwire_server.runs.hand_offs import HandOffs
from turnwire_server.runs.invoke import InvokeWorker
from turnwire_server.runs.memory_review import MemoryReviewWorker
from turnwire_server.runs.sub_agents import SubAgents
from turnwire_server.runs.workflow import WorkflowWorker
from turnwire_server.scheduling.after_commit import AfterCommit
from turnwire_server.scheduling.attempts import Attempts, Workers
from turnwire_server.scheduling.embedded_hosts import EmbeddedHosts
from turnwire_server.scheduling.later_starts import LaterStarts
from turnwire_server.scheduling.local import LocalScheduler
from turnwire_server.scheduling.scheduler import Scheduler
from turnwire_server.scheduling.triggers import Triggers
from turnwire_server.session.bound_tools import BUILTIN, DEFERRED, DELEGATE, HAND_OFF, HOST, MCP
from turnwire_server.store.credentials import Credentials
from turnwire_server.store.databases.base import Database
from turnwire_server.store.hold import Hold
from turnwire_server.store.kill_switches import list_switches
from turnwire_server.store.log import Log
from turnwire_server.store.memories import Memories
from turnwire_server.store.opening import open_store
from turnwire_server.telemetry import Telemetry
from turnwire_server.tools.builtins import BuiltinSource
from turnwire_server.tools.deferred import DeferredSource
from turnwire_server.tools.hosts import Hosts
from turnwire_server.tools.mcp.accounts import Accounts
from turnwire_server.tools.mcp.source import McpSource
from turnwire_server.tools.source import Source
from turnwire_server.util.clock import Clock
from turnwire_server.util.errors import ConfigError
from turnwire_server.util.fairness import Pool
from turnwire_server.util.tasks import Tasks
from turnwire_server.webhooks.sending import Webhooks
from turnwire_server.workflows.files import Workflow


@dataclass(frozen=True)
class Parts:
    """What a server puts behind its ports, starts and drains."""

    api: Api
    accounts: Accounts | None
    live_config: LiveConfig
    journals: Journals
    hosts: Hosts
    attempts: Attempts
    scheduler: Scheduler
    triggers: Triggers
    later_starts: LaterStarts
    webhooks: Webhooks
    retention: Retention
    hold: Hold
    restores: Restores
    health: Health
    background: Tasks
    """The owner of background work, which is cancelled after the drain."""


async def wire(
    config: Config,
    workflows: Mapping[str, Workflow],
    clock: Clock,
    telemetry: Telemetry,
    cleanup: AsyncExitStack,
    *,
    embedded: bool,
    read_only: bool,
) -> Parts:
    """Opens the database and builds the parts, which `cleanup` will close. Nothing listens or runs yet."""
    timeouts = config.timeouts
    authenticator = Authenticator(config.credentials())
    certificates = Certificates(config.tls) if config.tls else None
    plugins = Plugins(config.plugins, timeouts.hook, config.folder)
    models = Models(config.providers, config.models, clock)
    cleanup.push_async_callback(models.close)
    database = await cleanup.enter_async_context(open_store(config.db, create=True, upgrade=not embedded))
    accounts = await _accounts(config, database, clock, embedded)
    mcp = McpSource(config.mcp_servers, accounts, lambda tenant, server: planner.policies.shares_login(tenant, server))
    cleanup.push_async_callback(mcp.close)
    writes = Tasks()
    background = Tasks()
    cleanup.push_async_callback(writes.close, timeouts.cancel)
    cleanup.push_async_callback(background.close)

    journals = (EmbeddedJournals if embedded else Journals)(Log(database, timeouts.lease), clock, writes)
    hosts = (EmbeddedHosts if embedded else Hosts)(journals, config.sharing(), timeouts, writes)
    memories = Memories(database)
    sub_agents = SubAgents(journals, lambda delivery: for_child(planner, delivery))
    sandboxes = Pool(config.limits.max_running_code)
    builtins = BuiltinSource(memories, journals, plugins, sandboxes)
    sources: dict[str, Source] = {
        HOST: hosts,
        MCP: mcp,
        BUILTIN: builtins,
        DELEGATE: sub_agents,
        HAND_OFF: HandOffs(lambda *arguments: for_hand_off(planner, *arguments)),
        DEFERRED: DeferredSource(),
    }
    hold = Hold(database)
    evidence = EvidenceCache(journals, lambda tenant: planner.policies.rules_for(tenant))
    journals.observers.append(evidence)
    services = Services(
        models=models,
        sources=sources,
        hosts=hosts,
        plugins=plugins,
        feeds=journals.feeds,
        memories=memories,
        telemetry=telemetry,
        clock=clock,
        timeouts=timeouts,
        compaction=config.compaction,
        policies=lambda: planner.policies,
        kill_switches=partial(list_switches, database),
        daily_quotas=DailyQuotas(database, clock, lambda: planner.policies),
        evidence=evidence,
        log=journals.log,
        database=database,
        hold=hold,
        file_readers=Pool(config.limits.file_readers),
        sandboxes=sandboxes,
        plan_with_tools=lambda *arguments: planner.with_tools_of(*arguments),
    )
    eraser = Eraser(journals, plugins)
    restores = Restores(journals, hold)
    if not read_only:
        await restores.refresh()
    planner: Planner = Planner(config, ToolBinder(hosts, mcp), services)
    live = LiveConfig(config, authenticator, certificates, models, planner, hosts.directory)
    admission = Admission(journals, planner, services)
    later_starts = LaterStarts(admission, background)
    journals.observers.append(later_starts.committed)
    most_runs = config.limits.max_running_runs
    attempts = Attempts(
        journals, services, _workers(journals), config.retries, most_runs, hold, partial(may_work_on, journals)
    )
    triggers = Triggers(admission, journals, planner, workflows)
    scheduler = _scheduler(config, journals, attempts, triggers, hosts)
    journals.observers.append(AfterCommit(scheduler, sub_agents, journals.log, services, writes))
    webhooks = Webhooks(config.webhooks, journals)
    cleanup.push_async_callback(webhooks.close)
    await webhooks.register()
    dead_letters = DeadLetters(admission, journals, planner, models)
    known_tools = KnownTools(database, hosts.directory, mcp, workflows.values())
    health = Health(database, scheduler.check)
    intake = Intake(config.limits.upload_bytes)
    servicers = [
        AgentService(admission, intake, journals, models, background, timeouts.disconnect),
        ToolService(admission, journals, planner, hosts),
        SessionService(admission, journals, planner, eraser),
        StoredAgentService(admission),
        UserService(journals, eraser, accounts, services.policies),
        WorkflowService(triggers),
        AdminService(
            dead_letters,
            journals,
            planner,
            models,
            webhooks,
            hosts,
            mcp,
            known_tools,
            health,
            Backtests(journals.log, Config.model_fields),
            Rehearsals(RealServer(services, mcp, config.retries, writes), planner),
            lambda: live.last_reload_failed,
        ),
    ]
    gives_addresses = any(each.knows_user for each in config.mcp_servers.values())
    addressing = partial(address_questions, accounts=accounts) if gives_addresses else None
    api = Api(
        servicers, journals, admission, intake, services.file_readers, authenticator, timeouts.heartbeat, addressing
    )

    await models.warm()
    return Parts(
        api=api,
        accounts=accounts,
        live_config=live,
        journals=journals,
        hosts=hosts,
        attempts=attempts,
        scheduler=scheduler,
        triggers=triggers,
        later_starts=later_starts,
        webhooks=webhooks,
        retention=Retention(journals, eraser, hold, lambda tenant: live.config.retention_for(tenant)),
        hold=hold,
        restores=restores,
        health=health,
        background=background,
    )


async def _accounts(config: Config, database: Database, clock: Clock, embedded: bool) -> Accounts | None:
    if not (servers := config.per_user_servers()):
        return None
    credentials = Credentials(database, config.keyring(), clock)
    problem = await credentials.check_keys()
    if not embedded:  # A command may have nothing to do with credentials.
        if problem:
            raise ConfigError(problem)
        await credentials.reseal()
    return Accounts(servers, credentials, clock)


def _scheduler(config: Config, journals: Journals, attempts: Attempts, triggers: Triggers, hosts: Hosts) -> Scheduler:
    """Temporal's is imported only when the config asks for it, since its library is an optional extra."""
    if isinstance(journals, EmbeddedJournals):
        scheduler = LocalScheduler(journals, attempts, own_runs_only=True)
        journals.directory = hosts.directory
        journals.own_runs = scheduler
        return scheduler
    if not config.temporal:
        return LocalScheduler(journals, attempts)
    if journals.database.dialect != "postgresql":
        raise ConfigError("[temporal] is for replicas, which share PostgreSQL; set db to a postgresql:// URL")
    try:
        from turnwire_server.scheduling.temporal.scheduler import TemporalScheduler
    except ModuleNotFoundError as error:
        raise ConfigError(f"[temporal] needs {error.name}; install Turnwire with its extra, `fleet`") from None
    return TemporalScheduler(config.temporal, journals, attempts, triggers)


def _workers(journals: Journals) -> Workers:
    """What carries each kind of run forward."""
    return {
        pb.RUN_KIND_AGENT: partial(agent_worker, journals),
        pb.RUN_KIND_INVOKE: InvokeWorker,
        pb.RUN_KIND_COMPACT: CompactWorker,
        pb.RUN_KIND_MEMORY_REVIEW: MemoryReviewWorker,
        pb.RUN_KIND_WORKFLOW: WorkflowWorker,
    }
