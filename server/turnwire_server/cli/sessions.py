"""`turnwire sessions`: lists, shows, searches, exports, forks, compacts and deletes sessions."""

from typing import Annotated

from cyclopts import App, Parameter, validators

from turnwire import v1 as pb
from turnwire_server.cli import formatting
from turnwire_server.cli.connecting import EMBEDDED, Target, connect
from turnwire_server.cli.export import export
from turnwire_server.cli.listing import NEWEST, Json, Listing
from turnwire_server.cli.terminal import Exit, note, one_line, show, show_json
from turnwire_server.store.reports.ratings import agents_of
from turnwire_server.util.wording import word

app = App(name="sessions")
app.command(export)
UserKey = Annotated[str | None, Parameter(help="Only the sessions with this user key.")]
EventNumber = Annotated[int, Parameter(validator=validators.Number(gte=0, lt=2**63), show_default=False)]


@app.default
@app.command(name="list")
async def list_sessions(
    *,
    user_key: UserKey = None,
    session_key: Annotated[str | None, Parameter(help="Only the sessions with this key.")] = None,
    listing: Listing = NEWEST,
) -> None:
    """List sessions, newest first. This is the default."""
    await listing.show(
        lambda client: client.list_sessions(user_key=user_key, session_key=session_key or ""),
        {
            "SESSION": lambda session: session.session_id,
            "BEGAN": lambda session: formatting.when(session.create_time),
            "TITLE": lambda session: session.title,
        },
        empty="There are no sessions.",
    )


@app.command(name="show")
async def show_session(session: str, /, *, json: Json = False, target: Target = EMBEDDED) -> None:
    """Show a session's agent, its messages and its pending turns."""
    async with connect(target) as client:
        runs = [] if json else [run async for run in client.list_runs(session)]
        if agent := _agent_of(runs):
            show(one_line(f"agent {agent}"), "dim")
        async for message in client.list_messages(session):
            if json:
                show_json(message)
                continue
            detail = message.model or message.label
            show(one_line(word(pb.Role, message.role) + (f" ({detail})" if detail else "")), "bold")
            show("  " + formatting.content(message.content).replace("\n", "\n  "))
    for run in reversed(runs):
        if not run.HasField("receipt"):
            due = f" for {formatting.when(run.start_time)}" if run.state == pb.RUN_STATE_SCHEDULED else ""
            show(f"pending: {run.run_id} is {word(pb.RunState, run.state)}{due}", "yellow")


def _agent_of(runs: list[pb.RunInfo]) -> str:
    """The named agent that has the conversation. The runs are newest first."""
    for run in runs:
        if run.kind == pb.RUN_KIND_AGENT and run.state not in (pb.RUN_STATE_SCHEDULED, pb.RUN_STATE_QUEUED):
            name, version = agents_of(run)[-1]
            if version or not run.HasField("start_time"):  # A later start that was aborted never had it.
                return f"{name}@{version}" if version else name
    return ""


@app.command
async def search(
    *words: str,
    user_key: UserKey = None,
    all_users: Annotated[bool, Parameter(help="Search every user's sessions.")] = False,
    calls: Annotated[bool, Parameter(help="Search calls' arguments and results too.", negative="--no-calls")] = True,
    listing: Listing = NEWEST,
) -> None:
    """Find the messages and the calls that hold all of these words."""
    await listing.show(
        lambda client: client.search_sessions(
            " ".join(words), user_key=user_key or "", all_users=all_users, include_calls=calls
        ),
        {
            "SESSION": lambda hit: hit.session_id,
            "WHEN": lambda hit: formatting.when(hit.time),
            "USER": lambda hit: hit.user_key,
            "TEXT": lambda hit: f"{hit.tool_name}: {hit.snippet}" if hit.tool_name else hit.snippet,
        },
        empty="Nothing matches."
        + ("" if user_key or all_users else " Sessions with a user key need --user-key or --all-users."),
    )


@app.command
async def fork(
    session: str,
    /,
    *,
    through: EventNumber = 0,
    before: EventNumber = 0,
    take_session_key: bool = False,
    title: str | None = None,
    target: Target = EMBEDDED,
) -> None:
    """Copy a session, and print the copy's id.

    Parameters
    ----------
    through
        The last event to copy, by its number in `turnwire runs show`. The default is the last finished step.
    before
        Copy what came before the user's message with this number.
    take_session_key
        Move the session's key to the copy, and abort the original's runs.
    title
        The default is the original's.
    """
    async with connect(target) as client:
        copy = await client.fork_session(
            session,
            through_sequence=through,
            before_sequence=before,
            take_session_key=take_session_key,
            title=title or "",
        )
    show(copy.session_id)


@app.command
async def compact(
    session: str,
    /,
    *,
    model: Annotated[str | None, Parameter(metavar="PROVIDER:NAME")] = None,
    target: Target = EMBEDDED,
) -> Exit:
    """Shorten what the model sees of a session. The log keeps everything.

    Parameters
    ----------
    model
        Writes the summary. The default is the model of the session's last run.
    """
    async with connect(target) as client:
        done = await (client.compact_session(session, model=model) if model else client.compact_session(session))
    if done.receipt.stop_reason != pb.STOP_REASON_COMPLETED:
        note(*formatting.outcome(done.receipt))
        return Exit.FAILED
    show(formatting.compaction(done.compacted) if done.HasField("compacted") else "there was nothing to shorten")
    return Exit.OK


@app.command
async def delete(session: str, /, *, target: Target = EMBEDDED) -> None:
    """Erase a session for good. Its audit entries stay."""
    async with connect(target) as client:
        await client.delete_session(session)
    show(f"deleted {session}")
