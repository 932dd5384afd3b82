"""Turns the protocol's events, receipts and approvals into lines for people."""

import json
from collections.abc import Iterable, Mapping
from datetime import UTC

from google.protobuf.timestamp_pb2 import Timestamp

from turnwire import v1 as pb
from turnwire_server.cli import questions
from turnwire_server.cli.forms import Form
from turnwire_server.cli.terminal import Style, one_line, safe
from turnwire_server.session.call_messages import settled_by
from turnwire_server.session.content import is_skipped_repeat, late_result_of
from turnwire_server.session.pending import opened_by
from turnwire_server.session.questions import LINK_SECONDS, is_question_id
from turnwire_server.session.waits import REPEAT_CAUSES, Wait
from turnwire_server.util.approval_wording import SAID_SINCE, grounds, has_new_preview
from turnwire_server.util.wording import (
    attachment,
    call_status,
    count,
    duration,
    real_outcome,
    settlements,
    visible,
    with_reason,
    word,
)

Line = tuple[str, Style]
_WANTS = {pb.QUESTION_KIND_SIGN_IN: "a sign-in", pb.QUESTION_KIND_VISIT: "a visit to its page"}
_ANSWERS = {pb.TOOL_STATUS_OK: "answered", pb.TOOL_STATUS_ERROR: "declined"}


def when(time: Timestamp) -> str:
    return f"{time.ToDatetime(UTC).astimezone():%Y-%m-%d %H:%M:%S}"


def content(blocks: Iterable[pb.Block]) -> str:
    return "\n".join(filter(None, map(_block, blocks)))


def _block(block: pb.Block) -> str:
    match block.WhichOneof("kind"):
        case "image" | "document" | "blob":
            return f"[{attachment(block)}]"
        case "provider_tool_use" if block.provider_tool_use.input_json:
            return f"→ {block.provider_tool_use.tool_name} {block.provider_tool_use.input_json}"
        case "tool_call":
            return f"→ {block.tool_call.tool_name} {block.tool_call.arguments_json}"
        case "tool_result":
            result = block.tool_result
            status = "" if result.status == pb.TOOL_STATUS_OK else f" ({call_status(result)})"
            return f"← {result.tool_name}{status}: {content(result.content)}"
    return block.text


def sources(reply: pb.Message) -> list[str]:
    """A line for each web page that a reply cites."""
    pages = {each.url: each.title for block in reply.content for each in block.citations}
    return [one_line(f"source: {url} {title}", 1000) for url, title in pages.items()]


def event_line(event: pb.Event) -> Line | None:
    """One line, for the events that someone who watches a run wants to know of."""
    match event.WhichOneof("kind"):
        case "run_queued":
            return "queued behind another run of this session", "yellow"
        case "run_scheduled":
            later = event.run_scheduled
            return f"scheduled for {when(later.start_time)}, in session {later.session_id}", "yellow"
        case "handed_off":
            handed = event.handed_off
            return one_line(with_reason(f"handed off to {handed.to_agent}@{handed.to_version}", handed.note)), "green"
        case "step_started" if event.step_started.name:
            return one_line(f"step {event.step_started.name}"), "dim"
        case "message_added" if event.message_added.label == "skipped":
            return one_line(content(event.message_added.content)), "dim"
        case "tool_started":
            call = event.tool_started
            why = f"  ({one_line(call.intent, 80)})" if call.intent else ""
            again = "  (meant as a repeat)" if call.again else ""
            return one_line(f"→ {call.tool_name} {call.arguments_json}") + again + why, "cyan"
        case "tool_progress":
            return one_line(f"… {event.tool_progress.text}"), "dim"
        case "tool_ended" if is_skipped_repeat(event.tool_ended.result):
            earlier = event.tool_ended.result.repeat_of_call_id
            return one_line(f"← {event.tool_ended.result.tool_name} (skipped): it repeats {earlier}"), "dim"
        case "tool_ended":
            return _result_line(event.tool_ended.result)
        case "message_added" if event.message_added.HasField("late_result"):
            line, style = _result_line(late_result_of(event.message_added))
            return f"late result {line}", style
        case "input_queued":
            kind = "steer" if event.input_queued.steer else "follow-up"
            return one_line(f"{kind}: {content(event.input_queued.content)}"), "green"
        case "input_discarded":
            return one_line(f"queued input was discarded: {event.input_discarded.reason}"), "yellow"
        case "call_unknown":
            return f"to say what happened: turnwire calls resolve {event.call_unknown.call_id} RESULT", "yellow"
        case "tool_returned" if is_question_id(event.tool_returned.call_id):
            return (
                f"{event.tool_returned.call_id} was {_ANSWERS.get(event.tool_returned.status, 'not answered')}",
                "dim",
            )
        case "tools_added":
            return one_line(f"the run now has the tools of {event.tools_added.mcp_server}"), "green"
        case "tool_returned" if event.tool_returned.resolved_by or event.tool_returned.status:
            returned = event.tool_returned
            resolved = f"{returned.call_id} resolved by {one_line(settled_by(returned))}"
            return with_reason(resolved, real_outcome(returned.status)), "dim"
        case "approval_decided":
            decided = event.approval_decided
            by = one_line(f"by {decided.approver or decided.principal}") if decided.principal else ""
            line = one_line(with_reason(f"{word(pb.Verdict, decided.verdict)} {by}".strip(), decided.reason))
            return line, "green" if decided.verdict == pb.VERDICT_APPROVED else "yellow"
        case "model_switched":
            switch = event.model_switched
            return one_line(f"{switch.from_model} could not answer; trying {switch.to_model}"), "yellow"
        case "retry_scheduled":
            retry = event.retry_scheduled
            delay = duration(max(retry.retry_time.ToMilliseconds() - event.time.ToMilliseconds(), 0))
            return f"retrying in {delay}: {failure(retry.error)}", "yellow"
        case "compacted":
            return compaction(event.compacted), "dim"
        case "leak_detected":
            return f"the reply leaked the model's internal format: {event.leak_detected.action}", "yellow"
        case "abort_requested" | "pause_requested" as kind:
            request = getattr(event, kind)
            asked = f"{kind.removesuffix('_requested')} asked for by {request.principal}"
            return one_line(with_reason(asked, request.reason)), "dim"
        case "skills_changed":
            return one_line(f"skills: {', '.join(event.skills_changed.names) or 'none'}"), "dim"
        case "warning":
            return one_line(f"warning: {event.warning.message}", 1000), "yellow"
        case "approval_requested":
            return None  # One line is too little to decide by: see `approval`.
    return (_waiting(wait), "yellow") if (wait := opened_by(event)) else None


def rating(given: pb.Rating) -> str:
    return with_reason(f"{given.score:g} by {given.principal}", given.comment)


def _result_line(result: pb.ToolResult) -> Line:
    return one_line(_block(pb.Block(tool_result=result))), "dim" if result.status == pb.TOOL_STATUS_OK else "yellow"


def _waiting(wait: Wait) -> str:
    call = wait.request
    if wait.is_question:
        asked = questions.asked_in(wait)
        return one_line(f"{_wants(asked)}, as {wait.id}: {asked.message}")
    if not questions.is_for_the_user(call):
        return f"{one_line(call.tool_name)} waits for {wait.kind.awaited}, as {wait.id}"
    choices = (f"  {number}. {one_line(choice)}" for number, choice in enumerate(questions.choices(call), 1))
    return "\n".join([str(json.loads(call.arguments_json).get("question", "")), *choices])


def _wants(asked: pb.Question) -> str:
    return f"MCP server {asked.mcp_server} asks for {_WANTS.get(asked.kind, 'an answer')}"


def question(call: pb.PendingCall) -> str:
    """Describes an MCP server's question. Its address is whole and has a line of its own, to be clicked or copied."""
    asked, form = call.question, Form(call.question.schema_json)
    facts = {"message": asked.message, "fields": "\n".join(map(form.describe, form.left))}
    facts |= {"for": one_line(f"{call.tool_name} {call.arguments_json}"), "user": call.user_key}
    link_note = (
        f", but this link in {LINK_SECONDS // 60} minutes"
        if asked.kind == pb.QUESTION_KIND_SIGN_IN and asked.url
        else ""
    )
    facts |= {"expires": when(call.expire_time) + link_note, "id": call.call_id}
    return "\n".join(filter(None, [one_line(_wants(asked)), *_labelled(facts), asked.url]))


def failure(error: pb.Failure) -> str:
    return one_line(error.message, 1000) + (f" ({word(pb.FailureCause, error.cause)})" if error.cause else "")


def compaction(compacted: pb.Compacted) -> str:
    return f"compacted the history from about {compacted.tokens_before:,} tokens to {compacted.tokens_after:,}"


def approval(request: pb.Approval, *, with_run: bool = False) -> str:
    """Describes a call that needs approval. People decide by this, so nothing is cut or can pass for a label."""
    facts = {"arguments": request.arguments_json, "intent": request.intent, "preview": request.preview}
    if has_new_preview(request):
        facts |= {"preview": "", "was": request.earlier_preview or "(nothing)", "now": request.preview or "(nothing)"}
    metadata = json.dumps(dict(sorted(request.metadata.items())), ensure_ascii=False) if request.metadata else ""
    facts |= {"user": request.user_key, "metadata": metadata}
    facts |= {"why": request.reason} | {label: "\n".join(each) for label, each in grounds(request).items()}
    lines = [needs_approval(request), *_labelled(facts)]
    for effect in request.earlier_effects:
        lines += _labelled({"earlier": f"{effect_state(effect)}, {when(effect.create_time)}, {effect.call_id}"})
        details = {"arguments": effect.arguments_json, "result": effect.result_text}
        details["tool"] = "" if effect.tool_name == request.tool_name else effect.tool_name
        details["user"] = "" if effect.user_key == request.user_key else effect.user_key
        lines += _labelled(details, indent=4)
    if request.earlier_effects and (unlisted := request.earlier_effect_count - len(request.earlier_effects)) > 0:
        lines += _labelled({"earlier": f"and {unlisted:,} more"})
    lines += _labelled({"expires": when(request.expire_time), "id": request.approval_id})
    lines += _labelled({"run": request.run_id if with_run else ""})
    if request.said_since:  # Last, and so next to the question.
        lines.append(f"! {SAID_SINCE}:")
        lines += (line for text in request.said_since for line in _labelled({">": text}))
    return "\n".join(lines)


def needs_approval(request: pb.Approval) -> str:
    warning = ", and may repeat an earlier call" if request.cause in REPEAT_CAUSES else ""
    if request.cause == pb.APPROVAL_CAUSE_PREVIEW_CHANGED:
        warning = " again, since its preview has changed"
    return f"{one_line(request.tool_name)} needs approval{warning}"


def _labelled(facts: Mapping[str, str], indent: int = 2) -> list[str]:
    """Further lines of a value begin under its first, to the right of every label."""
    margin = "\n" + " " * (indent + 11)
    values = {label: visible(safe(value)).replace("\n", margin) for label, value in facts.items() if value}
    return [f"{'':{indent}}{label:<10} {value}" for label, value in values.items()]


def effect_state(effect: pb.Effect) -> str:
    by = f" (settled by {one_line(effect.settled_by)})" if effect.settled_by else ""
    return (word(pb.EffectState, effect.state) if effect.state else "had no effect") + by


def outcome(receipt: pb.Receipt) -> Line:
    """Why a run ended."""
    reason = word(pb.StopReason, receipt.stop_reason)
    if receipt.HasField("error"):
        return f"{reason}: {failure(receipt.error)}", "red"
    return reason, "green" if receipt.stop_reason == pb.STOP_REASON_COMPLETED else "yellow"


def spending(receipt: pb.Receipt) -> str:
    """A receipt in one line: steps, calls, tokens, cost and time."""
    usage = receipt.usage
    tools = receipt.tools
    parts = [count(receipt.steps, "step")]
    if tools.total:
        statuses = ("error", "blocked", "skipped", "aborted", "timeout", "unknown")
        others = ", ".join(f"{number} {status}" for status in statuses if (number := getattr(tools, status)))
        parts.append(count(tools.total, "tool call") + (f" ({others})" if others else ""))
    parts += map(one_line, settlements(receipt))
    if receipt.model_calls > usage.unreported_calls:
        parts.append(f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out")
    if usage.web_searches:
        parts.append(f"{usage.web_searches:,} web search{'es' * (usage.web_searches > 1)}")
    if usage.unreported_calls:
        parts.append(f"{count(usage.unreported_calls, 'model call')} reported no usage")
    if receipt.model_calls:
        parts.append(cost(receipt.cost) if receipt.cost.HasField("usd") else "cost unknown")
    if receipt.unreported.cost_usd:
        parts.append(f"an estimated ${receipt.unreported.cost_usd} unreported")
    return " · ".join([*parts, duration(receipt.duration_ms)])


def cost(spent: pb.Cost) -> str:
    return f"${spent.usd}" + (f" without {', '.join(spent.unpriced_models)}" if spent.unpriced_models else "")
