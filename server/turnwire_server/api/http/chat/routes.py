"""The paths of the chat endpoints."""

from collections.abc import Awaitable, Callable, Set
from contextlib import AsyncExitStack
from functools import partial

from cachetools import LRUCache
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from turnwire_server.api.api import Api
from turnwire_server.api.auth.authenticator import Authenticator
from turnwire_server.api.http.callers import caller_of, read_body
from turnwire_server.api.http.chat import ai_sdk
from turnwire_server.api.http.chat.ag_ui import AgUiEventWriter, RunInput
from turnwire_server.api.http.chat.chats import Chat
from turnwire_server.api.http.chat.event_writer import EventWriter, compact_json
from turnwire_server.api.http.chat.history import ui_messages
from turnwire_server.api.http.chat.outline import Outline
from turnwire_server.api.http.chat.requests import parse
from turnwire_server.api.http.chat.streaming import ReplyStream, StreamStart
from turnwire_server.api.http.chat.submitting import Submitter
from turnwire_server.api.http.responses import Write, streamed
from turnwire_server.api.intake import MAX_REQUEST_BYTES
from turnwire_server.policy.caller import Caller
from turnwire_server.util import long_work
from turnwire_server.util.errors import invalid
from turnwire_server.util.fairness import PerCustomer

CACHED_ENTRIES = 200_000
"""Of all the outlines that are kept, which then take about 60 MB."""


class ChatEndpoints:
    """`/chat/AGENT` for the AI SDK, and `/ag-ui/AGENT`."""

    def __init__(self, api: Api, authenticator: Authenticator) -> None:
        self._api = api
        self._authenticator = authenticator
        self._outlines = LRUCache[str, Outline](CACHED_ENTRIES, lambda each: min(5 + each.entries(), CACHED_ENTRIES))
        """By session id, so that a request reads only the events since the last. An empty one has a cost too."""
        self._histories = PerCustomer()
        self._kept = PerCustomer(2 * MAX_REQUEST_BYTES)

    def routes(self) -> list[Route]:
        return [
            Route("/chat/{agent}", partial(self._serve, self._ai_sdk), methods=["POST"]),
            Route("/chat/{agent}/{chat_id:path}/stream", partial(self._serve, self._resume)),
            Route("/chat/{agent}/{chat_id:path}/messages", partial(self._serve, self._history)),
            Route("/ag-ui/{agent}", partial(self._serve, self._ag_ui), methods=["POST"]),
        ]

    async def _serve(self, route: Callable[[Request, Caller], Awaitable[ASGIApp]], request: Request) -> ASGIApp:
        """A page reads a chat, whoever's token brings it, so it is sent and allowed only what an end user is."""
        caller = await caller_of(request, self._authenticator)
        caller = caller._replace(end_user=caller.user_key or request.query_params.get("user_key", ""))

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            async with AsyncExitStack() as request.state.until_sent:
                request.state.until_sent.enter_context(self._api.open_request(caller))
                await (await route(request, caller))(scope, receive, send)

        return respond

    async def _ai_sdk(self, request: Request, caller: Caller) -> ASGIApp:
        async with AsyncExitStack() as held:
            body = await read_body(self._api, caller, request, held)
            asked = await long_work.run(partial(ai_sdk.read_request, body, may_decide="approve" in caller.scopes))
            del body
            writer = ai_sdk.AiSdkEventWriter(asked.shown_call_ids, can_reset=_can_reset(request))
            chat = self._chat(request, caller, asked.chat_id)
            start = await Submitter(chat).submit(request.path_params["agent"], asked)
        return self._stream(chat, start, asked.shown_call_ids, writer)

    async def _ag_ui(self, request: Request, caller: Caller) -> ASGIApp:
        async with AsyncExitStack() as held:
            body = await read_body(self._api, caller, request, held)
            # The reply may have to repeat the request's messages, so they stay in memory until it ends.
            await request.state.until_sent.enter_async_context(self._kept.slot(caller.customer, amount=len(body)))
            given = await long_work.run(partial(parse, RunInput, body))
            del body
            asked = await long_work.run(given.chat_request)
            chat = self._chat(request, caller, asked.chat_id)
            start = await Submitter(chat).submit(request.path_params["agent"], asked)
        return self._stream(chat, start, asked.shown_call_ids, AgUiEventWriter(given))

    async def _resume(self, request: Request, caller: Caller) -> ASGIApp:
        """The newest reply from its beginning, even if it has ended: what was sent may not have arrived."""
        chat = self._chat(request, caller, request.path_params["chat_id"])
        if (start := await chat.newest_reply()) is None:
            return Response(status_code=204)
        return self._stream(
            chat, StreamStart(start), set(), ai_sdk.AiSdkEventWriter(set(), can_reset=_can_reset(request))
        )

    async def _history(self, request: Request, caller: Caller) -> ASGIApp:
        chat = self._chat(request, caller, request.path_params["chat_id"])

        async def produce(write: Write) -> None:
            async with self._histories.slot(caller.customer):
                opening = b"["
                async for message in ui_messages(chat):
                    await write(opening + (await long_work.run(partial(compact_json, message))).encode())
                    opening = b","
                await write(b"]" if opening == b"," else b"[]")
                await write(b"")  # It returns once the page has taken the rest.

        return streamed(produce, lambda _: b"", {"content-type": "application/json"})

    def _chat(self, request: Request, caller: Caller, chat_id: str) -> Chat:
        return Chat(self._api, self._outlines, caller, chat_id, request.query_params.get("user_key", ""))

    def _stream(self, chat: Chat, start: StreamStart, shown_call_ids: Set[str], writer: EventWriter) -> ASGIApp:
        async def produce(write: Write) -> None:
            await ReplyStream(chat, shown_call_ids, writer, write).send(start)

        return streamed(produce, writer.refusal, writer.headers)


def _can_reset(request: Request) -> bool:
    """Nothing in the AI SDK's requests tells its version, so the page may say it."""
    version = request.query_params.get("sdk", "6")
    if not (version.isascii() and version.isdigit() and len(version) < 4):
        raise invalid("sdk", "give the AI SDK's major version, such as 7")
    return int(version) >= 7
