"""The config's keys for the HTTP port."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from turnwire_server.util.settings import Settings


def _host_name(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9._*-]+", text.lower()):
        raise ValueError('give a name with no scheme or port, such as "agents.example.com" or "*.example.com"')
    return text.lower()


def _origin(text: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*\s]+", text.lower()):
        raise ValueError('give one origin, with no path or wildcard, such as "https://shop.example.com"')
    return text.lower()


def _public_url(text: str) -> str:
    if not re.fullmatch(r"(https://[a-z0-9.-]+|http://(localhost|127\.0\.0\.1))(:[0-9]+)?/?", text.lower()):
        raise ValueError('give an HTTPS address with no path, such as "https://agents.example.com"')
    return text.lower().rstrip("/")


class HttpSettings(Settings):
    """Where the HTTP port listens, and which names and pages may reach it."""

    http_listen: str | None = None
    allowed_hosts: list[Annotated[str, AfterValidator(_host_name)]] = Field(default_factory=list)
    public_url: Annotated[str, AfterValidator(_public_url)] | None = None
    cors_origins: list[Annotated[str, AfterValidator(_origin)]] = Field(default_factory=list)
