"""`turnwire users`: exports and erases what is stored under a user key, and sets its credentials."""

import asyncio
import json
import sys
from base64 import b64encode
from getpass import getpass
from typing import Any

from cyclopts import App
from google.protobuf.json_format import MessageToDict

from turnwire import Client
from turnwire import v1 as pb
from turnwire_server.cli.connecting import EMBEDDED, Target, connect
from turnwire_server.cli.terminal import show
from turnwire_server.util.errors import ConfigError
from turnwire_server.util.wording import count

app = App(name="users")
_LISTS = {"memory": "memories", "proposed_memory": "proposedMemories", "activity": "activity", "usage": "usage"}


@app.command
async def export(user_key: str, /, *, target: Target = EMBEDDED) -> None:
    """Print a user's sessions, memories, activity and usage, as one JSON object."""
    data: dict[str, Any] = {"userKey": user_key, "sessions": []} | {name: [] for name in _LISTS.values()}
    async with connect(target) as client:
        async for frame in client.export_user(user_key):
            kind = frame.WhichOneof("item") or ""
            if kind == "session":
                data["sessions"].append(MessageToDict(frame.session) | {"events": [], "blobs": {}})
            elif kind == "event":
                await _add_event(client, data["sessions"][-1], frame.event)
            elif kind in _LISTS:
                data[_LISTS[kind]].append(MessageToDict(getattr(frame, kind)))
    show(json.dumps(data, indent=2))


async def _add_event(client: Client, session: dict[str, Any], event: pb.Event) -> None:
    """Content that was too large for the event goes into the session's `blobs`, in base64."""
    session["events"].append(MessageToDict(event))
    blocks = [*event.message_added.content, *event.input_queued.content, *event.tool_ended.result.content]
    for block in blocks:
        blocks += block.tool_result.content
        if block.HasField("blob"):
            content = await client.blob(session["sessionId"], block.blob)
            session["blobs"][block.blob.blob_id] = b64encode(content).decode()


@app.command
async def erase(user_key: str, /, *, skip_rewrite: bool = False, target: Target = EMBEDDED) -> None:
    """Erase a user's sessions, memories, credentials, activity and usage for good. Audit entries and backups stay.

    Parameters
    ----------
    skip_rewrite
        On SQLite, do not rewrite the file, which holds up other writes. Use it for all but the last of several users.
    """
    async with connect(target) as client:
        erased = await client.erase_user(user_key, skip_rewrite=skip_rewrite)
    show(f"erased {count(erased.sessions, 'session')} and {count(erased.memories, 'memory item')}")


@app.command
def set_credential(user_key: str, mcp_server: str, /, *, target: Target = EMBEDDED) -> None:
    """Store a user's token for a `per_user` MCP server. It is read from stdin, or asked for and not shown."""
    # Before there is an event loop, so that Ctrl-C interrupts the reading.
    try:
        token = (
            getpass("Token: ") if sys.stdin.isatty() else sys.stdin.buffer.read(1 << 20).decode("utf-8-sig", "replace")
        )
    except EOFError:
        token = ""
    if not token.strip():
        raise ConfigError("the token is empty; give it on stdin")

    async def store() -> None:
        async with connect(target, create=True) as client:
            await client.set_credential(user_key, mcp_server, token.strip())

    asyncio.run(store())
    show(f"stored the credential of {user_key} for {mcp_server}")


@app.command
async def delete_credential(user_key: str, mcp_server: str, /, *, target: Target = EMBEDDED) -> None:
    """Delete a user's token or sign-in for an MCP server."""
    async with connect(target) as client:
        await client.delete_credential(user_key, mcp_server)
    show(f"{user_key} now has no credential for {mcp_server}")
