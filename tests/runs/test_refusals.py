"""What a run does about a provider's stop, its filter and its allowance, and about a summary that is cut short."""

import pytest

from tests.commands.test_asides import waiting_refund
from tests.runs.test_delegate import family
from tests.runs.test_healing import APIS, is_summary, talk, warnings
from tests.support.events import of, replay
from turnwire import text_of, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply

STOP = Failure(403, "This request was blocked by our safety systems.", code="misalignment_policy_violation")
FILTER = Failure(400, "The prompt was filtered.", code="content_filter")
OVER_ALLOWANCE = Failure(
    429, "Request too large for m in organization org-a on tokens per min (TPM): Limit 2000, Requested 9000."
)
SMALL = '[models."scripted:m"]\ncontext_window = 2000'


def is_probe(request):
    return "checks the connection" in request.last_text


def filtering(*answers):
    """A script that refuses any request with the word "poison" in it."""
    remaining = iter(answers)
    return lambda request: FILTER if b"poison" in request.raw else "OK" if is_probe(request) else next(remaining, "ok")


def with_poison(messages, *places):
    history = talk(messages, words=5)
    for at, message in enumerate(history):
        message.content[0].text += f"<{at}> poison" if at in places else f"<{at}>"
    return history


def shown(request, messages):
    return [at for at in range(messages) if f"<{at}>".encode() in request.raw]


@pytest.mark.parametrize("stop", [STOP, Reply("I will", [Call("echo")], fault=STOP)], ids=["403", "in the stream"])
async def test_a_stop_ends_the_run_and_only_the_next_turn_asks_again(serve, model, ask, echo, stop):
    client = (await serve(api="openai-responses")).client
    model.script = [stop, stop, "Hello."]
    options = {"tools": [echo], "fallback_models": ["scripted:b"]}
    first = await ask(client, history=talk(20), **options)
    assert (first.reason, len(model.requests), echo.heard) == ("refused", 1, [])
    assert STOP.message in first.receipt.error.message
    later = [await ask(client, session_id=first.session_id, **options) for _ in range(2)]
    assert [each.reason for each in later] == ["refused", "completed"]
    assert [(request.model, len(request.messages)) for request in model.requests] == [("m", 21)] * 3


@pytest.mark.parametrize("answered", [0, 1, 2], ids=["probe", "unchanged", "search"])
async def test_a_stop_ends_healing(client, model, ask, answered):
    model.script = [*[FILTER, "OK", FILTER][: answered + 1], STOP]
    result = await ask(client, history=talk(20))
    assert (result.reason, len(model.requests)) == ("refused", answered + 2)


async def test_a_stop_of_the_summariser_ends_the_run_and_keeps_the_history(serve, model, ask):
    model.script = [STOP]
    result = await ask((await serve(SMALL)).client, history=talk(20))
    assert (result.reason, of(result.events, "compacted")) == ("refused", [])
    assert [is_summary(request) for request in model.requests] == [True]


@pytest.mark.parametrize(
    ("answer", "reason", "requests"), [(STOP, "refused", 2), (Reply("No.", stop="refusal"), "completed", 3)]
)
async def test_a_stop_of_a_sub_agent_ends_its_parent_but_a_models_refusal_does_not(
    client, model, ask, answer, reason, requests
):
    model.script = family(lambda _: answer)
    result = await ask(client, builtin_tools=["delegate"])
    [ended] = of(result.events, "tool_ended")
    assert ended.child_run.receipt.stop_reason == pb.STOP_REASON_REFUSED
    assert (result.reason, len(model.requests)) == (reason, requests)


async def test_no_call_is_sent_after_a_sub_agent_is_stopped(client, model, ask, echo):
    model.script = family(lambda _: STOP, Reply(calls=[Call("delegate", {"task": "work"}), Call("echo")]))
    result = await ask(client, builtin_tools=["delegate"], tools=[echo], sequential_tools=True)
    assert (result.reason, echo.heard, result.receipt.tools.skipped) == ("refused", [], 1)


async def test_a_stop_of_one_sub_agent_ends_the_others(client, model, ask):
    calls = [Call("delegate", {"task": task}) for task in ("wait", "stop")]
    model.script = family(
        lambda asked: STOP if "stop" in asked.last_text else Reply("Hm.", hold=Gate()), Reply(calls=calls)
    )
    result = await ask(client, builtin_tools=["delegate"])
    reasons = {ended.child_run.receipt.stop_reason for ended in of(result.events, "tool_ended")}
    assert (result.reason, reasons) == ("refused", {pb.STOP_REASON_REFUSED, pb.STOP_REASON_ABORTED})


async def test_a_pause_does_not_hide_a_sub_agents_stop(client, model, finish):
    model.script = family(lambda _: Reply("Hm.", hold=gate, fault=STOP))
    gate = Gate()
    run = await client.run("go", builtin_tools=["delegate"])
    await gate.reached()
    await run.pause()
    gate.open()
    assert (await finish(client, run)).reason == "refused"


@pytest.mark.parametrize(("api", "thinking"), [*((api, "") for api in APIS), ("anthropic", "Hm.")])
async def test_a_filter_that_gives_empty_replies_costs_only_its_message(serve, model, ask, api, thinking):
    client = (await serve(api=api)).client
    model.script = lambda request: Reply(thinking=thinking, stop="refusal") if b"poison" in request.raw else "ok"
    session_id = (await ask(client, "I am Ann.")).session_id
    first, second, third = [await ask(client, text, session_id=session_id) for text in ("poison", "poison", "Hello?")]
    assert (first.reason, first.receipt.model_calls, second.reason, third.text) == ("refused", 1, "refused", "ok")
    assert b"I am Ann." in model.requests[-1].raw
    assert (await ask(client, "poison", session_id=session_id)).receipt.model_calls == 1


async def test_a_stop_of_an_aside_leaves_the_waiting_run_to_its_approver(client, model):
    waiting, _, aside = await waiting_refund(client, model)
    model.script = [STOP]
    result = await client.ask("any news?", **aside)
    assert (result.receipt.stop_reason, len(model.requests)) == (pb.STOP_REASON_REFUSED, 2)
    waiting.pending_approvals[0].said_since.append("any news?")
    assert [each async for each in client.list_approvals()] == waiting.pending_approvals


def allowing(tokens):
    def script(request):
        if request.model == "m" and request.input_tokens > tokens:
            return OVER_ALLOWANCE
        return "They talked." if is_summary(request) else "ok"

    return script


async def test_a_request_over_the_allowance_is_summarised_within_it(serve, model, ask):
    client = (await serve('[models."scripted:m"]\ncontext_window = 400000')).client
    model.script = allowing(2000)
    result = await ask(client, history=talk(60), fallback_models=["scripted:b"])
    assert (result.text, result.receipt.attempts, len(warnings(result))) == ("ok", 1, 1)
    assert "the history was compacted:" in warnings(result)[0]
    assert model.requests[-1].model == "m" and "They talked." in model.requests[-1].messages[0].text


async def test_a_history_is_not_given_up_for_an_allowance_that_no_summary_fits(client, model, ask):
    model.script = lambda request: "Said." if is_summary(request) else "ok" if request.model == "b" else OVER_ALLOWANCE
    result = await ask(client, history=talk(60), fallback_models=["scripted:b"])
    assert (result.text, of(result.events, "compacted"), len(model.requests[-1].messages)) == ("ok", [], 61)


async def test_what_cannot_shrink_goes_to_a_fallback_and_the_next_turn_heals(client, model, ask):
    model.script = allowing(2000)
    first = await ask(client, "word " * 5000, fallback_models=["scripted:b"])
    assert (first.text, [request.model for request in model.requests]) == ("ok", ["m", "b"])
    assert (await ask(client, session_id=first.session_id)).text == "ok"


async def test_what_no_model_takes_is_given_up_at_once(client, model, ask):
    model.script = lambda _: OVER_ALLOWANCE
    result = await ask(client, fallback_models=["scripted:b"])
    assert (result.reason, result.receipt.error.cause) == ("dead_letter", pb.FAILURE_CAUSE_CONTEXT_OVERFLOW)
    assert [request.model for request in model.requests] == ["m", "b"]


async def test_an_outage_of_the_only_model_that_takes_it_is_waited_out(client, model, ask):
    model.script = [OVER_ALLOWANCE, Failure(503, retry_after=0.01), OVER_ALLOWANCE, "ok"]
    result = await ask(client, fallback_models=["scripted:b"])
    assert (result.text, [request.model for request in model.requests]) == ("ok", ["m", "b", "m", "b"])


async def test_a_filters_hit_costs_only_that_message_after_a_restart_and_in_a_fork(serve, model, ask):
    service = await serve()
    model.script = filtering("<1>")
    session = {"session_id": (await ask(service.client, "<0>")).session_id}
    assert (await ask(service.client, "<2> poison", **session)).reason == "dead_letter"
    healed = await ask(service.client, "<3>", **session)
    [warning] = warnings(healed)
    assert "one earlier message was left out" in warning and FILTER.message in warning
    assert shown(model.requests[-1], 4) == [0, 1, 3]
    await service.restart()
    fork = await service.client.fork_session(healed.session_id)
    for session_id in (healed.session_id, fork.session_id):
        result = await ask(service.client, session_id=session_id)
        assert (result.receipt.model_calls, shown(model.requests[-1], 4)) == (1, [0, 1, 3])
    assert "<2> poison" in [text_of(each.content) async for each in service.client.list_messages(healed.session_id)]


@pytest.mark.parametrize(("messages", "places"), [(2, [0]), (6, [3]), (10, [0, 4, 9]), (200, [77])])
async def test_refused_messages_are_found_anywhere(client, model, ask, messages, places):
    model.script = filtering()
    result = await ask(client, history=with_poison(messages, *places))
    assert shown(model.requests[-1], messages) == [at for at in range(messages) if at not in places]
    assert (result.text, result.receipt.model_calls) == ("ok", len(model.requests)) and len(model.requests) <= 20


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("place", ["result", "arguments"])
async def test_a_refused_result_or_call_still_shows_what_was_done(serve, model, ask, api, place):
    client = (await serve(api=api)).client
    paid = []

    @tool
    async def pay(to: str) -> str:
        paid.append(to)
        return "poison" if to == "result" else f"receipt {len(paid)}"

    calls = [Call("pay", {"to": "Ann Lee"}), Call("pay", {"to": place.replace("arguments", "poison")})]
    model.script = filtering(Reply(calls=calls, thinking="Hmm."))
    first = await ask(client, "Pay both.", tools=[pay], sequential_tools=True)
    for forks in (False, False, True):
        session = await client.fork_session(first.session_id) if forks else first
        result = await ask(client, session_id=session.session_id, tools=[pay])
        request = model.requests[-1]
        assert result.text == "ok" and b"Pay both." in request.raw and b"receipt 1" in request.raw
        assert (b"Ann Lee" in request.raw, b"receipt 2" in request.raw) == (place == "result", place == "arguments")
    assert (result.receipt.model_calls, len(paid)) == (1, 2)


@pytest.mark.parametrize(("limits", "left"), [(1, [0, 2, 3]), (99, [])])
@pytest.mark.slow
async def test_a_rate_limit_begins_the_search_again_but_not_for_ever(client, model, ask, limits, left):
    script, refusals = filtering(), iter([Failure(429, retry_after=0.01)] * limits)
    model.script = lambda request: (is_probe(request) and shown(request, 4) and next(refusals, None)) or script(request)
    result = await ask(client, history=with_poison(4, 1))
    assert (result.text, shown(model.requests[-1], 4)) == ("ok", left)


async def test_a_pause_ends_the_search_and_keeps_nothing(client, model, finish):
    gate = Gate()
    model.script = [FILTER, "OK", FILTER, Reply("OK", hold=gate)]
    run = await client.run("go", history=talk(20))
    await gate.reached()
    await run.pause()
    gate.open()
    result = await finish(client, run)
    assert (result.reason, len(model.requests), of(result.events, "compacted")) == ("paused", 4, [])


@pytest.mark.parametrize("stop", ["length", "refusal"])
async def test_a_summary_that_does_not_end_cleanly_is_a_failure(serve, model, ask, stop):
    client = (await serve(SMALL)).client
    model.script = lambda request: Reply("The user wan", stop=stop) if is_summary(request) else "ok"
    result = await ask(client, history=talk(20))
    [warning] = warnings(result)
    assert "a digest takes the place" in warning and stop in warning
    assert result.text == "ok" and b"The user wan" not in model.requests[-1].raw


async def test_compacting_by_hand_changes_nothing_if_the_summary_is_cut(client, model):
    model.script = ["ok", Reply("The user wan", stop="length")]
    session_id = (await client.ask("go", history=talk(20))).session_id
    done = await client.compact_session(session_id)
    assert done.receipt.stop_reason == pb.STOP_REASON_FAILED
    assert of(await replay(client, session_id), "compacted") == []


@pytest.mark.parametrize("config", [SMALL, ""], ids=["at the threshold", "after an overflow"])
async def test_the_end_of_the_time_budget_amid_a_summary_keeps_the_history(serve, model, ask, config):
    client = (await serve(config)).client
    overflow = Failure(400, code="context_length_exceeded")
    model.script = lambda request: Reply("The user", hold=Gate()) if is_summary(request) else overflow
    result = await ask(client, history=talk(20), max_seconds=0.5)
    assert (result.reason, of(result.events, "compacted")) == ("budget_exceeded", [])


@pytest.mark.parametrize(("text", "receipt"), [("poison", "paid"), ("", "poison")])
@pytest.mark.parametrize("forks", [False, True])
async def test_a_withheld_call_is_not_repeated_as_one_that_the_model_can_see(client, model, ask, text, receipt, forks):
    paid = []

    @tool
    async def pay(to: str) -> str:
        paid.append(to)
        return receipt

    model.script = [Reply(text, [Call("pay", {"to": "Ann"})]), "Paid."]
    first = await ask(client, "Pay Ann.", tools=[pay])
    if forks:
        model.script = filtering()
        await ask(client, session_id=first.session_id, tools=[pay])
        first = await client.fork_session(first.session_id)
    model.script = filtering(Call("pay", {"to": "Ann"}))
    result = await ask(client, "Has Ann been paid?", session_id=first.session_id, tools=[pay])
    assert (paid, result.receipt.tools.skipped, result.text) == (["Ann"], 1, "ok")


@pytest.mark.parametrize(
    ("refused", "kept"), [(b'"summary":"auto"', b"prompt_cache_breakpoint"), (b"prompt_cache_breakpoint", b'"summary"')]
)
async def test_an_option_that_the_provider_refuses_is_left_out_for_the_session(as_preset, model, ask, refused, kept):
    client = await as_preset("openai")
    model.script = lambda request: Failure(400, code="unsupported_value") if refused in request.raw else "Hello."
    first = await ask(client, model="p:gpt-5.6-sol")
    second = await ask(client, model="p:gpt-5.6-sol", session_id=first.session_id)
    assert (first.text, second.text, second.receipt.model_calls) == ("Hello.", "Hello.", 1)
    assert kept in model.requests[-1].raw
