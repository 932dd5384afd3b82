"""Runs a suite of scenarios."""

import asyncio
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Unpack

from turnwire import Client
from turnwire_server.evals.preflight import list_tools, prepare
from turnwire_server.evals.report import Report, ScenarioResult, Trial
from turnwire_server.evals.scenarios import Scenario, require_distinct
from turnwire_server.evals.trial import Options, TrialRunner

CONCURRENCY = 4
TIMEOUT_SECONDS = 300.0
Connect = Callable[[], AbstractAsyncContextManager[Client]]
"""Gives a client for the length of one trial."""


async def evaluate(
    client: Client | Connect,
    scenarios: Iterable[Scenario],
    *,
    repeat: int = 1,
    concurrency: int = CONCURRENCY,
    timeout_seconds: float = TIMEOUT_SECONDS,
    on_trial: Callable[[Trial], None] = lambda _: None,
    **options: Unpack[Options],
) -> Report:
    """Runs each scenario `repeat` times. The other keywords, such as `model` and `tools`, are those of `Client.run`.

    In place of a client, give a function that opens one, and each trial gets its own, perhaps of a server of its own.
    A scenario that cannot run is a ConfigError before any does. A refusal by the server stops all of them.
    """
    scenarios = list(scenarios)
    began = time.monotonic()
    if not (scenarios and repeat > 0 and concurrency > 0 and timeout_seconds > 0):
        raise ValueError("give at least one scenario, and a positive repeat, concurrency and timeout_seconds")
    require_distinct(scenarios)
    options["tools"] = list(options.get("tools") or ())  # An iterator would serve only the first scenario.
    connect: Connect = client if callable(client) else lambda: nullcontext(client)
    prepared = []
    async with connect() as checking_client:
        for scenario in scenarios:
            own_options, warnings = await prepare(checking_client, scenario, options)
            prepared.append((scenario, own_options, ScenarioResult(scenario.id, warnings)))
    waiting = (each for _ in range(repeat) for each in prepared)

    async def work() -> None:
        for scenario, own_options, result in waiting:
            async with connect() as trial_client:
                if callable(client):
                    # This starts a new server's MCP servers, which is no part of the trial's time.
                    await list_tools(trial_client, own_options)
                runner = TrialRunner(trial_client, scenario, own_options)
                trial = await runner.run(scenario.timeout_seconds or timeout_seconds)
            result.trials.append(trial)
            on_trial(trial)

    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(min(concurrency, repeat * len(scenarios))):
                workers.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return Report([result for *_, result in prepared], round((time.monotonic() - began) * 1000))
