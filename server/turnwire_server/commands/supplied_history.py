"""Logs the conversation that a start supplies. Its unknown calls and its risky successes become effects."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.policy.gates import GatedCall
from turnwire_server.policy.rules import ToolRule, as_meant_for
from turnwire_server.session import arguments
from turnwire_server.session.bound_tools import is_write, own_name, tool_id, wrapper_name
from turnwire_server.session.content import calls_of
from turnwire_server.session.effects import DONE, UNKNOWN, Claim
from turnwire_server.session.record_pb2 import Plan
from turnwire_server.session.transaction import Transaction
from turnwire_server.tools.registry import Registry
from turnwire_server.tools.wrapping import unwrap

MAX_UNKNOWN = 10
"""Of one tool. A repair gives every unanswered call that status, so a history can have thousands."""
MAX_DONE = 256
"""Of all tools, since each call's arguments are checked against its schema."""


class _Supplied(NamedTuple):
    """A call in the history."""

    call: pb.ToolCall
    sequence: int
    status: pb.ToolStatus.ValueType


def add_supplied_history(tx: Transaction, history: Sequence[pb.Message], plan: Plan, rules: Sequence[ToolRule]) -> None:
    """Logs it. After a later success of its tool, an unknown call holds only its own arguments and keys."""
    asked: dict[str, tuple[pb.ToolCall, int]] = {}
    calls: list[_Supplied] = []
    wrapper = wrapper_name(plan, {tool.definition.name for tool in plan.tools})
    for message in history:
        for call in calls_of(message.content):
            unwrap(call, wrapper)
            asked[call.call_id] = (call, tx.state.sequence + 1)
        results = [block.tool_result for block in message.content if block.HasField("tool_result")]
        for result in results:
            result.tool_name = asked[result.call_id][0].tool_name
        tx.add(pb.Event(message_added=message), run_id="")
        calls += [_Supplied(*asked[result.call_id], result.status) for result in results]
    tx.ledger.extend(reversed(list(_claims_newest_first(calls, plan, rules, tx.now))))


def _claims_newest_first(calls: list[_Supplied], plan: Plan, rules: Sequence[ToolRule], now: float) -> Iterator[Claim]:
    registry = Registry(plan)
    succeeded: set[str] = set()
    done_later: list[tuple[str, bytes]] = []
    unknown_later = Counter[str]()
    for call, sequence, status in reversed(calls):
        tool = registry.get(call.tool_name)
        is_done = status == pb.TOOL_STATUS_OK
        if is_done:
            succeeded.add(call.tool_name)
            if not (tool and is_write(tool)) or len(done_later) >= MAX_DONE:
                continue
        elif status != pb.TOOL_STATUS_UNKNOWN or unknown_later[call.tool_name] >= MAX_UNKNOWN:
            continue
        started = registry.describe(call)
        digest = arguments.digest(started.arguments_json)
        if is_done:
            done_later.append((call.tool_name, digest))
        else:
            unknown_later[call.tool_name] += 1
            if (call.tool_name, digest) in done_later:
                continue
        claim = Claim(call.call_id, "", started.tool_name, now, arguments_at=sequence, state=UNKNOWN, holds_tool=True)
        if tool:
            gated = GatedCall(started, tool, plan, as_meant_for(tool, rules), ())
            gated.read_keys()
            if is_done and not gated.is_risky():
                continue
            claim = claim._replace(
                tool_id=tool_id(tool),
                tool_name=own_name(tool),
                digests=[digest],
                keys=[key.once for key in gated.keys],
                state=DONE if is_done else UNKNOWN,
                holds_tool=call.tool_name not in succeeded,
            )
        yield claim
