"""`turnwire eval`: runs a file of scenarios, prints the report, and compares it with a baseline."""

import os
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, redirect_stdout
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from cyclopts import App, Parameter
from cyclopts.validators import Number
from grpc import StatusCode
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from turnwire import Client, TurnwireError
from turnwire_server import evals
from turnwire_server.cli.connecting import LocalMcpConfig, Target, connect, embedded, load, mcp_server_names, tenant_of
from turnwire_server.cli.importing import import_tools
from turnwire_server.cli.terminal import Exit, note, one_line, show, show_table
from turnwire_server.evals.report import measure
from turnwire_server.evals.suite import CONCURRENCY, TIMEOUT_SECONDS, Connect
from turnwire_server.session.state import agent_name
from turnwire_server.store import stored_agents
from turnwire_server.store.address import DatabaseAddress
from turnwire_server.store.opening import open_store
from turnwire_server.telemetry import from_environment
from turnwire_server.util.errors import ConfigError

app = App(name="eval")
POSITIVE = Parameter(validator=Number(gt=0))


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class EvalTarget(Target):
    """The flags that choose a server. An eval's own server has a temporary database."""

    db: Annotated[str | None, Parameter(metavar="PATH|URL")] = None
    """The database to copy stored agents from. The default is the config's, or a file in your data folder."""


TEMPORARY = EvalTarget()


@app.default
async def run_evals(
    scenarios: Path,
    /,
    *,
    model: Annotated[str | None, Parameter(metavar="PROVIDER:NAME")] = None,
    agent: str | None = None,
    tools: Annotated[tuple[str, ...], Parameter(metavar="MODULE:NAME", show_default=False)] = (),
    mcp_server: Annotated[tuple[str, ...], Parameter(metavar="NAME", show_default=False)] = (),
    baseline: Path | None = None,
    min_success_rate: Annotated[float, Parameter(validator=Number(gte=0, lte=1))] = 0,
    repeat: Annotated[int, POSITIVE] = 1,
    concurrency: Annotated[int, POSITIVE] = CONCURRENCY,
    timeout: Annotated[float, POSITIVE] = TIMEOUT_SECONDS,
    junit: Path | None = None,
    mcp_config: LocalMcpConfig = None,
    target: EvalTarget = TEMPORARY,
) -> Exit:
    """Measure an agent on a file of scenarios.

    The report is JSON on stdout. The exit code is 1 for a regression or a missed threshold, and 2 if the eval
    could not be run.

    Args:
        scenarios: A file with one JSON scenario a line.
        model: The default is the agent's, or else the config's `default_model`.
        agent: An agent in the config, or a stored one such as support@2.
        tools: A tool or a list of tools to host from this process. It can be repeated.
        mcp_server: An MCP server in the config. It can be repeated.
        baseline: An earlier report. Exit with 1 if a scenario passes less often than it did there.
        min_success_rate: Exit with 1 below this rate, from 0 to 1.
        repeat: How many trials each scenario gets.
        concurrency: How many trials run at once.
        timeout: Seconds for one trial, unless its scenario says otherwise.
        junit: Also write JUnit XML to this file.
    """
    suite = evals.load_scenarios(scenarios)
    before = evals.load_baseline(baseline) if baseline else None
    if before is not None and not any(scenario.id in before for scenario in suite):
        raise ConfigError(f"{baseline}: it has none of the ids in {scenarios}, so no regression could show")
    if junit:
        _require_writable(junit)
    # A named agent has been given the file's servers, and naming any would take away its others.
    mcp_servers = [*mcp_server, *(mcp_server_names(mcp_config) if mcp_server or not agent else ())]
    with redirect_stdout(sys.stderr):  # Hosted tools may print.
        hosted = [tool for name in tools for tool in import_tools(name, "--tools")]
        async with _service(target, mcp_config, agent) as client:
            with _progress(len(suite) * repeat) as on_trial:
                report = await evals.evaluate(
                    client,
                    suite,
                    repeat=repeat,
                    concurrency=concurrency,
                    timeout_seconds=timeout,
                    on_trial=on_trial,
                    model=model,
                    agent=agent,
                    tools=hosted,
                    mcp_servers=mcp_servers or None,
                )
        comparison = None if before is None else evals.compare(before, report.pass_rates)
        _summarise(report, comparison)
    show(report.to_json(comparison))
    if junit:
        junit.write_bytes(evals.junit_xml(report, scenarios.stem))
    if too_low := report.metrics.success_rate < min_success_rate:
        note(f"The success rate is below {min_success_rate:g}.", "red")
    return Exit.FAILED if too_low or (comparison and comparison.regressions) else Exit.OK


def _require_writable(path: Path) -> None:
    """Fails now on a path that cannot be written, and not after the eval has been paid for."""
    existed = os.path.lexists(path)
    path.open("ab").close()
    if not existed:
        path.unlink()


@asynccontextmanager
async def _service(target: Target, mcp_config: Path | None, agent: str | None) -> AsyncIterator[Client | Connect]:
    """A client for all trials or, where MCP servers could keep state between them, a new server for each."""
    try:
        if target.server:
            async with connect(target, mcp_config=mcp_config) as client:
                yield client
        else:
            config = load(target.config, mcp_config, agent)
            with TemporaryDirectory(prefix="turnwire-eval-") as folder:
                db = Path(folder, "eval.db")
                stored = agent if agent and agent_name(agent) not in config.agents else None
                tenant = tenant_of(config, target.tenant) if stored or target.tenant else "default"
                if stored:
                    await _copy_agents(target.address(config), db, tenant, stored)
                new_server = partial(embedded, config, db, tenant, telemetry=from_environment())
                if config.mcp_servers:
                    yield new_server
                else:
                    async with new_server() as client:
                        yield client
    except TurnwireError as error:
        if error.code == StatusCode.UNAUTHENTICATED:
            raise
        raise ConfigError(error.message) from None  # Exit code 1 would read as a regression.


async def _copy_agents(address: DatabaseAddress, db: Path, tenant: str, agent: str) -> None:
    if address.file and not address.file.exists():
        note(f"There is no database at {address}, and so no stored agent.", "yellow")
        return
    note(f"Copying stored agents from {address}.")
    async with open_store(address) as source, open_store(DatabaseAddress.from_argument(str(db)), create=True) as own:
        await stored_agents.copy_current(source, own, tenant, agent)


@contextmanager
def _progress(total: int) -> Iterator[Callable[[evals.Trial], None]]:
    """A line for each trial and, on a terminal, a bar below them."""
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("", total=total)

        def on_trial(trial: evals.Trial) -> None:
            bar.advance(task)
            verdict = "pass" if trial.passed else "FAIL"
            note(f"[{bar.tasks[task].completed:.0f}/{total}] {verdict} {one_line(trial.scenario_id)}")

        yield on_trial


def _summarise(report: evals.Report, comparison: evals.Comparison | None) -> None:
    for warning in dict.fromkeys(warning for scenario in report.scenarios for warning in scenario.warnings):
        note(f"warning: {warning}", "yellow")
    note()
    show_table(("SCENARIO", "PASSED", "STEPS", "TOKENS", "TIME", "FAILED CHECK"), map(_row, report.scenarios))
    note()
    metrics = report.metrics
    steps = "none passed" if metrics.avg_steps_on_success is None else f"{metrics.avg_steps_on_success:.1f}"
    rates = f"success {metrics.success_rate:.0%}, needs intervention {metrics.needs_intervention_rate:.0%}"
    note(f"{rates}, steps on success {steps}, invalid calls {metrics.invalid_call_rate:.0%}", "bold")
    cost = "cost unknown" if metrics.cost_usd is None else f"${metrics.cost_usd}"
    unpriced = f" (no price for {', '.join(metrics.unpriced_models)})" if metrics.unpriced_models else ""
    tokens = f"{metrics.input_tokens:,} tokens in, {metrics.output_tokens:,} out"
    note(f"{tokens}, {cost}{unpriced}, {report.duration_ms / 1000:.1f} s", "plain")
    for heading, names in {"flaky": report.flaky, **(asdict(comparison) if comparison else {})}.items():
        if names or heading == "regressions":
            listed = ", ".join(map(one_line, names)) or "none"
            note(f"{heading}: {listed}", "red" if names and heading == "regressions" else "plain")


def _row(scenario: evals.ScenarioResult) -> list[str]:
    """Steps, tokens and time are means over the trials."""
    trials = scenario.trials
    metrics = measure(scenario.trials)
    return [
        scenario.id,
        f"{scenario.passes}/{len(trials)}",
        f"{sum(trial.receipt.steps for trial in trials) / len(trials):.3g}",
        f"{(metrics.input_tokens + metrics.output_tokens) / len(trials):,.0f}",
        f"{sum(trial.latency_ms for trial in trials) / len(trials) / 1000:.1f} s",
        next(iter(scenario.failed_checks), ""),
    ]
