"""From a call's credentials to its caller, and the config's `[principals]` and `[tls]`."""

import re
from collections.abc import Iterable, Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

import grpc
from pydantic import model_validator

from turnwire_server.admission.caller import DEFAULT_TENANT, Caller, Scope
from turnwire_server.errors import ConfigError, unauthenticated
from turnwire_server.rpc.signed_tokens import JwtSettings, SignedTokens
from turnwire_server.settings import FilePath, Secret, Settings

Context = grpc.aio.ServicerContext[Any, Any]
LOCAL = Caller(DEFAULT_TENANT, "local")


class PrincipalSettings(Settings):
    tenant: str = DEFAULT_TENANT
    scopes: list[Scope]
    token: Secret | None = None
    certificate: str | None = None
    """A subject alternative name of its client certificate, or the common name if it has none."""

    @model_validator(mode="after")
    def _has_credentials(self) -> Self:
        if not (self.token or self.certificate):
            raise ValueError("give a token, a certificate name or both")
        if self.token and not re.fullmatch(r"[!-~]+", self.token.get_secret_value()):
            raise ValueError("no client could send this token; use printable ASCII, with no space")
        return self


class TlsSettings(Settings):
    certificate: FilePath
    key: FilePath
    client_ca: FilePath | None = None
    """Makes every client show a certificate from this authority."""

    def credentials(self) -> grpc.ServerCredentials:
        authority = _read(self.client_ca) if self.client_ca else None
        if authority == b"":
            raise ConfigError(f"{self.client_ca}: the file is empty, so no client could be checked")
        return grpc.ssl_server_credentials([(_read(self.key), _read(self.certificate))], authority, bool(authority))


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"tls: {path}: {error.strerror}") from None


class Authenticator:
    """Knows callers by their credentials. If the config has none, everyone is `local`."""

    def __init__(self, principals: Mapping[str, PrincipalSettings], jwt: JwtSettings | None = None) -> None:
        self._signed_tokens = SignedTokens(jwt) if jwt else None
        # By digest, so that the time a look-up takes says nothing about a token.
        self._by_token: dict[bytes, Caller] = {}
        self._by_certificate: dict[bytes, Caller] = {}
        for name, each in principals.items():
            caller = Caller(each.tenant, name, frozenset(each.scopes))
            token = sha256(each.token.get_secret_value().encode()).digest() if each.token else None
            certificate = each.certificate.encode() if each.certificate else None
            for known, credential in ((self._by_token, token), (self._by_certificate, certificate)):
                if credential and known.setdefault(credential, caller) is not caller:
                    raise ConfigError(f"principals.{name}: {known[credential].principal} has the same credentials")

    async def caller(self, header: str | None, certificate_names: Iterable[bytes]) -> Caller:
        """Who sent this `authorization` header, or else showed a certificate with these names."""
        if not (self._by_token or self._by_certificate or self._signed_tokens):
            return LOCAL
        if header is None:
            if caller := next(filter(None, map(self._by_certificate.get, certificate_names)), None):
                return caller
            raise unauthenticated(
                "send the metadata 'authorization: Bearer TOKEN', or a client certificate that the server knows"
            )
        scheme, _, token = header.partition(" ")
        if scheme.lower() == "bearer":
            if caller := self._by_token.get(sha256(token.strip().encode()).digest()):
                return caller
            if self._signed_tokens:
                return await self._signed_tokens.caller(token.strip())
        raise unauthenticated("the bearer token is not valid")
