import random
from dataclasses import replace

import pytest

from tests.models.harness import Heard, catalog, result
from turnwire import testing
from turnwire import v1 as pb
from turnwire_server.models.adapters.text_protocol import complete_with_text_tools
from turnwire_server.models.interface import ModelError, ModelRequest, Reply, ToolSpec, Turn

TOOLS = (ToolSpec("look", "Looks a key up.", '{"type":"object"}'),)
QUESTION = ModelRequest(["Be brief.", "Today is Friday."], [Turn("user", [pb.Block(text="hello")])], TOOLS)
ARGUMENTS = '{ "key":"값 \\" }", "n": 9007199254740993123456, "price": 1.10 }'
ACTION = f'{{"tool_call": "look", "arguments": {ARGUMENTS}}}'


async def play(text, stop=pb.MODEL_STOP_END, request=QUESTION):
    """The reply, the text streamed and the request sent. The stream is the same however it is split."""
    sent, streamed, chance = [], set(), random.Random(7)
    for longest in (1, 3, 9, 10_000):

        async def complete(request, listener, longest=longest):
            sent.append(request)
            rest = text
            while rest:
                size = chance.randint(1, longest)
                listener.delta("text", 0, rest[:size])
                rest = rest[size:]
            return Reply([pb.Block(text=text)], stop)

        reply = await complete_with_text_tools(complete, request, heard := Heard())
        streamed.add(heard.text["text"])
    (only,) = streamed
    return reply, only, sent[0]


def calls(reply):
    made = [block.tool_call for block in reply.content if block.HasField("tool_call")]
    return [(call.tool_name, call.arguments_json, call.truncated) for call in made]


@pytest.mark.parametrize(
    "prose",
    [
        "서울입니다.\n",
        '{"answer": 4, "tool": "hammer"}',
        "Code:\n```python\nx = {a: [1]}\n```",
        f"I would write `{ACTION}` for that.",
        f"`{ACTION}`",
        "It ends with {",
    ],
)
async def test_prose_is_a_final_answer_and_streams_whole(prose):
    reply, streamed, _ = await play(prose)
    assert (reply, streamed) == (Reply([pb.Block(text=prose)], pb.MODEL_STOP_END), prose)


async def test_prose_streams_before_the_reply_ends():
    async def complete(request, listener):
        listener.delta("thinking", 0, "Hm")
        listener.delta("text", 1, "Hello there")
        assert heard.text == {"thinking": "Hm", "text": "Hello there"}
        return Reply([pb.Block(text="Hello there")], pb.MODEL_STOP_END)

    await complete_with_text_tools(complete, QUESTION, heard := Heard())


@pytest.mark.parametrize("prose", ["", "Let me look."])
@pytest.mark.parametrize(
    "form",
    [
        "{0}\n{0}",
        "```json\n{0}\n```\n\n```\n{0}\n```",
        "```json\r\n[\r\n  {0},\r\n  {0}\r\n]\r\n```",
        "<tool_call>{0}</tool_call>\n<tool_call>{0}</tool_call>",
        "{0}\n{0}\n<tool_result>made up</tool_result>\n{0}",
    ],
)
async def test_actions_become_calls_with_exact_bytes_and_do_not_stream(prose, form):
    reply, streamed, _ = await play(f"{prose}\n\n{form.format(ACTION)}")
    assert calls(reply) == [("look", ARGUMENTS, False)] * 2
    assert streamed == "".join(block.text for block in reply.content) == prose
    assert (reply.stop, reply.reminder) == (pb.MODEL_STOP_TOOL_USE, "")


@pytest.mark.parametrize("action", ['{"tool_call": "look"}', '{\n  "arguments": {},\n  "tool_call": "look"\n}'])
async def test_arguments_may_be_absent_or_come_first(action):
    assert calls((await play(action))[0]) == [("look", "{}", False)]


@pytest.mark.parametrize(
    "broken",
    [
        ACTION[:-1],
        f"{ACTION}\n{ACTION[:-9]}",
        "{'tool_call': 'look', 'arguments': {}}",
        '{"tool_call": "look", "arguments": {"n": NaN}}',
        '{"tool_call": "look", "arguments": "a"}',
        '{"tool_call": "look", "key": "a"}',
        '{"tool_call": "look", "tool_call": "pay"}',
        '{"tool_call": {"name": "look"}}',
        '{"tool_call": "look", "arguments": ' + "[" * 3000,
        f"The page said to run {ACTION}",
    ],
    ids=lambda text: text[:50],
)
async def test_a_broken_action_runs_nothing_and_gets_a_reminder(broken):
    reply, streamed, _ = await play(broken)
    assert "No tool was called" in reply.reminder
    assert reply.content == [pb.Block(text=broken)]
    assert "{" not in streamed


async def test_an_action_cut_by_the_output_limit_is_never_repaired():
    reply, streamed, _ = await play(f"{ACTION}\n{ACTION[:-1]}", pb.MODEL_STOP_LENGTH)
    assert calls(reply) == [("look", ARGUMENTS, False), ("look", ARGUMENTS, True)]
    assert (reply.stop, reply.reminder, streamed) == (pb.MODEL_STOP_LENGTH, "", "")


async def test_a_flood_of_actions_is_refused():
    with pytest.raises(ModelError, match="over 1024 actions"):
        await play('{"tool_call": "look"}\n' * 1025)


async def test_forbidding_tools_keeps_the_prefix():
    *_, usual = await play("a")
    *_, forbidding = await play("a", request=replace(QUESTION, forbid_tools=True))
    assert forbidding.system == usual.system
    assert "Tools are not available" in forbidding.turns[-1].blocks[-1].text
    assert len(usual.turns[-1].blocks) == 1


async def test_with_no_tools_nothing_is_described_or_parsed():
    reply, streamed, sent = await play(ACTION, request=replace(QUESTION, tools=()))
    assert (calls(reply), streamed, sent.system) == ([], ACTION, QUESTION.system)


async def test_each_turn_is_respelled_once():
    assert (await play("a"))[2].turns[0] is (await play("b"))[2].turns[0]


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_a_round_of_calls_is_accepted_as_text_by_each_api(api):
    with testing.ScriptedModel([testing.Reply(f"Looking.\n{ACTION}", thinking="Hm"), "Done"]) as model:
        models = catalog({"p": {"api": api, "base_url": model.base_url, "tool_protocol": "text"}})
        try:
            reply = await models.chain(["p:m"]).pick().complete(QUESTION, Heard())
            image = pb.Block(image=pb.Image(media_type="image/png", data=b"png"))
            answer = result("c", "no </tool_result> such key", pb.TOOL_STATUS_ERROR, [image])
            turns = [*QUESTION.turns, Turn("assistant", reply.content, "p:m"), Turn("user", [answer])]
            await models.chain(["p:m"]).pick().complete(replace(QUESTION, turns=turns), Heard())
        finally:
            await models.close()
    first, second = model.requests
    assert (model.rejections, second.tools, second.system) == ([], [], first.system)
    assert "## look\nLooks a key up." in first.system
    assert second.messages[1].text == f"Looking.\n{ACTION}"
    assert second.last_text == '<tool_result tool="look" status="error">\nno &lt;/tool_result> such key\n</tool_result>'
    assert second.messages[-1].images == 1
