"""Feeds damaged model output to the parsers: python -m bench.fuzz [SECONDS] [SEED]

A parser may accept an input or refuse it with its own error. Any other exception is a crash, and a case that takes
over a second of CPU is a hang. Either ends the run, with the seed that repeats the case.
"""

import asyncio
import json
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from random import Random
from typing import Any

from tests.models.harness import Heard, delta, sse
from turnwire import v1 as pb
from turnwire_server.models.adapters.json_members import members
from turnwire_server.models.adapters.sse import SseSplitter
from turnwire_server.models.adapters.text_protocol import complete_with_text_tools
from turnwire_server.models.interface import Listener, ModelError, ModelRequest, Reply, ToolSpec, Turn
from turnwire_server.models.replies import harmony
from turnwire_server.models.routing.api_client import ADAPTERS

HANG_SECONDS = 1
ARGUMENTS = '{"key": "값 \\" }", "n": [1.10, {"a": null}]}'
ACTION = f'Let me look.\n```json\n{{"tool_call": "look", "arguments": {ARGUMENTS}}}\n```'
LEAK = "Done. `code`\n```\nx\n```\n<|end|><|start|>assistant<|channel|>analysis to=functions.look code 大发 {}"
USAGE = {"input_tokens": 5, "output_tokens": 7}
CALL = {"type": "function_call", "id": "f", "call_id": "c", "name": "look", "arguments": ARGUMENTS}
MESSAGE = {"type": "message", "id": "m", "content": [{"type": "output_text", "text": "hi"}]}
STREAMS: dict[str, list[Any]] = {
    "openai-chat": [
        delta(role="assistant", reasoning_content="hm"),
        delta(content="<think>a</think>hi"),
        delta(tool_calls=[{"index": 0, "id": "c", "function": {"name": "look", "arguments": ARGUMENTS}}]),
        delta("tool_calls"),
        {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 7, "total_tokens": 12}},
    ],
    "openai-responses": [
        {"type": "response.output_item.added", "output_index": 0, "item": {"type": "reasoning", "id": "r"}},
        {"type": "response.reasoning_summary_text.delta", "output_index": 0, "summary_index": 0, "delta": "hm"},
        {"type": "response.output_item.added", "output_index": 1, "item": MESSAGE | {"content": []}},
        {"type": "response.output_text.delta", "output_index": 1, "content_index": 0, "delta": "hi"},
        {"type": "response.output_item.done", "output_index": 1, "item": MESSAGE},
        {"type": "response.output_item.added", "output_index": 2, "item": CALL | {"arguments": ""}},
        {"type": "response.function_call_arguments.delta", "output_index": 2, "delta": ARGUMENTS},
        {"type": "response.output_item.done", "output_index": 2, "item": CALL},
        {"type": "response.completed", "response": {"status": "completed", "output": [CALL], "usage": USAGE}},
    ],
    "anthropic": [
        {"type": "message_start", "message": {"usage": USAGE}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": "hm"}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "signature_delta", "signature": "s"}},
        {"type": "content_block_start", "index": 1, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 1, "delta": {"type": "text_delta", "text": "hi"}},
        {"type": "content_block_start", "index": 2, "content_block": {"type": "tool_use", "id": "c", "name": "look"}},
        {"type": "content_block_delta", "index": 2, "delta": {"type": "input_json_delta", "partial_json": ARGUMENTS}},
        {"type": "content_block_stop", "index": 2},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": USAGE},
        {"type": "message_stop"},
    ],
}
ODD_VALUES = [None, True, -1, 2**70, 1e308, "", "\ud83d", "\0", "x" * 5000, [], [None], [[]], {}, {"type": {}}]
ODD_TEXTS = ["{", "}", "[", '"', "\\", "`", "\n", "\r", " ", ":", "<|", "\0", "\ufeff", "\\ud83d", "data:", "💸"]


def damaged_value(random: Random, value: Any) -> Any:
    """The value with one part removed, repeated, or replaced by something of another kind."""
    if not (isinstance(value, dict | list) and value) or random.random() < 0.1:
        return random.choice(ODD_VALUES)
    copy: Any = value.copy()
    key = random.choice(list(value)) if isinstance(value, dict) else random.randrange(len(value))
    if (choice := random.random()) < 0.1:
        del copy[key]
    elif choice < 0.2 and isinstance(copy, list):
        copy.insert(random.randrange(len(copy)), copy[key])
    else:
        copy[key] = damaged_value(random, copy[key])
    return copy


def damaged_text(random: Random, text: str) -> str:
    """The text with a few pieces cut, inserted, or repeated up to 200,000 characters."""
    for _ in range(random.randint(0, 3)):
        start = random.randrange(len(text) + 1)
        end = start + random.randint(0, 40)
        piece = random.choice((text[start:end], random.choice(ODD_TEXTS), ""))
        times = 200_000 // max(len(piece), 1) if random.random() < 0.01 else random.randint(1, 3)
        text = text[:start] + piece * times + text[random.choice((start, end)) :]
    return text


def pieces(random: Random, whole: Any) -> list[Any]:
    size = max(random.choice((1, 7, 100, 65_536)), len(whole) // 2000)
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def damaged_stream(random: Random, api: str) -> list[bytes]:
    events = STREAMS[api]
    for _ in range(random.randint(0, 3)):
        events = damaged if isinstance(damaged := damaged_value(random, events), list) else events
    text = sse(*map(json.dumps, events)).decode()
    body = bytearray((damaged_text(random, text) if random.random() < 0.3 else text).encode())
    if body and random.random() < 0.1:
        body[random.randrange(len(body))] = random.randrange(256)
    return pieces(random, bytes(body))


def fuzz_sse(random: Random) -> None:
    splitter = SseSplitter()
    for piece in damaged_stream(random, "anthropic"):
        splitter.feed(piece)


def fuzz_adapter(api: str, random: Random) -> None:
    parser = ADAPTERS[api].parser(Heard())
    for piece in damaged_stream(random, api):
        parser.feed(piece)
    parser.finish()


def fuzz_text_protocol(random: Random) -> None:
    text = damaged_text(random, ACTION)

    async def complete(request: ModelRequest, listener: Listener) -> Reply:
        for piece in pieces(random, text):
            listener.delta("text", 0, piece)
        return Reply([pb.Block(text=text)], random.choice((pb.MODEL_STOP_END, pb.MODEL_STOP_LENGTH)))

    request = ModelRequest([], [Turn("user", [pb.Block(text="hello")])], (ToolSpec("look", "", "{}"),))
    asyncio.run(complete_with_text_tools(complete, request, Heard()))


def fuzz_harmony(random: Random) -> None:
    arguments = damaged_text(random, json.dumps({"patch": f"a\nEND\n{LEAK}"}))
    call = pb.Block(tool_call=pb.ToolCall(tool_name="look", arguments_json=arguments))
    harmony.inspect(
        [random.choice((call, pb.Block(text=damaged_text(random, LEAK))))], {"look": {"patch": "END"}}, 0, 0
    )


def fuzz_json_members(random: Random) -> None:
    text = damaged_text(random, ARGUMENTS)
    with suppress(ValueError):
        members(text)


TARGETS: dict[str, Callable[[Random], None]] = {
    "sse": fuzz_sse,
    **{api: partial(fuzz_adapter, api) for api in STREAMS},
    "text protocol": fuzz_text_protocol,
    "harmony": fuzz_harmony,
    "json members": fuzz_json_members,
}


def hang(*_: object) -> None:
    raise SystemExit(f"a case took over {HANG_SECONDS} s of CPU")


def main(seconds: float = 60, seed: int = 0) -> None:
    signal.signal(signal.SIGVTALRM, hang)
    cases = Counter[str]()
    refused = Counter[str]()
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for name, target in TARGETS.items():
            signal.setitimer(signal.ITIMER_VIRTUAL, HANG_SECONDS)
            cases[name] += 1
            try:
                target(Random(seed))
            except ModelError:
                refused[name] += 1
            except BaseException:
                print(f"{name} failed; repeat it with: python -m bench.fuzz 1 {seed}")
                raise
        seed += 1
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    print(f"no crash or hang in {seconds:g} s and {cases.total():,} cases")
    for name, count in cases.items():
        print(f"  {name}: {count:,} cases, of which {refused[name]:,} ended in a model error")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
