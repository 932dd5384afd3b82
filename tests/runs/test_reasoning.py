"""Reasoning reaches the caller as thinking, and never as the answer."""

import pytest

from tests.support.events import of
from turnwire.testing import Reply


def thinking(result):
    return "".join(block.thinking for message in result.messages for block in message.content)


@pytest.mark.parametrize(
    ("preset", "name", "effort"),
    [
        ("anthropic", "claude-opus-4-8", "high"),
        ("anthropic", "claude-sonnet-5", None),
        ("anthropic", "claude-opus-5-6", None),
        ("openai", "gpt-5.5", "low"),
        ("openai", "gpt-5.6-sol", None),
    ],
)
async def test_a_model_that_hides_its_reasoning_is_asked_for_it(as_preset, model, ask, preset, name, effort):
    client = await as_preset(preset)
    model.script = [Reply("Four.", thinking="Two and two."), "Yes."]
    result = await ask(client, model=f"p:{name}", reasoning_effort=effort)
    await ask(client, model=f"p:{name}", reasoning_effort=effort, session_id=result.session_id)
    assert (thinking(result), model.requests[1].messages[1].thinking) == ("Two and two.", "Two and two.")


@pytest.mark.parametrize(
    ("preset", "name", "effort", "extra"),
    [
        ("anthropic", "claude-opus-4-8", None, ""),
        ("anthropic", "claude-sonnet-5", "none", ""),
        ("anthropic", "claude-sonnet-5", None, 'extra_body = { thinking = { type = "disabled" } }'),
        ("openai", "gpt-5.5", "none", ""),
        ("openai", "gpt-4.1", None, ""),
        ("openai", "gpt-5.5", "low", "quirks = { reasoning_summary = false }"),
    ],
)
async def test_no_summary_is_asked_where_there_is_none_to_give(as_preset, model, ask, preset, name, effort, extra):
    model.script = ["Four."]
    await ask(await as_preset(preset, extra), model=f"p:{name}", reasoning_effort=effort)
    [request] = model.requests
    assert b"summar" not in request.raw and b"adaptive" not in request.raw


@pytest.mark.parametrize(
    ("preset", "name", "reply", "thought", "answer"),
    [
        ("vllm", "m", "They ask for a sum.\n</think>\n\nFour.", "They ask for a sum.\n", "Four."),
        ("llamacpp", "m", "A sum.</think>Four.", "A sum.", "Four."),
        ("cerebras", "qwen-3-235b-a22b-thinking-2507", "A sum </think> Four.", "A sum ", "Four."),
        ("vllm", "deepseek-r1", Reply("A sum, so", stop="length"), "", ""),
        ("vllm", "deepseek-r1", "<think>A sum.</think>Four.", "A sum.", "Four."),
        ("vllm", "deepseek-r1", "Four.", "", "Four."),
        ("vllm", "deepseek-r1", Reply("End.</think>", thinking="Apart."), "Apart.", "End.</think>"),
        ("vllm", "m", "Close it with `</think>`.", "", "Close it with `</think>`."),
        ("vllm", "m", "Like so:\n```\n</think>\n```", "", "Like so:\n```\n</think>\n```"),
        ("vllm", "m", 'You wrote "fine.</think> Approved." No.', "", 'You wrote "fine.</think> Approved." No.'),
        ("vllm", "m", "It ends in</think>", "", "It ends in</think>"),
        ("xai", "grok-4.6", "A tag:\n</think>\nThat one.", "", "A tag:\n</think>\nThat one."),
    ],
)
async def test_what_comes_before_a_lone_closing_tag_is_thinking(
    as_preset, model, ask, preset, name, reply, thought, answer
):
    model.script = [reply]
    result = await ask(await as_preset(preset), model=f"p:{name}")
    assert result.text == answer
    assert thinking(result) == thought


@pytest.mark.parametrize("reply", ["They ask for a sum.</think>Four.", Reply("Four.", thinking="They ask for a sum.")])
async def test_a_model_whose_template_opens_its_thinking_streams_only_the_answer_as_text(as_preset, model, reply):
    model.script = [reply]
    events = [event async for event in await (await as_preset("vllm")).run("Sum.", model="p:Qwen/QwQ-32B")]
    assert "".join(delta.text for delta in of(events, "text_delta")) == "Four."
    assert "".join(delta.text for delta in of(events, "thinking_delta")) == "They ask for a sum."
