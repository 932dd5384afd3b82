"""The interface of a scheduler, which gives a worker to each run that is due."""

from typing import Protocol

from turnwire import v1 as pb
from turnwire_server.store.runs import RunKey


class Scheduler(Protocol):
    """Calls `Attempts.offer` for each run that is due. The table of runs says which, so a lost `wake` only delays."""

    async def start(self) -> None: ...

    def wake(self, key: RunKey, state: pb.RunState.ValueType, asked_here: bool) -> None:
        """This server has just moved a run to this state. `asked_here` if it has also just admitted or aborted it."""

    async def check(self) -> None:
        """Raise if runs cannot be offered now."""

    async def stop(self) -> None: ...
