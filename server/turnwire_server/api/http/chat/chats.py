"""A chat as the RPCs of one caller show it. The history comes from the log, not the client."""

from collections.abc import Callable

from cachetools import LRUCache

from turnwire import v1 as pb
from turnwire_server.api.api import Api
from turnwire_server.api.http.chat.outline import Aside, Outline, Position
from turnwire_server.policy import validation
from turnwire_server.policy.caller import Caller
from turnwire_server.session.pending import Pending
from turnwire_server.util.errors import Refused, invalid

_TOO_LATE = ("APPROVAL_SETTLED", "CALL_SETTLED", "RUN_ENDED")


class Chat:
    """One chat, as one caller may use it. The chat's id is its session's key."""

    def __init__(self, api: Api, outlines: LRUCache[str, Outline], caller: Caller, chat_id: str, user_key: str) -> None:
        if not validation.label(chat_id, "the chat's id"):
            raise invalid("the chat's id", "it is empty")
        self.api = api
        self._outlines = outlines
        self.caller = caller
        self.key = chat_id
        self.user_key = user_key
        self.has_user = bool(user_key) or caller.user_key is not None
        """Whether a customer reads it, with a token of their own or through a backend."""
        self.session_id = ""

    async def read(self, take: Callable[[pb.Event], object], after_sequence: int, session_id: str) -> None:
        """Give a session's stored events to `take`, until it returns True. With no session, there are none."""

        async def take_all(frame: pb.WatchResponse) -> bool:
            return any(take(event) is True for event in frame.events if event.sequence)

        if session_id:
            watch = pb.WatchRequest(session_id=session_id, after_sequence=after_sequence, stop_at_end=True)
            await self.api.stream(self.caller, watch, take_all)

    async def outline(self) -> tuple[pb.Session, Outline]:
        """Both are empty before the chat's first message."""
        session = await self.find()
        return session, await self._updated_outline(session)

    async def outline_of(self, session_id: str) -> Outline:
        """Of a session that the chat is, or once was. Empty if it has been deleted."""
        return await self._updated_outline(await self._get(session_id=session_id)) if session_id else Outline()

    async def _updated_outline(self, session: pb.Session) -> Outline:
        outline = self._outlines.get(session.session_id) or Outline(session.session_id)
        if outline.sequence < session.last_sequence:
            await self.read(outline.add, outline.sequence, session.session_id)
            self._outlines[session.session_id] = outline
        return outline

    async def lineage(self, outline: Outline) -> list[Outline]:
        """The sessions that the chat has been, oldest first, as far back as they have been kept."""
        outlines = [outline]
        while (fork := outlines[-1].fork) and (original := await self.outline_of(fork.original_id)).session_id:
            outlines.append(original)
        return outlines[::-1]

    async def asides(self, outline: Outline) -> list[Aside]:
        """Those that were asked in this session, each with its message's id and its start."""
        for aside in list(outline.asides.values()):
            if aside.message_id is None:
                aside.start = await self.start_of(aside.run_id)
                aside.message_id = await self._message_id_at(aside.start) if aside.start else ""
        return list(outline.asides.values())

    async def _message_id_at(self, start: Position) -> str:
        found = []

        def take(event: pb.Event) -> bool:
            if event.run_id == start.run_id and event.message_added.role == pb.ROLE_USER:
                found.append(event.message_added.message_id)
            return bool(found)

        await self.read(take, start.after_sequence, start.other_session_id)
        return found[0] if found else ""

    async def run(self, run_id: str) -> pb.RunInfo:
        """Empty if its session has been deleted. The id must come from the chat's log, and never from its page."""
        try:
            run: pb.RunInfo = (await self.api.call(self.caller, pb.GetRunRequest(run_id=run_id))).run
        except Refused as error:
            if error.reason != "RUN_NOT_FOUND":
                raise
            run = pb.RunInfo()
        return run

    async def start_of(self, run_id: str) -> Position | None:
        run = await self.run(run_id)
        return Position(run.after_sequence, run_id, run.session_id) if run.run_id else None

    async def is_live(self, run_id: str) -> bool:
        run = await self.run(run_id)
        return bool(run.run_id) and not run.HasField("receipt")

    async def newest_reply(self) -> Position | None:
        """An aside that is being answered. Else the newest run, or one that waits with it queued behind."""
        _, outline = await self.outline()
        if (aside := outline.newest_aside) and await self.is_live(aside.run_id):
            return await self.start_of(aside.run_id)
        newest = next(reversed(outline.runs.values()), None)
        live = outline.runs.get(outline.live_run.run_id) if outline.live_run else None
        run = live if live and live is not newest and (await self.pending(outline)).suspended else newest
        return run.start if run else None

    async def effect_ids(self) -> set[str]:
        """The conversation's calls that changed something, or may have. A page may not list them, and is sent none."""
        reader = self.caller._replace(scopes=frozenset(["read"]), user_key=None, end_user=None)
        pages = self.api.pages(reader, pb.ListEffectsRequest(session_id=self.session_id))
        return {effect.call_id async for page in pages for effect in page.effects}

    async def blob(self, session_id: str, blob: pb.Blob) -> bytes:
        pieces = []

        async def take(piece: pb.GetBlobResponse) -> None:
            pieces.append(piece.data)

        request = pb.GetBlobRequest(session_id=session_id, blob_id=blob.blob_id)
        await self.api.stream(self.caller, request, take)
        return b"".join(pieces)

    async def find(self) -> pb.Session:
        session = await self._get(session_key=self.key, user_key=self.user_key)
        self.session_id = session.session_id
        return session

    async def _get(self, **fields: str) -> pb.Session:
        try:
            session: pb.Session = (await self.api.call(self.caller, pb.GetSessionRequest(**fields))).session
        except Refused as error:
            if error.reason != "SESSION_NOT_FOUND":
                raise
            session = pb.Session()
        return session

    async def pending(self, outline: Outline) -> Pending:
        pending = Pending()
        if outline.live_run:
            await self.read(pending.add, outline.live_run.after_sequence, outline.session_id)
        return pending

    def waits_for_others(self, pending: Pending) -> bool:
        """Whether the run waits for a manager or a bank, so that asking "any news?" must not withdraw the request."""
        return not self.caller.may_answer_all(pending)

    async def send(self, command: pb.Command) -> None:
        try:
            await self.api.call(self.caller, pb.SendRequest(command=command))
        except Refused as error:
            if error.reason not in _TOO_LATE:  # The stream will show what came first.
                raise
