"""Runs the commands in docs/protocol.md as they stand, but for the port."""

import asyncio
import json
import re

import pytest

from tests.languages.toolchains import ROOT, need

pytestmark = pytest.mark.languages

ANSWER = "안녕하세요. How can I help?"


@pytest.fixture
def grpcurl(serve, model):
    need("grpcurl", remedy="install it from conda-forge, or with Homebrew, and put it on the PATH")
    model.script = [ANSWER]

    async def call(method):
        [command] = re.findall(rf"^grpcurl .*/{method}$", (ROOT / "docs/protocol.md").read_text("utf-8"), re.MULTILINE)
        before, after = command.split("127.0.0.1:7420")
        process = await asyncio.create_subprocess_shell(before + (await serve()).address + after, stdout=-1, stderr=-1)
        output, errors = await process.communicate()
        assert process.returncode == 0, errors.decode()
        assert [request.last_text for request in model.requests] == ["Hello"]
        return [json.loads(each) for each in re.findall(r"^\{$.*?^\}$", output.decode(), re.MULTILINE | re.DOTALL)]

    return call


async def test_ask(grpcurl):
    [response] = await grpcurl("Ask")
    assert response["text"] == ANSWER
    assert response["receipt"]["stop_reason"] == "STOP_REASON_COMPLETED"


async def test_a_half_closed_run_streams_to_its_end(grpcurl):
    frames = await grpcurl("Run")
    events = [event for frame in frames for event in frame.get("events", [])]
    [ack] = frames[0]["acks"]
    assert {event["run_id"] for event in events} == {ack["run_id"]}
    assert "".join(event["text_delta"]["text"] for event in events if "text_delta" in event) == ANSWER
    assert events[-1]["run_ended"]["receipt"]["stop_reason"] == "STOP_REASON_COMPLETED"
