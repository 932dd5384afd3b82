"""Holds one RPC of an end user to what they may ask, and to what they are sent unless the agent shows them more."""

from google.protobuf.message import Message

from turnwire import v1 as pb
from turnwire_server.policy import end_users
from turnwire_server.policy.caller import Caller
from turnwire_server.policy.end_user_responses import hide_others_ratings, prune
from turnwire_server.policy.settings import Policies
from turnwire_server.store import runs, sessions
from turnwire_server.store.log import Log, SessionRef
from turnwire_server.util.errors import Refused, not_found

_BRING_AGENTS = ("run_scheduled", "run_queued", "run_started", "handed_off")


class EndUserView:
    """Confines the request of one RPC, and filters its responses."""

    def __init__(self, log: Log, policies: Policies, caller: Caller) -> None:
        self._log = log
        agents = policies.agents
        self._open_agents = {
            name
            for name, agent in agents.items()
            # A sub-agent's approvals are shown on its parent.
            if all(each.show_internals_to_end_users for each in (agent, *(agents[other] for other in agent.sub_agents)))
        }
        self._caller = caller
        self._key = SessionRef(caller.tenant, "")
        self._is_open: bool | None = None

    async def confine(self, request: Message) -> None:
        session_id = await end_users.confine(self._log.database, self._caller, request)
        if not isinstance(request, pb.RunRequest):  # Its first ack names its session.
            self._key = self._key._replace(session_id=session_id or getattr(request, "session_id", ""))
        if isinstance(request, pb.GetBlobRequest):
            # A blob's id can be guessed, and may point into what is hidden, or at the input in a run's plan.
            await sessions.get(self._log.database, self._key)
            event = (await sessions.record_of_blob(self._log, self._key, request.blob_id)).event
            whole = sessions.blob_in(event, request.blob_id)
            if not await self._shows_internals():
                prune(event, self._caller)
                if sessions.blob_in(event, request.blob_id) != whole:
                    raise not_found("blob", request.blob_id, "blob_id")

    async def filter(self, response: Message) -> None:
        """Changes the response in place."""
        if isinstance(response, pb.AskResponse):
            self._key = self._key._replace(session_id=response.session_id)
        elif isinstance(response, pb.RunResponse) and response.acks and not self._key.session_id:
            self._key = self._key._replace(session_id=response.acks[0].session_id)
        events = getattr(response, "events", ())
        if self._is_open is None or any(each.WhichOneof("kind") in _BRING_AGENTS for each in events):
            self._is_open = await self._shows_internals()
        hide_others_ratings(response, self._caller)
        if not self._is_open:
            prune(response, self._caller)
            return
        listed = (*getattr(response, "approvals", ()), *getattr(response, "pending_approvals", ()))
        for approval in (*listed, *(each.approval_requested for each in events if each.HasField("approval_requested"))):
            # They may be another user's, whatever the agent allows.
            approval.ClearField("earlier_effects")
            approval.ClearField("earlier_effect_count")

    async def _shows_internals(self) -> bool:
        """Only if every agent that has run in the session, or in one that it was copied from, allows it."""
        key = self._key
        if not (self._open_agents and key.session_id):
            return False
        while key.session_id:
            if not await runs.names_in(self._log.database, key.session_id) <= self._open_agents:
                return False
            try:
                session = await sessions.get(self._log.database, key)
            except Refused:
                return False  # The original is deleted, so nothing says who wrote the copy.
            key = key._replace(session_id=session.forked_from_session_id or session.parent_session_id)
        return True
