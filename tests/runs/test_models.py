"""Deltas, fallback, leaks and the text protocol, as a caller sees them."""

import hashlib
import logging
from itertools import accumulate

import pytest

from tests.support.events import kind, of, statuses, until
from turnwire import tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply
from turnwire_server.scheduling import attempts
from turnwire_server.store.log import Log

APIS = ("openai-chat", "openai-responses", "anthropic")
KEYS = ("sk-first-0123456789", "sk-second-0123456789")
CHECKED = '[models."scripted:m"]\nleak_check = true'
AS_TEXT = '[models."scripted:m"]\ntool_protocol = "text"'
LEAK = "<|channel|>analysis"
WORDS = "één twee 三 four " * 5


def provider(model, *lines, api="openai-chat"):
    return "\n".join(["[providers.own]", f'api = "{api}"', f'base_url = "{model.base_url}"', *lines])


def actions(events):
    return [leak.action for leak in of(events, "leak_detected")]


async def test_the_first_delta_goes_at_once_and_later_ones_are_merged(client, model):
    model.script = [Reply(WORDS, delay=0.02)] * 2
    streams = {}
    for merge_ms in (1000, 0):
        events = [event async for event in await client.run("go", merge_deltas_ms=merge_ms)]
        deltas = streams[merge_ms] = of(events, "text_delta")
        assert "".join(delta.text for delta in deltas) == WORDS
        assert [delta.offset for delta in deltas] == [0, *accumulate(len(each.text.encode()) for each in deltas[:-1])]
        assert {(delta.model_call, delta.block) for delta in deltas} == {(1, deltas[0].block)}
    assert 2 <= len(streams[1000]) < len(streams[0])


async def test_a_late_attacher_gets_the_text_so_far(client, model):
    model.script = [Reply(WORDS, [Call("nothing")], "I wonder", hold=(gate := Gate())), "done"]
    run, text = await client.run("go"), ""
    while text != WORDS:
        text += (await until(run, "text_delta")).text
    late, seen = await client.attach(run.run_id), []
    first = await until(late, "text_delta", seen)
    assert (first.text, first.offset, of(seen, "thinking_delta")[0].text) == (WORDS, 0, "I wonder")
    gate.open()
    assert [delta.text for delta in of([event async for event in late], "text_delta")] == ["done"]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("fault", ["cut", "end", "stall", Failure(529)], ids=["cut", "end", "stall", "overload"])
async def test_a_failure_in_mid_stream_discards_the_preview_and_falls_back(serve, model, finish, echo, api, fault):
    client = (await serve(provider(model, "idle_seconds = 0.6" * (fault == "stall"), api=api))).client
    model.script = [Reply("lost words", [Call("echo", {"text": "a b"})], fault=fault, delay=0.002), "whole"]
    run = await client.run("go", model="own:a", fallback_models=["scripted:b"], tools=[echo])
    events = [event async for event in run]
    result = await finish(client, run)
    assert (result.text, echo.heard, result.receipt.attempts) == ("whole", [], 1)
    assert [each.model_call for each in of(events, "preview_discarded")] == [1]
    after = events[[kind(event) for event in events].index("preview_discarded") :]
    assert {delta.model_call for delta in of(after, "text_delta")} == {2}
    assert of(events, "model_switched") == [pb.ModelSwitched(from_model="own:a", to_model="scripted:b")]
    assert b"lost" not in model.requests[1].raw


async def test_a_run_stays_on_its_fallback_and_the_next_starts_from_the_primary(client, model, ask, echo):
    model.script = [Failure(500), Call("echo"), "done", "again"]
    result = await ask(client, fallback_models=["scripted:b"], tools=[echo])
    await ask(client, fallback_models=["scripted:b"], session_id=result.session_id)
    assert [request.model for request in model.requests] == ["m", "b", "b", "m"]


async def test_an_invalid_request_never_falls_back(client, model, ask):
    model.script = [Failure(400, "that makes no sense")]
    result = await ask(client, fallback_models=["scripted:b"])
    assert (result.reason, result.receipt.error.cause) == ("dead_letter", pb.FAILURE_CAUSE_INVALID_REQUEST)
    assert len(model.requests) == 1


async def test_another_key_comes_before_another_model_and_a_limited_key_rests(serve, model, ask):
    client = (await serve(provider(model, f"api_keys = {list(KEYS)}"))).client
    model.script = [Failure(429), "done", Failure(429), "done"]
    for _ in range(2):
        await ask(client, model="own:a", fallback_models=["scripted:b"])
    assert [(request.model, request.api_key) for request in model.requests[:3]] == [
        ("a", KEYS[0]),
        ("a", KEYS[1]),
        ("a", KEYS[1]),
    ]
    assert model.requests[3].model == "b"


async def test_no_key_reaches_an_event_or_a_log(serve, model, ask, caplog, db):
    caplog.set_level(logging.DEBUG)
    service = await serve(provider(model, f"api_keys = {list(KEYS)}"))
    model.script = lambda request: Failure(401, f"Incorrect API key provided: {request.api_key}")
    result = await ask(service.client, model="own:a")
    assert (result.reason, result.receipt.error.cause) == ("dead_letter", pb.FAILURE_CAUSE_AUTH)
    assert "***" in result.receipt.error.message
    stored = b"".join(file.read_bytes() for file in db.parent.glob(f"{db.name}*"))
    assert not any(key in f"{result.events} {caplog.text}" or key.encode() in stored for key in KEYS)


@pytest.mark.parametrize("api", ["openai-responses", "anthropic"])
async def test_signed_thinking_goes_only_to_its_issuer_also_after_a_restart(serve, model, ask, echo, api):
    service = await serve(api=api)
    model.script = [Reply(calls=[Call("echo")], thinking="I wonder"), "done", "other", "same"]
    result = await ask(service.client, tools=[echo], reasoning_effort="low")
    await service.restart()
    for name in ("scripted:other", "scripted:m"):
        await ask(service.client, session_id=result.session_id, model=name, tools=[echo], reasoning_effort="low")
    assert [b"I wonder" in request.raw for request in model.requests] == [False, True, False, True]


async def test_overflow_is_compacted_three_times_at_most(client, model):
    overflow = Failure(400, code="context_length_exceeded")
    model.script = lambda request: "a summary" if request.model == "aux" else overflow
    roles = [pb.ROLE_USER, pb.ROLE_ASSISTANT] * 200
    history = [pb.Message(role=role, content=[pb.Block(text="word " * 100)]) for role in roles]
    receipt = (await client.ask("go", history=history, auxiliary_model="scripted:aux")).receipt
    assert (receipt.stop_reason, receipt.error.cause) == (pb.STOP_REASON_DEAD_LETTER, pb.FAILURE_CAUSE_CONTEXT_OVERFLOW)
    sizes = [request.input_tokens for request in model.requests if request.model == "m"]
    assert len(sizes) == 4 and sizes == sorted(set(sizes), reverse=True)


@pytest.mark.parametrize("stop", [None, "length"])
async def test_a_leak_below_clean_text_is_cut_and_the_reply_resumed(serve, model, finish, stop):
    client = (await serve(CHECKED)).client
    model.script = [Reply(f"First half.\n{LEAK}", stop=stop), "Second half."]
    run = await client.run("go")
    await until(run, "preview_discarded")
    result = await finish(client, run)
    assert (result.reason, result.text.splitlines()) == ("completed", ["First half.", "Second half."])
    [audit] = of(result.events, "leak_detected")
    assert (audit.action, audit.surface, audit.signals) == ("truncate", "text", ["control_token"])
    removed = f"\n{LEAK}".encode()
    assert (audit.removed_length, audit.removed_sha256) == (len(removed), hashlib.sha256(removed).hexdigest())
    assert LEAK not in str(result.events) and LEAK.encode() not in model.requests[1].raw


async def test_only_a_truncatable_argument_is_cut(serve, model, ask, echo):
    write = tool(echo.function, name="write", truncatable={"text": "[cut]"})
    model.script = [*(Call(name, {"text": f"clean\n{LEAK}"}) for name in ("echo", "write")), "done"]
    result = await ask((await serve(CHECKED)).client, tools=[echo, write])
    assert (actions(result.events), echo.heard) == (["retry", "truncate"], ["clean\n[cut]"])


@pytest.mark.parametrize("api", APIS)
async def test_a_leak_with_nothing_clean_is_asked_again_and_a_clean_reply_resets(serve, model, ask, echo, api):
    model.script = [LEAK, LEAK, Call("echo"), LEAK, "done"]
    result = await ask((await serve(CHECKED, api=api)).client, tools=[echo], temperature=0.5)
    assert (result.text, result.receipt.steps, actions(result.events)) == ("done", 2, ["retry"] * 3)
    assert [request.body["temperature"] for request in model.requests] == pytest.approx([0.5, 0.55, 0.6, 0.5, 0.55])
    assert not any(LEAK.encode() in request.raw for request in model.requests)


async def test_a_retry_stays_within_the_providers_range_of_temperature(serve, model, ask):
    model.script = [LEAK, "done"]
    assert (await ask((await serve(CHECKED, api="anthropic")).client)).text == "done"


@pytest.mark.parametrize(("reply", "action"), [(LEAK, "retry"), (f"Clean.\n{LEAK}", "truncate")])
async def test_a_third_leak_escalates(serve, model, ask, reply, action):
    model.script = lambda _: reply
    result = await ask((await serve(CHECKED)).client)
    assert (result.reason, actions(result.events)) == ("model_error", [action, action, "escalate"])


async def test_leaks_are_checked_by_default_only_for_models_that_have_them(client, model, ask):
    model.script = [LEAK, LEAK, f"The token is `{LEAK}`."]
    assert (await ask(client)).text == LEAK
    assert actions((await ask(client, model="scripted:gpt-5-mini")).events) == ["retry"]


async def test_the_text_protocol_reminds_twice_in_a_row(serve, model, ask, echo):
    broken, whole = (
        '{"tool_call": "echo", "arguments": {"text": }}',
        '{"tool_call": "echo", "arguments": {"text": "a"}}',
    )
    model.script = [broken, broken, whole, broken, broken, broken]
    result = await ask((await serve(AS_TEXT)).client, tools=[echo])
    assert (result.reason, statuses(result.events), echo.heard) == ("model_error", ["ok"], ["a"])
    assert [each.label for each in of(result.events, "message_added")].count("format") == 4
    assert not model.requests[0].tools and "Say it back." in model.requests[0].system
    assert "echo: a" in model.requests[3].last_text


@pytest.mark.slow
async def test_a_request_that_could_not_be_logged_takes_no_key(serve, model, monkeypatch):
    append, faults = Log.append, [OSError("the disk is full")]

    async def failing_once(log, key, after, tx):
        if faults and "model_call_started" in dict(tx.events):
            raise faults.pop()
        return await append(log, key, after, tx)

    monkeypatch.setattr(Log, "append", failing_once)
    monkeypatch.setattr(attempts.logger, "disabled", True)
    client = (await serve(provider(model, f"api_keys = {list(KEYS)}", 'key_strategy = "round-robin"'))).client
    model.script = ["one", "two"]
    assert [(await client.ask("go", model="own:m")).text for _ in KEYS] == ["one", "two"]
    assert not faults and tuple(request.api_key for request in model.requests) == KEYS
