"""`turnwire approvals`: lists, approves and denies the calls that wait for a person."""

from typing import Annotated

from cyclopts import App, Parameter

from turnwire import Client
from turnwire import v1 as pb
from turnwire_server.cli import formatting
from turnwire_server.cli.connecting import EMBEDDED, Target, confirm, connect
from turnwire_server.cli.listing import Json, Session
from turnwire_server.cli.questions import Answers, can_ask, is_yes, read_answer
from turnwire_server.cli.terminal import Exit, note, show, show_json
from turnwire_server.session.waits import Wait

app = App(name="approvals")
Reason = Annotated[str | None, Parameter(help="For the audit log. The model sees the reason for a denial.")]
Approver = Annotated[str | None, Parameter(metavar="NAME", help="The person who decides, for the audit log.")]


@app.default
@app.command(name="list")
async def list_approvals(*, session: Session = None, json: Json = False, target: Target = EMBEDDED) -> None:
    """List the calls that wait, newest first. This is the default."""
    async with connect(target) as client:
        pending = [approval async for approval in client.list_approvals(session or "")]
    if json:
        for approval in pending:
            show_json(approval)
    elif pending:
        show("\n\n".join(formatting.approval(each, with_run=True) for each in pending))
    else:
        note("Nothing waits for approval.")


@app.command
async def approve(
    approval: str,
    /,
    *,
    reason: Reason = None,
    approver: Approver = None,
    arguments: Annotated[str | None, Parameter(metavar="JSON")] = None,
    target: Target = EMBEDDED,
) -> Exit:
    """Let a call run, once, with exactly the arguments shown.

    Parameters
    ----------
    arguments
        Run it with these arguments instead.
    """
    async with connect(target) as client:
        if not await _is_still_meant(client, approval):
            note(f"{approval} still waits.")
            return Exit.FAILED
        if arguments is None:
            await client.approve(approval, reason or "", approver=approver or "")
        else:
            edit = pb.ApproveEdited(
                approval_id=approval, arguments_json=arguments, reason=reason or "", approver=approver or ""
            )
            await client.send(pb.Command(approve_edited=edit))
    confirm(f"approved {approval}", target)
    return Exit.OK


async def _is_still_meant(client: Client, approval_id: str) -> bool:
    """The user may have spoken since the person read the approval, so all that they have said is put to them.

    With no terminal it is only shown.
    """
    shown: list[str] = []
    while True:
        approval = await anext(
            (each async for each in client.list_approvals() if each.approval_id == approval_id), None
        )
        if approval is None or list(approval.said_since) in (shown, []):
            return True
        shown = list(approval.said_since)
        note(formatting.approval(approval), "yellow")
        if not can_ask():
            return True
        if not is_yes(await read_answer(Answers().prompt(Wait(approval)))):
            return False


@app.command
async def deny(
    approval: str, /, *, reason: Reason = None, approver: Approver = None, target: Target = EMBEDDED
) -> None:
    """Refuse a call. The run goes on without it."""
    async with connect(target) as client:
        await client.deny(approval, reason or "", approver=approver or "")
    confirm(f"denied {approval}", target)
