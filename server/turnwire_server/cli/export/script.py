"""Writes recorded runs as a pytest file. All that came from the session is written as a literal, and never as code."""

import json
import re
from collections.abc import Iterator
from typing import Any

from turnwire import text_of
from turnwire import v1 as pb
from turnwire.testing import call_statuses
from turnwire_server import schemas
from turnwire_server.cli.export.recording import ModelCall, RecordedRun
from turnwire_server.policy.agents import DEFAULT_MAX_STEPS
from turnwire_server.session.calls import AGAIN, INTENT
from turnwire_server.session.content import calls_of
from turnwire_server.util.wording import word

INDENT = "    "
ENOUGH_FAILURES = 20
"""To use up a run's retries."""
_HTTP_STATUSES = {
    pb.FAILURE_CAUSE_AUTH: 401,
    pb.FAILURE_CAUSE_QUOTA: 402,
    pb.FAILURE_CAUSE_CAPACITY: 503,
    pb.FAILURE_CAUSE_CONTEXT_OVERFLOW: 413,
    pb.FAILURE_CAUSE_INVALID_REQUEST: 400,
    pb.FAILURE_CAUSE_NOT_FOUND: 404,
    pb.FAILURE_CAUSE_TIMEOUT: 408,
}
_STOPS = {pb.MODEL_STOP_LENGTH: "length", pb.MODEL_STOP_REFUSAL: "refusal"}


def test_file(
    session_id: str, runs: list[RecordedRun], user_key: str, writes: set[str], tools: str | None, deps: str | None
) -> str:
    """`writes` had effects. `tools` is the MODULE:NAME of the tools that really run, and `deps` that of their deps."""
    tools_name = (tools or "").partition(":")[2]
    options = [f"user_key={user_key!r}"] if user_key else []
    if deps:
        options.append(f"deps={deps.partition(':')[2]}")
    body = ["CALLS = [", *(f"{INDENT}{call}," for run in runs for call in _recorded_calls(run)), "]"]
    for number, run in enumerate(runs, 1):
        body += ["", f"SCRIPT_{number} = [", *(f"{INDENT}{answer}," for answer in _answers(run)), "]"]
    body += ["", "", f"def test_{re.sub(r'[^0-9A-Za-z]', '_', session_id)}(turnwire):"]
    with_writes = f", writes={sorted(writes)!r}" if writes else ""
    body.append(f"{INDENT}replay = Replay(turnwire.client, CALLS, tools={tools_name or '[]'}{with_writes})")
    for number, run in enumerate(runs, 1):
        body += ["", *(INDENT + line for line in _turn(run, number, options))]
    used = [name for name in ("Call", "Failure", "RecordedCall") if re.search(rf"\b{name}\(", "\n".join(body))]
    used += ["Replay", *["Reply"] * ("Reply(" in "\n".join(body)), "call_statuses"]
    head = [
        '"""A recorded session. The test passes while it goes as it did then: edit it to say what should happen."""',
        "",
        *sorted(f"from {each.replace(':', ' import ')}" for each in (tools, deps) if each),
        "from turnwire import v1 as pb",
        f"from turnwire.testing import {', '.join(used)}",
        "",
    ]
    return "\n".join([*head, *body, ""])


def _turn(run: RecordedRun, number: int, options: list[str]) -> Iterator[str]:
    receipt = run.receipt
    arguments = [repr(run.input), *options] if run.input else [*options]
    if run.info.metadata:
        arguments.append(f"metadata={dict(sorted(run.info.metadata.items()))!r}")
    if receipt.stop_reason == pb.STOP_REASON_STEP_LIMIT and (limit := re.search(r"\d+", receipt.error.message)):
        arguments.append(f"max_steps={limit[0]}")
    elif receipt.steps > DEFAULT_MAX_STEPS:
        arguments.append(f"max_steps={receipt.steps}")
    for gap in run.gaps:
        yield f"# This turn may go otherwise: {gap}."
    yield f"turnwire.model.script = SCRIPT_{number}"
    yield f"result = replay.ask({', '.join(arguments)})"
    yield f"assert call_statuses(result.messages) == {call_statuses(run.messages)!r}"
    yield f"assert result.receipt.stop_reason == pb.{pb.StopReason.Name(receipt.stop_reason)}"
    if receipt.error.cause in _HTTP_STATUSES:
        yield f"assert result.receipt.error.cause == pb.{pb.FailureCause.Name(receipt.error.cause)}"


def _answers(run: RecordedRun) -> Iterator[str]:
    """The model's replies. A failure that the run got over is left out."""
    for call in run.model_calls:
        if call.reply or call.ended.stop not in (pb.MODEL_STOP_ERROR, pb.MODEL_STOP_INTERRUPTED):
            yield _reply(call)
    if run.receipt.stop_reason == pb.STOP_REASON_DEAD_LETTER:
        error = run.receipt.error
        status = _HTTP_STATUSES.get(error.cause)
        failure = f"Failure({status}, {error.message!r})" if status else "Reply('…', fault='cut')"
        yield f"*[{failure}] * {ENOUGH_FAILURES}"


def _reply(call: ModelCall) -> str:
    blocks = call.reply.content if call.reply else ()
    parts = [repr(text)] if (text := text_of(blocks)) else []
    if calls := calls_of(blocks):
        written = (f"Call({each.tool_name!r}, {_arguments(each.arguments_json)!r})" for each in calls)
        parts.append(f"calls=[{', '.join(written)}]")
    if stop := _STOPS.get(call.ended.stop):
        parts.append(f"stop={stop!r}")
    return f"Reply({', '.join(parts)})"


def _recorded_calls(run: RecordedRun) -> Iterator[str]:
    """Those of tools that the run had. A name that the model made up must be unknown again."""
    calls = (call for message in run.messages for call in calls_of(message.content))
    available = run.receipt.coverage.tools_available
    for call in calls:
        result = run.results.get(call.call_id)
        if result is None or (result.status == pb.TOOL_STATUS_ERROR and result.tool_name not in available):
            continue
        arguments = _parsed(call.arguments_json or "{}")
        arguments = {name: value for name, value in arguments.items() if name not in (INTENT, AGAIN)}
        parts = [result.tool_name, arguments, word(pb.ToolStatus, result.status), text_of(result.content)]
        if approved := run.approved_arguments.get(call.call_id):
            parts.append(_parsed(approved))
        flags = {"in_doubt": result.in_doubt, "approved_repeat": call.call_id in run.approved_repeats}
        written = [*map(repr, parts), *(f"{name}=True" for name, is_set in flags.items() if is_set)]
        yield f"RecordedCall({', '.join(written)})"


def _arguments(text: str) -> dict[str, Any] | str:
    """As a dict if that gives the same JSON again. Otherwise the model's own bytes, which may be the fault."""
    parsed = _parsed(text)
    same = "".join(json.dumps(parsed, ensure_ascii=False).split()) == "".join(text.split())
    return parsed if same else text


def _parsed(text: str) -> dict[str, Any]:
    """Empty for what the server would not take as arguments."""
    try:
        parsed = json.loads(text) if isinstance(schemas.parse(text), dict) else {}
    except ValueError:
        return {}
    return dict(parsed)
