"""`turnwire effects`: lists the calls that changed something, or may have."""

from typing import Annotated

from cyclopts import Parameter

from turnwire_server.cli import formatting
from turnwire_server.cli.listing import NEWEST, Listing
from turnwire_server.cli.terminal import one_line
from turnwire_server.util.errors import ConfigError

ARGUMENTS_WIDTH = 60


async def effects(
    *,
    tool: Annotated[str | None, Parameter(metavar="NAME")] = None,
    key: Annotated[tuple[str, ...], Parameter(metavar="VALUE", consume_multiple=1, json_list=False)] = (),
    session: Annotated[str | None, Parameter(metavar="ID")] = None,
    listing: Listing = NEWEST,
) -> None:
    """List the calls that changed something, or may have, newest first.

    Parameters
    ----------
    tool
        Only this tool's.
    key
        Only those with this `once_per` key, such as an order's id. Give a value for each of its paths.
    session
        Only those of this session's conversation, with its forks and sub-agents.
    """
    # An unset shell variable must not make every other order's effects pass for this one's.
    for flag, values in {"--tool": [tool], "--key": key, "--session": [session]}.items():
        if "" in values:
            raise ConfigError(f"{flag} cannot be empty")
    empty = "There are no such effects." if tool or key or session else "There are no effects."
    await listing.show(
        lambda client: client.list_effects(tool_name=tool or "", key=list(key) or None, session_id=session or ""),
        {
            "CALL": lambda effect: effect.call_id,
            "STATE": formatting.effect_state,
            "WHEN": lambda effect: formatting.when(effect.create_time),
            "RUN": lambda effect: effect.run_id,
            "TOOL": lambda effect: effect.tool_name,
            "ARGUMENTS": lambda effect: one_line(effect.arguments_json, ARGUMENTS_WIDTH),
            "RESULT": lambda effect: effect.result_text,
        },
        empty=empty + " Only the calls of a tool with `once_per` have a key." * bool(key),
    )
