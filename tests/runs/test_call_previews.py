import pytest

from tests.support.gating import blocks
from turnwire import v1 as pb
from turnwire.testing import Call, Reply


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_streamed_arguments_name_the_call_that_they_become(serve, model, api):
    calls = [Call("calculator", {"expression": "1+1"}), Call("todo", {"todos": []})]
    model.script = [Reply("Working.", calls=calls), "done"]
    start = pb.Start(input=blocks("go"), agent=pb.Agent(builtin_tools=["calculator", "todo"]))
    stream = (await serve(api=api)).client.stubs.agent.Run([pb.RunRequest(start=start)])
    events = [event async for frame in stream for event in frame.events]
    deltas = [event.arguments_delta for event in events if event.HasField("arguments_delta")]
    started = [event.tool_started for event in events if event.HasField("tool_started")]
    assert len(started) == 2
    assert {(each.call_id, each.tool_name) for each in deltas} == {(each.call_id, each.tool_name) for each in started}
