import hashlib
import json

import pytest

from turnwire import v1 as pb
from turnwire_server.models.replies.harmony import inspect

LEAK = "analysis to=functions.edit code"
PATCH = {"edit": {"patch": "*** cut here ***"}}


def text(value, replay=""):
    return pb.Block(text=value, replay_json=replay)


def call(arguments, name="edit", replay="", truncated=False):
    raw = arguments if isinstance(arguments, str) else json.dumps(arguments)
    made = pb.ToolCall(call_id="c", tool_name=name, arguments_json=raw, truncated=truncated)
    return pb.Block(tool_call=made, replay_json=replay)


def check(*blocks, truncations=0, retries=0):
    return inspect(blocks, PATCH, truncations, retries)


@pytest.mark.parametrize(
    ("dirty", "signal"),
    [
        *((f"so <|{word}|> on", "control_token") for word in ("start", "end", "channel", "message", "call", "return")),
        ("commentary to=functions.edit", "channel_word"),
        ("assistantanalysis to=functions.edit", "channel_word"),
        *((f"to=functions.edit {word}", "glitch_word") for word in ("changedFiles", "RTLU", "Jsii", "Japgolly")),
        ("Japgolly" + "." * 16 + "to=functions.edit", "glitch_word"),
        ("I will now update the file. to=functions.edit 天天中彩票", "script_run"),
        ("I will now update the file.彩票to=functions.edit", "script_run"),
        ("I will now update the file. to=functions.edit สล็อต", "script_run"),
        ("to=functions.edit code {} to=functions.read", "marker_cascade"),
        ("to=functions.run {}\ncode_output", "fake_result"),
        ("to=functions.run {}\nCell 3: ok", "fake_result"),
        ("an odd ` tick <|call|>", "control_token"),
        ("```\ncode\n```\n<|call|>", "control_token"),
        ("```code``` <|call|>", "control_token"),
    ],
)
def test_each_signal(dirty, signal):
    assert list(check(text(dirty)).audit.signals) == [signal]


@pytest.mark.parametrize(
    "clean",
    [
        "Harmony addresses a tool with to=functions.get_weather in the header.",
        "A reply ends with `<|return|>` and a call opens with `commentary to=functions.x`.",
        "Write ``a ` and <|end|>`` there.",
        "So:\n```text\n<|start|>assistant<|channel|>commentary to=functions.x<|message|>{}<|call|>\n```\nThat is all.",
        "1. Like so:\r\n   ~~~\r\n   <|end|>\r\n   ~~~\r\n",
        "````\n```\n<|end|>\n```\n````",
        "도구를 부를 때에는 to=functions.lookup 형식을 사용합니다.",
        "to=functions.lookup 입니다",
        "형식은 to=functions.lookup 입니다.\n```\n" + "print('hello')\n" * 50 + "```",
        "模型通过 to=functions.lookup 来指定要调用的工具，然后等待结果。",
        "Harmony的to=functions.x表示调用工具",
        "The header to=functions.x is what a café’s naïve bot sends 🙂🙂.",
        "analysis goto=functions.edit",
        "to=functions.changedFiles lists them",
        "to=functions.edit" + " " * 17 + "RTLU",
        "I will now update the file. to=functions.edit" + " " * 33 + "彩票",
        "to=functions.a code" + " " * 200 + "to=functions.b",
        "<|endoftext|> and a <| b |> c",
    ],
)
def test_honest_answers_pass(clean):
    assert check(text(clean), pb.Block(thinking=clean), call({"patch": clean})) is None


def test_text_is_cut_above_its_first_dirty_line():
    leak = check(text("Intro", "{}"), text(f"Good.\nAlso {LEAK}\nmore", '{"id":1}'), call("{}"))
    removed = f"\nAlso {LEAK}\nmore{{}}"
    assert leak.kept == [text("Intro", "{}"), text("Good.")]
    assert leak.audit == pb.LeakDetected(
        action="truncate",
        surface="text",
        signals=["channel_word"],
        removed_length=len(removed),
        removed_sha256=hashlib.sha256(removed.encode()).hexdigest(),
    )


def test_a_cut_group_loses_its_replay_data_and_the_reply_is_not_changed():
    blocks = [pb.Block(thinking="", replay_json="{}"), call("{}", replay='{"id":1}'), text(LEAK)]
    assert check(*blocks).kept == [call("{}")]
    assert blocks[1].replay_json


def test_an_argument_is_judged_decoded_and_cut_with_its_marker_while_others_keep_their_bytes():
    before, after = '{"n": 9007199254740993123456,  "patch":', ', "price": 1.10}'
    leak = check(call(before + r'"한 줄\n\u003c|call|>\nmore"' + after, replay="{}"), text("later"))
    assert (leak.audit.action, leak.audit.surface) == ("truncate", "arguments")
    assert leak.kept == [call(before + r'"한 줄\n*** cut here ***"' + after)]


@pytest.mark.parametrize(
    ("block", "surface"),
    [
        (text(f"\n{LEAK}\nfine"), "text"),
        (pb.Block(thinking=f"fine\n{LEAK}"), "thinking"),
        (call({"patch": LEAK}), "arguments"),
        (call({"path": f"fine\n{LEAK}"}), "arguments"),
        (call({"patch": f"fine\n{LEAK}"}, name="other"), "arguments"),
        (call({"patch": [f"fine\n{LEAK}"]}), "arguments"),
        (call({"inner": {"patch": f"fine\n{LEAK}"}}), "arguments"),
        (call({"patch": f"fine\n{LEAK}", "path": "<|end|>"}), "arguments"),
        (call({"patch": f"fine\n{LEAK}"}, truncated=True), "arguments"),
        (call(r'{"patch": "fine\nanalysis to=functions.edit'), "arguments"),
        (call('{"patch": "fine"}<|call|>'), "arguments"),
        (call("{}", name="edit<|channel|>commentary"), "arguments"),
    ],
)
def test_what_cannot_be_cut_is_retried(block, surface):
    leak = check(pb.Block(thinking="Clean thought."), block)
    assert (leak.audit.action, leak.audit.surface, leak.kept) == ("retry", surface, [])


def test_each_remedy_is_allowed_twice():
    cuttable, hopeless = text(f"Good.\n{LEAK}"), text(LEAK)
    assert [check(cuttable, truncations=n, retries=2).audit.action for n in range(3)] == ["truncate"] * 2 + ["escalate"]
    assert [check(hopeless, truncations=2, retries=n).audit.action for n in range(3)] == ["retry"] * 2 + ["escalate"]
    assert check(cuttable, truncations=2).kept == []


@pytest.mark.parametrize("unit", ["to=functions.a 한국어 ", "`", "` ``", '\\"', " ", "> ", "```\n"])
def test_large_repetitive_replies_are_read_to_the_end(unit):
    body = "<|end|> x\n" + unit * (300_000 // len(unit))
    assert "control_token" in check(text(body)).audit.signals
    assert "control_token" in check(call('"' + body)).audit.signals
