"""Credentials that expire: a key from a file or a command, or the machine's own identity in a cloud."""

import asyncio
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from turnwire import v1 as pb
from turnwire_server.models.interface import ModelError
from turnwire_server.models.settings import ProviderSettings
from turnwire_server.util.clock import Clock

FETCH_SECONDS = 30
MAX_KEY_BYTES = 16 << 10
_AZURE_SCOPE = "https://cognitiveservices.azure.com/.default"
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_NETWORK_ERRORS = {"ConnectionError", "HTTPClientError", "TransportError", "ServiceRequestError"}
"""The libraries' base classes for a failure that may pass. Each library is imported only where it is used."""


@dataclass(frozen=True)
class Token:
    """A key or a bearer token, with any headers that must go beside it."""

    value: str = field(repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def secrets(self) -> list[str]:
        return [self.value]


@dataclass(frozen=True)
class AwsKeys:
    """Keys that sign each request, and are never sent themselves."""

    keys: Any = field(repr=False)
    """botocore's `ReadOnlyCredentials`."""
    service: str
    region: str

    @property
    def secrets(self) -> list[str]:
        return [self.keys.secret_key, self.keys.token or ""]

    def sign(self, url: str, headers: dict[str, str], body: bytes) -> dict[str, str]:
        """The headers, with a SigV4 signature added."""
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        request = AWSRequest(method="POST", url=url, headers=headers, data=body)
        SigV4Auth(self.keys, self.service, self.region).add_auth(request)
        return dict(request.headers.items())


Credential = Token | AwsKeys


class ExpiringCredential:
    """A provider's current credential. It is fetched on a thread, once for all the requests that wait for it."""

    def __init__(self, source: str, fetch: Callable[[], Credential], keep_seconds: float, clock: Clock) -> None:
        self._source = source
        self._fetch = fetch
        self._keep_seconds = keep_seconds
        self._clock = clock
        self._fetching: asyncio.Future[Credential | ModelError] | None = None
        self._stale_at = 0.0
        self._recent: list[Credential] = []

    @property
    def secrets(self) -> list[str]:
        """Those that a provider's error may still quote."""
        return [secret for credential in self._recent for secret in credential.secrets]

    async def get(self, refused: Credential | None = None) -> Credential:
        """`refused` is one that the provider has just turned down. If a fetch fails, the last good one serves on."""
        usable = self._recent[-1] if self._recent and self._recent[-1] != refused else None
        if usable is not None and self._clock.now() < self._stale_at:
            return usable
        fetched = await self._fetched()
        self._stale_at = self._clock.now() + self._keep_seconds
        if isinstance(fetched, ModelError):
            if usable is None:
                raise ModelError(fetched.cause, f"no credentials from {self._source}: {fetched}")
            return usable
        if [fetched] != self._recent[-1:]:
            self._recent = [*self._recent[-3:], fetched]
        return fetched

    async def _fetched(self) -> Credential | ModelError:
        if self._fetching is None or self._fetching.done():
            self._fetching = asyncio.get_running_loop().run_in_executor(None, self._try_fetch)
        try:
            return await asyncio.wait_for(asyncio.shield(self._fetching), FETCH_SECONDS)
        except TimeoutError:
            return ModelError(pb.FAILURE_CAUSE_TIMEOUT, f"no answer within {FETCH_SECONDS} s")

    def _try_fetch(self) -> Credential | ModelError:
        try:
            return self._fetch()
        except subprocess.TimeoutExpired:
            return ModelError(pb.FAILURE_CAUSE_TIMEOUT, f"no answer within {FETCH_SECONDS} s")
        except Exception as error:
            may_pass = any(kind.__name__ in _NETWORK_ERRORS for kind in type(error).__mro__)
            return ModelError(pb.FAILURE_CAUSE_TRANSPORT if may_pass else pb.FAILURE_CAUSE_AUTH, str(error))


def expiring_credential(settings: ProviderSettings, clock: Clock) -> ExpiringCredential | None:
    """None for a provider with fixed keys, or none. Only a command's answer is kept: the libraries keep their own."""
    if settings.api_key_file:
        return ExpiringCredential("api_key_file", partial(_from_file, settings.api_key_file), 0, clock)
    if settings.api_key_command:
        fetch = partial(_from_command, settings.api_key_command)
        return ExpiringCredential("api_key_command", fetch, settings.api_key_refresh_seconds, clock)
    if not settings.uses_cloud_identity:
        return None
    if settings.cloud == "azure":
        return ExpiringCredential("azure-identity", _AzureIdentity().fetch, 0, clock)
    if settings.cloud == "vertex":
        return ExpiringCredential("google-auth", _GoogleIdentity().fetch, 0, clock)
    return ExpiringCredential("botocore", _AwsIdentity(settings).fetch, 0, clock)


def _from_file(path: Path) -> Token:
    with path.open("rb") as file:
        return _token(file.read(MAX_KEY_BYTES + 1))


def _from_command(command: Sequence[str]) -> Token:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=FETCH_SECONDS)
    if done.returncode:
        raise ValueError(f"it exited with {done.returncode}: {done.stderr.decode(errors='replace')[-400:]}")
    return _token(done.stdout)


def _token(raw: bytes) -> Token:
    text = raw.decode("utf-8-sig", errors="replace").strip()
    if not (text and text.isascii() and text.isprintable() and len(raw) <= MAX_KEY_BYTES):
        raise ValueError("it must give the key alone, as one line of ASCII text")
    return Token(text)


class _AzureIdentity:
    """Microsoft Entra ID, by azure-identity's default chain."""

    @cached_property
    def _provider(self) -> Callable[[], str]:
        from azure.identity import DefaultAzureCredential, get_bearer_token_provider

        return get_bearer_token_provider(DefaultAzureCredential(), _AZURE_SCOPE)

    def fetch(self) -> Token:
        return Token(self._provider())


class _GoogleIdentity:
    """Google's application default credentials."""

    @cached_property
    def _credentials(self) -> Any:
        import google.auth

        return google.auth.default(scopes=[_GOOGLE_SCOPE])[0]

    def fetch(self) -> Token:
        from google.auth.transport.requests import Request

        if not self._credentials.valid:
            self._credentials.refresh(Request())
        # A person's own login also names the project to bill.
        headers: dict[str, str] = {}
        self._credentials.apply(headers)
        return Token(self._credentials.token, headers)


class _AwsIdentity:
    """botocore's default chain: variables, a profile, or the role of the container or machine."""

    def __init__(self, settings: ProviderSettings) -> None:
        self._service = settings.cloud or ""
        self._region = settings.region or ""

    @cached_property
    def _session(self) -> Any:
        from botocore.session import Session

        return Session()

    def fetch(self) -> AwsKeys:
        if (credentials := self._session.get_credentials()) is None:
            raise ValueError("none were found; set AWS_PROFILE or AWS_ACCESS_KEY_ID, or give the server a role")
        return AwsKeys(credentials.get_frozen_credentials(), self._service, self._region)
