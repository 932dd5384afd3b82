"""The worker for a run that calls one tool, with no model."""

from turnwire import v1 as pb
from turnwire_server.calls.ordering import Action
from turnwire_server.runs.worker import Worker
from turnwire_server.session.changes.calls import start_step
from turnwire_server.session.changes.runs import Ending, failed
from turnwire_server.session.content import text_of
from turnwire_server.session.transaction import Transaction


class InvokeWorker(Worker):
    """Makes the plan's one call, and ends the run with its result."""

    def between_steps(self, tx: Transaction) -> Action | Ending | None:
        result = tx.run.step_results.get("")
        if result is None:
            start_step(tx, call=tx.run.plan.call)
            return self.decide(tx)
        if result.status == pb.TOOL_STATUS_OK:
            return Ending(pb.STOP_REASON_COMPLETED)
        return failed(pb.STOP_REASON_FAILED, text_of(result.content, " ")[:2000])
