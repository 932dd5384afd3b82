"""`turnwire users`: exports and erases what is stored under a user key."""

import json
from base64 import b64encode
from typing import Any

from cyclopts import App
from google.protobuf.json_format import MessageToDict

from turnwire import Client
from turnwire import v1 as pb
from turnwire_server.cli.connecting import EMBEDDED, Target, connect
from turnwire_server.cli.terminal import show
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
    """Erase a user's sessions, memories, activity and usage for good. Audit entries and backups stay.

    Parameters
    ----------
    skip_rewrite
        On SQLite, do not rewrite the file, which holds up other writes. Use it for all but the last of several users.
    """
    async with connect(target) as client:
        erased = await client.erase_user(user_key, skip_rewrite=skip_rewrite)
    show(f"erased {count(erased.sessions, 'session')} and {count(erased.memories, 'memory item')}")
