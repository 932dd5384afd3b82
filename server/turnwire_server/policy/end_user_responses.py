"""What an end user is sent: only what is listed here. A field that is added to the protocol is hidden until it is."""

import logging
from typing import Any

from google.protobuf.message import Message

from turnwire import v1 as pb
from turnwire_server.policy.caller import Caller
from turnwire_server.session.bound_tools import CALL_TOOL, HAND_OFF
from turnwire_server.session.waits import is_shut_out, may_decide
from turnwire_server.util.errors import Refused
from turnwire_server.util.ids import new_id
from turnwire_server.util.log_fields import log_fields

_CALL = "session_id run_id call_id tool_name arguments_json intent label expire_time child_run_id user_key"
SENT_FIELDS = {
    name: frozenset(fields.split())
    for name, fields in {
        "AskResponse": "session_id run_id text output_json receipt pending_approvals pending_calls messages "
        "next_page_token",
        "ForkSessionResponse": "session",
        "GetBlobResponse": "data",
        "GetRunResponse": "run",
        "GetSessionResponse": "session",
        "ListApprovalsResponse": "approvals next_page_token",
        "ListCallsResponse": "calls next_page_token",
        "ListMessagesResponse": "messages next_page_token",
        "ListRunsResponse": "runs next_page_token",
        "ListSessionsResponse": "sessions next_page_token",
        "RateRunResponse": "",
        "RunResponse": "acks events",
        "SearchSessionsResponse": "hits next_page_token",
        "SendResponse": "ack",
        "WatchResponse": "events",
        # The parts of those responses.
        "Ack": "request_id session_id run_id input_id after_sequence error aside_session_id",
        "Approval": f"{_CALL} approval_id tier cause reason preview earlier_preview origins said_since "
        "approvers excluded_approver",
        "ApprovalDecided": "approval_id verdict arguments_json tool_name",
        "AttemptStarted": "attempt",
        "Blob": "blob_id media_type size_bytes document_name text_start",
        "Block": "text image thinking tool_call tool_result blob document provider_tool_use citations",
        "CallSettled": "call_id",
        "Citation": "url title cited_text",
        "Compacted": "first_kept_sequence pinned_sequence collapsed_call_ids tokens_before tokens_after "
        "withheld_sequences withheld_call_ids",
        "Cost": "usd usd_by_model unpriced_models",
        "Coverage": "tools_available tools_invoked tools_unused models_used providers_used",
        "Delta": "text model_call block offset call_id tool_name",
        "Document": "media_type data name extracted_text page_count",
        "Estimate": "tokens cost_usd",
        "Event": "sequence run_id time run_queued run_started attempt_started step_started step_ended "
        "model_call_started model_call_ended message_added input_queued input_applied input_discarded tool_started "
        "tool_dispatched tool_returned tool_ended approval_requested approval_decided run_suspended model_switched "
        "retry_scheduled compacted abort_requested pause_requested todos_changed skills_changed run_ended "
        "call_waiting run_waiting call_unknown call_settled forked tool_handed_back tool_rerouted text_delta "
        "thinking_delta arguments_delta tool_progress preview_discarded handed_off run_scheduled run_rated "
        "tools_added",
        "Failure": "cause rate_limited orderly_shutdown",
        "Forked": "from_session_id to_session_id session_key",
        "HandedOff": "from_agent to_agent to_version",
        "Image": "media_type data",
        "InputQueued": "input_id steer content",
        "InputSettled": "input_id reason",
        "Message": "role content model label sequence message_id run_id",
        "ModelCallEnded": "model_call stop usage cost_usd latency_ms error unreported",
        "ModelCallStarted": "model_call model auxiliary",
        "ModelSwitched": "from_model to_model",
        "PendingCall": f"{_CALL} state create_time brought_by_request caller_may_resolve question",
        "Question": "kind mcp_server message schema_json url call_id in_flight",
        "ToolsAdded": "mcp_server",
        "PreviewDiscarded": "model_call",
        "ProviderToolUse": "tool_name input_json",
        "Rating": "score comment create_time",
        "Receipt": "stop_reason error steps attempts usage cost unreported tools tools_by_name coverage model_calls "
        "model_calls_by_stop model_latency_ms duration_ms settlements",
        "Refusal": "code message reason field",
        "RetryScheduled": "error retry_time",
        "RunEnded": "receipt text output_json",
        "RunInfo": "run_id session_id kind source state name model create_time after_sequence parent_run_id "
        "retry_of_run_id receipt aside_of_session_id user_key agent_version start_time hand_offs rating "
        "end_time retried_as_run_id",
        "RunSuspended": "approval_ids call_ids",
        "SearchHit": "session_id title sequence snippet user_key time",
        "Session": "session_id title user_key create_time last_sequence parent_session_id forked_from_session_id "
        "session_key",
        "Settlement": "call_id tool_name status in_doubt",
        "SkillsChanged": "names",
        "Step": "number name",
        "StopRequested": "",
        "Todo": "id text status",
        "TodosChanged": "todos",
        "ToolCall": "call_id tool_name arguments_json truncated",
        "ToolDispatched": "call_id delivery earlier_call_id",
        "ToolEnded": "result invalid child_run unreachable",
        "ToolHandedBack": "call_id started",
        "ToolProgress": "call_id text",
        "ToolResult": "call_id tool_name status content truncated in_doubt repeat_of_call_id internal",
        "ToolReturned": "call_id status",
        "ToolStats": "total ok error blocked skipped aborted timeout unknown invalid latency_ms unreachable",
        "ToolStarted": "call_id tool_name arguments_json intent label again",
        "Usage": "input_tokens output_tokens cache_read_tokens cache_write_tokens reasoning_tokens unreported_calls "
        "web_searches",
        "ValueOrigin": "argument value source tool_name call_id step user_said",
    }.items()
}
"""By message, the fields that are sent. `prune` has the few that depend on their values."""

SENT_REFUSALS = frozenset(
    [
        "AGENT_ARCHIVED",
        "AGENT_NOT_FOUND",
        "APPROVAL_NOT_FOUND",
        "APPROVAL_SETTLED",
        "BACKLOG_FULL",
        "BLOB_NOT_FOUND",
        "CALL_NOT_DISPATCHED",
        "CALL_NOT_FOUND",
        "CALL_SETTLED",
        "CURSOR_OUT_OF_RANGE",
        "FORBIDDEN",
        "INPUT_BLOCKED",
        "INSIDE_A_STEP",
        "INTERNAL",
        "INVALID_FIELD",
        "LIMIT_EXCEEDED",
        "NO_MODEL",
        "NO_SESSION_KEY",
        "NOTHING_TO_CONTINUE",
        "NOTHING_TO_FORK",
        "REQUEST_ID_REUSED",
        "RUN_ENDED",
        "RUN_NOT_ENDED",
        "RUN_NOT_FOUND",
        "RUN_QUEUED",
        "RUN_SCHEDULED",
        "SESSION_BUSY",
        "SESSION_KEY_MOVED",
        "SESSION_NOT_FOUND",
        "SHUTTING_DOWN",
        "SUB_AGENT",
    ]
)
"""The reasons whose message is sent, unless it is about a part of the agent that only the config can set."""

_TOOLS_WITH_NOTES = (HAND_OFF, "schedule_turn", CALL_TOOL, f"turnwire_{CALL_TOOL}")
"""A model writes their arguments for another model, and about the user. A wrapper that is not valid may hold such."""
_FAILED_CALLS = {
    pb.TOOL_STATUS_BLOCKED: "This was not allowed, and was not done.",
    pb.TOOL_STATUS_SKIPPED: "This was skipped.",
    pb.TOOL_STATUS_ABORTED: "This was stopped.",
    pb.TOOL_STATUS_UNKNOWN: "It is not yet known whether this was done.",
}
_FAILED_RUNS = {
    pb.STOP_REASON_BUDGET_EXCEEDED: "A limit on spending or time has been reached.",
    pb.STOP_REASON_BLOCKED: "This request cannot be answered.",
    pb.STOP_REASON_REFUSED: "This request cannot be answered.",
}
_FAILED = "Something went wrong on our side."

logger = logging.getLogger(__name__)


def prune(message: Any, caller: Caller, run_id: str = "") -> None:
    """Removes, at any depth, what is not sent. An event that loses its kind keeps its sequence, so there is no gap."""
    name = message.DESCRIPTOR.name
    sent = SENT_FIELDS[name]
    run_id = message.run_id if "run_id" in sent else run_id
    for field, value in message.ListFields():
        if field.name not in sent or _is_note(value):
            message.ClearField(field.name)
        elif field.message_type is None or field.message_type.name not in SENT_FIELDS:
            continue  # Text, a number, a time or a map of counts.
        elif isinstance(value, Message):
            prune(value, caller, run_id)
        else:
            for index in reversed(range(len(value))):
                if _is_note(value[index]):
                    del value[index]
                else:
                    prune(value[index], caller, run_id)
    match name:
        case "ToolResult" if message.status != pb.TOOL_STATUS_OK:
            del message.content[:]
            failed = "This failed, and may have been done even so." if message.in_doubt else "This failed."
            message.content.add(text=_FAILED_CALLS.get(message.status, failed))
        case "ToolResult" if message.internal or message.tool_name == HAND_OFF:
            del message.content[:]
            message.content.add(text="Done." if message.internal else "Handed off.")
        case "ToolCall" | "ToolStarted" | "ApprovalDecided" if message.tool_name in _TOOLS_WITH_NOTES:
            message.arguments_json = "{}"
        case "Event" if message.arguments_delta.tool_name in _TOOLS_WITH_NOTES:
            message.ClearField("arguments_delta")
        case "Message" if message.label == "dead_letter":
            del message.content[:]
            message.content.add(text=_FAILED)
        case "Failure":
            message.message = f"{_FAILED} Reference: {run_id}"
        case "Receipt" if message.HasField("error") and message.stop_reason in _FAILED_RUNS:
            message.error.message = f"{_FAILED_RUNS[message.stop_reason]} Reference: {run_id}"
        case "Approval":
            _prune_approval(message, caller)
        case "Refusal":
            message.message = _refusal_text(message.reason, message.field, message.message)


def hide_others_ratings(response: Message, caller: Caller) -> None:
    """What staff think of a run is never sent, whatever the agent allows."""
    for run in [response.run] if isinstance(response, pb.GetRunResponse) else getattr(response, "runs", ()):
        if run.rating.principal != caller.principal:
            run.ClearField("rating")
    for event in getattr(response, "events", ()):
        if event.HasField("run_rated") and event.run_rated.principal != caller.principal:
            event.ClearField("run_rated")


def _prune_approval(approval: pb.Approval, caller: Caller) -> None:
    """Its grounds are written for whoever decides. An end user learns whether that is them, and not who else it is."""
    if not may_decide(approval, caller.principal, caller.scopes, bool(caller.end_user)):
        for name in ("reason", "preview", "earlier_preview", "origins"):
            approval.ClearField(name)
        if approval.tool_name in _TOOLS_WITH_NOTES:
            approval.arguments_json = "{}"
    is_excluded = is_shut_out(approval, caller.principal, bool(caller.end_user))
    approval.excluded_approver = caller.principal if is_excluded else ""
    approval.ClearField("approvers")


def as_told(refusal: Refused) -> Refused:
    text = _refusal_text(refusal.reason, refusal.field, str(refusal))
    return Refused(refusal.code, refusal.reason, text, refusal.field, refusal.retry_after)


def _is_note(value: object) -> bool:
    return isinstance(value, pb.Message) and value.role == pb.ROLE_NOTE


def _refusal_text(reason: str, field: str, text: str) -> str:
    is_about_config = field.startswith("agent.") and not field.startswith(("agent.name", "agent.deferred_tools"))
    if reason == "AGENT_NOT_FOUND":
        return text.partition("; the agents are")[0]  # Its hint names those for staff too.
    if reason in SENT_REFUSALS and not is_about_config:
        return text
    reference = new_id("ref")
    logger.warning("an end user was refused: %s", text, extra=log_fields("end_user_refused", reference=reference))
    return f"{_FAILED} Reference: {reference}"
