"""`turnwire calls`: lists and resolves the calls that wait for a result or an answer, or have an unknown outcome."""

from typing import Annotated, Literal

from cyclopts import App, Parameter

from turnwire import Client, ToolOutput
from turnwire import v1 as pb
from turnwire_server.cli import formatting
from turnwire_server.cli.connecting import EMBEDDED, Target, confirm, connect
from turnwire_server.cli.listing import NEWEST, Listing, Session
from turnwire_server.cli.terminal import note, show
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
    calls = await listing.show(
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
    for call in (each for each in calls if each.HasField("question")):
        if is_unserved := call.question.kind == pb.QUESTION_KIND_SIGN_IN and not listing.target.server:
            call.question.ClearField("url")  # Its port has closed with this command's own server.
        show(f"\n{formatting.question(call)}")
        if is_unserved:
            note("For its link, ask a running server with --server.")


@app.command
async def resolve(
    call: str,
    result: str | None = None,
    /,
    *,
    error: bool = False,
    session: CallSession = None,
    target: Target = EMBEDDED,
) -> None:
    """Supply a call's result, which the model then reads, or answer a question.

    Parameters
    ----------
    result
        For a form, a JSON object, or the value of its only field.
    error
        The call failed, and had no effect. It declines a question, which then needs no RESULT.
    session
        The call's session. Without it, the call is looked for in the list.
    """
    if result is None and not error:
        raise ConfigError("give the call's result or the question's answer, or --error")
    async with connect(target) as client:
        session = session or await _session_of(client, call, error=error)
        await client.resolve_call(session, call, ToolOutput(result or "", is_error=error))
    confirm(f"resolved {call}", target)


async def _session_of(client: Client, call_id: str, *, error: bool) -> str:
    async for call in client.list_calls():
        if call.call_id == call_id:
            if call.question.kind == pb.QUESTION_KIND_SIGN_IN and not error:
                raise ConfigError("a sign-in is answered at its link or by `users set-credential`; --error declines it")
            return call.session_id
    raise ConfigError(f"no call {call_id!r} waits for a result or has an unknown outcome; `turnwire calls` lists them")
