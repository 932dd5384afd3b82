"""Keeps the tokens that a connection sends out of all that its server says, since a server may quote them."""

from collections import deque
from collections.abc import AsyncGenerator
from typing import Any

import httpx2

from turnwire_server.util.redaction import MASK, MATCHED_INSIDE_WORDS

_REMEMBERED = 4
"""A call may still be in flight when its token has been refreshed."""


class SentTokens(httpx2.Auth):
    """The latest tokens that a connection has sent, which it learns by wrapping that connection's authentication."""

    _auth: httpx2.Auth

    def __init__(self) -> None:
        self._tokens: deque[str] = deque(maxlen=_REMEMBERED)

    def watch(self, auth: httpx2.Auth) -> httpx2.Auth:
        self._auth = auth
        return self

    async def async_auth_flow(self, request: httpx2.Request) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        flow = self._auth.async_auth_flow(request)
        try:
            request = await anext(flow)
            while True:
                token = request.headers.get("authorization", "").removeprefix("Bearer ")
                if len(token) >= MATCHED_INSIDE_WORDS and token not in self._tokens:
                    self._tokens.append(token)
                request = await flow.asend((yield request))
        except StopAsyncIteration:
            return
        finally:
            await flow.aclose()

    async def mask_results(self, message: Any, call_next: Any) -> Any:
        """Middleware."""
        result = await call_next(message)
        return self.mask(result) if self._tokens else result

    def mask(self, value: Any) -> Any:
        """For text or parsed JSON."""
        if isinstance(value, str):
            for token in self._tokens:
                value = value.replace(token, MASK)
        elif isinstance(value, dict):
            return {self.mask(key): self.mask(each) for key, each in value.items()}
        elif isinstance(value, list):
            return [self.mask(each) for each in value]
        return value
