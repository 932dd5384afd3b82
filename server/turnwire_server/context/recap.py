"""The recap: the note that tells the model of its conversation's effects that it cannot see.

A fork may have cut them off, a sub-agent may have left them unreported, or a compaction may have removed them.
"""

from collections.abc import Sequence

import orjson

from turnwire import v1 as pb
from turnwire_server.session.compacted import RECAP_LABEL
from turnwire_server.session.content import clip
from turnwire_server.session.effects import DONE
from turnwire_server.session.record_pb2 import Passage, Passages, Record
from turnwire_server.store.databases.base import Database
from turnwire_server.store.ledger import reading
from turnwire_server.util.wording import word

MAX_EFFECTS = 10
MAX_RELAYED = 100
MAX_RELAYED_BYTES = 32 << 20
"""Past this, rules get only the start of an older long result."""
EXCERPT_BYTES = 400
_HEADING = (
    "These calls were made in this conversation and were not undone, though you cannot see them above: {calls}. "
    "Do not repeat one unless the user asks for that."
)


async def recap(
    database: Database,
    session_id: str,
    history: Sequence[pb.Message],
    most: int = MAX_EFFECTS,
    *,
    for_fork: bool = False,
) -> Record | None:
    """None if there is nothing to tell. Its first block quotes no call, and can stand if the rest is refused."""
    in_view = {block.tool_result.call_id for message in history for block in message.content}
    in_view.update(message.late_result.call_id for message in history)
    if not (count := len(rows := await reading.out_of_view(database, session_id, in_view))):
        return None
    newest = [await reading.read(database.query, row, before_hooks=True) for row in rows[-most:]]
    calls = ", ".join(f"{effect.tool_name} ({_status(effect)})" for effect in newest)
    calls += f", and {count - len(newest)} earlier ones" if count > len(newest) else ""
    details = "\n".join(map(_describe, newest))
    content = [pb.Block(text=_HEADING.format(calls=calls)), pb.Block(text=f"\n{details}")]
    note = pb.Message(role=pb.ROLE_NOTE, label=RECAP_LABEL, content=content)
    # Rules count those that the note only gives the number of, too. They have the session's own already.
    others = [row for row in rows if row.state == DONE and (for_fork or row.session_id != session_id)]
    relayed: list[Passage] = []
    room = MAX_RELAYED_BYTES
    for row in reversed(others[-MAX_RELAYED:]):
        relayed.insert(0, await reading.passage_of(database.query, row, whole=room > 0))
        room -= relayed[0].ByteSize()
    return Record(event=pb.Event(message_added=note), passages=Passages(passages=relayed))


def _status(effect: pb.Effect) -> str:
    return word(pb.EffectState, effect.state)


def _describe(effect: pb.Effect) -> str:
    arguments, result = (clip(text, EXCERPT_BYTES) for text in (effect.arguments_json, effect.result_text))
    facts = {"tool": effect.tool_name, "arguments": arguments, "status": _status(effect), "result": result}
    return orjson.dumps(facts).decode()
