"""`turnwire calls`: lists and resolves the calls that wait for a result or have an unknown outcome."""

from typing import Annotated, Literal

from cyclopts import App, Parameter

from turnwire import Client, ToolOutput
from turnwire import v1 as pb
from turnwire_server.cli import formatting
from turnwire_server.cli.connecting import EMBEDDED, Target, confirm, connect
from turnwire_server.cli.listing import NEWEST, Listing, Session
from turnwire_server.util.errors import ConfigError
from turnwire_server.util.wording import word

app = App(name="calls")
CallSession = Annotated[str | None, Parameter(metavar="ID")]


@app.default
@app.command(name="list")
async def list_calls(
    *, session: Session = None, state: Literal["waiting", "unknown"] | None = None, listing: Listing = NEWEST
) -> None:
    """List the calls that can be resolved, newest first. This is the default.

    Parameters
    ----------
    state
        Only those in this state.
    """
    await listing.show(
        lambda client: client.list_calls(session or "", state=state),
        {
            "CALL": lambda call: call.call_id,
            "STATE": lambda call: word(pb.CallState, call.state),
            "SINCE": lambda call: formatting.when(call.create_time),
            "SESSION": lambda call: call.session_id,
            "TOOL": lambda call: call.tool_name,
            "ARGUMENTS": lambda call: call.arguments_json,
        },
        empty="No call waits for a result or has an unknown outcome.",
    )


@app.command
async def resolve(
    call: str, result: str, /, *, error: bool = False, session: CallSession = None, target: Target = EMBEDDED
) -> None:
    """Supply a call's result, which the model then reads.

    Parameters
    ----------
    error
        The call failed, and had no effect.
    session
        The call's session. Without it, the call is looked for in the list.
    """
    async with connect(target) as client:
        await client.resolve_call(session or await _session_of(client, call), call, ToolOutput(result, is_error=error))
    confirm(f"resolved {call}", target)


async def _session_of(client: Client, call_id: str) -> str:
    async for call in client.list_calls():
        if call.call_id == call_id:
            return call.session_id
    raise ConfigError(f"no call {call_id!r} waits for a result or has an unknown outcome; `turnwire calls` lists them")
