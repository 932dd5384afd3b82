"""Fallback within a step: another key, then the next model. Waiting is the control plane's job."""

from collections.abc import Coroutine, Sequence
from dataclasses import dataclass

from turnwire import v1 as pb
from turnwire_server.models.errors import MalformedCall
from turnwire_server.models.interface import Listener, ModelError, ModelRequest, Reply
from turnwire_server.models.key_pool import Key
from turnwire_server.models.model import Model

MALFORMED_CALL_RETRIES = 2
_OURS_TO_MEND = (pb.FAILURE_CAUSE_INVALID_REQUEST, pb.FAILURE_CAUSE_CONTEXT_OVERFLOW, pb.FAILURE_CAUSE_INTERNAL)
_LASTING = (pb.FAILURE_CAUSE_AUTH, pb.FAILURE_CAUSE_QUOTA, pb.FAILURE_CAUSE_NOT_FOUND)


@dataclass(frozen=True, slots=True)
class Route:
    model: Model
    key: Key

    def complete(self, request: ModelRequest, listener: Listener) -> Coroutine[None, None, Reply]:
        """Raises only ModelError. Cancelling it closes the connection."""
        return self.model.complete(self.key, request, listener)


class FallbackChain:
    """One attempt's way through an agent's models."""

    def __init__(self, models: Sequence[Model]) -> None:
        self._models = list(models)
        self._picked: Route | None = None
        self._failures: dict[Route, ModelError] = {}
        self._malformed_calls = 0

    def pick(self) -> Route:
        """The same route until it has failed or succeeded, or another run has put its key to rest."""
        if self._picked is not None and self._obstacle(self._picked) is None:
            return self._picked
        obstacles = []
        for model in self._models:
            found = {key: self._obstacle(Route(model, key)) for key in model.pool.keys}
            if usable := [key for key, obstacle in found.items() if obstacle is None]:
                self._picked = Route(model, model.pool.take(usable))
                return self._picked
            obstacles += [obstacle for obstacle in found.values() if obstacle is not None]
        raise _nothing_left(obstacles)

    def failed(self, route: Route, error: ModelError) -> bool:
        """Whether to `pick` again."""
        if isinstance(error, MalformedCall):
            self._malformed_calls += 1
            return self._malformed_calls <= MALFORMED_CALL_RETRIES
        if error.cause in _OURS_TO_MEND:
            return False
        route.model.pool.rest(route.key, route.model.name, error)
        self._failures[route] = error
        return True

    def succeeded(self) -> None:
        if self._picked is not None and (index := self._models.index(self._picked.model)):
            self._models = self._models[index:] + self._models[:index]
        self._picked = None
        self._failures.clear()
        self._malformed_calls = 0

    def _obstacle(self, route: Route) -> ModelError | None:
        return route.model.pool.resting(route.key, route.model.name) or self._failures.get(route)


def _nothing_left(obstacles: list[ModelError]) -> ModelError:
    """The obstacle that will pass soonest decides what happens next. The message tells of the others too."""
    first = min(obstacles, key=lambda error: (error.cause in _LASTING, error.recovers_in or error.retry_after or 0))
    messages = list(dict.fromkeys(str(error) for error in (first, *obstacles)))
    return ModelError(first.cause, "; ".join(messages[:4]), first.retry_after, first.recovers_in)
