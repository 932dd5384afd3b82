"""Puts a run and its rehearsal side by side."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

import orjson

from turnwire import v1 as pb
from turnwire_server.rehearsal.recording import Key, RecordedCall, Recording, key_of
from turnwire_server.session.bound_tools import BUILTIN, DELEGATE, HAND_OFF, is_write, tool_id
from turnwire_server.session.content import clip, text_of
from turnwire_server.session.record_pb2 import BoundTool
from turnwire_server.store.databases.base import Database, for_ids

MAX_LISTED = 100
INPUT_BYTES = 1000
ARGUMENTS_BYTES = 2000
ANSWER_BYTES = 8000
NAME_BYTES = 200


def may_change_something(tool: BoundTool, arguments_json: str) -> bool:
    """Wider than an effect: a repeatable tool, the memory and a hand-off count too."""
    if tool.source == BUILTIN and tool.definition.name == "memory":
        return bool(orjson.loads(arguments_json)["action"] != "read")
    only_reads = tool.definition.tier == pb.TIER_READ_ONLY or tool.only_reads or tool.source == DELEGATE
    return is_write(tool) or tool.source == HAND_OFF or not only_reads


def _writes(recording: Recording) -> list[RecordedCall]:
    sent = (call for call in recording.calls.values() if call.was_sent)
    return [call for call in sent if may_change_something(call.tool, call.arguments_json)]


def _key(call: RecordedCall) -> Key:
    """A hand-off is the same whatever its note says."""
    is_hand_off = call.tool.source == HAND_OFF
    return key_of(
        call.tool, orjson.loads(call.arguments_json)["agent"] if is_hand_off and call.was_sent else call.arguments_json
    )


async def case_of(real: Recording, database: Database, tenant: str) -> pb.RehearsalCase:
    """With only its real side."""
    info = real.run.info
    case = pb.RehearsalCase(run_id=info.run_id, session_id=info.session_id, create_time=info.create_time)
    case.agent_version = info.agent_version
    case.input = clip(text_of(real.input, " "), INPUT_BYTES)
    case.real.CopyFrom(await side_of(real, database, tenant))
    return case


async def side_of(recording: Recording, database: Database, tenant: str) -> pb.RehearsalSide:
    run = recording.run
    side = pb.RehearsalSide(stop_reason=run.info.receipt.stop_reason, steps=run.receipt.steps)
    side.cost_usd = run.info.receipt.cost.usd
    side.answer = clip(run.text, ANSWER_BYTES)
    side.writes = len(_writes(recording))
    asked = [call.tool.definition.name for call in recording.calls.values() for _ in call.approvals]
    side.approvals.extend(sorted(asked)[:MAX_LISTED])
    # Only the audit log tells of a rule that merely flags a call.
    sql = "SELECT info FROM audit_log WHERE tenant = $1 AND run_id IN (?)"
    entries = (
        pb.AuditEntry.FromString(row[0]) for row in await for_ids(database.query, sql, recording.run_ids, tenant)
    )
    broken = {(each.call_id, each.rule or "limit") for each in entries if each.rule or each.decided_by == "gate:limit"}
    side.broken_rules.extend(sorted(clip(rule, NAME_BYTES) for _, rule in broken)[:MAX_LISTED])
    return side


def divergence(tool: BoundTool, arguments_json: str) -> str:
    kind = "write" if may_change_something(tool, arguments_json) else "read"
    return f"a new {kind}: {tool.definition.name} {clip(arguments_json, ARGUMENTS_BYTES)}"


def compare(case: pb.RehearsalCase, real: Recording, rehearsed: Recording) -> None:
    """Completes a case that has both sides, and a `reason` if its rehearsal was cut short."""
    case.writes.extend(islice(_differences(real, rehearsed, has_ended=not case.reason), MAX_LISTED))
    if not case.reason:
        old, new = ((side.stop_reason, side.approvals, side.broken_rules) for side in (case.real, case.rehearsed))
        case.outcome = pb.REHEARSAL_OUTCOME_DIFFERENT if case.writes or old != new else pb.REHEARSAL_OUTCOME_SAME


def _differences(real: Recording, rehearsed: Recording, *, has_ended: bool) -> Iterator[pb.WriteDifference]:
    real_writes, rehearsed_writes = _writes(real), _writes(rehearsed)
    missing = _without(real_writes, rehearsed_writes)
    for new in _without(rehearsed_writes, real_writes):
        old = next((each for each in missing if tool_id(each.tool) == tool_id(new.tool)), None)
        missing = [each for each in missing if each is not old]
        yield _difference(pb.WRITE_CHANGE_CHANGED if old else pb.WRITE_CHANGE_ADDED, old, new)
    stopped = Counter(map(_key, _without(_unsent(rehearsed), _unsent(real))))
    for old in missing:
        stopped[_key(old)] -= 1
        is_known = has_ended or stopped[_key(old)] >= 0
        yield _difference(pb.WRITE_CHANGE_DROPPED if is_known else pb.WRITE_CHANGE_NOT_REACHED, old, None)


def _unsent(recording: Recording) -> list[RecordedCall]:
    return [call for call in recording.calls.values() if call.ended and not call.was_sent]


def _without(calls: Sequence[RecordedCall], others: Sequence[RecordedCall]) -> list[RecordedCall]:
    twins = Counter(map(_key, others))
    left = []
    for call in calls:
        twins[_key(call)] -= 1
        if twins[_key(call)] < 0:
            left.append(call)
    return left


def _difference(
    change: pb.WriteChange.ValueType, old: RecordedCall | None, new: RecordedCall | None
) -> pb.WriteDifference:
    difference = pb.WriteDifference(change=change)
    for call, field in ((old, "real_arguments"), (new, "rehearsed_arguments")):
        if call is not None:
            difference.tool_name = call.tool.definition.name
            setattr(difference, field, clip(call.arguments_json, ARGUMENTS_BYTES))
    return difference
