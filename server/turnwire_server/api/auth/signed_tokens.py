"""Callers who show a signed token (a JWT), and the config's `[jwt]`."""

import time
from fnmatch import fnmatchcase
from typing import Annotated, Any, Self

from grpc import StatusCode
from pydantic import Field, model_validator

from turnwire_server.api.auth.key_sets import Key, KeySet
from turnwire_server.policy.caller import ALL_SCOPES, DEFAULT_TENANT, Caller, Scope
from turnwire_server.policy.validation import MAX_LABEL_BYTES
from turnwire_server.util import urls
from turnwire_server.util.errors import Refused, unauthenticated
from turnwire_server.util.settings import Secret, Settings

CLOCK_SKEW_SECONDS = 30
"""How far the issuer's clock may run ahead of ours. Expiry gets no such allowance."""
LATEST_EXPIRY = 10**11
"""In seconds this is the year 5138, so a later `exp` is in milliseconds, as JavaScript's `Date.now()` gives."""
_ABSENT = object()

Text = Annotated[str, Field(min_length=1)]


class JwtSettings(Settings):
    """Who signs tokens, and how their claims name a caller."""

    secret: Secret | None = None
    jwks_url: str | None = None
    issuer: Text
    audience: Text | Annotated[list[Text], Field(min_length=1)]
    audience_claim: Text = "aud"
    tenant_claim: Text | None = None
    scope_claim: Text | None = None
    user_key_claim: Text | None = None
    """A token must have each claim that is named here. With no name, `tenant`, `scope` and `user_key` are read."""
    tenant: Text | None = None
    """Every token's tenant, whatever it claims."""
    scopes: list[Scope] | None = None
    """Every token's scopes, whatever it claims."""
    max_scopes: frozenset[Scope] = ALL_SCOPES
    allow_services: bool | list[Text] = False
    """Accept a token with no user key, which then reaches all of its tenant. A list has patterns for its `sub`."""

    @model_validator(mode="after")
    def _has_one_source_of_keys(self) -> Self:
        if bool(self.secret) == bool(self.jwks_url):
            raise ValueError("give either secret or jwks_url")
        if self.jwks_url:
            url = urls.split(self.jwks_url)
            is_local = url.scheme == "http" and url.hostname in ("localhost", "127.0.0.1", "::1")
            if not (is_local or (url.scheme == "https" and url.hostname)):
                raise ValueError("jwks_url must begin with https://, unless it is on this machine")
        return self


class SignedTokens:
    """Verifies tokens."""

    def __init__(self, settings: JwtSettings) -> None:
        self.settings = settings
        self._key_set = KeySet(settings.jwks_url or "")

    async def caller(self, token: str) -> Caller:
        import jwt

        settings = self.settings
        try:
            if settings.secret:
                key: Key | None = Key(settings.secret.get_secret_value(), ("HS256",))
            else:
                key = await self._key_set.find(jwt.get_unverified_header(token).get("kid"))
            if key is None:
                raise _not_valid("the issuer has no key with its `kid`")
            claims = jwt.decode(
                token,
                key.material,
                algorithms=key.algorithms,
                issuer=settings.issuer,
                leeway=CLOCK_SKEW_SECONDS,
                options={"require": ["exp", "sub"], "verify_aud": False, "verify_exp": False},
            )
            expires_at = float(claims["exp"])
        except jwt.InvalidSignatureError:
            raise _not_valid("its signature does not match") from None
        except jwt.DecodeError:
            raise _not_valid("it is no principal's, and is not a whole signed token") from None
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError) as error:
            raise _not_valid(str(error)) from None
        if not expires_at <= LATEST_EXPIRY:
            raise _not_valid("it would never expire; give its claim 'exp' in seconds, not milliseconds")
        if set(_listed(settings.audience)).isdisjoint(map(str, _listed(_required(claims, settings.audience_claim)))):
            raise _not_valid(f"its claim {settings.audience_claim!r} is not this server's audience")
        if expires_at <= time.time():
            raise token_expired("authorization")
        return self._named_by(claims, expires_at)

    def _named_by(self, claims: dict[str, Any], expires_at: float) -> Caller:
        settings = self.settings
        subject = _name(claims["sub"], "sub")
        user_key = self._user_key(claims, subject)
        tenant = settings.tenant or _name(_read(claims, settings.tenant_claim, "tenant", DEFAULT_TENANT), "the tenant")
        claimed = _read(claims, settings.scope_claim, "scope", "") if settings.scopes is None else settings.scopes
        if not isinstance(claimed, str | list):
            raise _not_valid("its claim of scopes must be a list, or text with spaces between them")
        words = claimed.split() if isinstance(claimed, str) else claimed
        scopes = {scope for scope in settings.max_scopes if scope in words}
        if user_key is not None and "run" in scopes:
            scopes.add("read")  # All that an end user can read is their own.
        return Caller(tenant, f"jwt:{subject}", frozenset(scopes), user_key, settings, expires_at, end_user=user_key)

    def _user_key(self, claims: dict[str, Any], subject: str) -> str | None:
        """None for a service. With a misspelt `user_key_claim` every token has none, so that alone makes no service."""
        name = self.settings.user_key_claim or "user_key"
        if (found := _find(claims, name)) is not _ABSENT:
            return _name(found, name)
        services = self.settings.allow_services
        if isinstance(services, list):
            is_service = any(fnmatchcase(subject, pattern) for pattern in services)
        else:
            is_service = services and self.settings.user_key_claim is None
        if not is_service:
            raise _not_valid(f"it has no claim {name!r}, and jwt.allow_services does not list its subject")
        return None


def token_expired(field: str = "") -> Refused:
    """Only a token that came expired has a `field`, so a client can tell a stale token from a long request."""
    return Refused(StatusCode.UNAUTHENTICATED, "TOKEN_EXPIRED", "the bearer token has expired; send a fresh one", field)


def _find(claims: object, name: str) -> Any:
    """A dot reaches into an object, unless it is part of a claim's own name, as in "https://shop.example/tenant"."""
    if not isinstance(claims, dict):
        return _ABSENT
    if name in claims:
        return claims[name]
    outer = max((key for key in claims if name.startswith(f"{key}.")), key=len, default=None)
    return _ABSENT if outer is None else _find(claims[outer], name[len(outer) + 1 :])


def _required(claims: dict[str, Any], name: str) -> Any:
    if (found := _find(claims, name)) is _ABSENT:
        raise _not_valid(f"it has no claim {name!r}")
    return found


def _read(claims: dict[str, Any], configured_name: str | None, usual_name: str, default: str) -> Any:
    return _required(claims, configured_name) if configured_name else claims.get(usual_name, default)


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _name(value: object, what: str) -> str:
    """A blank user key is refused, since it would pass for a service's token or reach the sessions of no user."""
    if not (isinstance(value, str) and value and value.isprintable() and len(value.encode()) <= MAX_LABEL_BYTES):
        raise _not_valid(f"its claim for {what} must be text of 1 to {MAX_LABEL_BYTES} bytes")
    return value


def _not_valid(why: str) -> Refused:
    return unauthenticated(f"the bearer token is not valid: {why}")
