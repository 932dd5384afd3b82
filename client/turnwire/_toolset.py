"""A set of tools and hooks, and the running of their functions. Whatever they do becomes an answer."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import nullcontext
from contextvars import copy_context
from functools import partial
from typing import Any

from turnwire import v1 as pb
from turnwire._signature import InvalidArguments, bound_keywords
from turnwire._tracing import Tracing
from turnwire._wire import task_was_cancelled
from turnwire.content import json_text, tool_output
from turnwire.errors import TurnwireError
from turnwire.tools import AfterTool, BeforeTool, Deny, Tool, ToolContext, as_tool

log = logging.getLogger("turnwire")

Tools = Iterable[Callable[..., object]]
MAX_ANSWER_BYTES = 32 * 1024 * 1024 - 1024  # A larger request would end the stream that all tools share.


class Toolset:
    def __init__(
        self, name: str, tools: Tools, before_tool: BeforeTool | None, after_tool: AfterTool | None, private: bool
    ) -> None:
        made = [as_tool(each) for each in tools]
        self.tools = {each.definition.name: each for each in made}
        self.before_tool = before_tool
        self.after_tool = after_tool
        self.definition = pb.Toolset(
            name=name,
            tools=[each.definition for each in made],
            private=private,
            before_tool_hook=before_tool is not None,
            after_tool_hook=after_tool is not None,
        )
        _check_size(self.definition.ByteSize(), "the toolset")
        self.answered = asyncio.Event()
        """The server has accepted it on the current stream, or `error` says why not."""
        self.withdrawn = asyncio.Event()
        self.error: TurnwireError | None = None

    @property
    def name(self) -> str:
        return self.definition.name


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
        try:
            if self._context.cancelled:
                raise asyncio.CancelledError
            with tracing.tool_span(call) if tracing else nullcontext():
                tool = self._tool(call)
                arguments = tool.signature.bind(call.arguments_json, self._context, tool.definition.lenient)
                value = await self._invoke(partial(tool.function, **arguments))
            return pb.CallResult(token=call.token, output=_output(value))
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and (self._context.cancelled or task_was_cancelled()):
                return pb.CallResult(token=call.token, cancelled=True)
            failure = pb.ToolOutput(content=[pb.Block(text=_explain(error, call))], is_error=True)
            return pb.CallResult(token=call.token, output=failure)

    async def run_hook(self, hook: pb.HookCall) -> pb.HookReply:
        try:
            reply = await self._verdict(hook)
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            reply = pb.HookReply(block=f"the hook failed: {_explain(error, hook.call)}")
        reply.hook_id = hook.hook_id
        return reply

    async def _verdict(self, hook: pb.HookCall) -> pb.HookReply:
        toolset = self._toolset
        context = self._context
        if hook.kind == pb.HOOK_KIND_PREVIEW and (tool := self._tool(hook.call)).preview:
            arguments = tool.signature.bind(hook.call.arguments_json, context, tool.definition.lenient)
            arguments = _taken_by(tool.preview, tool.signature.bound | arguments)
            return pb.HookReply(preview=str(await self._invoke(partial(tool.preview, **arguments)))[:100_000])
        if hook.kind == pb.HOOK_KIND_BEFORE_TOOL and toolset and toolset.before_tool:
            verdict = await self._invoke(partial(toolset.before_tool, context))
        elif hook.kind == pb.HOOK_KIND_AFTER_TOOL and toolset and toolset.after_tool:
            verdict = await self._invoke(partial(toolset.after_tool, context, hook.output))
        else:
            raise LookupError(f"this host has no such hook for the toolset {hook.toolset!r}")
        if verdict is None:
            return pb.HookReply()
        if isinstance(verdict, Deny):
            return pb.HookReply(block=verdict.reason[:100_000])
        if hook.kind == pb.HOOK_KIND_AFTER_TOOL:
            return pb.HookReply(output=_output(verdict))
        if not isinstance(verdict, Mapping):
            raise TypeError(f"before_tool must return None, a dict of arguments or Deny, not {verdict!r:.80}")
        reply = pb.HookReply(arguments_json=json_text(dict(verdict)))
        _check_size(reply.ByteSize(), "the hook's answer")
        return reply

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


def _taken_by(preview: Callable[..., object], arguments: dict[str, Any]) -> dict[str, Any]:
    """What a preview has bound stays so: it may be the tool itself, with `dry_run=True`."""
    wanted = inspect.signature(preview).parameters
    bound = bound_keywords(preview)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in wanted.values())
    return {name: value for name, value in arguments.items() if name not in bound and (takes_any or name in wanted)}


def _call(function: Callable[[], object]) -> object:
    try:
        return function()
    except StopIteration as error:  # A future cannot hold one, and would never finish.
        raise RuntimeError("the function raised StopIteration") from error


def _output(value: object) -> pb.ToolOutput:
    try:
        output = tool_output(value)
        _check_size(output.ByteSize(), "it")
    except ValueError as error:
        # The model must not take this for a call that did nothing.
        raise ValueError(f"the tool ran, but its result cannot be sent: {error}") from error
    return output


def _check_size(size: int, what: str) -> None:
    if size > MAX_ANSWER_BYTES:
        raise ValueError(f"{what} is {size:,} bytes, and the limit is 32 MiB")


def _explain(error: BaseException, call: pb.Call) -> str:
    log.info("%s failed in call %s", call.tool_name, call.call_id, exc_info=error)
    kind = "Invalid arguments" if isinstance(error, InvalidArguments) else type(error).__name__
    return f"{kind}: {error}".removesuffix(": ")[:100_000].encode(errors="replace").decode()
