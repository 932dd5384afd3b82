"""Connections, deadlines and bounds, against a server that misbehaves."""

import asyncio
import ssl

import pytest
import trustme
from yarl import URL

from tests.models.harness import (
    END,
    HEAD,
    Heard,
    RawServer,
    answer,
    catalog,
    chunk,
    delta,
    question,
    refusal,
    serving,
    sse,
)
from turnwire import v1 as pb
from turnwire_server.models.adapters.connections import proxy_for
from turnwire_server.models.interface import MAX_REPLY_BYTES, ModelError

KEY = "sk-0123456789abcdef"


@pytest.fixture(autouse=True)
def no_proxy_of_the_machine(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


async def failure(call):
    with pytest.raises(ModelError) as raised:
        await call
    return raised.value


def then_close(data):
    async def script(writer):
        writer.write(data)

    return script


def then_stall(data):
    async def script(writer):
        writer.write(data)
        await asyncio.Event().wait()

    return script


def for_ever(data, head=HEAD, gap=0):
    async def script(writer):
        writer.write(head)
        while True:
            writer.write(chunk(data))
            await writer.drain()
            await asyncio.sleep(gap)

    return script


async def test_calls_share_a_connection_even_after_an_error():
    async with serving(answer(), refusal(500, "oops"), answer()) as server:
        await server.ask()
        await failure(server.ask())
        await server.ask()
        assert len(server.connections) == 1


class Ticking(Heard):
    """Its ticks are so far apart that the connection ends between two of them."""

    timer = None

    def read_on_ticks(self, reader):
        if self.timer:
            self.timer.cancel()
        if reader:
            self.timer = asyncio.get_running_loop().call_later(0.2, self._tick, reader)
        return True

    def _tick(self, reader):
        self.read_on_ticks(reader)
        reader.catch_up()


@pytest.mark.parametrize("ending", [END, b""], ids=["kept alive", "cut after the last event"])
async def test_a_body_that_is_left_unread_until_a_tick_loses_nothing(ending):
    async def word_by_word(writer):
        writer.write(HEAD)
        for number in range(20):
            writer.write(chunk(sse(delta(content=f"{number} "))))
            await asyncio.sleep(0.003)
        writer.write(answer("end").removeprefix(HEAD).removesuffix(END) + ending)

    async with serving(word_by_word, answer("again")) as server:
        reply = await server.ask(Ticking())
        assert reply.content[0].text == " ".join([*map(str, range(20)), "end"])
        assert (await server.ask(Ticking())).content[0].text == "again"


async def test_a_dead_kept_alive_connection_is_reopened():
    async with serving(answer(), then_close(b""), answer("again")) as server:
        await server.ask()
        assert (await server.ask()).content[0].text == "again"


async def test_a_new_connection_that_dies_is_not_reopened():
    async with serving(then_close(b""), answer()) as server:
        assert (await failure(server.ask())).cause == pb.FAILURE_CAUSE_TRANSPORT


async def test_a_refused_connection_names_the_place():
    async with serving() as server:
        pass
    error = await failure(server.ask())
    await server.models.close()
    assert error.cause == pb.FAILURE_CAUSE_TRANSPORT
    assert server.url.removeprefix("http://") in str(error)


async def test_cancelling_closes_the_connection():
    async with serving(HEAD + chunk(sse(delta(content="so")))) as server:
        call = asyncio.create_task(server.ask(heard := Heard()))
        await heard.spoke.wait()
        call.cancel()
        await server.hung_up.wait()
        with pytest.raises(asyncio.CancelledError):
            await call


@pytest.mark.parametrize(
    "script",
    [
        then_stall(b""),
        then_stall(HEAD + chunk(sse(delta(content="so")))),
        for_ever(b": ping\n\n" + sse(delta(content="")), gap=0.01),
    ],
    ids=["no headers", "mid-stream", "only pings"],
)
async def test_silence_times_out(script):
    async with serving(script, idle_seconds=0.2) as server:
        error = await failure(server.ask())
        assert error.cause == pb.FAILURE_CAUSE_TIMEOUT
        assert "no content for 0.2 s" in str(error)


@pytest.mark.slow
async def test_content_holds_off_the_idle_deadline_but_not_the_whole_one():
    async with serving(for_ever(sse(delta(content="a")), gap=0.01), idle_seconds=1, reply_seconds=1.5) as server:
        error = await failure(server.ask())
        assert error.cause == pb.FAILURE_CAUSE_TIMEOUT
        assert "did not end within 1.5 s" in str(error)


async def test_a_handshake_that_never_ends_times_out():
    async with serving() as server:
        models = catalog({"p": {"base_url": server.url.replace("http", "https"), "connect_seconds": 0.2}})
        error = await failure(models.chain(["p:m"]).pick().complete(question(), Heard()))
        await models.close()
    assert error.cause == pb.FAILURE_CAUSE_TIMEOUT


@pytest.mark.parametrize("ending", [then_stall, then_close])
async def test_a_finished_reply_stands_whatever_the_connection_does_next(ending):
    async with serving(ending(answer().removesuffix(END))) as server:
        assert (await server.ask()).content[0].text == "hi"


@pytest.mark.parametrize(
    "data",
    [sse(delta(content="é" * 30_000)), b"x" * 60_000, b"data: x\n" * 8000, b"<p>junk</p>\n" * 5000],
    ids=["text", "one line", "one event", "junk"],
)
async def test_an_endless_stream_is_given_up(data):
    async with serving(for_ever(data * 4)) as server:
        assert (await failure(server.ask(heard := Heard()))).cause == pb.FAILURE_CAUSE_BAD_RESPONSE
        assert len(heard.text["text"].encode()) <= MAX_REPLY_BYTES
        await server.hung_up.wait()


@pytest.mark.parametrize(
    ("script", "causes"),
    [
        (then_close(b"SSH-2.0-OpenSSH\r\n\r\n"), ["BAD_RESPONSE"]),
        (then_close(refusal(200, headers=f"x: {'y' * 9000}\r\n")), ["BAD_RESPONSE"]),
        (then_close(HEAD + b"zz\r\n"), ["BAD_RESPONSE", "TRANSPORT", "TIMEOUT"]),
        (for_ever(b"x" * 60_000, HEAD.replace(b"200", b"503")), ["CAPACITY"]),
        (then_stall(HEAD.replace(b"200", b"401")), ["AUTH"]),
        (refusal(307, headers="location: /elsewhere\r\n"), ["INVALID_REQUEST"]),
    ],
    ids=["not HTTP", "huge header", "bad chunk", "endless error", "stalled error", "redirect"],
)
async def test_bad_http_is_classified(script, causes):
    async with serving(script, idle_seconds=2, connect_seconds=1) as server:
        error = await failure(server.ask())
        assert pb.FailureCause.Name(error.cause).removeprefix("FAILURE_CAUSE_") in causes


@pytest.mark.parametrize(("quirk", "cause"), [(True, "CONTEXT_OVERFLOW"), (False, "INVALID_REQUEST")])
async def test_a_bare_400_is_overflow_only_where_that_is_known(quirk, cause):
    async with serving(refusal(400), quirks={"bare_400_is_overflow": quirk}) as server:
        assert pb.FailureCause.Name((await failure(server.ask())).cause) == f"FAILURE_CAUSE_{cause}"


@pytest.mark.parametrize(
    "script",
    [
        refusal(400, f"bad {KEY} and gateway-secret \x1b[31m"),
        refusal(400, "x" * 780 + KEY),
        HEAD + chunk(sse(f"garbage {KEY}")) + END,
        then_close(f"{KEY}\r\n\r\n".encode()),
    ],
    ids=["error body", "at the cut", "event", "status line"],
)
async def test_no_key_is_in_an_error(script):
    async with serving(script, api_keys=[KEY], headers={"X-Gateway": "gateway-secret"}) as server:
        error = await failure(server.ask())
        assert "***" in str(error)
        assert not any(secret in repr(error) for secret in ("sk-0", "gateway-secret"))
        assert str(error).isprintable()
        assert f"Bearer {KEY}" in server.requests[0][0] and "gateway-secret" in server.requests[0][0]


async def test_a_bug_of_ours_is_internal_and_its_log_holds_no_key(caplog):
    class Buggy(Heard):
        def delta(self, kind, block, text, tool_name=""):
            raise KeyError(KEY)

    async with serving(answer(), api_keys=[KEY]) as server:
        assert (await failure(server.ask(Buggy()))).cause == pb.FAILURE_CAUSE_INTERNAL
    assert "KeyError" in caplog.text and KEY not in caplog.text


async def test_the_proxy_variables_are_obeyed(monkeypatch):
    async with serving(answer("proxied")) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        async with serving() as origin:
            assert (await origin.ask()).content[0].text == "proxied"
            assert proxy.requests[0][0].startswith(f"POST {origin.url}/v1/chat/completions ")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        async with serving(answer("direct")) as origin:
            assert (await origin.ask()).content[0].text == "direct"


async def test_every_request_through_a_proxy_carries_its_password(monkeypatch):
    async with serving(answer(), answer()) as proxy, serving() as origin:
        monkeypatch.setenv("ALL_PROXY", proxy.url.replace("http://", "ann:p%40ss@"))
        await origin.ask()
        await origin.ask()
        assert ["Proxy-Authorization: Basic YW5uOnBAc3M=" in head for head, _ in proxy.requests] == [True, True]


@pytest.mark.parametrize(
    ("no_proxy", "url", "is_direct"),
    [
        ("*", "https://b.test", True),
        ("a.test, b.test", "https://b.test", True),
        ("Example.test", "https://api.example.test", True),
        ("example.test", "https://myexample.test", False),
        (".example.test", "https://api.example.test", True),
        ("http://example.test", "https://example.test", False),
        ("example.test:8443", "https://example.test:8443", True),
        ("example.test:8443", "https://example.test", False),
        ("::1", "https://[::1]:8443", True),
        ("a.test,,", "https://example.test.", False),
    ],
)
def test_no_proxy_names_hosts_and_domains(monkeypatch, no_proxy, url, is_direct):
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.test")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (proxy_for(URL(url)) is None) == is_direct


async def test_a_socks_proxy_is_refused_without_its_password(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks5://ann:hunter2@proxy.test")
    async with serving() as server:
        error = await failure(server.ask())
    assert "proxy or certificate variables" in str(error) and "hunter2" not in str(error)


async def test_https_goes_through_a_tunnel_and_trusts_ssl_cert_file(monkeypatch, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    inside, asked = RawServer([answer("tunnelled")]), []

    async def tunnel(reader, writer):
        asked.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await writer.start_tls(context)
        await inside.handle(reader, writer)

    async with await asyncio.start_server(tunnel, "127.0.0.1", 0) as proxy:
        place = f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        monkeypatch.setenv("HTTPS_PROXY", f"http://{place}")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        models = catalog({"p": {"base_url": f"https://{place}/v1?api-version=1", "api_keys": [KEY]}})
        reply = await models.chain(["p:m"]).pick().complete(question(), Heard())
        await models.close()
        await inside.hung_up.wait()
    assert reply.content[0].text == "tunnelled"
    assert asked[0].startswith(f"CONNECT {place}".encode()) and KEY.encode() not in asked[0]
    assert inside.requests[0][0].startswith("POST /v1/chat/completions?api-version=1 ")


async def test_a_key_that_is_echoed_in_a_url_is_taken_out():
    async with serving(refusal(400, "see /keys?id=abc%2Bdef%2Fghi%3D"), api_keys=["abc+def/ghi="]) as server:
        assert "id=***" in str(await failure(server.ask()))


async def test_a_quirk_admits_a_server_that_ends_with_done_alone():
    bare = HEAD + chunk(sse(delta(content="hi"), "[DONE]")) + END
    async with serving(bare, quirks={"bare_done_is_end": True}) as server:
        assert (await server.ask()).content[0].text == "hi"
