"""`turnwire sessions export`: turns a session into a test with a scripted model, or into eval scenarios."""

import json
import re
import sys
from typing import Annotated, Literal, get_args

from cyclopts import Parameter

from turnwire import v1 as pb
from turnwire_server.cli.connecting import EMBEDDED, Target, connect
from turnwire_server.cli.export.recording import RecordedRun, read_runs
from turnwire_server.cli.terminal import note, show
from turnwire_server.util.errors import ConfigError

_IMPORTABLE = re.compile(r"(?!\d)\w+(\.(?!\d)\w+)*:(?!\d)\w+")


async def export(
    session: str,
    /,
    *,
    format: Literal["script", "eval"] = "script",
    tools: Annotated[str | None, Parameter(metavar="MODULE:NAME")] = None,
    deps: Annotated[str | None, Parameter(metavar="MODULE:NAME")] = None,
    target: Target = EMBEDDED,
) -> None:
    """Print a session as a test that needs no key, or as eval scenarios. It holds what users and tools said.

    Parameters
    ----------
    format
        `script` is a pytest file that replays the model's replies. `eval` is a line for each turn.
    tools
        Tools for the test to import and really run. The others give their recorded results.
    deps
        An object for the test to import, which those tools get as `context.deps`.
    """
    if tools and (format == "eval" or not _IMPORTABLE.fullmatch(tools)):
        raise ConfigError("--tools takes MODULE:NAME, such as shop:TOOLS, and goes only with --format script")
    if deps and not (tools and _IMPORTABLE.fullmatch(deps)):
        raise ConfigError("--deps takes MODULE:NAME, such as fakes:BANK, and goes only with --tools")
    async with connect(target) as client:
        recorded = await read_runs(client, session)
        user_key = (await client.get_session(session)).user_key
        writes = {effect.tool_name async for effect in client.list_effects(session_id=session)}
    for run in recorded:
        if not run.receipt.stop_reason:
            note(f"warning: {run.info.run_id} has not ended, so it is left out", "yellow")
    if not (runs := [run for run in recorded if run.receipt.stop_reason]):
        raise ConfigError(f"session {session} has no run of an agent that has ended, so there is nothing to export")
    if format == "eval":
        _show_scenarios(runs)
        return
    from turnwire_server.cli.export.script import test_file

    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # Python reads its source as UTF-8.
    show(test_file(session, runs, user_key, writes, tools, deps), end="")
    for run in runs:
        for gap in run.gaps:
            note(f"warning: {run.info.run_id}: {gap}", "yellow")


def _show_scenarios(runs: list[RecordedRun]) -> None:
    if not (with_input := [run for run in runs if run.input.strip()]):
        raise ConfigError("no run of this session began with text, and a scenario needs a task")
    for run in with_input:
        show(json.dumps(_scenario(run)))
    note("Each scenario expects the calls that succeeded then. Edit `expect` to say what should happen.")
    note("It approves what was approved then, unless only a person may, and its tools' effects are real.")
    if any(run.has_asked for run in with_input):
        note("warning: an MCP server asked the user something, and an eval declines such questions", "yellow")
    if len(runs) > 1:
        note("warning: each scenario starts a new session, so a later turn lacks the earlier ones", "yellow")


def _scenario(run: RecordedRun) -> dict[str, object]:
    from turnwire_server.policy.settings import BuiltinName

    succeeded = sorted({result.tool_name for result in run.results.values() if result.status == pb.TOOL_STATUS_OK})
    return {
        "id": run.info.run_id,
        "task": run.input,
        "tools": [name for name in run.receipt.coverage.tools_available if name in get_args(BuiltinName)],
        "approve": sorted(run.approved_tools),
        "max_steps": max(10, run.receipt.steps),
        "expect": {"tools_called": succeeded} if succeeded else {"answer_regex": r"\S"},
    }
