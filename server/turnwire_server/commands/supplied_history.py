"""Logs the conversation that a start supplies. A call that it leaves unknown becomes an effect, like any other."""

from collections.abc import Iterable

from turnwire import v1 as pb
from turnwire_server.session import arguments
from turnwire_server.session.bound_tools import own_name, tool_id
from turnwire_server.session.content import calls_of
from turnwire_server.session.effects import UNKNOWN, Claim
from turnwire_server.session.record_pb2 import Plan
from turnwire_server.session.transaction import Transaction
from turnwire_server.tools.definitions import MAX_NAME_LENGTH
from turnwire_server.tools.registry import Registry

MAX_UNKNOWN = 10
"""Of one tool. A repair gives every unanswered call that status, so a history can have thousands."""


def add_supplied_history(tx: Transaction, history: Iterable[pb.Message], plan: Plan) -> None:
    """A tool's later success is taken to mean that its unknown calls were dealt with."""
    asked: dict[str, tuple[pb.ToolCall, int]] = {}
    unknown: dict[str, list[str]] = {}
    for message in history:
        tx.add(pb.Event(message_added=message), run_id="")
        asked.update({call.call_id: (call, tx.state.sequence) for call in calls_of(message.content)})
        for result in (block.tool_result for block in message.content):
            if result.status == pb.TOOL_STATUS_UNKNOWN:
                unknown.setdefault(result.tool_name, []).append(result.call_id)
            elif result.status == pb.TOOL_STATUS_OK:
                unknown.pop(result.tool_name, None)
    registry = Registry(plan)
    for call, sequence in (asked[call_id] for call_ids in unknown.values() for call_id in call_ids[-MAX_UNKNOWN:]):
        tool = registry.get(call.tool_name)
        names = (tool_id(tool), own_name(tool)) if tool else ("", call.tool_name[:MAX_NAME_LENGTH])
        digests = [arguments.digest(registry.describe(call).arguments_json)]
        claim = Claim(call.call_id, *names, tx.now, digests=digests, arguments_at=sequence)
        tx.ledger.append(claim._replace(state=UNKNOWN, holds_tool=True))
