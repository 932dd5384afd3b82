"""A provider's endpoint and credentials, and the client that sends one model's requests with them."""

import asyncio
import re
from collections.abc import Awaitable
from hashlib import sha256

from turnwire import v1 as pb
from turnwire_server.models.adapters.anthropic import Messages
from turnwire_server.models.adapters.base import Adapter
from turnwire_server.models.adapters.chat_completions import ChatCompletions
from turnwire_server.models.adapters.clouds import BedrockMessages, BedrockResponses, VertexMessages
from turnwire_server.models.adapters.connections import Connections
from turnwire_server.models.adapters.responses import Responses
from turnwire_server.models.adapters.transport import Endpoint, Headers
from turnwire_server.models.interface import Listener, ModelError, ModelRequest, Reply
from turnwire_server.models.keys.credentials import Credential, ExpiringCredential, Token, expiring_credential
from turnwire_server.models.keys.pool import Key, KeyPool
from turnwire_server.models.settings import ModelSettings, ProviderSettings
from turnwire_server.util import urls
from turnwire_server.util.clock import Clock
from turnwire_server.util.redaction import Redactor

MAX_MESSAGE_CHARACTERS = 800
ADAPTERS: dict[str, type[Adapter]] = {
    "openai-chat": ChatCompletions,
    "openai-responses": Responses,
    "anthropic": Messages,
}
_CLOUD_ADAPTERS: dict[tuple[str | None, str], type[Adapter]] = {
    ("bedrock", "anthropic"): BedrockMessages,
    ("bedrock-mantle", "openai-responses"): BedrockResponses,
    ("vertex", "anthropic"): VertexMessages,
}


class Provider:
    """What a provider's models share."""

    def __init__(self, settings: ProviderSettings, connections: Connections, clock: Clock) -> None:
        self.settings = settings
        self.pool = KeyPool(settings, clock)
        self.endpoint = Endpoint(connections, settings, clock)
        self.expiring = expiring_credential(settings, clock)
        values = [secret.get_secret_value() for secret in (*settings.api_keys, *settings.headers.values())]
        self._redactor = Redactor([*values, *urls.secrets_in(settings.base_url or "")])

    def printable(self, message: str) -> str:
        """One short line with no key in it, though providers and gateways do echo them."""
        message = self._redactor.redact(message)
        if self.expiring is not None:
            message = Redactor(self.expiring.secrets).redact(message)
        return re.sub(r"[\s\0-\x1f\x7f-\x9f]+", " ", message).strip()[:MAX_MESSAGE_CHARACTERS]


class ApiClient:
    """Joins a model's adapter, which writes and reads the JSON, to its provider's endpoint and credentials."""

    def __init__(self, name: str, settings: ModelSettings, provider: Provider) -> None:
        self._cloud = provider.settings.cloud
        adapter = _CLOUD_ADAPTERS.get((self._cloud, provider.settings.api)) or ADAPTERS[provider.settings.api]
        self._adapter = adapter(name, provider.settings, settings)
        self._endpoint = provider.endpoint
        self._expiring = provider.expiring
        self._url = self._endpoint.url(self._adapter.request_path())
        self._fixed_headers: dict[Key, Headers] = {}

    def digest(self, request: ModelRequest) -> bytes:
        return sha256(self._adapter.body(request)).digest()

    def send(self, key: Key, request: ModelRequest, listener: Listener) -> Awaitable[Reply]:
        body = self._adapter.body(request)
        if self._expiring is not None:
            return self._send_with_expiring(self._expiring, body, listener)
        if key not in self._fixed_headers:
            self._fixed_headers[key] = self._endpoint.headers(self._key_headers(key.secret))
        return self._exchange(self._fixed_headers[key], body, listener)

    async def _send_with_expiring(self, expiring: ExpiringCredential, body: bytes, listener: Listener) -> Reply:
        """A refused credential may only have expired, so the request goes once more if there is a newer one."""
        credential = await expiring.get()
        try:
            return await self._exchange(await self._headers_for(credential, body), body, listener)
        except ModelError as error:
            if error.cause != pb.FAILURE_CAUSE_AUTH or (newer := await expiring.get(credential)) == credential:
                raise
        return await self._exchange(await self._headers_for(newer, body), body, listener)

    def _exchange(self, headers: Headers, body: bytes, listener: Listener) -> Awaitable[Reply]:
        return self._endpoint.exchange(self._url, headers, body, self._adapter.new_parser(listener))

    async def _headers_for(self, credential: Credential, body: bytes) -> Headers:
        if isinstance(credential, Token):
            return self._endpoint.headers(self._token_headers(credential.value) | credential.headers)
        unsigned = dict(self._endpoint.headers(self._adapter.headers("")))
        # Signing hashes the body, which may be many megabytes.
        return Headers(await asyncio.to_thread(credential.sign, str(self._url), unsigned, body))

    def _key_headers(self, key: str) -> dict[str, str]:
        if self._cloud == "azure" and key:
            return self._adapter.headers("") | {"api-key": key}
        return self._token_headers(key)

    def _token_headers(self, token: str) -> dict[str, str]:
        """Every cloud takes a bearer token, whichever API it serves."""
        if self._cloud and token:
            return self._adapter.headers("") | {"authorization": f"Bearer {token}"}
        return self._adapter.headers(token)
