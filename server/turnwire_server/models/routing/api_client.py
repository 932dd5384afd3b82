"""Chooses how a model's requests are sent, and sends those that go over HTTP with their provider's credentials."""

import asyncio
from collections.abc import Awaitable
from hashlib import sha256
from typing import Protocol

from turnwire import v1 as pb
from turnwire_server.models.adapters.anthropic import Messages
from turnwire_server.models.adapters.base import Adapter
from turnwire_server.models.adapters.chat_completions import ChatCompletions
from turnwire_server.models.adapters.claude_cli import ClaudeCli
from turnwire_server.models.adapters.clouds import BedrockMessages, VertexMessages
from turnwire_server.models.adapters.responses import Responses
from turnwire_server.models.adapters.transport import Endpoint, Headers
from turnwire_server.models.interface import Listener, ModelError, ModelRequest, Reply
from turnwire_server.models.keys.credentials import Credential, ExpiringCredential, Token
from turnwire_server.models.keys.pool import Key
from turnwire_server.models.settings import ModelSettings, ProviderSettings

ADAPTERS: dict[str, type[Adapter]] = {
    "openai-chat": ChatCompletions,
    "openai-responses": Responses,
    "anthropic": Messages,
}
_CLOUD_ADAPTERS: dict[tuple[str | None, str], type[Adapter]] = {
    ("bedrock", "anthropic"): BedrockMessages,
    ("vertex", "anthropic"): VertexMessages,
}


class Client(Protocol):
    """The means to ask one model."""

    has_tool_calls: bool

    def send(self, key: Key, request: ModelRequest, listener: Listener) -> Awaitable[Reply]: ...

    def digest(self, request: ModelRequest) -> bytes:
        """Equal for two requests that would reach the provider as the same."""


def client_for(
    name: str, model: ModelSettings, provider: ProviderSettings, endpoint: Endpoint, expiring: ExpiringCredential | None
) -> Client:
    if provider.api == "claude-cli":
        return ClaudeCli(name, provider)
    adapter = _CLOUD_ADAPTERS.get((provider.cloud, provider.api)) or ADAPTERS[provider.api]
    return ApiClient(adapter(name, provider, model), endpoint, provider.cloud, expiring)


class ApiClient:
    """Joins a model's adapter, which writes and reads the JSON, to its provider's endpoint and credentials."""

    has_tool_calls = True

    def __init__(
        self, adapter: Adapter, endpoint: Endpoint, cloud: str | None, expiring: ExpiringCredential | None
    ) -> None:
        self._adapter = adapter
        self._endpoint = endpoint
        self._cloud = cloud
        self._expiring = expiring
        self._url = endpoint.url(adapter.request_path())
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
        return self._endpoint.exchange(self._url, headers, body, self._adapter.parser(listener))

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
