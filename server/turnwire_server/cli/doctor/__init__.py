"""`turnwire doctor`: checks a set-up, and says what is wrong and what to do."""

import asyncio
from collections import Counter
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from turnwire_server.cli import connecting, logs
from turnwire_server.cli.doctor import model_checks, setup_checks
from turnwire_server.cli.doctor.findings import Finding
from turnwire_server.cli.store_flags import DEFAULT_STORE, McpConfig, StoreFlags
from turnwire_server.cli.terminal import Exit, Style, one_line, show
from turnwire_server.util.errors import ConfigError
from turnwire_server.util.wording import count

_STYLES: dict[str, Style] = {"ok": "green", "warning": "yellow", "problem": "red"}


def doctor(
    *,
    store: StoreFlags = DEFAULT_STORE,
    model: Annotated[list[str] | None, Parameter(metavar="PROVIDER:NAME")] = None,
    mcp_config: McpConfig = None,
) -> Exit:
    """Check the config, the database, MCP servers and models. It changes nothing, and makes small paid requests.

    Parameters
    ----------
    model
        A model to try, in place of those that the config names. Repeat it for more.
    """
    verdicts = asyncio.run(_examine(store, model, mcp_config))
    found = [count(verdicts[verdict], verdict) for verdict in ("problem", "warning") if verdicts[verdict]]
    show(f"\nFound {' and '.join(found) or 'no problems'}.", "bold")
    return Exit.FAILED if verdicts["problem"] else Exit.OK


async def _examine(store: StoreFlags, models: list[str] | None, mcp_config: Path | None) -> Counter[str]:
    """Runs the checks side by side, prints their findings in order, and counts the verdicts."""
    verdicts: Counter[str] = Counter()

    def report(findings: list[Finding]) -> None:
        for finding in findings:
            verdicts[finding.verdict] += 1
            show(f"{finding.verdict:<8}", _STYLES[finding.verdict], end="")
            show(f"{finding.subject}: {one_line(finding.detail, 1000)}")
            if finding.advice:
                show(f"{'':<8}{finding.advice}")

    def warn(text: str) -> None:
        report([Finding("warning", "MCP file", text)])

    try:
        config = connecting.load(store.config, mcp_config, warn=warn)
        address = store.address(config)
    except ConfigError as error:
        report(setup_checks.config_problems(error))
        return verdicts
    logs.for_people(config)
    report(setup_checks.check_config(config))
    async with asyncio.TaskGroup() as group:
        checks = [
            group.create_task(setup_checks.check_services(config, address)),
            group.create_task(model_checks.check_models(config, models)),
        ]
        for check in checks:
            report(await check)
    return verdicts
