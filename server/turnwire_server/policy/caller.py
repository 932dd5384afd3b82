"""Who makes a request, and what they may do. It comes from credentials, never from the request itself."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

from turnwire_server.session.waits import Wait
from turnwire_server.util.errors import forbidden
from turnwire_server.util.fairness import Customer

Scope = Literal["run", "read", "host", "approve", "edit", "admin"]
ALL_SCOPES: frozenset[Scope] = frozenset(get_args(Scope))
DEFAULT_TENANT = "default"


class Caller(NamedTuple):
    """An authenticated principal, with its tenant and its scopes."""

    tenant: str
    principal: str
    scopes: frozenset[Scope] = ALL_SCOPES
    user_key: str | None = None
    """Set only for an end user's token, which reaches nothing but that user's sessions."""
    credential: object = None
    """What the authenticator knew the caller by, so that it can tell when a reload revokes it."""
    expires_at: float | None = None
    end_user: str | None = None
    """The user whose page reads the answers: the token's own, or one whose chat a service relays. Empty if unnamed."""
    in_chat: bool = False
    """A chat sends the start, and leaves it to admission to add what was said to its request id."""
    host_tenant: str = ""
    """Its own tenant, while it supplies a result in one that it serves."""

    @property
    def customer(self) -> Customer:
        return Customer(self.tenant, self.end_user or "")

    def may_answer_all(self, waits: Iterable[Wait]) -> bool:
        return all(
            each.kind.may_answer(each.request, self.principal, self.scopes, bool(self.end_user)) for each in waits
        )

    def require(self, *any_of: Scope) -> None:
        """Refuses a caller that has none of these scopes."""
        if self.scopes.isdisjoint(any_of):
            raise forbidden(f"{self.principal!r} lacks the scope {' or '.join(map(repr, any_of))}")
