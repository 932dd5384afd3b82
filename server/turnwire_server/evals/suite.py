"""Runs a suite of scenarios."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import Unpack

from turnwire import Client
from turnwire_server.evals.preflight import prepare
from turnwire_server.evals.report import Report, ScenarioResult, Trial
from turnwire_server.evals.scenarios import Scenario, require_distinct
from turnwire_server.evals.trial import Options, TrialRunner

CONCURRENCY = 4
TIMEOUT_SECONDS = 300.0


async def evaluate(
    client: Client,
    scenarios: Iterable[Scenario],
    *,
    repeat: int = 1,
    concurrency: int = CONCURRENCY,
    timeout_seconds: float = TIMEOUT_SECONDS,
    on_trial: Callable[[Trial], None] = lambda _: None,
    **options: Unpack[Options],
) -> Report:
    """Runs each scenario `repeat` times. The other keywords, such as `model` and `tools`, are those of `Client.run`.

    A scenario that cannot run is a ConfigError before any does. A refusal by the server stops all of them.
    """
    scenarios = list(scenarios)
    began = time.monotonic()
    if not (scenarios and repeat > 0 and concurrency > 0 and timeout_seconds > 0):
        raise ValueError("give at least one scenario, and a positive repeat, concurrency and timeout_seconds")
    require_distinct(scenarios)
    options["tools"] = list(options.get("tools") or ())  # An iterator would serve only the first scenario.
    prepared = []
    for scenario in scenarios:
        own_options, warnings = await prepare(client, scenario, options)
        prepared.append((scenario, own_options, ScenarioResult(scenario.id, warnings)))
    waiting = (each for _ in range(repeat) for each in prepared)

    async def work() -> None:
        for scenario, own_options, result in waiting:
            trial = await TrialRunner(client, scenario, own_options).run(scenario.timeout_seconds or timeout_seconds)
            result.trials.append(trial)
            on_trial(trial)

    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(min(concurrency, repeat * len(scenarios))):
                workers.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return Report([result for *_, result in prepared], round((time.monotonic() - began) * 1000))
