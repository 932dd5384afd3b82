"""The endpoints of `per_user` servers: one for each account that is in use, and a bounded number that are idle."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from turnwire_server.store.credentials import Account
from turnwire_server.tools.mcp.endpoint import Endpoint
from turnwire_server.tools.mcp.user import User
from turnwire_server.util.fairness import counted

MAX_IDLE = 256
IDLE_SECONDS = 300


class UserEndpoints:
    """Each account's endpoint. One in use is never closed: the limits on runs and on their calls bound those."""

    def __init__(self, make: Callable[[User], Endpoint]) -> None:
        self._make = make
        self._latest: dict[Account, Endpoint] = {}
        self._uses = Counter[Endpoint]()
        self._idle: dict[Endpoint, asyncio.TimerHandle] = {}
        """The one that was used longest ago is first."""

    def find(self, account: Account) -> Endpoint | None:
        """It may be for a credential that has since been replaced."""
        return self._latest.get(account)

    @contextmanager
    def use(self, user: User) -> Iterator[Endpoint]:
        if (endpoint := self._latest.get(user.account)) is None or endpoint.user != user:
            if endpoint in self._idle:
                self._close(endpoint)
            endpoint = self._latest[user.account] = self._make(user)
        elif timer := self._idle.pop(endpoint, None):
            timer.cancel()
        try:
            with counted(self._uses, endpoint):
                yield endpoint
        finally:
            if endpoint not in self._uses:
                self._release(endpoint, is_current=self._latest.get(user.account) is endpoint)

    def close(self) -> None:
        for endpoint in [*self._uses, *self._idle]:
            self._close(endpoint)

    def _release(self, endpoint: Endpoint, *, is_current: bool) -> None:
        if is_current:
            self._idle[endpoint] = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._close, endpoint)
        else:
            endpoint.retire()
        if len(self._idle) > MAX_IDLE:
            self._close(next(iter(self._idle)))

    def _close(self, endpoint: Endpoint) -> None:
        endpoint.retire()
        if timer := self._idle.pop(endpoint, None):
            timer.cancel()
        if endpoint.user and self._latest.get(endpoint.user.account) is endpoint:
            del self._latest[endpoint.user.account]
