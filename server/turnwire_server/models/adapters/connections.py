"""The server's pool of connections to providers, and the proxy that the environment names for each of them."""

import os
import socket
import ssl
import urllib.request
from functools import cached_property
from weakref import WeakValueDictionary

import aiohttp
import certifi
from yarl import URL

from turnwire import v1 as pb
from turnwire_server.models.interface import ModelError

KEEP_ALIVE_SECONDS = 60


class Connections:
    """The one pool of connections. It is made when first needed, since loading certificates is slow."""

    def __init__(self) -> None:
        self._sockets: WeakValueDictionary[int, socket.socket] = WeakValueDictionary()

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
        connector = aiohttp.TCPConnector(
            limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS, ssl=self.trusted, socket_factory=self._new_socket
        )
        return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar(), auto_decompress=False)

    def socket_of(self, response: aiohttp.ClientResponse) -> socket.socket | None:
        """None once the whole body has come. uvloop's own stand-in for a socket opens a new one for each option."""
        transport = response.connection and response.connection.transport
        stand_in = transport and transport.get_extra_info("socket")
        return self._sockets.get(stand_in.fileno()) if stand_in else None

    def _new_socket(self, address: aiohttp.AddrInfoType) -> socket.socket:
        new = socket.socket(*address[:3])
        self._sockets[new.fileno()] = new
        return new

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
