"""`turnwire workflows`: lists, checks and starts workflows, and emits their events."""

import time
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter

from turnwire import v1 as pb
from turnwire_server import schemas
from turnwire_server.cli.connecting import EMBEDDED, LocalMcpConfig, Target, connect, load
from turnwire_server.cli.following import follow
from turnwire_server.cli.listing import Columns, Json, show_list
from turnwire_server.cli.store_flags import ConfigFile, McpConfig
from turnwire_server.cli.terminal import Exit, note, show
from turnwire_server.util.errors import ConfigError

app = App(name="workflows")
Input = Annotated[str, Parameter(name="--input", metavar="JSON", help="An object, which expressions see as `input`.")]
RequestId = Annotated[str, Parameter(show_default=False, help="A repeat with the same id starts nothing new.")]
_COLUMNS: Columns[pb.Workflow] = {
    "NAME": lambda each: each.name,
    "STEPS": lambda each: len(each.steps),
    "SCHEDULE": lambda each: f"{each.cron} {each.time_zone}" if each.cron else "-",
    "NEXT": lambda each: each.next_time.ToJsonString() if each.cron else "-",
    "EVENTS": lambda each: ",".join(each.events) or "-",
    "DESCRIPTION": lambda each: each.description,
}


@app.command(name="list")
async def list_workflows(*, json: Json = False, target: Target = EMBEDDED) -> None:
    """List the workflows, with their triggers."""
    async with connect(target) as client:
        show_list(await client.list_workflows(), _COLUMNS, json=json)


@app.command
def check(*paths: Path, config: ConfigFile = None, mcp_config: McpConfig = None) -> None:
    """Report the mistakes in workflow files, and run nothing.

    Args:
        paths: Files or folders. The default is those that the config names.
    """
    from turnwire_server.scheduling.triggers import describe

    loaded = load(config, mcp_config)
    workflows = loaded.model_copy(update={"workflows": paths or loaded.workflows}).load_workflows()
    if not workflows:
        raise ConfigError("there is no workflow to check; name a .toml file, or set `workflows` in the config")
    show_list([describe(workflow, time.time()) for workflow in workflows.values()], _COLUMNS)


@app.command
async def run(
    name: str,
    /,
    *,
    input_json: Input = "{}",
    request_id: RequestId = "",
    json: bool = False,
    mcp_config: LocalMcpConfig = None,
    target: Target = EMBEDDED,
) -> Exit:
    """Start a workflow by hand, follow it, and print its output.

    Args:
        name: The workflow.
        json: Print each event as a line of JSON.
    """
    given = _parsed(input_json)
    async with connect(target, mcp_config=mcp_config, create=True) as client:
        return await follow(client, await client.start_workflow(name, given, request_id=request_id), target, json=json)


@app.command
async def emit(
    event: str,
    /,
    *,
    input_json: Input = "{}",
    request_id: RequestId = "",
    mcp_config: LocalMcpConfig = None,
    target: Target = EMBEDDED,
) -> Exit:
    """Start every workflow that listens for an event, unattended, and print the ids of their runs.

    Without --server it also follows them, since they run in this process.

    Args:
        event: The event's name.
    """
    given = _parsed(input_json)
    async with connect(target, mcp_config=mcp_config, create=True) as client:
        acks = await client.emit(event, given, request_id=request_id)
        if not acks:
            note(f"No workflow listens for {event!r}.")
        for ack in acks:
            show(ack.run_id)
        exits = [await follow(client, await client.attach(ack.run_id), target) for ack in acks if not target.server]
    return max(exits, default=Exit.OK)


def _parsed(input_json: str) -> Any:
    try:
        schemas.parse(input_json)
        return schemas.decoder(parse_float=_unrounded).decode(input_json)
    except ValueError as error:
        raise ConfigError(f"--input is not valid JSON: {error}") from None


def _unrounded(text: str) -> float:
    """The SDK sends a fraction as a float."""
    from turnwire_server.workflows import templates

    if isinstance(number := templates.fraction(text), float):
        return number
    raise ConfigError(f"--input: {text[:60]} has more digits than a double holds; put it in quotes")
