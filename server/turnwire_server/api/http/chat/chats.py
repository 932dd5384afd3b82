"""A chat as the RPCs of one caller show it. The history comes from the log, not the client."""

from collections.abc import Callable

from cachetools import LRUCache

from turnwire import v1 as pb
from turnwire_server.api.api import Api
from turnwire_server.api.http.chat.outline import Outline, RunOutline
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

    async def read(self, take: Callable[[pb.Event], object], after_sequence: int = 0) -> None:
        """Give each stored event to `take`. There are none before the chat's first message."""

        async def take_all(frame: pb.WatchResponse) -> None:
            for event in frame.events:
                if event.sequence:
                    take(event)

        if self.session_id or (await self.find()).session_id:
            watch = pb.WatchRequest(session_id=self.session_id, after_sequence=after_sequence, stop_at_end=True)
            await self.api.stream(self.caller, watch, take_all)

    async def outline(self) -> tuple[pb.Session, Outline]:
        """Both are empty before the chat's first message."""
        session = await self.find()
        outline = self._outlines.get(session.session_id) or Outline()
        if outline.sequence < session.last_sequence:
            await self.read(outline.add, outline.sequence)
            self._outlines[session.session_id] = outline
        return session, outline

    async def newest_reply(self) -> RunOutline | None:
        """The newest run, or else the one that it is queued behind, while that waits."""
        _, outline = await self.outline()
        newest = next(reversed(outline.runs.values()), None)
        live = outline.runs.get(outline.live_run.run_id) if outline.live_run else None
        return live if live and live is not newest and (await self.pending(outline)).suspended else newest

    async def blob(self, blob: pb.Blob) -> bytes:
        pieces = []

        async def take(piece: pb.GetBlobResponse) -> None:
            pieces.append(piece.data)

        request = pb.GetBlobRequest(session_id=self.session_id, blob_id=blob.blob_id)
        await self.api.stream(self.caller, request, take)
        return b"".join(pieces)

    async def find(self) -> pb.Session:
        request = pb.GetSessionRequest(session_key=self.key, user_key=self.user_key)
        try:
            session: pb.Session = (await self.api.call(self.caller, request)).session
        except Refused as error:
            if error.reason != "SESSION_NOT_FOUND":
                raise
            session = pb.Session()
        self.session_id = session.session_id
        return session

    async def pending(self, outline: Outline) -> Pending:
        pending = Pending()
        if outline.live_run:
            await self.read(pending.add, outline.live_run.after_sequence)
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
