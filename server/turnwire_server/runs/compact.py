"""The worker for a run that only compacts its session's history."""

from turnwire import v1 as pb
from turnwire_server.calls.ordering import Action
from turnwire_server.runs.request_builder import RequestBuilder
from turnwire_server.runs.worker import Worker
from turnwire_server.session.changes.runs import Ending, failed
from turnwire_server.session.transaction import Transaction


class CompactWorker(Worker):
    """Compacts the history once, and ends the run."""

    _ending: Ending | None = None

    def between_steps(self, tx: Transaction) -> Action | Ending | None:
        return self._ending or self._compact

    async def _compact(self) -> None:
        requests = RequestBuilder(self.attempt, self.services, self.registry)
        compacted = await requests.compact(force=True)
        if failure := requests.auxiliary.failure:
            # No step waits for room, so there is no need to settle for a digest.
            self._ending = failed(pb.STOP_REASON_FAILED, f"no summary could be written: {failure}")
            return
        if compacted is not None:
            requests.adopt(compacted)
        self._ending = Ending(pb.STOP_REASON_COMPLETED)
