"""A bank with a ledger of its own, and the ways in which these tests ask it for refunds."""

from tests.support.events import replay, statuses
from turnwire import ToolContext, ToolError, tool
from turnwire import v1 as pb
from turnwire.testing import Call

REPEAT, UNKNOWN_OUTCOME = pb.APPROVAL_CAUSE_REPEAT, pb.APPROVAL_CAUSE_UNKNOWN_OUTCOME


def refund(order=7, cents=500, **more):
    return Call("refund", {"order": order, "cents": cents, **more})


REFUND = refund()
DELEGATE = Call("delegate", {"task": "Refund order 7."})


class Bank:
    """`faults` are raised in turn, after paying. A `ToolError` is raised in place of paying."""

    def __init__(self):
        self.paid, self.call_ids, self.faults = [], [], []

    def tool(self, **options):
        async def refund(order: int | str, cents: int, context: ToolContext, memo: str = "") -> str:
            fault = self.faults.pop(0) if self.faults else None
            if not isinstance(fault, ToolError):
                self.paid.append(order)
                self.call_ids.append(context.call_id)
            if fault:
                raise fault
            return f"payment-{len(self.paid)}"

        return tool(refund, **options)


def causes(result):
    return [approval.cause for approval in result.pending_approvals]


async def approve_routine(client, result):
    """Approves as code that goes by cause would, and returns once the run has ended or needs a person."""
    while routine := [each for each in result.pending_approvals if each.cause not in (REPEAT, UNKNOWN_OUTCOME)]:
        for approval in routine:
            await client.approve(approval.approval_id)
        result = await client.wait(result)
    return result


async def deny_all(client, result):
    for approval in result.pending_approvals:
        await client.deny(approval.approval_id)
    return await client.wait(result)


async def statuses_in(client, result):
    return statuses(await replay(client, result.session_id))
