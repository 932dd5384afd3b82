"""The official Python client of the Connect protocol, which compresses every request, and gzip that is wrong."""

import asyncio
import gzip
import json
import struct

import pytest
from connectrpc.client import ConnectClient
from connectrpc.code import Code
from connectrpc.compat import google_protobuf_binary_codec, google_protobuf_json_codec
from connectrpc.errors import ConnectError
from connectrpc.method import IdempotencyLevel, MethodInfo, StreamType

from tests.support.gating import principal
from tests.support.web import JWT, frames_in, signed
from turnwire import v1 as pb
from turnwire_server.util.fairness import Pool

ASK, WATCH, LIST = (f"/turnwire.v1.AgentService/{name}" for name in ("Ask", "Watch", "ListRuns"))
GZIP = {"content-type": "application/json", "content-encoding": "gzip"}


def method(name, like=None):
    like = like or name
    return MethodInfo(
        name=name,
        service_name="turnwire.v1.AgentService",
        input=getattr(pb, f"{like}Request"),
        output=getattr(pb, f"{like}Response"),
        idempotency_level=IdempotencyLevel.UNKNOWN,
        stream_type=StreamType.SERVER_STREAM if like == "Watch" else StreamType.UNARY,
    )


def official(service, codec=google_protobuf_binary_codec):
    return ConnectClient(f"http://{service.http_address}", codec=codec())


def asking(text):
    return pb.AskRequest(start=pb.Start(agent=pb.Agent(name="help"), input=[pb.Block(text=text)]))


@pytest.mark.parametrize("codec", [google_protobuf_binary_codec, google_protobuf_json_codec])
async def test_it_asks_watches_and_is_told_of_an_unknown_rpc(web, model, codec):
    client, model.script = official(await web("[agents.help]"), codec), ["héllo"]
    text = " ".join(map(str, range(30_000)))
    answer = await client.execute_unary(request=asking(text), method=method("Ask"))
    assert (answer.text, model.requests[0].last_text) == ("héllo", text)
    watch = pb.WatchRequest(session_id=answer.session_id, stop_at_end=True)
    frames = [each async for each in client.execute_server_stream(request=watch, method=method("Watch"))]
    assert frames[-1].events[-1].run_ended.text == "héllo"
    assert len((await client.execute_unary(request=pb.ListRunsRequest(), method=method("ListRuns"))).runs) == 1

    for call, code in (
        (client.execute_unary(request=pb.GetRunRequest(run_id="run_1"), method=method("GetRun")), Code.NOT_FOUND),
        (client.execute_unary(request=asking("hi"), method=method("Asks", "Ask")), Code.UNIMPLEMENTED),
        (anext(client.execute_server_stream(request=watch, method=method("Watches", "Watch"))), Code.UNIMPLEMENTED),
    ):
        with pytest.raises(ConnectError) as raised:
            await call
        assert raised.value.code == code


@pytest.mark.slow
async def test_the_limits_are_on_the_unpacked_size(web):
    client = official(await web(JWT + "[agents.help]\n[end_user_limits]\nmax_mib_per_hour = 1"))
    ann, huge = {"authorization": f"Bearer {signed('ann')}"}, "a" * (33 << 20)
    watch = pb.WatchRequest(session_id=huge)
    for call, words in (
        (client.execute_unary(request=asking(huge[: 3 << 19]), method=method("Ask"), headers=ann), "1 MiB an hour"),
        (anext(client.execute_server_stream(request=watch, method=method("Watch"), headers=ann)), "32 MiB"),
    ):
        with pytest.raises(ConnectError, match=words) as raised:
            await call
        assert raised.value.code == Code.RESOURCE_EXHAUSTED


async def test_a_small_body_waits_for_room_for_what_it_unpacks_to(web, monkeypatch):
    http, taken, slot = (await web(principal("shop"), token="shop")).http, [], Pool.slot
    monkeypatch.setattr(Pool, "slot", lambda pool, who, size=1: taken.append(size) or slot(pool, who, size))
    assert (await http.post(LIST, content=gzip.compress(b"{%b}" % (b" " * (3 << 20))), headers=GZIP)).json() == {}
    assert max(taken) >= 3 << 20


async def test_gzip_that_is_wrong_is_named(web):
    http, packed = (await web()).http, gzip.compress(b"{}")
    for body, status, words in (
        (b"{}", 400, "is not"),
        (packed[:-1], 400, "cut short"),
        (packed + b"{}", 400, "goes on after"),
        (gzip.compress(b" " * (33 << 20)), 413, "32 MiB"),
    ):
        response = await http.post(ASK, content=body, headers=GZIP)
        assert (response.status_code, words in response.json()["message"]) == (status, True), response.text
    assert (await http.post(LIST, headers=GZIP | {"content-type": "application/proto"})).status_code == 200

    async def byte_by_byte(data):
        for byte in data:
            yield bytes([byte])
            await asyncio.sleep(0)

    packed = gzip.compress(json.dumps({"sessionId": "ses_1"}).encode())
    for encoding, length, code in (
        ("gzip", len(packed), "not_found"),
        ("gzip", len(packed) + 1, "invalid_argument"),
        ("identity", len(packed), "invalid_argument"),
        ("br", len(packed), "unimplemented"),
    ):
        headers = {"content-type": "application/connect+json", "connect-content-encoding": encoding}
        response = await http.post(WATCH, content=byte_by_byte(struct.pack(">BI", 1, length) + packed), headers=headers)
        assert frames_in(response.content)[1]["error"]["code"] == code
