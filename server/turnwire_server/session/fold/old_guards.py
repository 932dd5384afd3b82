"""Reads the guards of formats 1 and 2, which named a tool and no call. The ledger has a stand-in effect for each."""

from turnwire import v1 as pb
from turnwire_server.session.record_pb2 import Record
from turnwire_server.session.state import SessionState


def stand_in_id(tool_name: str) -> str:
    return f"guard_{tool_name}"


def add(state: SessionState, record: Record) -> None:
    for stand_in in map(stand_in_id, record.guarded_tools):
        state.unseen_call_ids.add(stand_in)
        state.reviewed_ids.discard(stand_in)


def covered_by(state: SessionState, approval: pb.Approval) -> frozenset[str]:
    """The effects that an approval of those formats was asked because of."""
    name = approval.tool_name
    unknown = {id_ for id_, call in state.unknown_calls.items() if call.info.tool_name == name}
    return frozenset((unknown | (state.unseen_call_ids & {stand_in_id(name)})) - state.reviewed_ids)
