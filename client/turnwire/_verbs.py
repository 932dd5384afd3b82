"""The client's methods that are one RPC each. Lists fetch their own pages."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing
from datetime import UTC, date, datetime
from typing import Any, Literal, Unpack

import grpc
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp
from pydantic_core import PydanticSerializationError, to_jsonable_python

from turnwire import _commands
from turnwire import v1 as pb
from turnwire._commands import new_request_id, send
from turnwire._connection import RPC_FAILURES, Backoff, Connection
from turnwire.content import json_text
from turnwire.errors import TurnwireError
from turnwire.options import AgentOptions, agent_message, enum_value

EffectState = Literal["in_flight", "done", "unknown", "in_doubt"]
RunState = Literal[
    "queued",
    "ready",
    "running",
    "awaiting_approval",
    "awaiting_result",
    "awaiting_retry",
    "ended",
    "dead_letter",
    "scheduled",
]


class Verbs:
    """The methods of `Client` that each make one RPC, or page through one list."""

    _connection: Connection

    async def send(self, command: pb.Command) -> pb.Ack:
        """Sends any command, to any run."""
        copy = pb.Command()
        copy.CopyFrom(command)
        return await send(self._connection, copy)

    async def approve(
        self, approval_id: str, reason: str = "", *, arguments: object = None, approver: str = ""
    ) -> pb.Ack:
        """Lets a call run, with `arguments` in place of the model's if they are given. `approver` names the person."""
        return await self.send(_commands.approve(approval_id, reason, arguments, approver))

    async def deny(self, approval_id: str, reason: str = "", *, approver: str = "") -> pb.Ack:
        """Denies a call. The model sees the reason."""
        return await self.send(_commands.deny(approval_id, reason, approver))

    async def resolve_call(self, session_id: str, call_id: str, result: object) -> pb.Ack:
        """Supplies the result of a call that waits or has an unknown outcome: anything that a tool may return."""
        return await self.send(_commands.resolve_call(session_id, call_id, result))

    def list_calls(
        self, session_id: str = "", *, state: Literal["waiting", "unknown"] | None = None
    ) -> AsyncIterator[pb.PendingCall]:
        """The calls that can be resolved, newest first."""
        request = pb.ListCallsRequest(session_id=session_id, state=enum_value(pb.CallState, "call_state", state or 0))
        return self._connection.pages(request, pb.ListCallsResponse, "calls")

    def list_effects(
        self,
        *,
        tool_name: str = "",
        key: object = None,
        session_id: str = "",
        user_key: str = "",
        state: EffectState | pb.EffectState.ValueType = pb.EFFECT_STATE_UNSPECIFIED,
        since: datetime | None = None,
        before: datetime | None = None,
    ) -> AsyncIterator[pb.Effect]:
        """The calls that changed something, or may have, newest first.

        `key` is a tool's `once_per` key: one value, or a list or dict with one for each path, in any order.
        """
        request = pb.ListEffectsRequest(
            tool_name=tool_name,
            key=_key_texts(key),
            session_id=session_id,
            user_key=user_key,
            state=enum_value(pb.EffectState, "effect_state", state),
            since_time=timestamp(since),
            before_time=timestamp(before),
        )
        return self._connection.pages(request, pb.ListEffectsResponse, "effects")

    def list_approvals(self, session_id: str = "") -> AsyncIterator[pb.Approval]:
        """Those that are pending, newest first."""
        request = pb.ListApprovalsRequest(session_id=session_id)
        return self._connection.pages(request, pb.ListApprovalsResponse, "approvals")

    async def get_run(self, run_id: str) -> pb.RunInfo:
        return (await self._connection.call(pb.GetRunRequest(run_id=run_id), pb.GetRunResponse)).run

    def list_runs(
        self,
        session_id: str = "",
        *,
        state: RunState | pb.RunState.ValueType = pb.RUN_STATE_UNSPECIFIED,
        since: datetime | None = None,
        before: datetime | None = None,
        stop_reasons: Sequence[str | pb.StopReason.ValueType] | None = None,
        name: str | None = None,
        user_key: str | None = None,
        metadata: Mapping[str, str] | None = None,
        rated: Literal["up", "down"] | None = None,
        ended_since: datetime | None = None,
        ended_before: datetime | None = None,
    ) -> AsyncIterator[pb.RunInfo]:
        """Newest first. `name` is that of an agent, a workflow or an invoked tool. A time with no zone is local."""
        request = pb.ListRunsRequest(
            session_id=session_id,
            state=enum_value(pb.RunState, "run_state", state),
            stop_reasons=[enum_value(pb.StopReason, "stop_reason", reason) for reason in stop_reasons or ()],
            name=name,
            user_key=user_key,
            metadata=metadata,
            rated=rated or "",
            since_time=timestamp(since),
            before_time=timestamp(before),
            ended_since_time=timestamp(ended_since),
            ended_before_time=timestamp(ended_before),
        )
        if stop_reasons is not None and not stop_reasons:
            return _nothing()  # On the wire, no reasons means all of them.
        return self._connection.pages(request, pb.ListRunsResponse, "runs")

    async def rate_run(self, run_id: str, score: float, comment: str = "") -> None:
        """Keeps a score from -1 to 1 with a run that has ended, in place of any earlier one."""
        request = pb.RateRunRequest(request_id=new_request_id(), run_id=run_id, score=score, comment=comment)
        await self._connection.call(request, pb.RateRunResponse)

    async def get_model_request(self, run_id: str, step: int) -> pb.ModelRequest:
        """What a step sent to its model, rebuilt from the log. Its `digest_check` says whether it is the same."""
        request = pb.ModelRequest()
        for frame in await self._read_all(pb.GetModelRequestRequest(run_id=run_id, step=step)):
            request.MergeFrom(frame.request)
        return request

    async def get_usage(
        self,
        by: Literal["day", "model", "agent", "agent_version", "user"] = "day",
        *,
        first_day: date | None = None,
        last_day: date | None = None,
        user_key: str = "",
    ) -> pb.GetUsageResponse:
        """What model calls used and cost: every row, and their `total`. Days are in UTC, and both ends count."""
        request = pb.GetUsageRequest(
            group_by=enum_value(pb.UsageGrouping, "usage_grouping", by),
            first_day=f"{first_day:%Y-%m-%d}" if first_day else "",
            last_day=f"{last_day:%Y-%m-%d}" if last_day else "",
            user_key=user_key,
            page_size=1000,
        )
        report = await self._connection.call(request, pb.GetUsageResponse)
        if report.next_page_token:
            request.page_token = report.next_page_token
            report.rows.extend([row async for row in self._connection.pages(request, pb.GetUsageResponse, "rows")])
            report.next_page_token = ""
        return report

    async def retry_run(self, run_id: str) -> pb.Ack:
        """Retries a dead letter as a new run, or ends a run's wait for its next attempt."""
        request = pb.RetryRunRequest(run_id=run_id)
        return (await self._connection.call(request, pb.RetryRunResponse, repeatable=False)).ack

    async def retry_dead_letters(self, *causes: str | pb.FailureCause.ValueType) -> list[pb.DeadLetterRetry]:
        """Retries the dead letters with these causes, such as "capacity". With none named, all but "worker_lost"."""
        request = pb.RetryDeadLettersRequest(causes=[enum_value(pb.FailureCause, "failure_cause", c) for c in causes])
        return [retry async for retry in self._connection.pages(request, pb.RetryDeadLettersResponse, "retries")]

    async def dismiss_run(self, run_id: str) -> None:
        """Takes a dead letter off the list."""
        await self._connection.call(pb.DismissRunRequest(run_id=run_id), pb.DismissRunResponse, repeatable=False)

    async def get_session(self, session_id: str = "", *, session_key: str = "", user_key: str = "") -> pb.Session:
        """By its id, or by its key and the user key that it was started with."""
        request = pb.GetSessionRequest(session_id=session_id, session_key=session_key, user_key=user_key)
        return (await self._connection.call(request, pb.GetSessionResponse)).session

    def list_sessions(self, *, user_key: str | None = None, session_key: str = "") -> AsyncIterator[pb.Session]:
        """Newest first."""
        request = pb.ListSessionsRequest(user_key=user_key, session_key=session_key)
        return self._connection.pages(request, pb.ListSessionsResponse, "sessions")

    def list_messages(self, session_id: str, *, run_id: str = "") -> AsyncIterator[pb.Message]:
        """Oldest first."""
        request = pb.ListMessagesRequest(session_id=session_id, run_id=run_id)
        return self._connection.pages(request, pb.ListMessagesResponse, "messages")

    def search_sessions(
        self, query: str, *, user_key: str = "", all_users: bool = False, include_calls: bool = False
    ) -> AsyncIterator[pb.SearchHit]:
        """The messages that hold every word of the query, in sessions with exactly this user key, or in all."""
        request = pb.SearchSessionsRequest(
            query=query, user_key=user_key, all_users=all_users, include_calls=include_calls
        )
        return self._connection.pages(request, pb.SearchSessionsResponse, "hits")

    async def fork_session(
        self,
        session_id: str,
        *,
        through_sequence: int = 0,
        title: str = "",
        before_sequence: int = 0,
        take_session_key: bool = False,
    ) -> pb.Session:
        """Copies a session. To edit or regenerate, give the sequence of the user's message as `before_sequence`.

        `take_session_key` moves the original's key to the copy, and aborts the original's runs.
        """
        request = pb.ForkSessionRequest(session_id=session_id, through_sequence=through_sequence, title=title)
        request.before_sequence = before_sequence
        request.take_session_key = take_session_key
        return (await self._connection.call(request, pb.ForkSessionResponse, repeatable=False)).session

    async def compact_session(self, session_id: str, **options: Unpack[AgentOptions]) -> pb.CompactSessionResponse:
        agent = agent_message(options) if options else None
        request = pb.CompactSessionRequest(request_id=new_request_id(), session_id=session_id, agent=agent)
        return await self._connection.call(request, pb.CompactSessionResponse, timeout=None)

    async def delete_session(self, session_id: str) -> None:
        request = pb.DeleteSessionRequest(session_id=session_id)
        await self._connection.call(request, pb.DeleteSessionResponse, repeatable=False)

    async def set_credential(self, user_key: str, server: str, token: str) -> None:
        """Stores the token that this user's calls to a `per_user` MCP server carry. Nothing reads it back."""
        request = pb.SetCredentialRequest(user_key=user_key, server=server, token=token)
        await self._connection.call(request, pb.SetCredentialResponse)

    async def delete_credential(self, user_key: str, server: str) -> None:
        """Deletes the user's token or sign-in for that server, if there is one."""
        request = pb.DeleteCredentialRequest(user_key=user_key, server=server)
        await self._connection.call(request, pb.DeleteCredentialResponse)

    async def erase_user(self, user_key: str, *, skip_rewrite: bool = False) -> pb.EraseUserResponse:
        """Erases a user's sessions, memories, credentials, activity and usage. A live run of theirs refuses it."""
        request = pb.EraseUserRequest(user_key=user_key, skip_rewrite=skip_rewrite)
        return await self._connection.call(request, pb.EraseUserResponse, timeout=None)

    async def export_user(self, user_key: str) -> AsyncIterator[pb.ExportUserResponse]:
        """What `erase_user` would erase, one item at a time. If the connection is lost it raises: export again."""
        async with aclosing(self._read_once(pb.ExportUserRequest(user_key=user_key))) as frames:
            async for frame in frames:
                if frame.WhichOneof("item"):
                    yield frame

    async def blob(self, session_id: str, blob: pb.Blob | str) -> bytes:
        """The content that a Blob block, or its id, stands for."""
        request = pb.GetBlobRequest(session_id=session_id, blob_id=blob if isinstance(blob, str) else blob.blob_id)
        return b"".join(piece.data for piece in await self._read_all(request))

    async def list_tools(self, **options: Unpack[AgentOptions]) -> pb.ListToolsResponse:
        """The `tools` that an agent would be allowed, and `warnings` about sources that could not be listed."""
        request, whole = pb.ListToolsRequest(agent=agent_message(options)), pb.ListToolsResponse()
        while True:
            whole.MergeFrom(await self._connection.call(request, pb.ListToolsResponse))
            if not whole.next_page_token:
                return whole
            request.page_token, whole.next_page_token = whole.next_page_token, ""

    def list_audit(self, run_id: str = "") -> AsyncIterator[pb.AuditEntry]:
        """Newest first."""
        return self._connection.pages(pb.ListAuditRequest(run_id=run_id), pb.ListAuditResponse, "entries")

    async def list_workflows(self) -> list[pb.Workflow]:
        return list((await self._connection.call(pb.ListWorkflowsRequest(), pb.ListWorkflowsResponse)).workflows)

    async def emit(self, event: str, input: object = None, *, request_id: str = "") -> list[pb.Ack]:
        """Starts every workflow that the event triggers, and names their runs."""
        request = pb.EmitEventRequest(
            request_id=request_id or new_request_id(), event=event, input_json=json_text(input)
        )
        return list((await self._connection.call(request, pb.EmitEventResponse)).acks)

    async def set_kill_switch(
        self, tool_pattern: str = "*", *, engaged: bool = True, reason: str = ""
    ) -> pb.SetKillSwitchResponse:
        """Blocks calls of the matching tools, or releases the block. The answer names the tools that it blocks."""
        switch = pb.KillSwitch(tool_pattern=tool_pattern, reason=reason)
        request = pb.SetKillSwitchRequest(kill_switch=switch, engaged=engaged)
        return await self._connection.call(request, pb.SetKillSwitchResponse)

    async def list_kill_switches(self) -> list[pb.KillSwitch]:
        answer = await self._connection.call(pb.ListKillSwitchesRequest(), pb.ListKillSwitchesResponse)
        return list(answer.kill_switches)

    async def list_webhooks(self) -> list[pb.Webhook]:
        """The tenant's webhooks, and how far behind each is."""
        return list((await self._connection.call(pb.ListWebhooksRequest(), pb.ListWebhooksResponse)).webhooks)

    async def resume_webhooks(self) -> None:
        """Sends the tenant's disabled webhooks their backlogs, and ends any wait that a `Retry-After` asked for."""
        await self._connection.call(pb.ResumeWebhooksRequest(), pb.ResumeWebhooksResponse)

    async def get_health(self) -> pb.GetHealthResponse:
        """The tenant's connected hosts and their toolsets, its MCP servers, and the API keys in a cooldown."""
        return await self._connection.call(pb.GetHealthRequest(), pb.GetHealthResponse)

    async def backtest_rules(
        self,
        draft_toml: str,
        *,
        since: datetime | None = None,
        agent: str = "",
        on_progress: Callable[[pb.BacktestProgress], object] | None = None,
    ) -> pb.BacktestReport:
        """Judges stored calls by the `[[tool_rules]]` in a text, and changes nothing. A time with no zone is local."""
        request = pb.BacktestRulesRequest(draft_toml=draft_toml, agent=agent, since_time=timestamp(since))
        report = pb.BacktestReport()
        async with aclosing(self._read_once(request)) as frames:
            async for frame in frames:
                for rule in frame.report.rules:
                    (report.rules[rule.index] if rule.index < len(report.rules) else report.rules.add()).MergeFrom(rule)
                frame.report.ClearField("rules")
                report.MergeFrom(frame.report)
                if on_progress and frame.HasField("progress"):
                    on_progress(frame.progress)
        return report

    async def _read_once(self, request: Message) -> AsyncGenerator[Any, None]:
        """The frames of a stream that ends by itself. A break raises."""
        stream = await self._connection.listen(request)
        try:
            while (frame := await stream.read()) is not None:
                yield frame
        except grpc.RpcError as failure:
            raise TurnwireError.from_rpc(failure) from None
        finally:
            stream.cancel()

    async def _read_all(self, request: Message) -> list[Any]:
        """Every frame of a stream that ends by itself. After a break, it is read again from its start."""
        backoff = Backoff(self._connection, self._connection.reconnect_timeout)
        while True:
            stream = None
            frames = []
            try:
                stream = await self._connection.listen(request)
                while (frame := await stream.read()) is not None:
                    frames.append(frame)
                return frames
            except RPC_FAILURES as failure:
                await backoff.wait_or_raise(TurnwireError.from_rpc(failure))
            finally:
                if stream:
                    stream.cancel()


async def _nothing() -> AsyncIterator[Any]:
    items: tuple[Any, ...] = ()
    for item in items:
        yield item


def timestamp(time: datetime | None) -> Timestamp | None:
    if time is None:
        return None
    stamp = Timestamp()
    stamp.FromDatetime(time.astimezone(UTC))
    return stamp


def _key_texts(key: object) -> list[str]:
    if key is None:
        return []
    try:
        plain = to_jsonable_python(list(key.values()) if isinstance(key, Mapping) else key)
    except PydanticSerializationError:
        raise TypeError(f"key must be made of values that a call's arguments can hold, not {key!r:.80}") from None
    values = plain if isinstance(plain, list) else [plain]
    # On the wire an empty key is no filter, and every other order's effects would pass for this one's.
    if plain in ("", []) or None in values:
        raise ValueError(f"key must have a value for each path of once_per, not {key!r:.80}")
    return [value if isinstance(value, str) else json_text(value) for value in values]
