"""The config's `[[webhooks]]`."""

import re
from hashlib import sha256
from typing import Annotated

from pydantic import AfterValidator, Field, SecretStr, field_validator

from turnwire_server.policy.caller import DEFAULT_TENANT
from turnwire_server.store.reports.activity import TYPES, ActivityType, Selection
from turnwire_server.util import urls
from turnwire_server.util.settings import Secret, Settings

_SECRET = re.compile(r"whsec_(?:[A-Za-z0-9+/]{4}){4,}(?:[A-Za-z0-9+/]{2,3}={0,2})?")


def _is_standard(secret: SecretStr) -> SecretStr:
    if not _SECRET.fullmatch(secret.get_secret_value()):
        raise ValueError("give whsec_ and then a key in base64, such as `openssl rand -base64 32` prints")
    return secret


_SigningSecret = Annotated[Secret, AfterValidator(_is_standard)]


class WebhookSettings(Settings):
    """One address, and the activity that it is sent."""

    url: Secret
    secret: _SigningSecret
    old_secrets: list[_SigningSecret] = Field(default_factory=list)
    """Each signs too, so that the receiver can move to `secret` when it likes."""
    events: list[ActivityType] = Field(default_factory=lambda: list(TYPES), min_length=1)
    tenant: str = DEFAULT_TENANT

    @field_validator("url")
    @classmethod
    def _is_http(cls, url: SecretStr) -> SecretStr:
        parts = urls.split(url.get_secret_value())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("give a URL that begins with https:// or http://")
        return url

    @property
    def id(self) -> str:
        """What its progress is stored under. A new secret or list of events keeps it."""
        return sha256(f"{self.tenant}\0{self.url.get_secret_value()}".encode()).hexdigest()

    @property
    def host(self) -> str:
        """What the server's log calls it. The log hides the whole URL, which may be a secret."""
        return urls.split(self.url.get_secret_value()).netloc.rpartition("@")[2]

    @property
    def address(self) -> str:
        """The URL for an administrator to read."""
        return urls.masked(self.url.get_secret_value())

    @property
    def selection(self) -> Selection:
        return Selection(self.tenant, self.events)
