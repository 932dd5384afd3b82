"""Real providers' traffic, read in place from ../shared/recordings."""

import json
from pathlib import Path

import pytest

from tests.models.harness import Heard, read, result
from turnwire import v1 as pb
from turnwire_server.models.errors import classify_response
from turnwire_server.models.interface import ModelError, ModelRequest, ToolSpec, Turn
from turnwire_server.models.routing.api_client import ADAPTERS
from turnwire_server.models.settings import ModelSettings, ProviderSettings

RECORDINGS = Path(__file__).parents[3] / "shared" / "recordings"
CASES = sorted(str(path.parent.relative_to(RECORDINGS)) for path in RECORDINGS.glob("*/*/expected.json"))
pytestmark = pytest.mark.skipif(not CASES, reason="../shared/recordings is not there")


def load(case, name):
    return json.loads((RECORDINGS / case / name).read_bytes())


def observe(case, status, step):
    heard, content, error = Heard(), [], None
    if status != 200:
        error = classify_response(status, {}, (RECORDINGS / case / "response.json").read_bytes(), 0)
    else:
        try:
            reply = read(Path(case).parent.name, (RECORDINGS / case / "response.sse").read_bytes(), heard, step)
            content = reply.content
            assert "".join(block.text for block in content) == heard.text["text"]
            assert "".join(block.thinking for block in content) == heard.text["thinking"]
        except ModelError as failure:
            error = failure
    calls = [block.tool_call for block in content if block.HasField("tool_call") and not block.tool_call.truncated]
    usage = heard.used
    return {
        "text": heard.text["text"],
        "thinking": heard.text["thinking"],
        "tool_calls": [
            {"id": c.call_id, "name": c.tool_name, "arguments": json.loads(c.arguments_json)} for c in calls
        ],
        "stop": "error" if error else pb.ModelStop.Name(reply.stop).removeprefix("MODEL_STOP_").lower(),
        "error_class": error and pb.FailureCause.Name(error.cause).removeprefix("FAILURE_CAUSE_").lower(),
        "usage": usage
        and {
            "input_total": usage.input_tokens,
            "cache_read": usage.cache_read_tokens,
            "cache_write": usage.cache_write_tokens,
            "output": usage.output_tokens,
            "reasoning": usage.reasoning_tokens,
        },
    }


@pytest.mark.parametrize("case", CASES)
def test_a_recording_reads_as_expected_whole_and_byte_by_byte(case):
    expected = load(case, "expected.json")
    for step in (None, 1):
        seen = observe(case, expected["status"], step)
        assert seen == {key: expected[key] for key in seen}


def shape(value):
    """Keys, types and roles without the data. An empty or null field is as good as none."""
    if isinstance(value, list):
        return [shape(item) for item in value]
    if not isinstance(value, dict):
        return type(value).__name__
    shaped = {key: item if key in ("type", "role", "phase") else shape(item) for key, item in value.items() if item}
    if value.get("role") == "user" and shaped["content"] == [{"type": "text", "text": "str"}]:
        shaped["content"] = "str"
    return {key: item for key, item in shaped.items() if key not in ("caller", "input", "parameters", "input_schema")}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("openai-chat/openai-multiply-turn1", "openai-chat/openai-multiply-turn2"),
        ("openai-chat/openai-parallel-empty-args", "openai-chat/openai-after-parallel-results"),
        ("openai-chat/openrouter-signed-reasoning-call", "openai-chat/openrouter-reasoning-details-replay"),
        ("openai-responses/openai-multiply-turn1", "openai-responses/openai-multiply-turn2"),
        ("openai-responses/openai-commentary-then-call", "openai-responses/openai-encrypted-reasoning-replay"),
        ("anthropic/weather-turn1", "anthropic/weather-turn2"),
        ("anthropic/thinking-then-call", "anthropic/thinking-signature-replay"),
    ],
)
def test_our_second_turn_has_the_shape_of_the_one_that_the_provider_accepted(first, second):
    api, recorded = Path(first).parent.name, load(second, "request.json")
    name = f"p:{recorded['model']}"
    content = read(api, (RECORDINGS / first / "response.sse").read_bytes()).content
    results = [result(block.tool_call.call_id, "ok") for block in content if block.HasField("tool_call")]
    turns = [Turn("user", [pb.Block(text="go")]), Turn("assistant", content, name), Turn("user", results)]
    adapter = ADAPTERS[api](name, ProviderSettings(), ModelSettings())
    ours = json.loads(adapter.body(ModelRequest([], turns, (ToolSpec("tool", "Does it.", '{"type":"object"}'),))))

    field = adapter.history_field.decode()
    theirs = [message for message in recorded[field] if message != {"role": "assistant", "content": ""}]
    assert shape(ours[field]) == shape(theirs)
    assert ours["tools"][0].keys() - {"strict"} == recorded["tools"][0].keys() - {"strict"}
    assert ours.keys() - recorded.keys() <= {"store", "cache_control"}
    for signed in ("signature", "reasoning_details"):
        assert list(find(ours, signed)) == list(find(recorded, signed))


def find(value, key):
    if isinstance(value, dict) and key in value:
        yield value[key]
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from find(item, key)
