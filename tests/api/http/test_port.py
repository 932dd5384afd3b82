"""The HTTP port and the Connect protocol. tests/api/grpc/test_rights.py walks every RPC over it."""

import asyncio
import json
import ssl

import httpx
import pytest
import trustme

from tests.support.web import ANY_PORT, enveloped, frames_in, http_client
from turnwire import tool
from turnwire import v1 as pb
from turnwire.testing import Call
from turnwire_server.app import Server
from turnwire_server.config import Config
from turnwire_server.util.errors import ConfigError

ASK, WATCH, LIST = (f"/turnwire.v1.AgentService/{name}" for name in ("Ask", "Watch", "ListRuns"))
HELLO = {"start": {"input": [{"text": "hi"}]}}
JSON, STREAM = {"content-type": "application/json"}, {"content-type": "application/connect+json"}


def watching(http, **fields):
    return http.stream("POST", WATCH, content=enveloped(json.dumps(fields).encode()), headers=STREAM)


async def test_a_run_is_asked_for_and_watched_in_json_and_protobuf(web, model):
    http, model.script = (await web()).http, ["héllo"]
    answer = (await http.post(ASK, json=HELLO)).json()
    assert (answer["text"], answer["receipt"]["stopReason"]) == ("héllo", "STOP_REASON_COMPLETED")
    async with watching(http, session_id=answer["sessionId"], stopAtEnd=True) as response:
        frames, ending = frames_in(await response.aread())
    assert (json.loads(frames[-1])["events"][-1]["runEnded"]["text"], ending) == ("héllo", {})
    listed = await http.post(LIST, content=b"", headers={"content-type": "application/proto"})
    assert pb.ListRunsResponse.FromString(listed.content).runs[0].run_id == answer["runId"]


async def test_bad_requests_get_a_4xx_that_names_the_cause(web):
    service = await web()

    async def endless():
        for _ in range(33):
            yield b" " * (1 << 20)

    for path, body, headers, status, words in (
        (ASK, b'{"start": {"imput": []}}', JSON, 400, '"imput"'),
        (ASK, b'{"start": {"onBusy": "NEVER"}}', JSON, 400, "NEVER"),
        (ASK, b'{"start": ', JSON, 400, "JSON"),
        (ASK, b'{"start": 7}', JSON, 400, "start"),
        (ASK, b'{"\\ud800": 7}', JSON, 400, "request"),
        (ASK, b'{"start":' * 5000, JSON, 400, "request"),
        (ASK, b"[]", JSON, 400, "JSON object"),
        (ASK, b"\xff{}", JSON, 400, "utf-8"),
        (ASK, b"\xff", {"content-type": "application/proto"}, 400, "AskRequest"),
        (ASK, b"{}", JSON | {"connect-timeout-ms": "soon"}, 400, "Connect-Timeout-Ms"),
        (ASK, b"{}", {"content-type": "text/plain"}, 415, "application/json"),
        (ASK, b"{}", {}, 415, "application/json"),
        (ASK, b"{}", JSON | {"content-encoding": "br"}, 415, "Content-Encoding"),
        (WATCH, b"{}", JSON, 415, "application/connect+json"),
        (ASK, b'{"start": {"input": [%b{}]}}' % (b"{}," * 300_000), JSON, 413, "JSON values"),
        (ASK, b'{"start": {"title": "%b"}}' % (b'\\",' * 300_000), JSON, 400, "title"),
        (ASK, endless(), JSON, 413, "32 MiB"),
        ("/turnwire.v1.AgentService/Asks", b"{}", JSON, 404, "Asks"),
    ):
        response = await service.http.post(path, content=body, headers=headers)
        assert (response.status_code, words in response.json()["message"]) == (status, True), response.text
    _, ending = frames_in((await service.http.post(WATCH, content=b"{}", headers=STREAM)).content)
    assert ending["error"]["code"] == "invalid_argument"
    assert (await service.http.post(LIST, content=b"\xef\xbb\xbf{\r\n}\r\n", headers=JSON)).json() == {}


async def test_only_known_hosts_and_origins_are_served(web):
    service = await web('allowed_hosts = ["*.shop.test"]\ncors_origins = ["https://shop.test"]')
    http = service.http
    for headers in (
        {"host": "other.test"},
        {"host": "other.test", "origin": "http://other.test"},
        {"origin": "https://other.test"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "image"},
    ):
        response = await http.post(ASK, json=HELLO, headers=headers)
        assert (response.status_code, response.headers.get("access-control-allow-origin")) == (403, None), headers
    for headers in ({"host": "api.shop.test:80"}, {"host": "[::1]:80"}, {"origin": f"http://{service.http_address}"}):
        response = await http.post(LIST, json={}, headers=headers)
        assert (response.json(), response.headers["x-frame-options"]) == ({}, "DENY")
    for origin, allowed in (("https://shop.test", "https://shop.test"), ("https://other.test", None)):
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        preflight = await http.options(ASK, headers={"origin": origin, **asking})
        refusal = await http.post(ASK, json={"nope": 1}, headers={"origin": origin})
        assert [each.headers.get("access-control-allow-origin") for each in (preflight, refusal)] == [allowed] * 2
    for probe in ("/livez", "/readyz"):
        assert (await http.get(probe, headers={"host": "other.test"})).status_code == 200


async def test_open_requests_are_bounded_and_a_closed_one_frees_its_place(web, model):
    service, model.script = await web("[limits]\nmax_http_requests = 1"), ["hello"]
    session_id = (await service.client.ask("hi")).session_id
    async with watching(service.http, sessionId=session_id):
        assert (await service.http.post(LIST, json={})).status_code == 429
    while (await service.http.post(LIST, json={})).status_code == 429:
        await asyncio.sleep(0.01)
    headers = STREAM | {"connect-timeout-ms": "1"}
    late = await service.http.post(
        WATCH, content=enveloped(b'{"sessionId": "%b"}' % session_id.encode()), headers=headers
    )
    assert frames_in(late.content)[1]["error"]["code"] == "deadline_exceeded"


async def test_a_draining_server_is_alive_and_not_ready_and_then_ends_its_streams(web, model):
    service, model.script = await web(), [Call("slow"), "done"]
    began, release = asyncio.Event(), asyncio.Event()

    @tool
    async def slow() -> str:
        began.set()
        await release.wait()
        return "ok"

    run = await service.client.run("hi", tools=[slow])
    await began.wait()
    async with watching(service.http, sessionId=run.session_id) as response:
        pieces = response.aiter_bytes()
        first = await anext(pieces)
        stopping = asyncio.create_task(service.stop())
        while (await service.http.get("/readyz")).status_code == 200:
            await asyncio.sleep(0.01)
        assert (await service.http.get("/livez")).status_code == 200
        assert (await service.http.post(LIST, json={})).status_code == 503
        release.set()
        frames, ending = frames_in(first + b"".join([piece async for piece in pieces]))
    await stopping
    assert (b"toolEnded" in b"".join(frames), ending["error"]["code"]) == (True, "unavailable")


def test_without_credentials_the_port_stays_on_loopback():
    with pytest.raises(ConfigError, match=r"0\.0\.0\.0:1 would let anyone"):
        Server(Config(), http="0.0.0.0:1")


async def test_a_client_certificate_names_its_principal(serve, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    tls = '[tls]\ncertificate = "server.pem"\nkey = "server.pem"\nclient_ca = "ca.pem"\n'
    service = await serve(tls + '[principals.ann]\ncertificate = "ann.test"\nscopes = ["read"]', http=ANY_PORT)

    async def status(name):
        context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        if name:
            authority.issue_cert(name).configure_cert(context)
        async with http_client(service, scheme="https", verify=context) as http:
            return (await http.post(LIST, json={})).status_code

    assert (await status("ann.test"), await status("bob.test")) == (200, 401)
    with pytest.raises((httpx.TransportError, ssl.SSLError)):
        await status(None)
