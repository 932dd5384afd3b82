"""A set of tools and hooks, and the running of their functions. Whatever they do becomes an answer."""

import asyncio
import inspect
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import asynccontextmanager, nullcontext
from contextvars import copy_context
from functools import partial
from typing import Any

from turnwire import v1 as pb
from turnwire._numbers import write_arguments
from turnwire._signature import InvalidArguments, bound_keywords
from turnwire._tracing import Tracing
from turnwire._unknown import leaves_outcome_unknown
from turnwire._wire import task_was_cancelled
from turnwire.content import ToolOutput, tool_output, valid_unicode
from turnwire.errors import TurnwireError
from turnwire.tools import (
    AfterTool,
    BeforeTool,
    Deferred,
    Deny,
    NeedsApproval,
    Tool,
    ToolContext,
    ToolError,
    as_tool,
    running_tool,
)

log = logging.getLogger("turnwire")

Tools = Iterable[Callable[..., object]]
MAX_ANSWER_BYTES = 32 * 1024 * 1024 - 1024  # A larger request would end the stream that all tools share.
MAX_REMARK_LENGTH = 100_000


class Toolset:
    """Tools and hooks under one name, and how their registration stands."""

    def __init__(
        self,
        name: str,
        tools: Tools,
        before_tool: BeforeTool | None,
        after_tool: AfterTool | None,
        private: bool,
        deps: object = None,
    ) -> None:
        made = [as_tool(each) for each in tools]
        self.tools = {each.definition.name: each for each in made}
        self.before_tool = before_tool
        self.after_tool = after_tool
        self.deps = deps
        self.deps_by_run: dict[str, object] = {}
        """For runs that share this toolset, and were given their deps only by `attach`."""
        self.definition = pb.Toolset(
            name=name,
            tools=[each.definition for each in made],
            private=private,
            before_tool_hook=before_tool is not None or any(each.needs_approval for each in made),
            after_tool_hook=after_tool is not None,
        )
        _check_size(self.definition.ByteSize(), "the toolset")
        self.answered = asyncio.Event()
        """The server has accepted it on the current stream, or `error` says why not."""
        self.withdrawn = asyncio.Event()
        self.error: TurnwireError | None = None
        self._waits: set[asyncio.Timeout] = set()

    @property
    def name(self) -> str:
        return self.definition.name

    def refuse(self, error: TurnwireError) -> None:
        """The server will not have it served, so those who wait on its tools must hear why."""
        self.error = error
        while self._waits:
            self._waits.pop().reschedule(0)

    @asynccontextmanager
    async def needed(self) -> AsyncIterator[None]:
        """Cancels the block, and raises the refusal, if the toolset is refused meanwhile."""
        if self.error:
            raise self.error
        wait = asyncio.timeout(None)
        try:
            async with wait:
                self._waits.add(wait)
                yield
        except TimeoutError as timeout:
            raise self.error or timeout from None
        finally:
            self._waits.discard(wait)

    def deps_for(self, call: pb.Call) -> object:
        return self.deps_by_run.get(call.run_id, self.deps_by_run.get(call.parent_run_id, self.deps))


class Execution:
    """One call of a tool or a hook."""

    def __init__(self, toolset: Toolset | None, context: ToolContext, threads: Executor) -> None:
        self._toolset = toolset
        self._context = context
        self._threads = threads
        self._interruptible: asyncio.Task[Any] | None = None

    def cancel(self) -> None:
        """A coroutine is cancelled. A thread cannot be, so it is told, and its real result is sent."""
        if not self._context.cancelled:
            self._context.cancellation.set()
            if self._interruptible:
                self._interruptible.cancel()

    async def run_tool(self, call: pb.Call, tracing: Tracing | None) -> pb.CallResult:
        if self._context.cancelled:
            return pb.CallResult(token=call.token, not_started=True)
        unknown_on: tuple[type[BaseException], ...] | None = None
        began = False
        try:
            with tracing.tool_span(call) if tracing else nullcontext():
                tool = self._tool(call)
                bound = tool.signature.call(tool.function, call.arguments_json, self._context, tool.definition.lenient)
                if not tool.definition.idempotent and tool.definition.tier != pb.TIER_READ_ONLY:
                    unknown_on = tool.unknown_on
                began = True
                running_tool.set(tool)
                value = await self._invoke(bound)
                # As results, these would pass for a success.
                if isinstance(value, Exception):
                    raise value
                if isinstance(value, NeedsApproval):
                    raise TypeError("a tool cannot return NeedsApproval: give it the option `needs_approval`")
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and (self._context.cancelled or task_was_cancelled()):
                return pb.CallResult(token=call.token, cancelled=True)
            cause = _explain(error, call)
            # Only the tool's last word counts: a ToolError further down the chain may be about one step of several.
            in_doubt = began and not isinstance(error, ToolError)
            if in_doubt and leaves_outcome_unknown(error, unknown_on):
                unknown = pb.OutcomeUnknown(reason=cause.removeprefix("OutcomeUnknown: "))
                return pb.CallResult(token=call.token, outcome_unknown=unknown)
            failure = pb.ToolOutput(content=[pb.Block(text=cause)], is_error=True, in_doubt=in_doubt)
            return pb.CallResult(token=call.token, output=failure)
        if isinstance(value, Deferred):
            return pb.CallResult(token=call.token, deferred=pb.Deferred(timeout_seconds=value.timeout))
        return pb.CallResult(token=call.token, output=_result_of(call, value))

    async def run_hook(self, hook: pb.HookCall) -> pb.HookReply:
        try:
            reply = await self._verdict(hook)
            _check_size(reply.ByteSize(), "the hook's answer")
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            cause = f"the hook failed: {_explain(error, hook.call)}"
            reply = pb.HookReply() if hook.kind == pb.HOOK_KIND_RECONCILE else pb.HookReply(block=cause)
        reply.hook_id = hook.hook_id
        return reply

    async def _verdict(self, hook: pb.HookCall) -> pb.HookReply:
        toolset = self._toolset
        if hook.kind == pb.HOOK_KIND_PREVIEW and (tool := self._tool(hook.call)).preview:
            preview = await self._invoke_with_arguments(tool.preview, tool, hook.call.arguments_json)
            return pb.HookReply(preview=_remark(preview))
        if hook.kind == pb.HOOK_KIND_RECONCILE and (reconcile := self._tool(hook.call).reconcile):
            found = await self._invoke(partial(reconcile, self._context))
            confirmed = found is not None and not isinstance(found, Deferred)
            # What cannot be sent, such as a response that says 404, raises here and so confirms nothing.
            return pb.HookReply(output=tool_output(found) if confirmed else None)
        if hook.kind == pb.HOOK_KIND_BEFORE_TOOL and toolset and toolset.definition.before_tool_hook:
            return await self._before(toolset, hook.call)
        if hook.kind == pb.HOOK_KIND_AFTER_TOOL and toolset and toolset.after_tool:
            return await self._after(toolset.after_tool, hook.output)
        raise LookupError(f"this host has no such hook for the toolset {hook.toolset!r}")

    async def _after(self, after_tool: AfterTool, output: pb.ToolOutput) -> pb.HookReply:
        may_have_acted = output.in_doubt or not output.is_error
        verdict = await self._invoke(partial(after_tool, self._context, output))
        if isinstance(verdict, Deny):
            return pb.HookReply(block=_remark(verdict.reason))
        if isinstance(verdict, Deferred | NeedsApproval):
            raise TypeError(f"after_tool cannot return {type(verdict).__name__}: the call has already run")
        reply = pb.HookReply(output=None if verdict is None else tool_output(verdict))
        if reply.output.is_error and may_have_acted:  # A hook can reword what a tool did, and cannot undo it.
            reply.output.in_doubt = True
        return reply

    async def _before(self, toolset: Toolset, call: pb.Call) -> pb.HookReply:
        """Asks the toolset's hook, and then the tool's own condition, about the arguments that the hook left."""
        verdict = await self._invoke(partial(toolset.before_tool, self._context)) if toolset.before_tool else None
        if isinstance(verdict, Deny):
            return pb.HookReply(block=_remark(verdict.reason))
        reason = verdict.reason if isinstance(verdict, NeedsApproval) else None
        arguments = verdict.arguments if isinstance(verdict, NeedsApproval) else verdict
        if not isinstance(arguments, Mapping | None):
            raise TypeError(
                f"before_tool must return None, a dict of arguments, NeedsApproval or Deny, not {verdict!r:.80}"
            )
        arguments_json = "" if arguments is None else write_arguments(arguments)
        if reason is None and call.toolset == toolset.name:
            reason = await self._reason_to_ask(self._tool(call), arguments_json or call.arguments_json)
        if reason is None:
            return pb.HookReply(arguments_json=arguments_json) if arguments_json else pb.HookReply()
        return pb.HookReply(needs_approval=pb.NeedsApproval(reason=_remark(reason), arguments_json=arguments_json))

    async def _reason_to_ask(self, tool: Tool[..., object], arguments_json: str) -> str | None:
        """What the tool's `needs_approval` says of these arguments. None if the call may run unasked."""
        answer = tool.needs_approval and await self._invoke_with_arguments(tool.needs_approval, tool, arguments_json)
        if not answer:
            return None
        if isinstance(answer, NeedsApproval):
            return answer.reason
        return answer if isinstance(answer, str) else f"{tool.definition.name} needs approval for these arguments"

    async def _invoke_with_arguments(
        self, function: Callable[..., object], tool: Tool[..., object], arguments_json: str
    ) -> object:
        """Calls a preview or a condition with those of the tool's arguments that it takes."""
        arguments = tool.signature.bind(arguments_json, self._context, tool.definition.lenient)
        return await self._invoke(partial(function, **_taken_by(function, tool.signature.bound | arguments)))

    def _tool(self, call: pb.Call) -> Tool[..., object]:
        if not self._toolset or call.tool_name not in self._toolset.tools:
            raise LookupError(f"this host has no tool {call.tool_name!r} in the toolset {call.toolset!r}")
        return self._toolset.tools[call.tool_name]

    async def _invoke(self, function: "partial[Any]") -> object:
        if inspect.iscoroutinefunction(function):
            value = function()
        else:
            value = await asyncio.get_running_loop().run_in_executor(self._threads, copy_context().run, _call, function)
        if not inspect.isawaitable(value):
            return value
        self._interruptible = asyncio.current_task()
        return await value


def _taken_by(function: Callable[..., object], arguments: dict[str, Any]) -> dict[str, Any]:
    """What a preview has bound stays so: it may be the tool itself, with `dry_run=True`."""
    wanted = inspect.signature(function).parameters
    bound = bound_keywords(function)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in wanted.values())
    return {name: value for name, value in arguments.items() if name not in bound and (takes_any or name in wanted)}


def _call(function: Callable[[], object]) -> object:
    try:
        return function()
    except StopIteration as error:  # A future cannot hold one, and would never finish.
        raise RuntimeError("the function raised StopIteration") from error


def _result_of(call: pb.Call, value: object) -> pb.ToolOutput:
    """A tool that returned has taken effect. If an unsendable value made it an error, the model would call again."""
    is_error = isinstance(value, ToolOutput | pb.ToolOutput) and bool(value.is_error)
    try:
        output = tool_output(value)
        _check_size(output.ByteSize(), "it")
    except Exception as error:
        log.warning("the result of %s in call %s cannot be sent: %s", call.tool_name, call.call_id, error)
        if isinstance(value, ToolOutput) and value.details is not None:
            output = _result_of(call, ToolOutput(value.content, is_error=is_error))
        else:
            note = _remark(f"[Note: the tool ran, but its result cannot be sent: {error}]")
            output = pb.ToolOutput(content=[pb.Block(text=note)], is_error=is_error)
        output.truncated = True
        output.in_doubt = isinstance(value, pb.ToolOutput) and value.in_doubt
    return output


def _remark(text: object) -> str:
    return valid_unicode(str(text)[:MAX_REMARK_LENGTH])


def _check_size(size: int, what: str) -> None:
    if size > MAX_ANSWER_BYTES:
        raise ValueError(f"{what} is {size:,} bytes, and the limit is 32 MiB")


def _explain(error: BaseException, call: pb.Call) -> str:
    log.info("%s failed in call %s", call.tool_name, call.call_id, exc_info=error)
    if isinstance(error, ToolError) and str(error):
        return _remark(error)
    kind = "Invalid arguments" if isinstance(error, InvalidArguments) else type(error).__name__
    return _remark(f"{kind}: {error}".removesuffix(": "))
