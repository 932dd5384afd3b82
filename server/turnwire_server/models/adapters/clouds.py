"""The APIs as Amazon Bedrock and Google Vertex serve them. For Messages, the model is in the URL, not the body."""

from base64 import b64decode
from collections.abc import Sequence
from typing import ClassVar
from urllib.parse import quote

import orjson

from turnwire import v1 as pb
from turnwire_server.models.adapters.anthropic import Messages, MessagesParser
from turnwire_server.models.adapters.responses import Responses
from turnwire_server.models.adapters.sse import SseSplitter
from turnwire_server.models.adapters.stream_parser import Json
from turnwire_server.models.interface import ModelError, ModelRequest, Turn
from turnwire_server.models.provider_tools import WEB_SEARCH
from turnwire_server.models.settings import ModelSettings, ProviderSettings


class EventStreamSplitter(SseSplitter):
    """Splits AWS's binary event stream, each of whose frames wraps one event of the Messages API."""

    def __init__(self) -> None:
        from botocore.eventstream import EventStreamBuffer

        super().__init__()
        self._buffer = EventStreamBuffer()

    def feed(self, chunk: bytes) -> list[bytes | bytearray]:
        from botocore.eventstream import ParserError

        self._buffer.add_data(chunk)
        try:
            return [data for frame in self._buffer if (data := _unwrap(frame.headers, frame.payload))]
        except ParserError:
            raise ModelError(pb.FAILURE_CAUSE_BAD_RESPONSE, "the response is not an AWS event stream") from None


def _unwrap(headers: dict[str, str], payload: bytes) -> bytes:
    """A frame's event. An error becomes an event too, so that the usage before it is still read."""
    if headers.get(":message-type") == "event":
        return b64decode(orjson.loads(payload).get("bytes", ""))
    kind = headers.get(":exception-type") or headers.get(":error-code", "")
    message = orjson.loads(payload).get("message") if payload else headers.get(":error-message")
    return orjson.dumps({"error": {"type": kind, "message": message}})


class BedrockParser(MessagesParser):
    """Reads Messages events out of AWS's frames."""

    splitter = EventStreamSplitter


class BedrockMessages(Messages):
    """Bedrock's InvokeModelWithResponseStream."""

    parser = BedrockParser

    def __init__(self, name: str, provider: ProviderSettings, settings: ModelSettings) -> None:
        super().__init__(name, provider, settings)
        if self.quirks.cache_control is not False:
            self._extra_body.pop("cache_control", None)  # `cache_mark` has it.

    def request_path(self) -> str:
        return f"/model/{quote(self.model, safe=':')}/invoke-with-response-stream"

    def headers(self, key: str) -> dict[str, str]:
        return {"accept": "application/json"}

    def fields(self, request: ModelRequest) -> Json:
        betas = super().headers("").get("anthropic-beta")
        return super().fields(request) | {
            "model": None,
            "stream": None,
            # The current SDK sends a newer version, which Bedrock refuses for some models.
            "anthropic_version": "bedrock-2023-05-31",
            "anthropic_beta": betas.split(",") if betas else None,
            "cache_control": None,
        }

    def turns_to_mark(self, turns: Sequence[Turn]) -> list[int]:
        """Older models here refuse the request's own `cache_control`, so the last block is marked instead."""
        return super().turns_to_mark(turns) + ([-1] if turns[-1].role == "user" else [])


class BedrockResponses(Responses):
    """A search keeps to AWS's copy of the web. Otherwise no page can be opened under AWS's usual policy."""

    provider_tools: ClassVar = {WEB_SEARCH: {"type": "web_search", "external_web_access": False}}


class VertexMessages(Messages):
    """Vertex's streamRawPredict."""

    def request_path(self) -> str:
        return f"/models/{quote(self.model, safe='@')}:streamRawPredict"

    def headers(self, key: str) -> dict[str, str]:
        return {name: value for name, value in super().headers("").items() if name != "anthropic-version"}

    def fields(self, request: ModelRequest) -> Json:
        return super().fields(request) | {"model": None, "anthropic_version": "vertex-2023-10-16"}
