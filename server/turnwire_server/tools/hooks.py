"""The hooks around a call: plugins first, then the hosts of the run's toolsets. Each fails closed, with `Block`."""

from turnwire import NeedsApproval
from turnwire import v1 as pb
from turnwire_server.plugins import Block, Plugins
from turnwire_server.session.record_pb2 import BoundTool, Plan
from turnwire_server.tools import pdfs
from turnwire_server.tools.hosts import Hosts
from turnwire_server.tools.results import coerce
from turnwire_server.tools.source import HOST

MAX_REMARK_LENGTH = 16_000
MAX_HOOK_CALL_BYTES = 4_000_000


class ToolHooks:
    """Calls one run's hooks: before a call, after it, for a preview, and to reconcile an unknown outcome."""

    def __init__(self, plugins: Plugins, hosts: Hosts, tenant: str, plan: Plan) -> None:
        self._plugins = plugins
        self._hosts = hosts
        self._tenant = tenant
        self._plan = plan
        self.has_before = bool(plugins.hooks["before_tool"]) or any(hook.before for hook in plan.hooks)

    async def before(self, call: pb.Call) -> tuple[str, str | None]:
        """The arguments to go on with and, if a hook wants the call approved, its reason."""
        approval_reason = None
        for plugin in self._plugins.hooks["before_tool"]:
            answer = await self._plugins.gate(plugin, call, returns=(str, NeedsApproval))
            if isinstance(answer, NeedsApproval):
                approval_reason = answer.reason[:MAX_REMARK_LENGTH]
            elif answer:
                call.arguments_json = answer
        for hook in self._plan.hooks:
            if hook.before:
                reply = await self._ask(hook.toolset, hook.owner, pb.HookCall(kind=pb.HOOK_KIND_BEFORE_TOOL, call=call))
                call.arguments_json = reply.needs_approval.arguments_json or reply.arguments_json or call.arguments_json
                if reply.HasField("needs_approval"):
                    approval_reason = reply.needs_approval.reason[:MAX_REMARK_LENGTH]
        return call.arguments_json, approval_reason

    async def after(self, call: pb.Call, output: pb.ToolOutput) -> pb.ToolOutput:
        """The result to show. A hook that blocks withholds it, since the call cannot be undone."""
        output = coerce(output)
        try:
            for plugin in self._plugins.hooks["after_tool"]:
                output = coerce(await self._plugins.gate(plugin, call, output, returns=pb.ToolOutput) or output, output)
            for hook in self._plan.hooks:
                if hook.after:
                    hook_call = pb.HookCall(kind=pb.HOOK_KIND_AFTER_TOOL, call=call, output=output)
                    reply = await self._ask(hook.toolset, hook.owner, hook_call)
                    output = coerce(reply.output, output) if reply.HasField("output") else output
        except Block as block:
            text = f"The tool ran, but its result was withheld: {block}"
            return pb.ToolOutput(content=[pb.Block(text=text)], is_error=output.is_error)
        await pdfs.read_result(output)
        return output

    async def preview(self, tool: BoundTool, call: pb.Call) -> str:
        try:
            reply = await self._ask(tool.origin, tool.owner, pb.HookCall(kind=pb.HOOK_KIND_PREVIEW, call=call))
        except Block as block:
            return f"No preview: {block}"
        return reply.preview[:MAX_REMARK_LENGTH]

    async def reconcile(self, tool: BoundTool, call: pb.Call) -> pb.ToolOutput | None:
        """The result of a call with an unknown outcome, if a host of its tool can confirm that it took effect."""
        try:
            reply = await self._ask(tool.origin, tool.owner, pb.HookCall(kind=pb.HOOK_KIND_RECONCILE, call=call))
        except Block:
            return None
        return reply.output if reply.HasField("output") and not reply.output.is_error else None

    async def _ask(self, toolset: str, owner: str, hook_call: pb.HookCall) -> pb.HookReply:
        hook_call.toolset = toolset
        # A frame over gRPC's default limit would end the stream that all of the host's tools share.
        if hook_call.ByteSize() > MAX_HOOK_CALL_BYTES:
            raise Block("the call and its result together are too large to show to a hook")
        own = (each for each in self._plan.tools if each.source == HOST and each.origin == toolset)
        called = (each for each in own if each.definition.name == hook_call.call.tool_name)
        about = next(called, BoundTool(origin=toolset, owner=owner))
        try:
            reply = await self._hosts.ask(self._tenant, about, hook_call)
        except TimeoutError:
            raise Block(f"the host of {toolset!r} did not answer its hook in time") from None
        asks_for_approval = hook_call.kind == pb.HOOK_KIND_BEFORE_TOOL and reply.HasField("needs_approval")
        if reply.HasField("block") and not asks_for_approval:
            raise Block(reply.block[:MAX_REMARK_LENGTH] or "no reason was given")
        return reply
