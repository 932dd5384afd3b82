"""The async client."""

from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from datetime import datetime, timedelta
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, Unpack

import grpc

from turnwire import v1 as pb
from turnwire._agents import AgentVerbs
from turnwire._bearer import Bearer, Token
from turnwire._commands import new_request_id
from turnwire._connection import Connection, Tls, open_channel
from turnwire._host import Host
from turnwire._local import LocalServer
from turnwire._numbers import write_arguments
from turnwire._toolset import Tools, Toolset
from turnwire._tracing import Tracing
from turnwire._wire import AsyncWire, Authorized
from turnwire.activity import ActivityStream
from turnwire.approvals import Approver, OnApproval
from turnwire.content import Input, json_text, text_of
from turnwire.errors import TurnwireError
from turnwire.events import Feed, Watch
from turnwire.hosting import HostedToolset, PrivateToolset, PrivateToolsets, needing, starting
from turnwire.options import (
    HostedOptions,
    InvokeOptions,
    OnDisconnect,
    RunOptions,
    delay,
    enum_value,
    hosts_something,
    invoke_message,
    start_message,
)
from turnwire.result import Output, Result, Unfinished
from turnwire.run import Run, attach_request
from turnwire.stubs import AsyncStubs
from turnwire.tools import AfterTool, BeforeTool, reject_unknown

DEFAULT_ADDRESS = "127.0.0.1:7420"
RECONNECT_TIMEOUT = 60.0
CLOSE_GRACE = 5.0


class Client(AgentVerbs):
    """A connection to a Turnwire server, for one event loop. Use it in `async with`, or call `close`.

    If the first connection fails, that is an error at once. After that, requests and streams wait
    through an outage of up to `reconnect_timeout` seconds. `token` may be a function, plain or async, which is
    asked before each request and each reconnection.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        token: Token | None = None,
        tls: Tls | None = None,
        reconnect_timeout: float = RECONNECT_TIMEOUT,
    ) -> None:
        tracing = Tracing.detect()
        wire = AsyncWire(partial(open_channel, grpc.aio, address, tls), tracing)
        self._connect(Connection(wire, Bearer(token), address, reconnect_timeout, tracing))

    @classmethod
    def local(
        cls, *, config: str | Path | None = None, db: str | Path | None = None, tenant: str | None = None
    ) -> Self:
        """A client of a server in this process, which stops when the client closes. The defaults are the CLI's."""
        server = LocalServer(config, db, tenant)
        client = cls(server.address, token=server.token)
        client._server = server
        return client

    def _connect(self, connection: Connection) -> Self:
        self._server: LocalServer | None = None
        self._connection = connection
        self._host = Host(connection)
        self._private = PrivateToolsets(connection, self._host)
        return self

    async def run(
        self,
        input: Input | None = None,
        *,
        output: type[Output] | None = None,
        on_approval: OnApproval | None = None,
        **options: Unpack[RunOptions],
    ) -> Run[Output]:
        """Starts a run, and returns once the server has stored it. No input means "continue"."""
        approver = _approver(on_approval)
        start = start_message(input, output, options)
        tools = await self._prepare(start, options)
        feed = Feed(self._connection, lambda _: pb.RunRequest(start=start), 0)
        with starting(tools):
            first = await self._acknowledged(feed)
        cursor, joins = first.acks[0].after_sequence, bool(first.acks[0].input_id)
        return Run(
            self._connection, feed, first, cursor, start.on_disconnect, output, tools, approver, self.blob, joins=joins
        )

    async def ask(
        self,
        input: Input | None = None,
        *,
        output: type[Output] | None = None,
        on_approval: OnApproval | None = None,
        **options: Unpack[RunOptions],
    ) -> Result[Output]:
        """Starts a run and waits until it ends, or needs a person's approval or a call's result: see `wait`."""
        approver = _approver(on_approval)
        start = start_message(input, output, options)
        tools = await self._prepare(start, options)
        request = pb.AskRequest(start=start, return_on_wait=bool(options.get("return_on_wait")))
        with starting(tools):
            async with needing(tools):
                result = await self._ask(request, output)
        return await self._decide_approvals(_release(result, tools, approver))

    async def invoke(
        self,
        tool_name: str,
        arguments: object = None,
        *,
        on_approval: OnApproval | None = None,
        **options: Unpack[InvokeOptions],
    ) -> Result:
        """Runs one tool with no model, through the same gates. The result has `tool_result`, or needs approval."""
        approver = _approver(on_approval)
        request = invoke_message(tool_name, write_arguments({} if arguments is None else arguments), options)
        tools = await self._prepare(request, options)
        with starting(tools):
            async with needing(tools):
                result = await self._invoke(request)
        return await self._decide_approvals(_release(result, tools, approver))

    async def wait(self, result: Result[Output]) -> Result[Output]:
        """Waits again for an `ask` or `invoke` that returned with pending approvals or calls. Settle them first.

        It keeps their `on_approval`. The result may be another client's. If that one has been closed, this one takes
        over the run's `tools`.
        """
        if not isinstance(result, Result):
            raise TypeError("wait takes the Result of ask or invoke; with a run's id, use attach(run_id) and result()")
        if (unfinished := result._unfinished) is None:
            return result
        if (tools := unfinished.tools) and tools.toolset.withdrawn.is_set():
            hosted = tools.options_for(result.run_id)
            unfinished.tools = await self._private.lease(hosted, name=tools.toolset.name, run_id=result.run_id)
            unfinished.tools.release(result.run_id)
        return await self._decide_approvals(await self._wait_again(result, unfinished))

    async def start(
        self,
        input: Input | None = None,
        *,
        output: type[Any] | None = None,
        start_after: float | timedelta | None = None,
        start_at: datetime | None = None,
        **options: Unpack[RunOptions],
    ) -> pb.Ack:
        """Starts a run and leaves it to go on alone. Its `tools` are served while this client is open.

        With `start_after`, in seconds, or `start_at`, it is stored now and begins then. A time with no zone is local.
        """
        start = start_message(input, output, options)
        delay(start, start_after, start_at)
        tools = await self._prepare(start, options)
        with starting(tools):
            ack = (await self._connection.call(pb.SendRequest(start=start), pb.SendResponse)).ack
        if tools:
            tools.release(ack.run_id)
        return ack

    async def attach(
        self,
        run_id: str,
        *,
        after_sequence: int = 0,
        output: type[Output] | None = None,
        on_disconnect: OnDisconnect = "continue",
        on_approval: OnApproval | None = None,
        **hosted: Unpack[HostedOptions],
    ) -> Run[Output]:
        """Joins a run, live or ended. Give the tools, hooks and deps that it started with to serve them from here."""
        reject_unknown(hosted, HostedOptions.__optional_keys__)
        policy = enum_value(pb.OnDisconnect, "on_disconnect", on_disconnect)
        info = None
        if approver := _approver(on_approval):
            _refuse_a_sub_agent(info := await self.get_run(run_id))
        tools = None
        if hosts_something(hosted):
            names = (info or await self.get_run(run_id)).private_toolsets
            if not names:
                message = f"run {run_id} was started with no tools of its caller's, so there are none to take back"
                raise TurnwireError(message, grpc.StatusCode.FAILED_PRECONDITION, "NO_PRIVATE_TOOLSET", "tools")
            tools = await self._private.lease(hosted, name=names[-1], run_id=run_id)
        feed = Feed(self._connection, attach_request(run_id, policy), after_sequence)
        with starting(tools):
            first = await self._acknowledged(feed)
        return Run(
            self._connection, feed, first, after_sequence, policy, output, tools, approver, self.blob, joins=True
        )

    async def start_workflow(
        self, name: str, input: object = None, *, request_id: str = "", metadata: Mapping[str, str] | None = None
    ) -> Run:
        request = pb.StartWorkflowRequest(
            request_id=request_id or new_request_id(), name=name, input_json=json_text(input), metadata=metadata
        )
        return await self.attach((await self._connection.call(request, pb.StartWorkflowResponse)).ack.run_id)

    def watch(self, session_id: str, after_sequence: int = 0, *, stop_at_end: bool = False) -> Watch:
        """A session's stored events after a cursor and then, unless `stop_at_end`, its live ones."""
        return Watch(self._connection, session_id, after_sequence, stop_at_end)

    def activity(
        self,
        cursor: str | None = None,
        *,
        from_now: bool = False,
        stop_at_end: bool = False,
        types: Sequence[str] | None = None,
        user_key: str | None = None,
    ) -> ActivityStream:
        """The tenant's runs that end, and its approvals and calls that wait or are settled, after a cursor.

        With no cursor it begins at the oldest that is kept, unless `from_now`.
        """
        request = pb.WatchActivityRequest(
            cursor=cursor or "", from_now=from_now, stop_at_end=stop_at_end, types=types, user_key=user_key
        )
        return ActivityStream(self._connection, request, wants_none=types is not None and not types)

    def host(
        self,
        name: str,
        tools: Tools = (),
        *,
        before_tool: BeforeTool | None = None,
        after_tool: AfterTool | None = None,
        deps: object = None,
    ) -> HostedToolset:
        """A toolset that any run can name in `toolsets`. Enter it with `async with`, or await its `serve`."""
        return HostedToolset(self._host, Toolset(name, tools, before_tool, after_tool, private=False, deps=deps))

    @cached_property
    def stubs(self) -> AsyncStubs:
        """The generated stubs, with this client's token."""
        wire, bearer = self._connection.wire, self._connection.bearer
        if bearer.function:
            return AsyncStubs(wire.channel(*bearer.aio_interceptors()))
        channel: Any = Authorized(wire.channel(), lambda: bearer.fixed)
        return AsyncStubs(channel)

    async def close(self, grace: float = CLOSE_GRACE) -> None:
        """Gives running tools `grace` seconds to finish and deliver their results. Runs go on at the server.

        A local client's server stops, and leaves its runs in the database.
        """
        if not self._connection.closed:
            async with AsyncExitStack() as then:
                if self._server:
                    then.push_async_callback(self._server.stop)
                then.push_async_callback(self._connection.close)
                await self._host.close(grace)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def _prepare(self, request: pb.Start | pb.InvokeRequest, options: HostedOptions) -> PrivateToolset | None:
        """Gives the request an id, and a toolset for what this process hosts."""
        tools = None
        if hosts_something(options):
            repeatable = request.SerializeToString(deterministic=True) if request.request_id else b""
            tools = await self._private.lease(options, request=repeatable)
            request.agent.toolsets.append(tools.toolset.name)
        request.request_id = request.request_id or new_request_id()
        return tools

    async def _decide_approvals(self, result: Result[Output]) -> Result[Output]:
        """Waits on, for as long as the run stops at approvals that its `on_approval` has not seen."""
        while (unfinished := result._unfinished) and (approver := unfinished.approver):
            pending = {each.approval_id for each in result.pending_approvals}
            if pending <= approver.seen:
                break
            await approver.decide_pending(self._connection, result.session_id, result.run_id)
            approver.seen |= pending
            result = await self._wait_again(result, unfinished)
        return result

    async def _wait_again(self, result: Result[Output], unfinished: Unfinished) -> Result[Output]:
        async with needing(unfinished.tools if self._private.has(unfinished.tools) else None):
            if isinstance(unfinished.request, pb.AskRequest):
                newer: Result[Output] = await self._ask(unfinished.request, result._output_type)
            else:
                newer = await self._invoke(unfinished.request)
        if newer._unfinished:
            newer._unfinished = unfinished
        return newer

    async def _ask(self, request: pb.AskRequest, output: type[Output] | None) -> Result[Output]:
        answer = await self._connection.call(request, pb.AskResponse, timeout=None)
        again = pb.AskRequest(run_id=answer.run_id, return_on_wait=request.return_on_wait)
        result = _result(answer, again, text=answer.text, output_json=answer.output_json, _output_type=output)
        result.messages += answer.messages
        if token := answer.next_page_token:
            rest = pb.ListMessagesRequest(session_id=answer.session_id, run_id=answer.run_id, page_token=token)
            result.messages += [m async for m in self._connection.pages(rest, pb.ListMessagesResponse, "messages")]
        return result

    async def _invoke(self, request: pb.InvokeRequest) -> Result:
        answer = await self._connection.call(request, pb.InvokeResponse, timeout=None)
        tool_result = answer.result if answer.HasField("result") else None
        for block in (each for each in answer.result.content if each.blob.media_type == "text/plain"):
            if not block.blob.HasField("document_name"):
                await self._fetch_text(answer, block)
        again = pb.InvokeRequest(run_id=answer.run_id, return_on_wait=request.return_on_wait)
        return _result(answer, again, text=text_of(answer.result.content), tool_result=tool_result)

    async def _fetch_text(self, answer: pb.InvokeResponse, block: pb.Block) -> None:
        try:
            block.text = (await self.blob(answer.session_id, block.blob)).decode()
        except TurnwireError as error:
            if error.code != grpc.StatusCode.PERMISSION_DENIED:
                raise
            # The tool has run, so a caller who may not read the session still gets what there is.
            block.text = block.blob.text_start
            answer.result.truncated = True

    async def _acknowledged(self, feed: Feed) -> pb.RunResponse:
        first: pb.RunResponse | None = await feed.read()
        if first is None or not first.acks:
            feed.close()
            raise TurnwireError("the server did not acknowledge the run", grpc.StatusCode.INTERNAL)
        return first


def _result(
    answer: pb.AskResponse | pb.InvokeResponse, again: pb.AskRequest | pb.InvokeRequest, **fields: Any
) -> Result:
    return Result(
        session_id=answer.session_id,
        run_id=answer.run_id,
        receipt=answer.receipt,
        pending_approvals=list(answer.pending_approvals),
        pending_calls=list(answer.pending_calls),
        _unfinished=None if answer.HasField("receipt") else Unfinished(again),
        **fields,
    )


def _approver(function: OnApproval | None) -> Approver | None:
    return None if function is None else Approver(function)


def _refuse_a_sub_agent(run: pb.RunInfo) -> None:
    if run.parent_run_id and not run.aside_of_session_id:
        message = f"the approvals of run {run.run_id} are asked on its parent, so attach to {run.parent_run_id}"
        raise TurnwireError(message, grpc.StatusCode.FAILED_PRECONDITION, "SUB_AGENT", "on_approval")


def _release(result: Result[Output], tools: PrivateToolset | None, approver: Approver | None) -> Result[Output]:
    """Gives back the lease on a run's tools. If the run still waits, they stay hosted and its result notes them."""
    if unfinished := result._unfinished:
        unfinished.tools, unfinished.approver = tools, approver
    if tools:
        tools.release(result.run_id if unfinished else "")
    return result
