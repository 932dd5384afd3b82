"""A chat's stored conversation, for a page that has just loaded. Its replies are made just as streams are."""

from base64 import b64encode
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from turnwire import v1 as pb
from turnwire_server.api.http.chat.chats import Chat
from turnwire_server.api.http.chat.event_writer import ShownCall
from turnwire_server.api.http.chat.outline import Fork, Outline, begins_reply, shown_message_id
from turnwire_server.api.http.chat.replies import ReplyTranslator
from turnwire_server.api.http.chat.whole_reply import Json, WholeReply
from turnwire_server.session import asides
from turnwire_server.session.bound_tools import DELEGATE
from turnwire_server.session.content import message_of


@dataclass(eq=False)
class _Question:
    """A message of the user's."""

    id: str
    content: list[pb.Block]
    session_id: str
    """The session that has its blobs."""


class _Reply:
    """What one run said and did."""

    def __init__(self, reply_id: str) -> None:
        self.writer = WholeReply()
        self.writer.begin(reply_id)
        self.translator = ReplyTranslator(self.writer, set())
        self.is_placed = False
        self.id = reply_id
        self._stored: list[tuple[pb.Message, int]] = []
        """Its steps and their results, each with its sequence."""

    def keep(self, message: pb.Message, sequence: int) -> None:
        if message.role in (pb.ROLE_ASSISTANT, pb.ROLE_TOOL):
            self._stored.append((message, sequence))

    @property
    def names_its_run(self) -> bool:
        """Messages of format 2 do not, so a fork's copies of them cannot be counted."""
        return any(message.run_id == self.id for message, _ in self._stored)

    def first_steps(self, count: int) -> "_Reply":
        """Itself, if it has no more than these."""
        places = [place for place, (message, _) in enumerate(self._stored) if message.role == pb.ROLE_ASSISTANT]
        if len(places) <= count:
            return self
        shorter = _Reply(self.id)
        shorter.is_placed = True
        for message, sequence in self._stored[: places[count]]:
            shorter.keep(message, sequence)
            shorter.translator.add_stored(message, sequence)
        return shorter


async def ui_messages(chat: Chat) -> AsyncIterator[Json]:
    """The AI SDK's `UIMessage`s. Large files are fetched for one message at a time."""
    _, outline = await chat.outline()
    lineage = await chat.lineage(outline)
    history = _History()
    await history.read(chat, lineage, await chat.effect_ids() if len(lineage) > 1 else set())
    await history.read_asides(chat, lineage)
    for entry in history.entries:
        if isinstance(entry, _Question):
            parts = [await _part(chat, entry.session_id, block) for block in entry.content]
            yield {"id": entry.id, "role": "user", "parts": parts}
            continue
        if entry.translator.pending.suspended:
            entry.translator.pause(chat.caller, has_user=chat.has_user)
        yield entry.writer.message()


async def cut_off_calls(chat: Chat, run: pb.RunInfo) -> list[ShownCall]:
    """If this is the first run since an edit or a regeneration, the effects that it would have taken off the page."""
    outline = await chat.outline_of(run.session_id)
    if not outline.fork or run.run_id != outline.first_run_id or not (effect_ids := await chat.effect_ids()):
        return []
    history = _History()
    *originals, _ = await chat.lineage(outline)
    await history.read(chat, originals, effect_ids, before=outline)
    return history.cut_off


class _History:
    """A fork's copy has only what the model needs, so each message is read from the session where it was said."""

    def __init__(self) -> None:
        self.entries: list[_Question | _Reply] = []
        self.cut_off: list[ShownCall] = []
        """Effects that have yet to be put in a reply."""
        self._replies: dict[str, _Reply] = {}
        self._run_ids: set[str] = set()
        """Of the replies whose own events are read."""
        self._places: list[int] = []
        """Of each of the user's messages, but for asides, among `entries`."""
        self._asides: dict[str, _Question] = {}
        self._copied_reply_id = ""
        """For a reply that names no run, such as one that a caller supplied."""
        self._sub_agent_call_ids: dict[str, str] = {}
        """By the id that a sub-agent's approval is shown under."""

    async def read(
        self, chat: Chat, lineage: list[Outline], effect_ids: set[str], before: Outline | None = None
    ) -> None:
        """Reads these sessions in turn. `before` is a fork of the last, of which only the cut is wanted."""
        for outline in lineage:
            after_sequence = 0
            if outline.fork and outline is not lineage[0]:
                self._cut(outline.fork, effect_ids)
                after_sequence = outline.fork.sequence
            await chat.read(partial(self._add, outline.session_id), after_sequence, outline.session_id)
        if before and before.fork:
            self._cut(before.fork, effect_ids)
        elif self.cut_off:  # The message that the fork was made for was refused.
            self._place(self._reply("cut_off"))

    async def read_asides(self, chat: Chat, lineage: list[Outline]) -> None:
        """Their runs are in sessions of their own. Where that is gone, the logged answer stands."""
        for outline in lineage:
            for aside in await chat.asides(outline):
                question = self._asides.get(aside.run_id)
                if not question or question not in self.entries or not (start := aside.start):
                    continue
                question.id = aside.message_id or question.id
                reply = _Reply(aside.run_id)
                await chat.read(reply.translator.add, start.after_sequence, start.other_session_id)
                self.entries[self.entries.index(self._replies[aside.run_id])] = reply

    def _add(self, session_id: str, event: pb.Event) -> None:
        if (approval := event.approval_requested).child_run_id:
            self._sub_agent_call_ids[approval.approval_id] = approval.call_id
        message = message_of(event)
        if message and message.role == pb.ROLE_USER:
            self._add_question(session_id, event)
        if event.run_started.kind == pb.RUN_KIND_AGENT:
            self._run_ids.add(event.run_id)
        if event.run_id in self._run_ids:
            reply = self._reply(event.run_id)
            if begins_reply(event):
                self._place(reply)
            reply.translator.add(event)
            if message:
                reply.keep(message, event.sequence)
        elif message and message.role in (pb.ROLE_ASSISTANT, pb.ROLE_TOOL):
            if message.role == pb.ROLE_ASSISTANT:
                self._copied_reply_id = event.run_id or message.run_id or self._copied_reply_id
                self._place(self._reply(self._copied_reply_id))
            self._reply(self._copied_reply_id).translator.add_stored(message, event.sequence)

    def _add_question(self, session_id: str, event: pb.Event) -> None:
        message = event.message_added
        is_aside = asides.is_aside(message)
        shown_id = f"aside_{len(self.entries)}" if is_aside else shown_message_id(message, len(self._places))
        question = _Question(shown_id, list(message.content), session_id)
        if not is_aside:
            self._places.append(len(self.entries))
        self.entries.append(question)
        self._copied_reply_id = f"reply_{len(self.entries)}"
        if is_aside and event.run_id:
            self._asides[event.run_id] = question
            self._place(self._reply(event.run_id))

    def _reply(self, reply_id: str) -> _Reply:
        if reply_id not in self._replies:
            self._replies[reply_id] = _Reply(reply_id)
        return self._replies[reply_id]

    def _place(self, reply: _Reply) -> None:
        if not reply.is_placed:
            reply.is_placed = True
            self.entries.append(reply)
            reply.writer.cut_off_calls(self.cut_off)
            self.cut_off = []

    def _cut(self, fork: Fork, effect_ids: set[str]) -> None:
        of_sub_agents = effect_ids.difference(*(each.writer.calls for each in self._replies.values()))
        place = self._places[fork.kept_messages] if fork.kept_messages < len(self._places) else len(self.entries)
        replies = [each for each in self.entries[place:] if isinstance(each, _Reply)]
        del self.entries[place:], self._places[fork.kept_messages :]
        calls = self._cut_inside_a_reply(fork)
        calls += [pair for reply in replies for pair in reply.writer.calls.items()]
        self.cut_off[:0] = [
            shown
            for call_id, shown in calls
            if self._sub_agent_call_ids.get(call_id, call_id) in effect_ids
            or (shown.call.tool_name == DELEGATE and of_sub_agents)
        ]

    def _cut_inside_a_reply(self, fork: Fork) -> list[tuple[str, ShownCall]]:
        """As at a steer that was edited, or a step that staff went back to. Returns the calls that go."""
        gone = []
        for place, reply in enumerate(self.entries):
            if isinstance(reply, _Reply) and reply.names_its_run:
                self.entries[place] = self._replies[reply.id] = shorter = reply.first_steps(fork.kept_steps[reply.id])
                gone += [pair for pair in reply.writer.calls.items() if pair[0] not in shorter.writer.calls]
        return gone


async def _part(chat: Chat, session_id: str, block: pb.Block) -> Json:
    match block.WhichOneof("kind"):
        case "image":
            return _file(block.image.media_type, block.image.data)
        case "document":
            return _file(block.document.media_type, block.document.data, block.document.name)
        case "blob":
            data = await chat.blob(session_id, block.blob)
            if block.blob.media_type != "text/plain" or block.blob.HasField("document_name"):
                return _file(block.blob.media_type, data, block.blob.document_name)
            return {"type": "text", "text": data.decode()}
    return {"type": "text", "text": block.text}


def _file(media_type: str, data: bytes, name: str = "") -> Json:
    part = {"type": "file", "mediaType": media_type, "url": f"data:{media_type};base64,{b64encode(data).decode()}"}
    return part | ({"filename": name} if name else {})
