"""Translates one run's events into a reply of a chat."""

from collections.abc import Set

from turnwire import v1 as pb
from turnwire_server.api.http.chat.drafts import Draft
from turnwire_server.api.http.chat.event_writer import EventWriter, compact_json, for_javascript
from turnwire_server.api.http.chat.sources import sources_in
from turnwire_server.policy.caller import Caller
from turnwire_server.session.content import calls_of, is_skipped_repeat
from turnwire_server.session.excerpts import for_display
from turnwire_server.session.pending import Pending, opened_by
from turnwire_server.session.questions import question_of
from turnwire_server.session.waits import Request, Wait, may_decide
from turnwire_server.util.wording import short_name

FINISHED = (
    pb.STOP_REASON_COMPLETED,
    pb.STOP_REASON_PAUSED,
    pb.STOP_REASON_ABORTED,
    pb.STOP_REASON_STEP_LIMIT,
    pb.STOP_REASON_OUTPUT_LIMIT,
)
"""The ways for a run to end that a chat does not show as an error."""
_QUESTION_TOOLS = {
    pb.QUESTION_KIND_SIGN_IN: "sign_in",
    pb.QUESTION_KIND_FORM: "ask_user",
    pb.QUESTION_KIND_VISIT: "open_page",
}


class ReplyTranslator:
    """Is given a run's events in order, and calls an `EventWriter` for each that a chat shows.

    Approvals and waiting calls are put to the client only by `pause`, so a replay asks nothing that is settled.
    """

    def __init__(self, writer: EventWriter, shown_call_ids: Set[str]) -> None:
        self.ended = False
        self.pending = Pending()
        self._writer = writer
        self._draft = Draft(writer)
        self._model_call = 0
        self._shown_call_ids = set(shown_call_ids)
        self._calls: dict[str, pb.ToolStarted] = {}
        self._unstarted: dict[str, pb.ToolCall] = {}
        self._denials: dict[str, str] = {}
        """By call id, the approval that was refused."""

    def add(self, event: pb.Event) -> None:
        settled = self.pending.add(event)
        if facts := _facts_in(event):
            self._writer.describe_reply(**facts)
        match kind := event.WhichOneof("kind"):
            case "model_call_started" if not event.model_call_started.auxiliary:
                self._model_call = event.model_call_started.model_call
                self._draft.try_again()
            case "text_delta" | "thinking_delta" | "arguments_delta":
                self._add_delta(kind, getattr(event, kind))
            case "message_added" if event.message_added.role == pb.ROLE_ASSISTANT and self._model_call:
                self._add_step(event.message_added, event.sequence)
            case "tool_started":
                self._show(_as_shown(event.tool_started.call_id, event.tool_started))
            case "approval_decided" if settled:
                self._decided(settled, event.approval_decided)
            case "tool_returned" if settled and settled.is_question:
                is_answered = event.tool_returned.status == pb.TOOL_STATUS_OK
                self._writer.result(settled.id, "Answered." if is_answered else "Not answered.", failed=not is_answered)
            case "tool_returned" if settled and settled.request.child_run_id:
                self._writer.result(shown_id(settled), "Passed to the sub-agent.", failed=False)
            case "tool_ended":
                self._end_call(event.tool_ended.result)
            case "run_ended":
                self._end(event.run_ended)
            case _ if wait := opened_by(event):
                self._show_waiting(wait)

    def add_stored(self, message: pb.Message, sequence: int) -> None:
        """A step or its results, where there are no events of the run that made them."""
        if message.role == pb.ROLE_ASSISTANT:
            self._add_step(message, sequence)
        for block in message.content:
            if block.HasField("tool_result"):
                self._end_call(block.tool_result)

    def pause(self, caller: Caller, *, has_user: bool) -> None:
        self._writer.describe_reply(state="waiting")
        asked = [(self._calls[shown_id(wait)], wait.request) for wait in self.pending]
        approvals = []
        for call, request in asked:
            if not isinstance(request, pb.Approval):
                continue
            is_theirs = may_decide(request, caller.principal, caller.scopes, has_user)
            self._writer.describe_call(call.call_id, approval="asked" if is_theirs else "for_staff")
            # A page that only lacks the scope is still shown what the run waits for.
            if may_decide(request, caller.principal, ["approve"], has_user):
                approvals.append((call, request))
            else:
                self._writer.waits_for_others(call)
        calls = [(call, request) for call, request in asked if isinstance(request, pb.PendingCall)]
        # An end user's page would be refused if it answered a call that waits for, say, a bank.
        self._writer.pause(
            approvals, [call for call, request in calls if request.caller_may_resolve or caller.user_key is None]
        )

    def _add_delta(self, kind: str, delta: pb.Delta) -> None:
        if delta.model_call != self._model_call:
            return
        if kind == "arguments_delta":
            self._draft.add_arguments(delta)
        else:
            self._draft.add_text("text" if kind == "text_delta" else "reasoning", delta)

    def _add_step(self, reply: pb.Message, sequence: int) -> None:
        self._settle(reply)
        self._unstarted = {call.call_id: call for call in calls_of(reply.content)}
        for source in sources_in(reply, sequence):
            self._writer.source(source)

    def _settle(self, reply: pb.Message) -> None:
        self._draft.settle(reply)
        self._draft = Draft(self._writer)
        self._model_call = 0

    def _show(self, call: pb.ToolStarted) -> None:
        self._calls[call.call_id] = call
        if call.call_id not in self._shown_call_ids:
            self._writer.call(call)

    def _show_waiting(self, wait: Wait) -> None:
        """A question or a sub-agent's call is in no reply of this run, so it is shown as a call of its own."""
        call = _as_call(wait) if wait.is_question else _as_shown(shown_id(wait), wait.request)
        if self._calls.get(call.call_id) != call:
            self._show(call)

    def _decided(self, approval: Wait, decided: pb.ApprovalDecided) -> None:
        call = self._calls[shown_id(approval)]
        self._writer.describe_call(call.call_id, approval=short_name(pb.Verdict, decided.verdict))
        if decided.arguments_json:
            call.arguments_json = decided.arguments_json
            self._writer.call(call)
        if approval.request.child_run_id and decided.verdict == pb.VERDICT_APPROVED:
            self._writer.result(call.call_id, "Approved, and passed to the sub-agent.", failed=False)
        elif approval.request.child_run_id:
            self._writer.denied(call.call_id, approval.id, "Not approved.")
        elif decided.verdict in (pb.VERDICT_DENIED, pb.VERDICT_EXPIRED):
            self._denials[call.call_id] = approval.id

    def _end_call(self, result: pb.ToolResult) -> None:
        text = for_display(result.content)
        if result.call_id not in self._calls and (call := self._unstarted.get(result.call_id)):
            self._show(
                pb.ToolStarted(call_id=call.call_id, tool_name=call.tool_name, arguments_json=call.arguments_json)
            )
        if is_skipped_repeat(result):
            self._writer.describe_call(result.call_id, isRepeat=True)
        if approval_id := self._denials.get(result.call_id):
            self._writer.denied(result.call_id, approval_id, text)
        elif result.call_id in self._calls:
            self._writer.result(result.call_id, text, failed=result.status != pb.TOOL_STATUS_OK)

    def _end(self, ended: pb.RunEnded) -> None:
        self.ended = True
        self._settle(pb.Message())
        reason = short_name(pb.StopReason, ended.receipt.stop_reason)
        if ended.receipt.stop_reason in FINISHED:
            self._writer.describe_reply(state=reason)
            self._writer.finish(ended)
        else:
            error = ended.receipt.error.message or f"the run ended: {reason}"
            self._writer.describe_reply(state="failed", error=error)
            self._writer.fail(reason.upper(), error)


def _facts_in(event: pb.Event) -> dict[str, object]:
    """What an event changes in its reply's metadata."""
    match event.WhichOneof("kind"):
        case "run_started" if event.run_started.source in (pb.RUN_SOURCE_ASIDE, pb.RUN_SOURCE_SCHEDULE):
            return {"state": "working", "source": short_name(pb.RunSource, event.run_started.source)}
        case "run_queued" | "run_started" | "attempt_started":
            return {"state": "working"}
        case "retry_scheduled":
            return {"state": "retrying"}
        case "run_rated":
            return {"rating": event.run_rated.score}
    return {}


def _as_shown(call_id: str, call: pb.ToolStarted | Request) -> pb.ToolStarted:
    return pb.ToolStarted(
        call_id=call_id, tool_name=call.tool_name, arguments_json=call.arguments_json, label=call.label
    )


def _as_call(wait: Wait) -> pb.ToolStarted:
    """A page that can answer `ask_user` can answer a form of one field."""
    asked = question_of(wait)
    shown: dict[str, object] = {"question": asked.message, "server": asked.mcp_server}
    if asked.kind == pb.QUESTION_KIND_FORM:
        shown["schema"] = for_javascript(asked.schema_json)
    else:
        shown["url"] = asked.url
    return pb.ToolStarted(call_id=wait.id, tool_name=_QUESTION_TOOLS[asked.kind], arguments_json=compact_json(shown))


def shown_id(wait: Wait) -> str:
    """The id of the call that a chat shows this wait on."""
    return wait.id if wait.request.child_run_id else wait.request.call_id
