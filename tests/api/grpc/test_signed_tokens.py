import asyncio
import json
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import grpc
import jwt
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as KeyServer
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from tests.support.gating import refused
from tests.support.servers import write_config
from tests.support.web import ANY_PORT, JWT, SECRET, enveloped, frames_in, http_client, service_token, signed
from turnwire import Client, TurnwireError
from turnwire import v1 as pb
from turnwire.testing import Gate, Reply
from turnwire.v1.tool_service_pb2_grpc import ToolServiceStub
from turnwire_server.api.auth import key_sets, signed_tokens
from turnwire_server.config import load_config
from turnwire_server.util.errors import ConfigError

HOW_TO = Path(__file__).parents[3] / "docs/how-to/sign-in-with-a-provider.md"
RSA_KEY, ENCRYPTION_KEY = (rsa.generate_private_key(65537, 2048) for _ in range(2))
EC_KEY = ec.generate_private_key(ec.SECP256R1())
UUID = "7d3e1c52-9b0a-4f6e-8a41-5c2d9e7b1f30"
DIRECTORY = "aaaabbbb-0000-cccc-1111-dddd2222eeee"


async def runs_of(service, token):
    async with Client(service.address, token=token) as client:
        return [run async for run in client.list_runs()]


async def test_a_token_that_is_not_right_in_every_claim_is_refused(serve):
    service = await serve(JWT)
    for token, words in (
        (None, "send the metadata"),
        ("nonsense", "not valid"),
        (signed("ann", exp=time.time() - 1), "expired"),
        (signed("ann", exp=None), "exp"),
        (signed("ann", exp=time.time() * 1000), "not milliseconds"),
        (signed("ann", nbf=time.time() + 600), "not yet"),
        (signed("ann", aud="other"), "audience"),
        (signed("ann", aud=None), "aud"),
        (signed("ann", iss="other"), "issuer"),
        (signed("ann", key=SECRET + "!"), "its signature does not match"),
        ("a.b.c", "not a whole signed token"),
        (signed("ann", key=None, algorithm="none"), "alg"),
        (signed("ann", sub=None), "sub"),
        (signed("ann", user_key=None), "allow_services"),
        (signed("ann", user_key=""), "user_key"),
        (signed("ann", tenant=["a"]), "tenant"),
    ):
        with refused("UNAUTHENTICATED", words):
            await runs_of(service, token)
    with refused("PERMISSION_DENIED", "'jwt:ann' lacks the scope"):
        await runs_of(service, signed("ann", scope="openid running"))


async def test_config_renames_fixes_and_caps_claims(serve, model):
    names = 'tenant_claim = "org"\nuser_key_claim = "uid"\nmax_scopes = ["run", "read"]\nallow_services = ["back*"]\n'
    service, model.script = await serve(JWT + names + "[tenants.acme]\n[agents.help]"), ["hello"]
    async with Client(service.address, token=signed("ann", org="acme", uid="u1")) as ann:
        await ann.ask("hi", agent="help")
    [run] = await runs_of(service, signed("backend", "read", org="acme"))
    assert run.principal == "jwt:ann"
    assert await runs_of(service, signed("ann", org="acme", uid="u2")) == []
    assert await runs_of(service, signed("backend", "read", org="other")) == []
    with refused("PERMISSION_DENIED"):
        await runs_of(service, signed("backend", "admin", org="acme"))
    await service.stop()
    service = await serve(JWT + 'tenant = "acme"\nscopes = ["read"]\n')
    assert [each.run_id for each in await runs_of(service, signed("u1", scope=None, tenant="other"))] == [run.run_id]


async def test_an_issuers_keys_rotate(serve, monkeypatch):
    monkeypatch.setattr(key_sets, "FETCH_SPACING_SECONDS", 0)
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("old", "new")}
    published, fetches = [], []

    async def key_set(request):
        fetches.append(request)
        public = [json.loads(jwt.algorithms.ECAlgorithm.to_jwk(keys[n].public_key())) | {"kid": n} for n in published]
        return web.json_response({"keys": public}, status=200 if published else 500)

    def token(name):
        return signed("ann", key=keys[name], algorithm="ES256", kid=name)

    app = web.Application()
    app.router.add_get("/keys", key_set)
    async with KeyServer(app) as issuer:
        service = await serve(JWT.replace(f'secret = "{SECRET}"', f'jwks_url = "{issuer.make_url("/keys")}"'))
        published[:] = ["old"]
        assert (await runs_of(service, token("old")), await runs_of(service, token("old")), len(fetches)) == ([], [], 1)
        for wrong in (token("new"), signed("ann", kid="old"), signed("ann", key=keys["new"], algorithm="ES256")):
            with refused("UNAUTHENTICATED"):
                await runs_of(service, wrong)
        monkeypatch.setattr(key_sets, "KEYS_FRESH_SECONDS", 0)
        published[:] = ["new"]
        assert await runs_of(service, token("new")) == []
        with refused("UNAUTHENTICATED", "no key"):
            await runs_of(service, token("old"))
        published.clear()
        assert await runs_of(service, token("new")) == []


@pytest.mark.parametrize("answer", ["symmetric", "failing", "huge"])
async def test_a_bad_key_set_admits_nobody_and_is_not_fetched_for_each_token(answer):
    key, fetches = ec.generate_private_key(ec.SECP256R1()), []
    public = json.loads(jwt.algorithms.ECAlgorithm.to_jwk(key.public_key())) | {"kid": "k"}
    token = signed("ann", key=key, algorithm="ES256", kid="k")
    if answer == "symmetric":
        public, token = json.loads(jwt.algorithms.HMACAlgorithm.to_jwk(SECRET)) | {"kid": "k"}, signed("ann", kid="k")

    async def key_set(request):
        fetches.append(request)
        padding = " " * (key_sets.MAX_KEY_SET_BYTES if answer == "huge" else 0)
        return web.json_response({"keys": [public], "padding": padding}, status=500 if answer == "failing" else 200)

    app = web.Application()
    app.router.add_get("/keys", key_set)
    async with KeyServer(app) as issuer:
        settings = signed_tokens.JwtSettings(jwks_url=str(issuer.make_url("/keys")), issuer="shop", audience="turnwire")
        tokens = signed_tokens.SignedTokens(settings)
        refusals = await asyncio.gather(*(tokens.caller(token) for _ in range(20)), return_exceptions=True)
    assert {each.reason for each in refusals} == {"UNAUTHENTICATED" if answer == "symmetric" else "KEYS_UNAVAILABLE"}
    assert len(fetches) <= 2


@pytest.mark.parametrize(
    ("line", "words"),
    [("", "either secret or jwks_url"), ('jwks_url = "http://keys.test/"', "https://"), ('secret = ""', "either")],
)
def test_the_config_needs_one_safe_source_of_keys(tmp_path, model, line, words):
    with pytest.raises(ConfigError, match=words):
        load_config(write_config(tmp_path, model, JWT.replace(f'secret = "{SECRET}"', line)))


def jwk(key, kid="k", **fields):
    family = jwt.algorithms.ECAlgorithm if key is EC_KEY else jwt.algorithms.RSAAlgorithm
    public = family.to_jwk(key.public_key(), as_dict=True)
    public.pop("key_ops", None)
    return public | {"kid": kid, "use": "sig"} | fields


@pytest.fixture
async def publish():
    """`publish(config, keys)` gives the config with a local address for these keys in place of its own."""
    published = []

    async def key_set(request):
        return web.json_response({"keys": published})

    def publish(config, keys):
        published[:] = keys
        return re.sub(r'(?m)^jwks_url = ".*"', f'jwks_url = "{issuer.make_url("/keys")}"', config)

    app = web.Application()
    app.router.add_get("/keys", key_set)
    async with KeyServer(app) as issuer:
        yield publish


class Provider(NamedTuple):
    heading: str
    claims: dict
    caller: tuple
    """The tenant, the user key and the scopes that those claims give."""
    strangers: list
    """Changes to the claims, each of which makes a token of the same issuer that must be refused."""
    block: int = 0
    keys: tuple = (jwk(RSA_KEY, alg="RS256"),)
    signer: tuple = (RSA_KEY, "RS256")


KEYCLOAK = Provider(
    "Keycloak",
    {
        "iss": "https://sso.shop.example/realms/shop",
        "sub": UUID,
        "aud": ["turnwire", "account"],
        "azp": "shop-web",
        "typ": "Bearer",
        "scope": "openid profile email",
        "realm_access": {"roles": ["default-roles-shop", "offline_access", "run", "approve", "admin"]},
        "resource_access": {"account": {"roles": ["view-profile"]}},
    },
    ("shop", UUID, {"run", "read", "approve"}),
    [{"aud": "account", "azp": "wiki"}, {"aud": ["wiki", "account"], "azp": "wiki"}],
    keys=(jwk(ENCRYPTION_KEY, "e", use="enc", alg="RSA-OAEP"), jwk(RSA_KEY, alg="RS256")),
)
SUPABASE = Provider(
    "Supabase",
    {
        "iss": "https://shopref.supabase.co/auth/v1",
        "sub": UUID,
        "aud": "authenticated",
        "role": "authenticated",
        "aal": "aal1",
        "session_id": "0b1c",
        "is_anonymous": False,
        "app_metadata": {"provider": "email", "providers": ["email"], "tenant": "acme"},
        "user_metadata": {"tenant": "chosen-by-the-user"},
    },
    ("acme", UUID, {"run", "read"}),
    [
        {"aud": "wiki"},
        {"is_anonymous": True, "app_metadata": {}},
        {"iss": "supabase", "role": "anon", "sub": None, "aud": None},  # The project's public API key.
    ],
    keys=(jwk(EC_KEY, alg="ES256", key_ops=["verify"], ext=True),),
    signer=(EC_KEY, "ES256"),
)
PROVIDERS = [
    Provider(
        "Auth0",
        {
            "iss": "https://shop.eu.auth0.com/",
            "sub": "auth0|123456",
            "aud": ["https://turnwire.shop.example", "https://shop.eu.auth0.com/userinfo"],
            "azp": "K1AUPhZq",
            "scope": "openid profile",
            "org_id": "org_9ybsU1dN",
            "permissions": ["run", "approve", "read:orders"],
        },
        ("org_9ybsU1dN", "auth0|123456", {"run", "read", "approve"}),
        [{"aud": ["https://wiki.shop.example", "https://shop.eu.auth0.com/userinfo"]}, {"org_id": None}],
    ),
    Provider(
        "Amazon Cognito",
        {
            "iss": "https://cognito-idp.eu-west-1.amazonaws.com/eu-west-1_Example",
            "sub": UUID,
            "client_id": "1example23456789",
            "token_use": "access",
            "scope": "aws.cognito.signin.user.admin",
            "cognito:groups": ["admin"],
            "username": "ann",
        },
        ("shop", UUID, {"run", "read"}),
        [{"client_id": "2another"}, {"token_use": "id", "aud": "1example23456789", "client_id": None}],
    ),
    Provider(
        "Clerk",
        {
            "iss": "https://clerk.shop.example",
            "sub": "user_123",
            "azp": "https://www.shop.example",
            "sid": "sess_123",
            "fva": [7, -1],
            "v": 2,
            "o": {"id": "org_123", "slg": "acme", "rol": "admin"},
        },
        ("org_123", "user_123", {"run", "read"}),
        [{"azp": "https://wiki.shop.example"}, {"azp": None}, {"o": None}],
    ),
    Provider(
        "Microsoft Entra ID",
        {
            "iss": f"https://login.microsoftonline.com/{DIRECTORY}/v2.0",
            "sub": "HKZpfaHyWadeOouYlitjrI-KffTm222X5rrV3xDqfKQ",
            "aud": "00001111-aaaa-2222-bbbb-3333cccc4444",
            "azp": "11112222-bbbb-3333-cccc-4444dddd5555",
            "tid": DIRECTORY,
            "oid": UUID,
            "scp": "run Files.Read",
            "ver": "2.0",
        },
        (DIRECTORY, UUID, {"run", "read"}),
        [{"aud": "22223333-cccc-4444-dddd-5555eeee6666"}, {"scp": None, "roles": ["run"]}],
        keys=(jwk(RSA_KEY, x5t="k", issuer=f"https://login.microsoftonline.com/{DIRECTORY}/v2.0"),),
    ),
    KEYCLOAK,
    KEYCLOAK._replace(block=1, claims=KEYCLOAK.claims | {"aud": "account"}, caller=("shop", UUID, {"run", "read"})),
    SUPABASE,
    SUPABASE._replace(block=1, signer=(SECRET, "HS256")),
]


def configs_in_the_how_to():
    sections = (each.partition("\n") for each in HOW_TO.read_text().split("\n## "))
    return {
        (heading, number): config
        for heading, _, text in sections
        for number, config in enumerate(re.findall(r"(?ms)^```toml\n(.*?)^```", text))
    }


async def caller_for(config, token):
    caller = await signed_tokens.SignedTokens(load_config(config).jwt).caller(token)
    return caller.tenant, caller.user_key, caller.scopes


def test_every_config_in_the_how_to_is_tried():
    assert set(configs_in_the_how_to()) == {(each.heading, each.block) for each in PROVIDERS}


@pytest.mark.parametrize("provider", PROVIDERS, ids=lambda each: f"{each.heading}-{each.block}")
async def test_a_providers_tokens_work_by_the_how_to(provider, publish, serve, model, monkeypatch):
    def token(**changes):
        now = int(time.time())
        claims = provider.claims | {"iat": now, "nbf": now - 5, "exp": now + 60} | changes
        kept = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode(kept, *provider.signer, {"kid": "k"})

    monkeypatch.setenv("SUPABASE_JWT_SECRET", SECRET)
    config = publish(configs_in_the_how_to()[provider.heading, provider.block], provider.keys)
    service, model.script = await serve(config + "[agents.help]"), ["Hello."]
    async with Client(service.address, token=token) as user:
        session = await user.get_session((await user.ask("Hi", agent="help")).session_id)
    assert session.user_key == provider.caller[1]
    assert await caller_for(service.config, token()) == provider.caller
    for changes in provider.strangers:
        with refused("UNAUTHENTICATED", "not valid"):
            await runs_of(service, token(**changes))


@pytest.mark.parametrize(
    ("tenant_claim", "user_key_claim", "claims"),
    [
        ("o.id", "ext.user.id", {"o": {"id": "acme"}, "ext": {"user": {"id": "u1"}}}),
        ("https://shop.example/tenant", "a.b", {"https://shop.example/tenant": "acme", "a.b": "u1", "a": {"b": "no"}}),
        ("https://shop.example/app.org", "sub", {"https://shop.example/app": {"org": "acme"}, "sub": "u1"}),
    ],
)
async def test_a_claims_name_can_reach_into_objects(tmp_path, model, tenant_claim, user_key_claim, claims):
    config = write_config(tmp_path, model, f"{JWT}{tenant_claim = !r}\n{user_key_claim = !r}\n")
    assert await caller_for(config, signed("ann", "read", **claims)) == ("acme", "u1", {"read"})


@pytest.mark.parametrize("services", ["false", "true", '["backend-*"]'])
async def test_a_token_that_lacks_a_named_claim_is_refused(serve, services):
    names = 'tenant_claim = "o.id"\nuser_key_claim = "ext.uid"\nscope_claim = "scp"\n'
    service = await serve(f"{JWT}{names}allow_services = {services}\n")
    whole = {"o": {"id": "acme"}, "ext": {"uid": "u1"}, "scp": "admin read"}
    assert await runs_of(service, signed("ann", **whole)) == []
    for name, changes in (
        ("o.id", {"o": None}),
        ("o.id", {"o": "acme"}),
        ("ext.uid", {"ext": {}}),
        ("scp", {"scp": None}),
    ):
        with refused("UNAUTHENTICATED", f"no claim {name!r}"):
            await runs_of(service, signed("ann", **whole | changes))
    backend = signed("backend-1", **whole | {"ext": None})
    if "backend" in services:
        assert await caller_for(service.config, backend) == ("acme", None, {"admin", "read"})
    else:
        with refused("UNAUTHENTICATED", "allow_services"):
            await runs_of(service, backend)


async def test_an_rsa_key_takes_any_rsa_algorithm_unless_it_names_one_or_is_for_encryption(serve, publish):
    keys = [jwk(RSA_KEY, "open"), jwk(RSA_KEY, "named", alg="RS256"), jwk(RSA_KEY, "secret", use="enc")]
    service = await serve(publish(JWT.replace("secret = ", "jwks_url = "), keys))
    for kid, algorithm in (("open", "RS256"), ("open", "PS256"), ("open", "RS384"), ("named", "RS256")):
        assert await runs_of(service, signed("ann", key=RSA_KEY, algorithm=algorithm, kid=kid)) == []
    for kid, key, algorithm in (("named", RSA_KEY, "PS256"), ("secret", RSA_KEY, "RS256"), ("open", SECRET, "HS256")):
        with refused("UNAUTHENTICATED", "not valid"):
            await runs_of(service, signed("ann", key=key, algorithm=algorithm, kid=kid))


@pytest.mark.slow
async def test_every_kind_of_stream_ends_when_its_token_expires(serve, model):
    gate = Gate()
    model.script = lambda request: Reply("Thinking.", hold=gate)
    service = await serve(JWT + "allow_services = true\n[agents.help]", token=service_token, http=ANY_PORT)
    ack = await service.client.start("Hi", agent="help")
    await gate.reached()
    token, anns = service_token(5), signed("ann", exp=time.time() + 5)
    client = Client(service.address, token=token)

    async def ending(stream):
        with pytest.raises(TurnwireError) as caught:
            await stream
        return caught.value.code.name, caught.value.reason, caught.value.field

    async def watch():
        return [event async for event in client.watch(ack.session_id)]

    async def run():
        return await (await client.attach(ack.run_id)).result()

    async with client, http_client(service, token) as backend, http_client(service, anns) as page:
        message = {"id": "m1", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}
        *endings, connect, chat = await asyncio.gather(
            *map(ending, (watch(), run(), client.host("shop").serve())),
            backend.post(
                "/turnwire.v1.AgentService/Watch",
                content=enveloped(pb.WatchRequest(session_id=ack.session_id).SerializeToString()),
                headers={"content-type": "application/connect+proto"},
            ),
            page.post("/chat/help", json={"id": "c1", "messages": [message], "trigger": "submit-message"}),
        )
        assert endings == [("UNAUTHENTICATED", "TOKEN_EXPIRED", "")] * 3
        assert await ending(watch()) == ("UNAUTHENTICATED", "TOKEN_EXPIRED", "authorization")
    frames, end = frames_in(connect.content)
    assert (bool(frames), end["error"]["code"], "has expired" in end["error"]["message"]) == (
        True,
        "unauthenticated",
        True,
    )
    assert (chat.status_code, "Thinking." in chat.text, "has expired" in chat.text) == (200, True, True)

    gate.open()
    async with http_client(service, signed("ann")) as page:
        resumed = await page.get("/chat/help/c1/stream")
    assert '"type":"finish"' in resumed.text


@pytest.mark.slow
async def test_a_token_that_expires_as_its_stream_begins_still_ends_it(serve):
    service = await serve(JWT + "allow_services = true")

    async def host(channel, number):
        token = signed("backend", "host", user_key=None, exp=time.time() + number / 10_000)
        stream = ToolServiceStub(channel).Host(metadata=[("authorization", f"Bearer {token}")], timeout=20)
        with suppress(grpc.RpcError, asyncio.InvalidStateError):
            await stream.write(pb.HostRequest(hello=pb.Hello(instance_id=str(number))))
        return await stream.code()

    async with grpc.aio.insecure_channel(service.address) as channel:
        for number in range(150):
            assert await host(channel, number) != grpc.StatusCode.DEADLINE_EXCEEDED
