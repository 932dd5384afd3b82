"""Authenticates callers by token or certificate. It declares the config's `[principals]` and `[metrics]`."""

import asyncio
import logging
import math
import re
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from hashlib import sha256
from typing import Self

import grpc
from cachetools import TTLCache
from pydantic import Field, SecretStr, model_validator

from turnwire_server.api.auth.signed_tokens import JwtSettings, SignedTokens, token_expired
from turnwire_server.policy.caller import DEFAULT_TENANT, Caller, Scope
from turnwire_server.util.errors import ConfigError, Refused, unauthenticated
from turnwire_server.util.log_fields import log_fields
from turnwire_server.util.settings import Secret, Settings

LOCAL = Caller(DEFAULT_TENANT, "local")
LOGGED_REFUSALS_A_SECOND = 20
logger = logging.getLogger(__name__)


class CredentialSettings(Settings):
    """The tokens and the client certificate by which someone is known."""

    token: Secret | None = None
    tokens: list[Secret] = Field(default_factory=list)
    """More tokens, which are all good at once, so that one can be rotated."""
    certificate: str | None = None
    """A subject alternative name of its client certificate, or the common name if it has none."""

    @model_validator(mode="after")
    def _has_credentials(self) -> Self:
        if not self.lookup_keys():
            raise ValueError("give a token, a certificate name or both")
        if not all(re.fullmatch(r"[!-~]+", token.get_secret_value()) for token in self._all_tokens()):
            raise ValueError("no client could send this token; use printable ASCII, with no space")
        return self

    def lookup_keys(self) -> set[bytes]:
        """What each of these credentials is looked up by."""
        keys = {_token_key(token.get_secret_value()) for token in self._all_tokens()}
        return keys | ({_certificate_key(self.certificate.encode())} if self.certificate else set())

    def _all_tokens(self) -> list[SecretStr]:
        return [self.token, *self.tokens] if self.token else self.tokens


class PrincipalSettings(CredentialSettings):
    """One of the config's `[principals]`."""

    tenant: str = DEFAULT_TENANT
    scopes: list[Scope]
    serves_tenants: list[str] = Field(default_factory=list)
    """Patterns for the other tenants whose runs may use its named toolsets."""

    @model_validator(mode="after")
    def _hosts_what_it_serves(self) -> Self:
        if self.serves_tenants and not ("host" in self.scopes and self.tenant):
            raise ValueError("serves_tenants needs the scope 'host', and a tenant that is not empty")
        return self


def _token_key(token: str) -> bytes:
    """A digest, so that the time a look-up takes says nothing about a token."""
    return b"token:" + sha256(token.encode()).digest()


def _certificate_key(name: bytes) -> bytes:
    return b"certificate:" + name


def _bearer_token(header: str) -> str:
    scheme, _, token = header.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _keys_shown(header: str | None, certificate_names: Iterable[bytes]) -> list[bytes]:
    """A request that has a token is judged by the token alone."""
    if header is None:
        return [_certificate_key(name) for name in certificate_names]
    return [_token_key(_bearer_token(header))]


class Credentials:
    """All the credentials of one config. If it has none, everyone is `local`."""

    def __init__(
        self, principals: Mapping[str, PrincipalSettings], jwt: JwtSettings | None, metrics: CredentialSettings | None
    ) -> None:
        self._signed_tokens = SignedTokens(jwt) if jwt else None
        self._is_open = not (principals or jwt)
        self._metrics_keys = metrics.lookup_keys() if metrics else set()
        self._callers: dict[bytes, Caller] = {}
        for name, principal in principals.items():
            for key in principal.lookup_keys():
                if key in self._callers:
                    raise ConfigError(f"principals.{name}: {self._callers[key].principal} has the same credentials")
                self._callers[key] = Caller(principal.tenant, name, frozenset(principal.scopes), credential=key)

    async def caller(self, header: str | None, certificate_names: Iterable[bytes]) -> Caller:
        if self._is_open:
            return LOCAL
        for key in _keys_shown(header, certificate_names):
            if key in self._callers:
                return self._callers[key]
        if header is None:
            raise unauthenticated(
                "send the metadata 'authorization: Bearer TOKEN', or a client certificate that the server knows"
            )
        if self._signed_tokens and (token := _bearer_token(header)):
            return await self._signed_tokens.caller(token)
        raise unauthenticated("the bearer token is not valid")

    def check_metrics_reader(self, header: str | None, certificate_names: Iterable[bytes]) -> None:
        """Metrics cover every tenant, so no principal's credentials open them."""
        if self._is_open and not self._metrics_keys:
            return
        if self._metrics_keys.isdisjoint(_keys_shown(header, certificate_names)):
            raise unauthenticated("/metrics takes only the credentials in the config's [metrics]")

    def objection_to(self, caller: Caller) -> Refused | None:
        """Why a caller whom an earlier config let in may not go on under this one."""
        if isinstance(caller.credential, JwtSettings):
            is_known = self._signed_tokens is not None
            is_unchanged = self._signed_tokens is not None and self._signed_tokens.settings == caller.credential
        elif isinstance(caller.credential, bytes):
            is_known = caller.credential in self._callers
            is_unchanged = self._callers.get(caller.credential) == caller._replace(end_user=None, in_chat=False)
        else:
            is_known = is_unchanged = self._is_open
        if not is_known:
            return unauthenticated("these credentials have been revoked")
        if not is_unchanged:
            problem = "the config for these credentials has changed; connect again"
            return Refused(grpc.StatusCode.UNAVAILABLE, "CREDENTIALS_CHANGED", problem)
        return None


class Authenticator:
    """Judges requests by the current credentials, logs refusals, and ends requests whose credentials lapse."""

    def __init__(self, credentials: Credentials) -> None:
        self.refusals = 0
        self._credentials = credentials
        self._open_requests: dict[asyncio.Timeout, Caller] = {}
        self._objections: dict[asyncio.Timeout, Refused] = {}
        self._just_logged: TTLCache[int, None] = TTLCache(math.inf, ttl=1)

    async def caller(self, header: str | None, certificate_names: Iterable[bytes], peer: str) -> Caller:
        """Who sent this `authorization` header, or else showed a certificate with these names."""
        try:
            return await self._credentials.caller(header, certificate_names)
        except Refused as refusal:
            self._report(refusal, peer)
            raise

    def check_metrics_reader(self, header: str | None, certificate_names: Iterable[bytes], peer: str) -> None:
        try:
            self._credentials.check_metrics_reader(header, certificate_names)
        except Refused as refusal:
            self._report(refusal, peer)
            raise

    @asynccontextmanager
    async def until_revoked(self, caller: Caller) -> AsyncIterator[None]:
        """Cancels the block, and refuses, as soon as the caller's credentials expire or a reload changes them."""
        if objection := self._credentials.objection_to(caller):
            raise objection
        request = asyncio.timeout(None if caller.expires_at is None else caller.expires_at - time.time())
        try:
            async with request:
                self._open_requests[request] = caller
                yield
        except TimeoutError:
            if request.expired():
                raise self._objections.get(request) or token_expired() from None
            raise
        finally:
            self._open_requests.pop(request, None)
            self._objections.pop(request, None)

    def use(self, credentials: Credentials) -> int:
        """Replaces the credentials, and returns how many open requests that ends."""
        self._credentials = credentials
        ended = 0
        for request, caller in self._open_requests.items():
            if not (request in self._objections or request.expired()) and (
                objection := credentials.objection_to(caller)
            ):
                self._objections[request] = objection
                request.reschedule(0)
                ended += 1
        return ended

    def _report(self, refusal: Refused, peer: str) -> None:
        """Anyone can send bad credentials, so the lines are rationed. Each has the count, which shows the rest."""
        self.refusals += 1
        if len(self._just_logged) < LOGGED_REFUSALS_A_SECOND:
            self._just_logged[self.refusals] = None
            fields = log_fields("credentials_refused", peer=peer, refusals=self.refusals)
            logger.warning("credentials refused: %.200s", refusal, extra=fields)
