"""Keys that expire, from a file or a command."""

import asyncio
import sys

import pytest

from tests.models.harness import Heard, SetClock, catalog, question
from turnwire import v1 as pb
from turnwire.testing import ScriptedModel
from turnwire_server.models.interface import ModelError

NEXT_KEY = "import sys; f = open(sys.argv[1], 'a'); f.write('.'); print(f'secret-{f.tell()}')"
"""Prints secret-1, then secret-2, and so on."""


@pytest.fixture
async def provider():
    """`provider(**section)` gives a function that makes one request. It has the fake and the clock as attributes."""
    with ScriptedModel(lambda request: "hi") as fake:
        made = []

        def make(**section):
            clock = SetClock()
            made.append(catalog({"p": {"base_url": fake.base_url, **section}}, clock=clock))

            def ask():
                return made[0].chain(["p:m"]).pick().complete(question(), Heard())

            ask.fake = fake
            ask.clock = clock
            return ask

        yield make
        await made[0].close()


def keys_sent(ask):
    return [request.api_key for request in ask.fake.requests]


async def test_a_file_is_read_for_each_request_and_its_last_key_outlasts_it(provider, tmp_path):
    file = tmp_path / "key"
    ask = provider(api_key_file=file)
    for content in (b"\xef\xbb\xbffirst\r\n\r\n", b"second", b""):
        file.write_bytes(content)
        await ask()
    assert keys_sent(ask) == ["first", "second", "second"]


async def test_a_command_runs_once_for_many_requests_and_again_when_its_key_is_old(provider, tmp_path):
    ask = provider(api_key_command=[sys.executable, "-Sc", NEXT_KEY, str(tmp_path / "runs")])
    await asyncio.gather(*(ask() for _ in range(10)))
    await ask()
    ask.clock.time += 301
    await ask()
    assert keys_sent(ask) == ["secret-1"] * 11 + ["secret-2"]


async def test_a_refused_key_is_replaced_once_and_never_quoted(provider, tmp_path):
    ask = provider(api_key_command=[sys.executable, "-Sc", NEXT_KEY, str(tmp_path / "runs")])
    ask.fake.api_keys = ["secret-2"]
    assert (await ask()).content[0].text == "hi"

    ask.fake.api_keys = ["another"]
    with pytest.raises(ModelError, match="Incorrect API key") as refusal:
        await ask()
    assert "secret" not in str(refusal.value)
    assert keys_sent(ask) == ["secret-1", "secret-2", "secret-2", "secret-3"]


@pytest.mark.parametrize(
    ("section", "cause"),
    [
        ({"api_key_file": "no-such-file"}, "from api_key_file: .*No such file"),
        ({"api_key_command": ["no-such-program"]}, "from api_key_command: .*no-such-program"),
        ({"api_key_command": [sys.executable, "-Sc", "raise SystemExit('Log in.')"]}, "exited with 1: Log in."),
        ({"api_key_command": [sys.executable, "-Sc", "print('secret\\nmore')"]}, "one line of ASCII text$"),
    ],
    ids=range(4),
)
async def test_a_key_that_cannot_be_had_says_why(provider, section, cause):
    ask = provider(**section)
    with pytest.raises(ModelError, match=cause) as failure:
        await ask()
    assert failure.value.cause == pb.FAILURE_CAUSE_AUTH
    assert not ask.fake.requests
