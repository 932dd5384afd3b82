"""The config's `[tls]`, and the certificates that both ports show to each new connection."""

import ssl
from functools import cached_property
from pathlib import Path
from typing import Any

import grpc

from turnwire_server.util.errors import ConfigError
from turnwire_server.util.settings import FilePath, Settings


class TlsSettings(Settings):
    """The files that make the ports speak TLS."""

    certificate: FilePath
    key: FilePath
    client_ca: FilePath | None = None
    """Makes every client show a certificate from this authority."""


class TlsFiles:
    """One reading of the files in `[tls]`, in the forms that the two ports need."""

    def __init__(self, settings: TlsSettings) -> None:
        self.settings = settings
        authority = _read(settings.client_ca) if settings.client_ca else None
        if authority == b"":
            raise ConfigError(f"{settings.client_ca}: the file is empty, so no client could be checked")
        pair = (_read(settings.key), _read(settings.certificate))
        self.for_grpc = grpc.ssl_server_certificate_configuration([pair], authority)

    @cached_property
    def for_http(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            # With no password given, an encrypted key would make OpenSSL ask the terminal for one.
            context.load_cert_chain(self.settings.certificate, self.settings.key, password="")
            if self.settings.client_ca:
                context.load_verify_locations(self.settings.client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            raise ConfigError(f"check the files in [tls]: {error}") from None
        return context

    def check(self) -> None:
        """Refuses a broken file, or a key that is not the certificate's. gRPC would find that only at a handshake."""
        _ = self.for_http


class Certificates:
    """The files in use. Connections that are open keep what they began with."""

    def __init__(self, settings: TlsSettings) -> None:
        self._files = TlsFiles(settings)
        self._given_to_grpc: grpc.ServerCertificateConfiguration | None = None
        self._http_context = _ReplaceableContext(ssl.PROTOCOL_TLS_SERVER)
        self.grpc_credentials = grpc.dynamic_ssl_server_credentials(
            self._files.for_grpc,
            self._take_new_for_grpc,  # type: ignore[arg-type]  # The stubs leave out the None that gRPC documents.
            require_client_authentication=settings.client_ca is not None,
        )

    def http_context(self) -> ssl.SSLContext:
        self._http_context.current = self._files.for_http
        return self._http_context

    def use(self, files: TlsFiles) -> None:
        self._files = files
        self._http_context.current = files.for_http

    def _take_new_for_grpc(self) -> grpc.ServerCertificateConfiguration | None:
        """gRPC asks before each handshake, from a thread of its own. None keeps what it has."""
        newest = self._files.for_grpc
        if newest is self._given_to_grpc:
            return None
        self._given_to_grpc = newest
        return newest


class _ReplaceableContext(ssl.SSLContext):
    """An event loop's server keeps one context for good, so this one hands each connection to the current one."""

    current: ssl.SSLContext

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        return self.current.wrap_bio(*arguments, **options)


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"tls: {path}: {error.strerror}") from None
