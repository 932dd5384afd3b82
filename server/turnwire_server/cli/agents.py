"""`turnwire agents`: lists agents, and stores, shows, publishes and archives a tenant's own."""

import re
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter
from cyclopts.validators import Number

from turnwire import TurnwireError
from turnwire import v1 as pb
from turnwire_server.cli import formatting
from turnwire_server.cli.agent_file import agent_toml, read_agent
from turnwire_server.cli.connecting import EMBEDDED, Target, connect
from turnwire_server.cli.listing import NEWEST, Columns, Json, Listing, show_list
from turnwire_server.cli.terminal import note, one_line, show, show_json
from turnwire_server.util.errors import ConfigError

app = App(name="agents")
_AGENT_COLUMNS: Columns[pb.AgentSummary] = {
    "NAME": lambda each: each.name,
    "VERSION": lambda each: each.version or "only drafts",
    "FROM": lambda each: "store" if each.stored else "config",
    "MODEL": lambda each: each.model,
    "DESCRIPTION": lambda each: each.description,
}


@app.default
@app.command(name="list")
async def list_agents(*, json: Json = False, target: Target = EMBEDDED) -> None:
    """List the config's agents, and then the stored ones. This is the default."""
    async with connect(target) as client:
        agents = await client.list_agents()
    show_list(agents, _AGENT_COLUMNS, json=json, empty="There are no named agents.")


@app.command(name="show")
async def show_agent(name: str, /, *, json: Json = False, target: Target = EMBEDDED) -> None:
    """Print a stored agent as the file that `put` takes.

    Parameters
    ----------
    name
        NAME for the published version, or NAME@VERSION.
    """
    if not (named := re.fullmatch(r"([^@]*)(?:@([1-9][0-9]{0,8}))?", name)):
        raise ConfigError(f"write the agent as NAME or NAME@VERSION, such as support@2, and not {name!r}")
    async with connect(target) as client:
        found = await client.get_agent(named[1], int(named[2] or 0))
    if json:
        show_json(found)
        return
    note(one_line(f"{found.name}@{found.version}, {_state(found)}. The newest version is {found.latest_version}."))
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # TOML is UTF-8.
    show(agent_toml(found), end="")


@app.command
async def versions(name: str, /, *, listing: Listing = NEWEST) -> None:
    """List a stored agent's versions, newest first."""
    columns: Columns[pb.AgentVersion] = {
        "VERSION": lambda each: each.version,
        "STORED": lambda each: formatting.when(each.create_time),
        "BY": lambda each: each.principal,
        "STATE": _state,
    }
    await listing.show(lambda client: client.list_agent_versions(name), columns, empty="It has no versions.")


@app.command
async def put(
    name: str,
    file: Path,
    /,
    *,
    draft: bool = False,
    expected_version: Annotated[int | None, Parameter(metavar="N", validator=Number(gte=0, lt=2**31))] = None,
    json: Json = False,
    target: Target = EMBEDDED,
) -> None:
    """Store a new version of an agent, and publish it.

    Parameters
    ----------
    file
        TOML with the keys of a config's `[agents.NAME]`, and perhaps `extends`.
    draft
        Do not publish it.
    expected_version
        Refuse unless this is the newest version so far. 0 means that there is none.
    """
    given = read_agent(file)
    async with connect(target, create=True) as client:
        try:
            stored = await client.put_agent(
                name,
                agent=given.agent,
                extends=given.extends,
                end_users=given.end_users if given.HasField("end_users") else None,
                expected_version=expected_version,
                publish=not draft,
            )
        except TurnwireError as error:
            if error.message.startswith("agent."):
                error.message = f"{file}: {error.message.removeprefix('agent.')}"
            raise
    if json:
        show_json(stored)
    else:
        show(f"{'stored the draft' if draft else 'published'} {stored.name}@{stored.version}")


@app.command
async def publish(
    name: str, version: Annotated[int, Parameter(validator=Number(gt=0, lt=2**31))], /, *, target: Target = EMBEDDED
) -> None:
    """Make a version the one that runs. An earlier one rolls the agent back."""
    async with connect(target) as client:
        await client.publish_agent(name, version)
    show(f"published {name}@{version}")


@app.command
async def archive(name: str, /, *, target: Target = EMBEDDED) -> None:
    """Stop an agent from being started, until a version is published again."""
    async with connect(target) as client:
        await client.archive_agent(name)
    show(f"archived {name}")


def _state(version: pb.AgentVersion) -> str:
    if version.archived or version.published:
        return "archived" if version.archived else "published"
    return "draft" if version.draft else "published before"
