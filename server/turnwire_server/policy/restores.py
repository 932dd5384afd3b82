"""Which calls need a person because the store was restored, and so lacks all that happened after its backup."""

from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.policy.gates import ApprovalNeed, GatedCall
from turnwire_server.session.bound_tools import tool_id
from turnwire_server.session.calls import Call
from turnwire_server.session.transaction import Transaction
from turnwire_server.util.clock import utc_day
from turnwire_server.util.ids import time_of

CAUSE = pb.APPROVAL_CAUSE_UNKNOWN_OUTCOME
MAY_REPEAT = (
    "the store was restored from a backup, so this call may have run after that was made, "
    "and no daily limit counts what was spent since"
)
MAY_OVERSPEND = "the store was restored from a backup today, so the daily limit may not count all that was spent"


class Restore(NamedTuple):
    """The latest restore, as one conversation sees it."""

    released_at: float
    """Infinity while the hold is engaged."""
    conversation_id: str

    def need(
        self, tx: Transaction, call: Call, gated: GatedCall, other: ApprovalNeed | None, *, is_risky: bool, debits: bool
    ) -> ApprovalNeed | None:
        """`other` is why the call needs approval in any case."""
        lost_calls = f"restore\t{self.released_at}\t{tool_id(gated.tool)}"
        if is_risky and self._may_have_run(tx, lost_calls):
            reason, stand_in_ids = MAY_REPEAT, [lost_calls]
        elif debits and utc_day(min(self.released_at, tx.now)) == utc_day(tx.now):
            reason, stand_in_ids = MAY_OVERSPEND, []
        else:
            return other
        if other:
            return other._replace(cause=CAUSE, reason=f"{reason}; and {other.reason}", stand_in_ids=stand_in_ids)
        approval = tx.run.decided_approval(call)
        if approval and (tells_of(approval, reason) or tells_of(approval, MAY_REPEAT)):
            return None
        return ApprovalNeed(CAUSE, reason, stand_in_ids=stand_in_ids)

    def _may_have_run(self, tx: Transaction, lost_calls: str) -> bool:
        """A run that was in the backup went on afterwards. Its conversation may have, until a person has looked."""
        info = tx.run.info
        if time_of(info.retry_of_run_id or info.parent_run_id or info.run_id) < self.released_at:
            return True
        return time_of(self.conversation_id) < self.released_at and lost_calls not in tx.state.reviewed_ids


def tells_of(approval: pb.Approval, reason: str) -> bool:
    return approval.cause == CAUSE and approval.reason.startswith(reason)
