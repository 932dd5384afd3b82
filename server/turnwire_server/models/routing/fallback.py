"""Fallback within a step: another key, then the next model. scheduling/retries.py decides any wait."""

from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.models.errors import EndsRun, MalformedCall, RateLimited
from turnwire_server.models.interface import Listener, ModelError, ModelRequest, Reply
from turnwire_server.models.keys.pool import Key
from turnwire_server.models.routing.model import Model
from turnwire_server.util.fairness import Waiter

MALFORMED_CALL_RETRIES = 2
_NO_FALLBACK_HELPS = (pb.FAILURE_CAUSE_INVALID_REQUEST, pb.FAILURE_CAUSE_CONTEXT_OVERFLOW, pb.FAILURE_CAUSE_INTERNAL)
_LASTING = (
    pb.FAILURE_CAUSE_AUTH,
    pb.FAILURE_CAUSE_QUOTA,
    pb.FAILURE_CAUSE_NOT_FOUND,
    pb.FAILURE_CAUSE_CONTEXT_OVERFLOW,
)


@dataclass(frozen=True, slots=True)
class Route:
    """A model, and the key to ask it with."""

    model: Model
    key: Key

    @asynccontextmanager
    async def slot(self, waiter: Waiter) -> AsyncIterator[None]:
        """Waits until the key's pace and the provider's `max_concurrent_requests` allow one more request."""
        await self.key.pacer(self.model.name).wait(waiter)
        async with self.model.pool.open_requests.slot(waiter):
            yield

    def complete(self, request: ModelRequest, listener: Listener) -> Coroutine[None, None, Reply]:
        """Raises only ModelError. Cancelling it closes the connection."""
        return self.model.complete(self.key, request, listener)


class Choice(NamedTuple):
    """The model to ask next, and those of its keys that may be used."""

    model: Model
    keys: Sequence[Key]


class FallbackChain:
    """One attempt's way through an agent's models."""

    def __init__(self, models: Sequence[Model], renew: Callable[[Model], Model]) -> None:
        """`renew` gives a model as the config now describes it, so that a long run takes up a new key."""
        self._renew = renew
        self._models = list(models)
        self._picked: Route | None = None
        self._failures: dict[Route, ModelError] = {}
        self._malformed_calls = 0

    def pick(self) -> Route:
        """The same route until it has failed or succeeded, or another run has begun its key's cooldown."""
        if self._picked is not None and self._obstacle(self._picked) is None:
            return self._picked
        return self.take(self.choose())

    def choose(self) -> Choice:
        """Takes no key, so a change to a session may ask as often as it is made. Raises if no route is left."""
        obstacles: dict[Route, ModelError] = {}
        for model in map(self._renew, self._models):
            found = {key: self._obstacle(Route(model, key)) for key in model.pool.keys}
            if usable := [key for key, obstacle in found.items() if obstacle is None]:
                return Choice(model, usable)
            obstacles |= {Route(model, key): obstacle for key, obstacle in found.items() if obstacle is not None}
        error = _nothing_left(list(obstacles.values()))
        untried = [route for route in obstacles if route not in self._failures]
        if error.cause not in _LASTING or not untried:
            raise error
        # What another run met may have been a fluke, so no run is given up without asking for itself.
        return Choice(untried[0].model, [untried[0].key])

    def take(self, choice: Choice) -> Route:
        """Takes one of the keys. Which one is settled only now, so that runs which chose together still spread out."""
        model = choice.model
        self._models = [model if each.name == model.name else each for each in self._models]
        self._picked = Route(model, model.pool.take(choice.keys, model.name))
        return self._picked

    def failed(self, route: Route, error: ModelError) -> bool:
        """Notes a failed request, and returns whether to `pick` again."""
        if isinstance(error, MalformedCall):
            self._malformed_calls += 1
            return self._malformed_calls <= MALFORMED_CALL_RETRIES
        if error.cause in _NO_FALLBACK_HELPS or isinstance(error, EndsRun):
            return False
        route.model.pool.failed(route.key, route.model.name, error)
        self._failures[route] = error
        return True

    def pass_over(self, model: Model, overflow: ModelError) -> None:
        """The request is too large for this model and can shrink no more, so the next pick is another model."""
        self._failures |= {Route(model, key): overflow for key in model.pool.keys}

    def replied(self, route: Route) -> None:
        route.model.pool.replied(route.key, route.model.name)
        self.reset()

    def reset(self) -> None:
        """Forget this request's failures. The next request begins with the model that was picked last."""
        if self._picked is not None and (index := self._models.index(self._picked.model)):
            self._models = self._models[index:] + self._models[:index]
        self._picked = None
        self._failures.clear()
        self._malformed_calls = 0

    def _obstacle(self, route: Route) -> ModelError | None:
        return route.model.pool.why_to_avoid(route.key, route.model.name) or self._failures.get(route)


def _nothing_left(obstacles: list[ModelError]) -> ModelError:
    """The obstacle that will pass soonest decides what happens next. The message tells of the others too."""
    first = min(obstacles, key=lambda error: (error.cause in _LASTING, error.recovers_in or error.retry_after or 0))
    messages = list(dict.fromkeys(str(error) for error in (first, *obstacles)))
    kind = RateLimited if isinstance(first, RateLimited) else ModelError
    return kind(first.cause, "; ".join(messages[:4]), first.retry_after, first.recovers_in)
