"""The server's pool of connections to providers, and the proxy that the environment names for each of them."""

import os
import ssl
import urllib.request
from functools import cached_property

import aiohttp
import certifi
from yarl import URL

from turnwire import v1 as pb
from turnwire_server.models.interface import ModelError

KEEP_ALIVE_SECONDS = 60


class Connections:
    """The one pool of connections. It is made when first needed, since loading certificates is slow."""

    @cached_property
    def trusted(self) -> ssl.SSLContext:
        """The certificates of `SSL_CERT_FILE` or `SSL_CERT_DIR`, or else the usual public ones."""
        file = os.environ.get("SSL_CERT_FILE")
        try:
            if not file and (folder := os.environ.get("SSL_CERT_DIR")):
                return ssl.create_default_context(capath=folder)
            return ssl.create_default_context(cafile=file or certifi.where())
        except OSError as error:
            raise _unusable_environment(error) from None

    @cached_property
    def session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS, ssl=self.trusted),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )

    async def close(self) -> None:
        if session := vars(self).pop("session", None):
            await session.close()


def proxy_for(url: URL) -> URL | None:
    """None to connect directly. aiohttp's `trust_env` would ask on a thread for each request, and read `.netrc`."""
    proxies = urllib.request.getproxies()
    address = proxies.get(url.scheme) or proxies.get("all")
    if not address or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    try:
        proxy = URL(address if "://" in address else f"http://{address}")
        if proxy.scheme not in ("http", "https"):
            raise ValueError("a proxy must speak HTTP")
    except ValueError as error:
        raise _unusable_environment(error) from None
    return proxy


def _unusable_environment(error: Exception) -> ModelError:
    """The error's own text is left out, since a proxy's address may hold a password."""
    problem = f"the proxy or certificate variables cannot be used ({type(error).__name__})"
    return ModelError(pb.FAILURE_CAUSE_INVALID_REQUEST, problem)
