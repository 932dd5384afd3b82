"""The errors that reach users. Anything else is a bug, and is logged."""

from grpc import StatusCode

_KINDS_OF_ID = {"ses": "session", "run": "run", "apr": "approval", "call": "call"}


class ConfigError(Exception):
    """A file, flag or environment variable is wrong. The message says which, and why."""


class Refused(Exception):
    """A request that cannot be granted. `reason` is a constant for programs."""

    def __init__(
        self, code: StatusCode, reason: str, message: str, field: str = "", retry_after: int | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.reason = reason
        self.field = field
        self.retry_after = retry_after
        """Seconds after which the same request may be granted."""

    def about(self, field: str) -> "Refused":
        """The same refusal, blamed on a field that led to it."""
        return Refused(self.code, self.reason, f"{field}: {self}", field)


class StoreUnavailable(Refused):
    """The database did not confirm a read or a write."""

    def __init__(self, cause: object) -> None:
        super().__init__(StatusCode.UNAVAILABLE, "STORE_UNAVAILABLE", f"the database is unavailable: {cause}")


class SessionTooNew(StoreUnavailable):
    """A newer server has written to the session. This one leaves it alone, and a newer replica can go on with it."""

    def __init__(self, session_id: str, sequence: int) -> None:
        message = f"event {sequence} of session {session_id} was written by a newer Turnwire; upgrade this server"
        Refused.__init__(self, StatusCode.UNAVAILABLE, "SESSION_TOO_NEW", message)


def invalid(field: str, problem: str) -> Refused:
    return Refused(StatusCode.INVALID_ARGUMENT, "INVALID_FIELD", f"{field}: {problem}", field)


def not_found(kind: str, name: str, field: str, hint: str = "") -> Refused:
    """If `name` is an id of another kind, the error says that in place of `hint`."""
    actual = _KINDS_OF_ID.get(name.partition("_")[0], kind)
    if actual != kind and kind in _KINDS_OF_ID.values():
        hint = f"it has the form of {actual} ids"
    message = f"there is no {kind} {name[:200]!r}" + (f"; {hint}" if hint else "")
    return Refused(StatusCode.NOT_FOUND, f"{kind.upper().replace(' ', '_')}_NOT_FOUND", message, field)


def conflict(reason: str, message: str) -> Refused:
    return Refused(StatusCode.FAILED_PRECONDITION, reason, message)


def unauthenticated(message: str) -> Refused:
    return Refused(StatusCode.UNAUTHENTICATED, "UNAUTHENTICATED", message)


def forbidden(message: str, field: str = "") -> Refused:
    return Refused(StatusCode.PERMISSION_DENIED, "FORBIDDEN", message, field)


def over_limit(message: str, field: str = "", retry_after: int | None = None) -> Refused:
    return Refused(StatusCode.RESOURCE_EXHAUSTED, "LIMIT_EXCEEDED", message, field, retry_after)


def shutting_down() -> Refused:
    return Refused(StatusCode.UNAVAILABLE, "SHUTTING_DOWN", "the server is shutting down; connect again")
