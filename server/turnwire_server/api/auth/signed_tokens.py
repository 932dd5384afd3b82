"""Callers who show a signed token (a JWT), and the config's `[jwt]`."""

import asyncio
import logging
import math
import time
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from grpc import StatusCode
from pydantic import Field, model_validator

from turnwire_server.policy.caller import ALL_SCOPES, DEFAULT_TENANT, Caller, Scope
from turnwire_server.policy.validation import MAX_LABEL_BYTES
from turnwire_server.util.errors import Refused, unauthenticated
from turnwire_server.util.settings import Secret, Settings

CLOCK_SKEW_SECONDS = 30
"""How far the issuer's clock may run ahead of ours. Expiry gets no such allowance."""
LATEST_EXPIRY = 10**11
"""In seconds this is the year 5138, so a later `exp` is in milliseconds, as JavaScript's `Date.now()` gives."""
KEYS_FRESH_SECONDS = 300
FETCH_SPACING_SECONDS = 1
FETCH_SECONDS = 5
MAX_KEY_SET_BYTES = 1 << 20
Text = Annotated[str, Field(min_length=1)]
logger = logging.getLogger(__name__)


class JwtSettings(Settings):
    """Who signs tokens, and how their claims name a caller."""

    secret: Secret | None = None
    jwks_url: str | None = None
    issuer: Text
    audience: Text
    tenant_claim: Text = "tenant"
    scope_claim: Text = "scope"
    user_key_claim: Text = "user_key"
    tenant: Text | None = None
    """Every token's tenant, whatever it claims."""
    scopes: list[Scope] | None = None
    """Every token's scopes, whatever it claims."""
    max_scopes: frozenset[Scope] = ALL_SCOPES
    allow_services: bool = False
    """Accept a token with no user key, which then reaches all of its tenant."""

    @model_validator(mode="after")
    def _has_one_source_of_keys(self) -> Self:
        if bool(self.secret) == bool(self.jwks_url):
            raise ValueError("give either secret or jwks_url")
        if self.jwks_url:
            url = urlsplit(self.jwks_url)
            is_local = url.scheme == "http" and url.hostname in ("localhost", "127.0.0.1", "::1")
            if not (is_local or (url.scheme == "https" and url.hostname)):
                raise ValueError("jwks_url must begin with https://, unless it is on this machine")
        return self


class SignedTokens:
    """Verifies tokens."""

    def __init__(self, settings: JwtSettings) -> None:
        self.settings = settings
        self._key_set = _KeySet(settings.jwks_url or "")

    async def caller(self, token: str) -> Caller:
        import jwt

        settings = self.settings
        try:
            key: Any
            if settings.secret:
                key = settings.secret.get_secret_value()
                algorithm = "HS256"
            else:
                key = await self._key_set.find(jwt.get_unverified_header(token).get("kid"))
                algorithm = key.algorithm_name
            claims = jwt.decode(
                token,
                key,
                algorithms=[algorithm],
                issuer=settings.issuer,
                audience=settings.audience,
                leeway=CLOCK_SKEW_SECONDS,
                options={"require": ["exp", "sub"]},
            )
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError) as error:
            raise _not_valid(str(error)) from None
        if float(claims["exp"]) <= time.time():
            raise _not_valid("it has expired")
        if float(claims["exp"]) > LATEST_EXPIRY:
            raise _not_valid("it would never expire; give its claim 'exp' in seconds, not milliseconds")
        return self._named_by(claims)

    def _named_by(self, claims: dict[str, Any]) -> Caller:
        settings = self.settings
        user_key = _name_in(claims, settings.user_key_claim)
        if user_key is None and not settings.allow_services:
            raise _not_valid(f"it has no claim {settings.user_key_claim!r}, and jwt.allow_services is off")
        tenant = settings.tenant or _name_in(claims, settings.tenant_claim) or DEFAULT_TENANT
        claimed = claims.get(settings.scope_claim, "") if settings.scopes is None else settings.scopes
        if not isinstance(claimed, str | list):
            raise _not_valid(f"its claim {settings.scope_claim!r} must be text, with spaces between the scopes")
        words = claimed.split() if isinstance(claimed, str) else claimed
        scopes = {scope for scope in settings.max_scopes if scope in words}
        if user_key is not None and "run" in scopes:
            scopes.add("read")  # All that an end user can read is their own.
        return Caller(tenant, f"jwt:{_name_in(claims, 'sub') or ''}", frozenset(scopes), user_key, credential=settings)


def _name_in(claims: dict[str, Any], claim: str) -> str | None:
    """A blank user key is refused, since it would pass for a service's token or reach the sessions of no user."""
    if claim not in claims:
        return None
    name = claims[claim]
    if not (isinstance(name, str) and name and name.isprintable() and len(name.encode()) <= MAX_LABEL_BYTES):
        raise _not_valid(f"its claim {claim!r} must be text of 1 to {MAX_LABEL_BYTES} bytes")
    return name


def _not_valid(why: str) -> Refused:
    return unauthenticated(f"the bearer token is not valid: {why}")


class _KeySet:
    """An issuer's public keys. They are fetched again when they are old, or when a token names a new one."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._keys: dict[str | None, Any] = {}
        self._fetching = asyncio.Lock()
        self._tried_at = -math.inf
        self._fresh_until = -math.inf
        self._problem = ""

    async def find(self, key_id: str | None) -> Any:
        is_old = time.monotonic() > self._fresh_until and not self._fetching.locked()
        if self._known(key_id) is None or is_old:
            await self._refresh()
        if (key := self._known(key_id)) is not None:
            return key
        if self._problem:
            raise Refused(StatusCode.UNAVAILABLE, "KEYS_UNAVAILABLE", "the issuer's keys could not be fetched")
        raise _not_valid("the issuer has no key with its `kid`")

    def _known(self, key_id: str | None) -> Any:
        if key_id is None and len(self._keys) == 1:
            return next(iter(self._keys.values()))
        return self._keys.get(key_id)

    async def _refresh(self) -> None:
        """Waiters share a fetch, and fetches are spaced, so that made-up tokens cannot flood the issuer."""
        asked_at = time.monotonic()
        async with self._fetching:
            if self._tried_at >= asked_at:
                return
            await asyncio.sleep(max(0, self._tried_at + FETCH_SPACING_SECONDS - time.monotonic()))
            self._tried_at = time.monotonic()
            self._problem = await self._fetch()
            if self._problem:
                logger.warning("jwt.jwks_url: %s; the keys fetched before stay in use", self._problem)
            self._fresh_until = time.monotonic() + KEYS_FRESH_SECONDS / (10 if self._problem else 1)

    async def _fetch(self) -> str:
        """Replaces the keys, or returns why it could not."""
        import httpx
        import jwt

        body = bytearray()
        try:
            async with (
                asyncio.timeout(FETCH_SECONDS),
                httpx.AsyncClient() as http,
                http.stream("GET", self._url) as reply,
            ):
                async for piece in reply.raise_for_status().aiter_bytes():
                    body += piece
                    if len(body) > MAX_KEY_SET_BYTES:
                        return f"the answer is over {MAX_KEY_SET_BYTES >> 20} MiB"
            keys = jwt.PyJWKSet.from_json(body.decode("utf-8-sig")).keys
        except (httpx.HTTPError, TimeoutError, jwt.PyJWTError, ValueError, AttributeError) as error:
            return repr(error)
        # A symmetric key in a public set is known to everyone.
        self._keys = {key.key_id: key for key in keys if key.key_type != "oct" and key.public_key_use != "enc"}
        return ""
