"""A provider's keys: whose turn it is, and which are resting."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from turnwire import v1 as pb
from turnwire_server.clock import Clock
from turnwire_server.models.errors import Forbidden, RateLimited
from turnwire_server.models.interface import ModelError
from turnwire_server.models.settings import ProviderSettings

_EVERY_MODEL = ""


@dataclass(frozen=True, slots=True)
class Rest:
    until: float
    cause: pb.FailureCause.ValueType
    message: str
    announced: bool
    """The provider named the time."""


@dataclass(slots=True, eq=False)
class Key:
    secret: str = field(repr=False)
    uses: int = 0
    last_use: int = 0
    rests: dict[str, Rest] = field(default_factory=dict)


class KeyPool:
    def __init__(self, settings: ProviderSettings, clock: Clock) -> None:
        secrets = dict.fromkeys(key.get_secret_value() for key in settings.api_keys)
        self.keys = [Key(secret) for secret in secrets or [""]]
        self._settings = settings
        self._clock = clock
        self._uses = 0

    def take(self, usable: Sequence[Key]) -> Key:
        match self._settings.key_strategy:
            case "fill-first":
                key = usable[0]
            case "round-robin":
                key = min(usable, key=lambda key: key.last_use)
            case "least-used":
                key = min(usable, key=lambda key: key.uses)
        self._uses += 1
        key.uses += 1
        key.last_use = self._uses
        return key

    def resting(self, key: Key, model: str) -> ModelError | None:
        """Why the key cannot be used now, and for how long."""
        if not key.rests:
            return None
        now = self._clock.now()
        key.rests = {scope: rest for scope, rest in key.rests.items() if rest.until > now}
        if (rest := key.rests.get(_EVERY_MODEL) or key.rests.get(model)) is None:
            return None
        left = rest.until - now
        return ModelError(rest.cause, rest.message, left if rest.announced else None, left)

    def rest(self, key: Key, model: str, error: ModelError) -> None:
        """Only a failure that is about the key rests it. Providers count rate limits for each model."""
        if isinstance(error, RateLimited):
            seconds = self._settings.rate_limit_rest_seconds
        elif error.cause == pb.FAILURE_CAUSE_AUTH:
            seconds = self._settings.auth_rest_seconds
        elif error.cause == pb.FAILURE_CAUSE_QUOTA:
            seconds = self._settings.quota_rest_seconds
        else:
            return
        scope = model if isinstance(error, RateLimited | Forbidden) else _EVERY_MODEL
        until = self._clock.now() + (error.retry_after or seconds)
        key.rests[scope] = Rest(until, error.cause, str(error), error.retry_after is not None)

    def wake(self) -> None:
        for key in self.keys:
            key.rests.clear()
