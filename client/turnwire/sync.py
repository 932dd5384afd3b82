"""The client for programs with no event loop: the async client's logic, in a thread, on a sync gRPC channel."""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack

import grpc

from turnwire import v1 as pb
from turnwire._bearer import Bearer, Token
from turnwire._connection import Connection, Tls, open_channel
from turnwire._local import LocalServer
from turnwire._toolset import Tools
from turnwire._tracing import Tracing
from turnwire._wire import Authorized, SyncWire
from turnwire.activity import ActivityStream
from turnwire.approvals import OnApproval
from turnwire.client import CLOSE_GRACE, DEFAULT_ADDRESS, RECONNECT_TIMEOUT, Client
from turnwire.content import Input
from turnwire.errors import client_closed
from turnwire.events import Events, Watch
from turnwire.hosting import HostedToolset
from turnwire.options import HostedOptions, OnDisconnect, RunOptions
from turnwire.result import Output, Result
from turnwire.run import Run
from turnwire.stubs import SyncStubs
from turnwire.tools import AfterTool, BeforeTool

P = ParamSpec("P")
T = TypeVar("T")


class _LoopThread:
    """An event loop on a thread of its own, which runs the async client for callers that block."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._submitting = threading.Lock()
        self.stopped = False
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="turnwire", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopping.wait())

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        if os.getpid() != self._pid:  # The loop's thread is not in this process, so nothing would ever answer.
            work.close()
            raise RuntimeError("this client was made before its process forked; make one after the fork")
        with self._submitting:
            if self.stopped or threading.current_thread() is self._thread:
                work.close()
                if self.stopped:
                    raise client_closed()
                raise RuntimeError("an async function cannot block on the SyncClient that runs it: make it a plain def")
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise client_closed() from None
        finally:
            future.cancel()  # After Ctrl-C, the work must not go on unseen.

    def iterate(self, items: AsyncIterator[T]) -> Iterator[T]:
        async def take() -> list[T]:
            async for item in items:
                return [item]
            return []

        while taken := self.wait(take()):
            yield from taken

    def stop(self) -> None:
        with self._submitting:
            if not self.stopped:
                self.stopped = True
                self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join(CLOSE_GRACE)


class _Facade(Generic[T]):
    """A blocking wrapper of one of the async client's objects."""

    def __init__(self, loop: _LoopThread, inner: T) -> None:
        self._loop = loop
        self._inner = inner


def _blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]:
    @wraps(method)
    def blocking(self: _Facade[Any], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._loop.wait(method(self._inner, *args, **kwargs))

    return blocking


def _listing(method: Callable[Concatenate[Any, P], AsyncIterator[T]]) -> Callable[Concatenate[Any, P], Iterator[T]]:
    @wraps(method)
    def listing(self: _Facade[Any], /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        yield from self._loop.iterate(method(self._inner, *args, **kwargs))

    return listing


E = TypeVar("E", bound=Events)


class _SyncEvents(_Facade[E]):
    """A stream of events as a blocking iterator."""

    @property
    def cursor(self) -> int:
        """The sequence of the last durable event that the iterator gave."""
        return self._inner.cursor

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pb.Event:
        while (event := self._inner._take()) is None:
            if not self._loop.wait(self._inner._refill()):
                raise StopIteration
        return event


class SyncRun(_SyncEvents[Run[Output]]):
    """A run on the server, as `Run`. Its commands and `result` work from any thread."""

    @property
    def run_id(self) -> str:
        return self._inner.run_id

    @property
    def session_id(self) -> str:
        return self._inner.session_id

    steer = _blocking(Run.steer)
    follow_up = _blocking(Run.follow_up)
    abort = _blocking(Run.abort)
    pause = _blocking(Run.pause)
    approve = _blocking(Run.approve)
    deny = _blocking(Run.deny)
    resolve_call = _blocking(Run.resolve_call)
    append_message = _blocking(Run.append_message)

    def text(self) -> Iterator[str]:
        """The replies' text as it comes, as `Run.text`."""
        return self._loop.iterate(self._inner.text())

    def partial_outputs(self) -> Iterator[Output]:
        """The structured answer as it fills in, as `Run.partial_outputs`."""
        return self._loop.iterate(self._inner.partial_outputs())

    def result(self) -> Result[Output]:
        """Waits for the run's end, through any approvals."""
        return self._loop.wait(self._inner.result())


class SyncWatch(_SyncEvents[Watch]):
    """A session's events, as `Watch`."""

    def close(self) -> None:
        if not self._loop.stopped:
            self._loop.wait(self._inner.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class SyncActivityStream(_Facade[ActivityStream]):
    """A tenant's activity, as `ActivityStream`."""

    @property
    def cursor(self) -> str:
        """Where to go on from, once the item that the iterator last gave has been handled."""
        return self._inner.cursor

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pb.Activity:
        try:
            return self._loop.wait(self._inner.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    def close(self) -> None:
        if not self._loop.stopped:
            self._loop.wait(self._inner.close())

    def __enter__(self) -> Self:
        self._loop.wait(self._inner.__aenter__())
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class SyncHostedToolset(_Facade[HostedToolset]):
    """A named toolset, as `HostedToolset`."""

    @property
    def name(self) -> str:
        return self._inner.name

    start = _blocking(HostedToolset.start)
    serve = _blocking(HostedToolset.serve)
    drain = _blocking(HostedToolset.drain)

    def stop(self) -> None:
        """Takes no more calls. Those that are running go on."""
        if not self._loop.stopped:
            self._loop.wait(self._inner.stop())

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()


class SyncClient(_Facade[Client]):
    """`Client`, with the same verbs and no `await`. Any number of threads can share one.

    `channel` takes the place of `address` and `tls`, and is closed with the client.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        token: Token | None = None,
        tls: Tls | None = None,
        reconnect_timeout: float = RECONNECT_TIMEOUT,
        channel: grpc.Channel | None = None,
    ) -> None:
        tracing = Tracing.detect()
        bearer = Bearer(token)
        wire = SyncWire(channel or open_channel(grpc, address, tls), tracing)
        connection = Connection(wire, bearer, address, reconnect_timeout, tracing)
        super().__init__(_LoopThread(), Client.__new__(Client)._connect(connection))

    @classmethod
    def local(
        cls, *, config: str | Path | None = None, db: str | Path | None = None, tenant: str | None = None
    ) -> Self:
        """A client of a server in this process, as `Client.local`."""
        server = LocalServer(config, db, tenant)
        client = cls(server.address, token=server.token)
        client._inner._server = server
        return client

    def run(
        self,
        input: Input | None = None,
        *,
        output: type[Output] | None = None,
        on_approval: OnApproval | None = None,
        **options: Unpack[RunOptions],
    ) -> SyncRun[Output]:
        """Starts a run, and returns once the server has stored it. No input means "continue"."""
        starting = self._inner.run(input, output=output, on_approval=on_approval, **options)
        return SyncRun(self._loop, self._loop.wait(starting))

    def ask(
        self,
        input: Input | None = None,
        *,
        output: type[Output] | None = None,
        on_approval: OnApproval | None = None,
        **options: Unpack[RunOptions],
    ) -> Result[Output]:
        """Starts a run and waits until it ends, or needs a person's approval or a call's result: see `wait`."""
        return self._loop.wait(self._inner.ask(input, output=output, on_approval=on_approval, **options))

    def wait(self, result: Result[Output]) -> Result[Output]:
        """Waits again for an `ask` or `invoke` that returned with pending approvals or calls. Settle them first."""
        return self._loop.wait(self._inner.wait(result))

    def attach(
        self,
        run_id: str,
        *,
        after_sequence: int = 0,
        output: type[Output] | None = None,
        on_disconnect: OnDisconnect = "continue",
        on_approval: OnApproval | None = None,
        **hosted: Unpack[HostedOptions],
    ) -> SyncRun[Output]:
        """Joins a run, live or ended. Give the tools, hooks and deps that it started with to serve them from here."""
        attaching = self._inner.attach(
            run_id,
            after_sequence=after_sequence,
            output=output,
            on_disconnect=on_disconnect,
            on_approval=on_approval,
            **hosted,
        )
        return SyncRun(self._loop, self._loop.wait(attaching))

    def start_workflow(
        self, name: str, input: object = None, *, request_id: str = "", metadata: Mapping[str, str] | None = None
    ) -> SyncRun[Any]:
        starting = self._inner.start_workflow(name, input, request_id=request_id, metadata=metadata)
        return SyncRun(self._loop, self._loop.wait(starting))

    def watch(self, session_id: str, after_sequence: int = 0, *, stop_at_end: bool = False) -> SyncWatch:
        """A session's stored events after a cursor and then, unless `stop_at_end`, its live ones."""
        return SyncWatch(self._loop, self._inner.watch(session_id, after_sequence, stop_at_end=stop_at_end))

    def activity(
        self,
        cursor: str | None = None,
        *,
        from_now: bool = False,
        stop_at_end: bool = False,
        types: Sequence[str] | None = None,
        user_key: str | None = None,
    ) -> SyncActivityStream:
        """The tenant's activity after a cursor, as `Client.activity`."""
        stream = self._inner.activity(
            cursor, from_now=from_now, stop_at_end=stop_at_end, types=types, user_key=user_key
        )
        return SyncActivityStream(self._loop, stream)

    def host(
        self,
        name: str,
        tools: Tools = (),
        *,
        before_tool: BeforeTool | None = None,
        after_tool: AfterTool | None = None,
        deps: object = None,
    ) -> SyncHostedToolset:
        """A toolset that any run can name in `toolsets`. Enter it with `with`, or call its `serve`."""
        return SyncHostedToolset(
            self._loop, self._inner.host(name, tools, before_tool=before_tool, after_tool=after_tool, deps=deps)
        )

    start = _blocking(Client.start)
    invoke = _blocking(Client.invoke)
    send = _blocking(Client.send)
    approve = _blocking(Client.approve)
    deny = _blocking(Client.deny)
    list_approvals = _listing(Client.list_approvals)
    resolve_call = _blocking(Client.resolve_call)
    list_calls = _listing(Client.list_calls)
    list_effects = _listing(Client.list_effects)
    get_run = _blocking(Client.get_run)
    list_runs = _listing(Client.list_runs)
    rate_run = _blocking(Client.rate_run)
    get_model_request = _blocking(Client.get_model_request)
    get_usage = _blocking(Client.get_usage)
    put_agent = _blocking(Client.put_agent)
    get_agent = _blocking(Client.get_agent)
    list_agents = _blocking(Client.list_agents)
    list_agent_versions = _listing(Client.list_agent_versions)
    publish_agent = _blocking(Client.publish_agent)
    archive_agent = _blocking(Client.archive_agent)
    get_health = _blocking(Client.get_health)
    retry_run = _blocking(Client.retry_run)
    retry_dead_letters = _blocking(Client.retry_dead_letters)
    dismiss_run = _blocking(Client.dismiss_run)
    get_session = _blocking(Client.get_session)
    list_sessions = _listing(Client.list_sessions)
    list_messages = _listing(Client.list_messages)
    search_sessions = _listing(Client.search_sessions)
    fork_session = _blocking(Client.fork_session)
    compact_session = _blocking(Client.compact_session)
    delete_session = _blocking(Client.delete_session)
    set_credential = _blocking(Client.set_credential)
    delete_credential = _blocking(Client.delete_credential)
    erase_user = _blocking(Client.erase_user)
    export_user = _listing(Client.export_user)
    blob = _blocking(Client.blob)
    list_tools = _blocking(Client.list_tools)
    list_audit = _listing(Client.list_audit)
    list_workflows = _blocking(Client.list_workflows)
    emit = _blocking(Client.emit)
    set_kill_switch = _blocking(Client.set_kill_switch)
    list_kill_switches = _blocking(Client.list_kill_switches)
    list_webhooks = _blocking(Client.list_webhooks)
    backtest_rules = _blocking(Client.backtest_rules)
    rehearse = _blocking(Client.rehearse)
    resume_webhooks = _blocking(Client.resume_webhooks)

    @cached_property
    def stubs(self) -> SyncStubs:
        """The generated stubs, with this client's token."""
        wire, bearer = self._inner._connection.wire, self._inner._connection.bearer
        channel: Any = Authorized(
            wire.channel(), lambda: self._loop.wait(bearer.metadata()) if bearer.function else bearer.fixed
        )
        return SyncStubs(channel)

    def close(self, grace: float = CLOSE_GRACE) -> None:
        """Gives running tools `grace` seconds to finish and deliver their results. Runs go on at the server."""
        if not self._loop.stopped:
            try:
                self._loop.wait(self._inner.close(grace))
            finally:
                self._loop.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
