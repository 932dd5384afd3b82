"""Runs that do one thing: invoke a tool, or compact the history."""

from turnwire import v1 as pb
from turnwire_server.loop.batch import Action
from turnwire_server.loop.window import Window
from turnwire_server.loop.worker import Worker
from turnwire_server.session.changes import Ending, failed, start_step
from turnwire_server.session.content import text_of
from turnwire_server.session.transaction import Transaction


class InvokeWorker(Worker):
    def between_steps(self, tx: Transaction) -> Action | Ending | None:
        result = tx.run.step_results.get("")
        if result is None:
            start_step(tx, call=tx.run.plan.call)
            return self.decide(tx)
        if result.status == pb.TOOL_STATUS_OK:
            return Ending(pb.STOP_REASON_COMPLETED)
        return failed(pb.STOP_REASON_FAILED, text_of(result.content, " ")[:2000])


class CompactWorker(Worker):
    _ending: Ending | None = None

    def between_steps(self, tx: Transaction) -> Action | Ending | None:
        return self._ending or self._compact

    async def _compact(self) -> None:
        window = Window(self.attempt, self.services, self.batch.path.registry)
        compacted = await window.compact(force=True)
        if failure := window.auxiliary.failure:
            # No step waits for room, so there is no need to settle for a digest.
            self._ending = failed(pb.STOP_REASON_FAILED, f"no summary could be written: {failure}")
            return
        if compacted is not None:
            window.adopt(compacted)
        self._ending = Ending(pb.STOP_REASON_COMPLETED)
