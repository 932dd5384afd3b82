"""The clouds' requests beside those of their official SDKs. Both go to a loopback server, with made-up credentials."""

import asyncio
import hmac
import json
import os
import re
import socket
import ssl
import struct
import zlib
from base64 import b64encode
from contextlib import asynccontextmanager
from hashlib import sha256
from urllib.parse import quote

import pytest
import trustme
from aiohttp import web

from tests.models.harness import END, HEAD, Heard, catalog, chunk, delta, question, serving, sse
from turnwire import v1 as pb
from turnwire_server.models import presets
from turnwire_server.models.interface import ModelError
from turnwire_server.models.settings import ProviderSettings
from turnwire_server.util.errors import ConfigError, Refused

# Like the other tests of what is installed beside Turnwire: the SDKs take seconds to import.
pytestmark = pytest.mark.packaging

HELLO = [{"role": "user", "content": [{"type": "text", "text": "hello"}]}]
ARN = "arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/abc"
MESSAGE = [
    {"type": "message_start", "message": {"usage": {"input_tokens": 7, "output_tokens": 1}}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "hi"}},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 2}},
    {"type": "message_stop"},
]
RESPONSE = [
    {"type": "response.output_text.delta", "output_index": 0, "delta": "hi"},
    {"type": "response.completed", "response": {"status": "completed"}},
]
CHAT = [delta("stop", content="hi"), "[DONE]"]


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch, tmp_path):
    """No library finds real credentials or looks for a metadata server, and no other host can be named."""
    for name in os.environ:
        if re.match(r"AWS_|AZURE_|GOOGLE_|CLOUD|ANTHROPIC_|OPENAI_|AGENT_API|.*_PROXY$", name.upper()):
            monkeypatch.delenv(name)
    for name, value in {"HOME": str(tmp_path), "AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)


@pytest.fixture
def aws_keys(monkeypatch):
    for name, value in {"ACCESS_KEY_ID": "AKIDMADEUP", "SECRET_ACCESS_KEY": "made-up", "SESSION_TOKEN": "tk"}.items():
        monkeypatch.setenv(f"AWS_{name}", value)


def streamed(body):
    return HEAD + chunk(body) + END


def aws_frame(payload, **headers):
    named = {f":{name.replace('_', '-')}".encode(): value.encode() for name, value in headers.items()}
    head = b"".join(struct.pack(f">B{len(k)}sBH", len(k), k, 7, len(v)) + v for k, v in named.items())
    body = json.dumps(payload).encode()
    frame = struct.pack(">II", 16 + len(head) + len(body), len(head))
    frame += struct.pack(">I", zlib.crc32(frame)) + head + body
    return frame + struct.pack(">I", zlib.crc32(frame))


def aws_stream(events):
    payloads = ({"bytes": b64encode(json.dumps(event).encode()).decode()} for event in events)
    return b"".join(aws_frame(payload, message_type="event", event_type="chunk") for payload in payloads)


class Sent:
    """One request, as it was on the wire."""

    def __init__(self, head, body):
        first, *lines = head.strip().split("\r\n")
        self.target = first.split()[1]
        self.headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
        self.raw = body
        self.body = json.loads(body)

    def signing_scope(self):
        """Checks a SigV4 signature as AWS would, and gives its region and service."""
        pattern = r"AWS4-HMAC-SHA256 Credential=AKIDMADEUP/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
        scope, signed, signature = re.fullmatch(pattern, self.headers["authorization"]).groups()
        assert {"host", "x-amz-date", "x-amz-security-token"} <= set(signed.split(";"))
        headers = "".join(f"{name}:{self.headers[name]}\n" for name in signed.split(";"))
        canonical = "\n".join(["POST", quote(self.target), "", headers, signed, sha256(self.raw).hexdigest()])
        digest = sha256(canonical.encode()).hexdigest()
        key = b"AWS4made-up"
        for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{self.headers['x-amz-date']}\n{scope}\n{digest}"):
            key = hmac.digest(key, part.encode(), "sha256")
        assert key.hex() == signature
        return scope.split("/")[1:3]


async def ask(section, model, heard=None):
    models = catalog({"p": section})
    try:
        return await models.chain([f"p:{model}"]).pick().complete(question(), heard or Heard())
    finally:
        await models.close()


async def both(answer, section, path, model, official):
    """Our request and the SDK's. `official` takes the server's address, and gives the SDK's stream of events."""
    async with serving(answer, answer) as server:
        reply = await ask({**section, "base_url": server.url + path}, model)
        await asyncio.to_thread(lambda: list(official(server.url)))
    assert [block.text for block in reply.content] == ["hi"]
    ours, theirs = (Sent(*request) for request in server.requests)
    assert ours.target == theirs.target
    signed = theirs.headers.get("authorization", "").startswith("AWS4")
    for name in (
        "content-type",
        "api-key",
        "x-api-key",
        "x-amz-security-token",
        *([] if signed else ["authorization"]),
    ):
        assert ours.headers.get(name) == theirs.headers.get(name), name
    # We ask for the version of the Messages API that our adapter speaks, and the SDK for its own.
    assert ("anthropic-version" in ours.headers) == ("anthropic-version" in theirs.headers)
    assert ("anthropic_version" in ours.body) == ("anthropic_version" in theirs.body)
    assert ours.body | {"anthropic_version": ""} == theirs.body | {"anthropic_version": ""}
    return ours, theirs


def messages(client, model, max_tokens=32_000):
    return client.messages.create(model=model, max_tokens=max_tokens, messages=HELLO, stream=True)


def responses(client, model):
    hello = [{"role": "user", "content": "hello"}]
    include = ["reasoning.encrypted_content"]
    return client.responses.create(model=model, input=hello, store=False, include=include, stream=True)


def chat(client, model):
    hello = [{"role": "user", "content": "hello"}]
    usage = {"include_usage": True}
    return client.chat.completions.create(model=model, messages=hello, stream=True, stream_options=usage)


def claude_on(preset, **more):
    return {"preset": preset, "region": "eu-west-1", "quirks": {"cache_control": False}, **more}


@pytest.mark.parametrize("model", ["eu.anthropic.claude-sonnet-4-5-20250929-v1:0", f"{ARN}-claude"])
async def test_bedrock_signed(aws_keys, model):
    from anthropic import AnthropicBedrock

    def official(url):
        return messages(AnthropicBedrock(aws_region="eu-west-1", base_url=url), model)

    ours, theirs = await both(streamed(aws_stream(MESSAGE)), claude_on("bedrock"), "", model, official)
    assert ours.signing_scope() == theirs.signing_scope() == ["eu-west-1", "bedrock"]
    assert ours.body["anthropic_version"] == "bedrock-2023-05-31"


async def test_bedrock_with_an_api_key(monkeypatch):
    from anthropic import AnthropicBedrock

    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "made-up")
    model = "anthropic.claude-sonnet-4-6"

    def official(url):
        return messages(AnthropicBedrock(aws_region="eu-west-1", base_url=url), model)

    ours, _ = await both(streamed(aws_stream(MESSAGE)), claude_on("bedrock"), "", model, official)
    assert ours.headers["authorization"] == "Bearer made-up"


async def test_bedrock_mantle(aws_keys):
    from anthropic import AnthropicBedrockMantle
    from openai import OpenAI
    from openai.providers import bedrock

    def claude(url):
        return messages(AnthropicBedrockMantle(aws_region="eu-west-1", base_url=f"{url}/anthropic"), "claude-opus-4-7")

    def gpt(url):
        return responses(OpenAI(provider=bedrock(region="eu-west-1", base_url=f"{url}/openai/v1")), "openai.gpt-5.5")

    section = {"preset": "bedrock-openai", "region": "eu-west-1"}
    for sent in (
        *await both(streamed(sse(*MESSAGE)), claude_on("bedrock-mantle"), "/anthropic/v1", "claude-opus-4-7", claude),
        *await both(streamed(sse(*RESPONSE)), section, "/openai/v1", "openai.gpt-5.5", gpt),
    ):
        assert sent.signing_scope() == ["eu-west-1", "bedrock-mantle"]


async def test_bedrock_gets_cache_marks_on_blocks_and_betas_in_the_body(aws_keys):
    async with serving(streamed(aws_stream(MESSAGE))) as server:
        await ask({"preset": "bedrock", "region": "us-east-1", "base_url": server.url}, "anthropic.claude-opus-5-5")
    sent = Sent(*server.requests[0])
    assert "cache_control" not in sent.body
    assert sent.body["messages"][0]["content"][0]["cache_control"] == {"type": "ephemeral"}
    assert "anthropic-beta" not in sent.headers
    assert sent.body["anthropic_beta"] == ["thinking-binding-controls-2026-08-01"]


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        (aws_frame({"message": "Slow."}, message_type="exception", exception_type="throttlingException"), "CAPACITY"),
        (
            aws_frame({"message": "No."}, message_type="exception", exception_type="validationException"),
            "INVALID_REQUEST",
        ),
        (aws_stream(MESSAGE[3:])[:30], "TRANSPORT"),
        (b"data: this is another format\n\n", "BAD_RESPONSE"),
    ],
    ids=range(4),
)
async def test_a_bedrock_stream_that_fails_keeps_its_usage(aws_keys, ending, cause):
    heard = Heard()

    async def answer(writer):
        writer.write(HEAD + chunk(aws_stream(MESSAGE[:3])))
        await heard.spoke.wait()
        writer.write(chunk(ending) + END)

    async with serving(answer) as server:
        with pytest.raises(ModelError) as failure:
            await ask(claude_on("bedrock", base_url=server.url), "claude", heard)
    assert pb.FailureCause.Name(failure.value.cause) == f"FAILURE_CAUSE_{cause}"
    assert heard.used.input_tokens == 7


async def test_azure_with_a_key_on_the_v1_api_and_on_a_deployments_own_path():
    from openai import AzureOpenAI

    def v1(url):
        return responses(AzureOpenAI(base_url=f"{url}/openai/v1", api_key="made-up", api_version="preview"), "prod")

    def classic(url):
        return chat(AzureOpenAI(azure_endpoint=url, api_key="made-up", api_version="2024-10-21"), "prod")

    section = {"preset": "azure", "api_keys": ["made-up"]}
    await both(streamed(sse(*RESPONSE)), section, "/openai/v1?api-version=preview", "prod", v1)
    path = "/openai/deployments/prod?api-version=2024-10-21"
    await both(streamed(sse(*CHAT)), section | {"api": "openai-chat"}, path, "prod", classic)


@asynccontextmanager
async def token_server(tls=None):
    """Stands in for Google's and Microsoft's token endpoints. It gives its address, and the forms that were posted."""
    forms = []

    async def answer(request):
        if request.method == "GET":
            endpoints = {f"{kind}_endpoint": f"{url}/adfs/{kind}" for kind in ("token", "authorization")}
            return web.json_response({"issuer": f"{url}/adfs", **endpoints})
        forms.append(await request.post())
        return web.json_response({"access_token": "issued", "expires_in": 3600, "token_type": "Bearer"})

    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    url = f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
    try:
        yield url, forms
    finally:
        await runner.cleanup()


async def test_azure_with_an_entra_identity(monkeypatch, tmp_path):
    from openai import OpenAI

    authority = trustme.CA()
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "ca.pem"))

    def official(url):
        return responses(OpenAI(base_url=f"{url}/openai/v1", api_key=lambda: "issued"), "prod")

    async with token_server(tls) as (url, forms):
        # With the tenant "adfs", the library does not ask Microsoft about the authority.
        for name, value in {"AUTHORITY_HOST": url, "TENANT_ID": "adfs", "CLIENT_ID": "a", "CLIENT_SECRET": "b"}.items():
            monkeypatch.setenv(f"AZURE_{name}", value)
        await both(streamed(sse(*RESPONSE)), {"preset": "azure"}, "/openai/v1", "prod", official)
    assert [form["scope"] for form in forms] == ["https://cognitiveservices.azure.com/.default"]


async def test_vertex_with_a_service_account(monkeypatch, tmp_path):
    from anthropic import AnthropicVertex
    from openai import OpenAI
    from openai.providers import vertex

    model = "claude-sonnet-4-5@20250929"
    place = "/v1/projects/acme/locations/eu-west-1"

    def claude(url):
        client = AnthropicVertex(region="eu-west-1", project_id="acme", access_token="issued", base_url=f"{url}/v1")
        return messages(client, model, 64_000)

    def gemini(url):
        provider = vertex(base_url=f"{url}{place}/endpoints/openapi", token_provider=lambda: "issued")
        return chat(OpenAI(provider=provider), "google/gemini-2.5-pro")

    async with token_server() as (url, forms):
        key = trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes().decode()
        account = {"type": "service_account", "client_email": "a@acme.test", "project_id": "acme"}
        (tmp_path / "account.json").write_text(json.dumps(account | {"private_key": key, "token_uri": url}))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
        await both(streamed(sse(*MESSAGE)), claude_on("vertex"), f"{place}/publishers/anthropic", model, claude)
        section = {"preset": "vertex-gemini"}
        await both(streamed(sse(*CHAT)), section, f"{place}/endpoints/openapi", "google/gemini-2.5-pro", gemini)
    assert len(forms) == 2


def test_the_presets_have_the_addresses_that_the_sdks_have(monkeypatch):
    from anthropic import AnthropicBedrock, AnthropicBedrockMantle, AnthropicVertex
    from openai import OpenAI
    from openai.providers import bedrock

    def ours(name, **section):
        return presets.complete(name, ProviderSettings(**section)).settings.base_url

    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    assert ours("bedrock") == str(AnthropicBedrock(api_key="k").base_url).rstrip("/")
    assert ours("bedrock-mantle") == f"{AnthropicBedrockMantle(api_key='k').base_url}v1"
    assert ours("bedrock-openai") + "/" == OpenAI(provider=bedrock(api_key="k")).base_url
    for region in ("global", "us", "eu", "europe-west4"):
        root = AnthropicVertex(region=region, access_token="k").base_url
        assert ours("vertex", region=region, project="p") == f"{root}projects/p/locations/{region}/publishers/anthropic"
    for ending in ("", "/", "/openai/v1/"):
        monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", f"https://acme.openai.azure.com{ending}")
        assert ours("azure") == "https://acme.openai.azure.com/openai/v1"


def test_the_machines_identity_is_used_only_if_the_config_names_the_cloud(monkeypatch, aws_keys):
    with pytest.raises(ConfigError, match=r"providers\.bedrock: give its region, or set AWS_REGION"):
        catalog({"bedrock": {}})
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    with pytest.raises(Refused, match=r"add \[providers.bedrock\] to the config"):
        catalog().resolve("bedrock:m")
    assert catalog({"bedrock": {}}).resolve("bedrock:m").provider_settings.uses_cloud_identity
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "made-up")
    assert not catalog().resolve("bedrock:m").provider_settings.uses_cloud_identity


async def test_missing_credentials_and_a_missing_extra_are_named(monkeypatch):
    section = claude_on("bedrock", base_url="http://127.0.0.1:9")
    with pytest.raises(ModelError, match="no credentials from botocore: none were found; set AWS_PROFILE"):
        await ask(section, "m")
    monkeypatch.setattr(presets, "find_spec", lambda name: None)
    with pytest.raises(Refused, match="install Turnwire with its extra, `bedrock`"):
        await ask(section, "m")


def test_a_gateway_that_a_released_config_named_after_a_cloud_is_unchanged():
    settings, _ = presets.complete("azure", ProviderSettings(base_url="http://127.0.0.1:4000/v1"))
    assert (settings.cloud, settings.api) == (None, "openai-chat")
