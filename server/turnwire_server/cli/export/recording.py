"""Reads from a session's events what is needed to run it again."""

from dataclasses import dataclass, field

from turnwire import Client, text_of
from turnwire import v1 as pb
from turnwire_server.session.pending import Pending
from turnwire_server.session.waits import REPEAT_CAUSES


@dataclass
class ModelCall:
    """One request of a step, and what came of it."""

    reply: pb.Message | None = None
    ended: pb.ModelCallEnded = field(default_factory=pb.ModelCallEnded)


@dataclass
class RecordedRun:
    """One run of an agent."""

    info: pb.RunInfo
    input: str = ""
    model_calls: list[ModelCall] = field(default_factory=list)
    messages: list[pb.Message] = field(default_factory=list)
    results: dict[str, pb.ToolResult] = field(default_factory=dict)
    """By call id."""
    approved_tools: set[str] = field(default_factory=set)
    approved_arguments: dict[str, str] = field(default_factory=dict)
    """By call id, where an approver changed them."""
    approved_repeats: set[str] = field(default_factory=set)
    """The ids of the calls that were approved though they might repeat another."""
    has_asked: bool = False
    """Whether an MCP server put a question to the user."""
    receipt: pb.Receipt = field(default_factory=pb.Receipt)
    gaps: dict[str, None] = field(default_factory=dict)
    """What happened that a replay leaves out, each once and in order."""
    _pending: Pending = field(default_factory=Pending)
    _open_call: ModelCall = field(default_factory=ModelCall)

    def take(self, event: pb.Event) -> None:
        settled = self._pending.add(event)
        match event.WhichOneof("kind"):
            case "model_call_started":
                self._open_call = ModelCall()
                if not event.model_call_started.auxiliary:
                    self.model_calls.append(self._open_call)
            case "model_call_ended":
                self._open_call.ended = event.model_call_ended
            case "message_added":
                self._take_message(event.message_added)
            case "tool_ended":
                result = event.tool_ended.result
                self.results[result.call_id] = result
                self.messages.append(pb.Message(role=pb.ROLE_TOOL, content=[pb.Block(tool_result=result)]))
            case "approval_decided" if settled and event.approval_decided.verdict == pb.VERDICT_APPROVED:
                self.approved_tools.add(settled.request.tool_name)
                if isinstance(settled.request, pb.Approval) and settled.request.cause in REPEAT_CAUSES:
                    self.approved_repeats.add(settled.request.call_id)
                if arguments := event.approval_decided.arguments_json:
                    self.approved_arguments[settled.request.call_id] = arguments
            case "call_waiting":
                self.has_asked |= event.call_waiting.HasField("question")
            case "run_ended":
                self.receipt = event.run_ended.receipt
        self.gaps |= dict.fromkeys(_gaps(event))

    def _take_message(self, message: pb.Message) -> None:
        if message.role == pb.ROLE_ASSISTANT:
            self._open_call.reply = message
            self.messages.append(message)
        elif message.role == pb.ROLE_USER and not self.model_calls:
            self.input = "\n\n".join(filter(None, (self.input, text_of(message.content))))


def _gaps(event: pb.Event) -> list[str]:
    """What this event tells of that a replay leaves out."""
    result = event.tool_ended.result
    block_kinds = {block.WhichOneof("kind") for block in (*event.message_added.content, *result.content)}
    stop_reason = event.run_ended.receipt.stop_reason
    happened = {
        "a steer or a follow-up": event.HasField("input_applied"),
        "an MCP server's question": event.call_waiting.HasField("question"),
        "a hand-off": event.HasField("handed_off"),
        "an abort or a pause": event.HasField("abort_requested") or event.HasField("pause_requested"),
        "an image, a document or a text of over 1 MiB": block_kinds & {"image", "document", "blob"},
        "a tool's deadline": result.status == pb.TOOL_STATUS_TIMEOUT,
        "the run's budget": stop_reason == pb.STOP_REASON_BUDGET_EXCEEDED,
        "the scanner or the plugin that blocked the run": stop_reason == pb.STOP_REASON_BLOCKED,
        "the output schema": event.run_ended.output_json,
    }
    return [f"{what} is not replayed" for what, did in happened.items() if did]


async def read_runs(client: Client, session_id: str) -> list[RecordedRun]:
    """The session's runs of agents, oldest first."""
    runs: dict[str, RecordedRun] = {}
    async for event in client.watch(session_id, stop_at_end=True):
        if event.run_started.kind == pb.RUN_KIND_AGENT:
            runs[event.run_id] = RecordedRun(event.run_started)
        elif run := runs.get(event.run_id):
            run.take(event)
    return list(runs.values())
