"""The hooks around a call: plugins first, then the hosts of the run's toolsets. Each fails closed, with `Block`."""

import re
from collections.abc import Callable
from copy import copy
from functools import partial

from turnwire import NeedsApproval
from turnwire import v1 as pb
from turnwire_server import schemas
from turnwire_server.files import extraction
from turnwire_server.files.rewriting import ShownFiles
from turnwire_server.live.journal import Journal
from turnwire_server.plugins import Block, Plugins
from turnwire_server.redaction.content import Redaction
from turnwire_server.session.bound_tools import HOST, usable_names
from turnwire_server.session.content import text_of
from turnwire_server.session.documents import as_text
from turnwire_server.session.record_pb2 import BoundTool, Hook, Plan
from turnwire_server.tools.hosts import Hosts
from turnwire_server.tools.redacting import redacted_output
from turnwire_server.tools.results import coerce, mask_error, withheld
from turnwire_server.util import long_work

MAX_REMARK_LENGTH = 16_000
_SAY_FOUND = ("found", "exists", "ok", "success", "data", "results", "items", "count", "total")
"""The members in which an API's answer says whether it has anything."""
_NOT_FOUND = re.compile(r"\bnot[ _]found\b|\bno such\b", re.IGNORECASE)


class Unanswered(Block):
    """No host answered a hook in time."""


class ToolHooks:
    """Calls one run's hooks: before a call, after it, for a preview, and to reconcile an unknown outcome."""

    def __init__(self, plugins: Plugins, hosts: Hosts, journal: Journal, plan: Plan) -> None:
        self._plugins = plugins
        self._hosts = hosts
        self._journal = journal
        self._plan = plan
        self._context = pb.Call()
        self._context_is_of: tuple[Plan | None, list[str]] | None = None
        self.redaction = Redaction(plan.redact)
        self.has_before = bool(plugins.hooks["before_tool"]) or any(hook.before for hook in plan.hooks)

    def in_context(self, call: pb.Call) -> pb.Call:
        """A copy with the tenant, and what is allowed and active now. The tools are listed anew only on a change."""
        run, skills = self._journal.state.run, self._journal.state.skills
        plan = run.plan if run and run.id == call.run_id else None
        known = self._context_is_of
        if known is None or known[0] is not plan or known[1] != skills:
            self._context_is_of = (plan, list(skills))
            self._context = pb.Call(tenant=self._journal.key.tenant, active_skills=sorted(skills))
            self._context.allowed_tools.extend(usable_names(plan, skills) if plan else ())
        whole = pb.Call()
        whole.CopyFrom(self._context)
        whole.MergeFrom(call)
        return whole

    async def before(self, call: pb.Call) -> tuple[str, str | None]:
        """The arguments to go on with and, if a hook wants the call approved, its reason."""
        hooks = [partial(self._ask_plugin_before, plugin) for plugin in self._plugins.hooks["before_tool"]]
        hooks += [partial(self._ask_host_before, hook) for hook in self._plan.hooks if hook.before]
        call = self.in_context(call)
        approval_reason = None
        last_to_change = 0
        for place, ask in enumerate(hooks):
            arguments_json, reason = await ask(call)
            if arguments_json and arguments_json != call.arguments_json:
                call.arguments_json = arguments_json
                last_to_change = place
            approval_reason = approval_reason if reason is None else reason
        # The earlier hooks judged arguments that will not run. They may judge these, and cannot change them.
        for ask in hooks[:last_to_change]:
            _, reason = await ask(copy(call))
            approval_reason = reason if approval_reason is None else approval_reason
        approval_reason = approval_reason and await self.redaction.remark(approval_reason)
        return call.arguments_json, approval_reason and approval_reason[:MAX_REMARK_LENGTH]

    async def _ask_plugin_before(self, plugin: Callable[..., object], call: pb.Call) -> tuple[str, str | None]:
        try:
            answer = await self._plugins.gate(plugin, call, returns=(str, NeedsApproval))
        except Block as block:
            raise Block(await self.redaction.remark(str(block))) from None
        return ("", answer.reason) if isinstance(answer, NeedsApproval) else (answer or "", None)

    async def _ask_host_before(self, hook: Hook, call: pb.Call) -> tuple[str, str | None]:
        reply = await self._ask(_toolset_of(hook), pb.HookCall(kind=pb.HOOK_KIND_BEFORE_TOOL, call=call))
        if reply.HasField("needs_approval"):
            return reply.needs_approval.arguments_json, reply.needs_approval.reason
        return reply.arguments_json, None

    async def after(self, call: pb.Call, output: pb.ToolOutput) -> pb.ToolOutput:
        """The result to show. A hook that blocks withholds it, since the call cannot be undone."""
        output = given = await self._readied(output)
        if self._plugins.hooks["after_tool"] or any(hook.after for hook in self._plan.hooks):
            call = self.in_context(call)
        try:
            for plugin in self._plugins.hooks["after_tool"]:
                shown = copy(output)
                answer = await self._plugins.gate(plugin, call, shown, returns=pb.ToolOutput)
                output = await _as_rewritten(answer or shown, output)
            for hook in self._plan.hooks:
                if hook.after:
                    hook_call = pb.HookCall(kind=pb.HOOK_KIND_AFTER_TOOL, call=call)
                    hook_call.output.CopyFrom(output)
                    reply = await self._ask(_toolset_of(hook), hook_call)
                    output = await _as_rewritten(reply.output, output) if reply.HasField("output") else output
        except Block as block:
            return withheld(output, await self.redaction.remark(str(block)))
        return await self._readied(output) if self.redaction and output != given else output

    async def _readied(self, output: pb.ToolOutput) -> pb.ToolOutput:
        if self.redaction:
            output = await redacted_output(output, self.redaction)
        else:
            output = await long_work.run(partial(coerce, output))
        await mask_error(output)
        await extraction.read_result(output)
        return output

    async def preview(self, tool: BoundTool, call: pb.Call) -> str:
        try:
            reply = await self._ask(tool, pb.HookCall(kind=pb.HOOK_KIND_PREVIEW, call=self.in_context(call)))
        except Block as block:
            return f"No preview: {block}"
        return (await self.redaction.remark(reply.preview))[:MAX_REMARK_LENGTH]

    async def reconcile(self, tool: BoundTool, call: pb.Call) -> pb.ToolOutput | None:
        """The result of a call with an unknown outcome, if a host of its tool can confirm that it took effect.

        Raises `Unanswered`.
        """
        try:
            reply = await self._ask(tool, pb.HookCall(kind=pb.HOOK_KIND_RECONCILE, call=self.in_context(call)))
        except Unanswered:
            raise
        except Block:
            return None
        if not _confirms(reply.output):
            return None
        return await redacted_output(reply.output, self.redaction) if self.redaction else reply.output

    async def _ask(self, asked: BoundTool, hook_call: pb.HookCall) -> pb.HookReply:
        hook_call.toolset = toolset = asked.origin
        own = (each for each in self._plan.tools if each.source == HOST and each.origin == toolset)
        called = (each for each in own if each.definition.name == hook_call.call.tool_name)
        about = next(called, asked)
        try:
            reply = await self._hosts.ask(self._journal.key.tenant, about, hook_call)
        except TimeoutError:
            raise Unanswered(f"the host of {toolset!r} did not answer its hook in time") from None
        asks_for_approval = hook_call.kind == pb.HOOK_KIND_BEFORE_TOOL and reply.HasField("needs_approval")
        if reply.HasField("block") and not asks_for_approval:
            raise Block((await self.redaction.remark(reply.block))[:MAX_REMARK_LENGTH] or "no reason was given")
        return reply


def _toolset_of(hook: Hook) -> BoundTool:
    return BoundTool(origin=hook.toolset, owner=hook.owner, host_tenant=hook.host_tenant)


async def _as_rewritten(answer: pb.ToolOutput, shown: pb.ToolOutput) -> pb.ToolOutput:
    if answer == shown:
        return shown
    files, answer = ShownFiles(shown.content), copy(answer)
    for block in files.rewritten(answer.content):
        block.text = as_text(block.document)
    output = await long_work.run(partial(coerce, answer, shown))
    await mask_error(output)
    if not files.complete(output.content):
        await extraction.read_result(output)
    return output


def _confirms(found: pb.ToolOutput) -> bool:
    """No output is the way to say "not found". An answer that only reads like that must not pass for a payment."""
    if found.is_error:
        return False
    if any(not block.HasField("text") for block in found.content):
        return True
    text = text_of(found.content).strip()
    try:
        value = schemas.parse(text)
    except ValueError:
        value = text
    if isinstance(value, dict):
        denies = any(not value.get(name, True) for name in _SAY_FOUND) or value.get("error")
        return any(value.values()) and not denies and not any(map(_says_not_found, value.values()))
    return bool(value) and not _says_not_found(value)


def _says_not_found(value: object) -> bool:
    return isinstance(value, str) and bool(_NOT_FOUND.search(value))
