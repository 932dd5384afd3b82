"""A provider's keys: which is next, which cool down after a 429 or another refusal, and how fast each may be used."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from cachetools import FIFOCache

from turnwire import v1 as pb
from turnwire_server.models.errors import Forbidden, RateLimited, UnprovenKeyFault
from turnwire_server.models.interface import ModelError
from turnwire_server.models.keys.pacing import Pacer
from turnwire_server.models.settings import ProviderSettings
from turnwire_server.util.clock import Clock
from turnwire_server.util.fairness import FairSemaphore

MAX_PACED_MODELS = 1024
_EVERY_MODEL = ""


@dataclass(frozen=True, slots=True)
class Cooldown:
    """A time for which a key is avoided, and the failure that caused it."""

    until: float
    cause: pb.FailureCause.ValueType
    message: str
    announced: bool
    """The provider named the time."""


@dataclass(slots=True, eq=False)
class Key:
    """One API key, and what this server has learnt of it. Providers count rate limits for each model."""

    secret: str = field(repr=False)
    uses: int = 0
    last_use: int = 0
    cooldowns: dict[str, Cooldown] = field(default_factory=dict)
    pacers: FIFOCache[str, Pacer] = field(default_factory=lambda: FIFOCache(MAX_PACED_MODELS))
    rate_limit_streaks: dict[str, int] = field(default_factory=dict)
    """By model: the cooldowns for a rate limit since its last reply."""

    def pacer(self, model: str) -> Pacer:
        if model not in self.pacers:
            self.pacers[model] = Pacer()
        return self.pacers[model]


class KeyPool:
    """The keys of one provider, which all of a server's runs share."""

    def __init__(self, settings: ProviderSettings, clock: Clock) -> None:
        secrets = dict.fromkeys(key.get_secret_value() for key in settings.api_keys)
        self.keys = [Key(secret) for secret in secrets or [""]]
        self.open_requests = FairSemaphore(settings.max_concurrent_requests or float("inf"))
        self._settings = settings
        self._clock = clock

    def may_wait(self, model: str) -> bool:
        """Whether a request for this model may have to wait before it is sent."""
        limited = self._settings.max_concurrent_requests is not None
        return limited or any(key.pacer(model).is_pacing for key in self.keys)

    def take(self, usable: Sequence[Key], model: str) -> Key:
        """The strategy chooses among the keys that have the shortest wait."""
        soonest = usable
        if len(usable) > 1:
            waits = {key: key.pacer(model).windows_to_wait() for key in usable}
            soonest = [key for key in usable if waits[key] == min(waits.values())]
        match self._settings.key_strategy:
            case "fill-first":
                key = soonest[0]
            case "round-robin":
                key = min(soonest, key=lambda key: key.last_use)
            case "least-used":
                key = min(soonest, key=lambda key: key.uses)
        key.uses += 1
        key.last_use = sum(each.uses for each in self.keys)
        return key

    def why_to_avoid(self, key: Key, model: str) -> ModelError | None:
        """Why the key should not be used now, and for how long."""
        if not key.cooldowns:
            return None
        now = self._clock.now()
        self._end_cooldowns(key, [scope for scope, cooldown in key.cooldowns.items() if cooldown.until <= now])
        if (cooldown := key.cooldowns.get(_EVERY_MODEL) or key.cooldowns.get(model)) is None:
            return None
        left = cooldown.until - now
        kind = RateLimited if cooldown.cause == pb.FAILURE_CAUSE_CAPACITY else ModelError
        return kind(cooldown.cause, cooldown.message, left if cooldown.announced else None, left)

    def failed(self, key: Key, model: str, error: ModelError) -> None:
        """Avoids the key for a time, if the failure is about the key: a rate limit, a refused key or a spent quota."""
        if isinstance(error, UnprovenKeyFault):
            return
        if isinstance(error, RateLimited):
            # A key that its provider counts requests for is a valid key.
            key.cooldowns.pop(_EVERY_MODEL, None)
            seconds = error.retry_after or self._rate_limit_cooldown(key, model)
            key.pacer(model).refused(seconds)
        elif error.cause == pb.FAILURE_CAUSE_AUTH:
            seconds = error.retry_after or self._settings.auth_rest_seconds
        elif error.cause == pb.FAILURE_CAUSE_QUOTA:
            seconds = error.retry_after or self._settings.quota_rest_seconds
        else:
            return
        scope = model if isinstance(error, RateLimited | Forbidden) else _EVERY_MODEL
        key.cooldowns[scope] = Cooldown(
            self._clock.now() + seconds, error.cause, str(error), error.retry_after is not None
        )

    def replied(self, key: Key, model: str) -> None:
        """A reply shows that the key is good. It does not end a rate limit, which may have begun after its request."""
        key.rate_limit_streaks.pop(model, None)
        for scope in (_EVERY_MODEL, model):
            if scope in key.cooldowns and key.cooldowns[scope].cause != pb.FAILURE_CAUSE_CAPACITY:
                del key.cooldowns[scope]

    def describe(self, provider: str) -> Iterator[pb.RestingKey]:
        """The cooldowns that are not over. Their messages are left out, since they may quote any tenant's request."""
        for number, key in enumerate(self.keys, 1):
            for model, cooldown in key.cooldowns.items():
                if cooldown.until > self._clock.now():
                    resting = pb.RestingKey(provider=provider, key_number=number, model=model, cause=cooldown.cause)
                    resting.end_time.FromMilliseconds(int(cooldown.until * 1000))
                    yield resting

    def end_cooldowns(self) -> None:
        for key in self.keys:
            self._end_cooldowns(key, list(key.cooldowns))

    def _end_cooldowns(self, key: Key, scopes: Sequence[str]) -> None:
        for scope in scopes:
            if key.cooldowns.pop(scope).cause == pb.FAILURE_CAUSE_CAPACITY:
                key.pacer(scope).cooldown_is_over()

    def _rate_limit_cooldown(self, key: Key, model: str) -> float:
        """For a provider that names no time: 1 s, doubling up to `rate_limit_rest_seconds`."""
        if self.why_to_avoid(key, model) is None:
            key.rate_limit_streaks[model] = key.rate_limit_streaks.get(model, 0) + 1
        return min(self._settings.rate_limit_rest_seconds, 2.0 ** min(key.rate_limit_streaks.get(model, 1) - 1, 64))
