"""A session goes on after a provider refuses its history, whatever the wording."""

import os
import random

import pytest

from tests.support.events import of
from tests.support.images import broken, picture
from tests.support.pdfs import pdf
from turnwire import Client, Document, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply, ScriptedModel, Usage

APIS = ("openai-chat", "openai-responses", "anthropic")
NO = Failure(400, "Computer says no.")


@pytest.fixture
def model():
    """Refusals are expected here, in words that mean nothing."""
    with ScriptedModel(reword=lambda _: NO.message, text_only=["blind"]) as scripted:
        yield scripted


def warnings(result):
    return [warning.message for warning in of(result.events, "warning")]


def talk(messages, words=100):
    roles = [pb.ROLE_USER, pb.ROLE_ASSISTANT] * (messages // 2)
    return [pb.Message(role=role, content=[pb.Block(text="word " * words)]) for role in roles]


def is_summary(request):
    return request.system.startswith("Summarise")


@pytest.mark.parametrize("api", APIS)
async def test_a_text_only_model_gets_notes_for_the_rest_of_the_session(serve, model, ask, api):
    service = await serve(api=api)
    options = {"model": "scripted:blind", "tools": [tool(lambda: picture(), name="screenshot")]}
    model.script = [Call("screenshot"), "Blind.", Call("screenshot"), "Still.", "I see two."]
    first = await ask(service.client, **options)
    [warning] = warnings(first)
    assert first.text == "Blind." and "images were replaced by notes" in warning and NO.message in warning
    assert "An image is left out" in model.requests[-1].results[0]
    await service.restart()
    assert (await ask(service.client, session_id=first.session_id, **options)).text == "Still."
    assert len(model.rejections) == 2  # The first request, and the same once more.
    await ask(service.client, session_id=first.session_id)
    assert len(model.requests[-1].images) == 2


@pytest.mark.parametrize(
    ("refuses", "images", "words", "later"),
    [
        (lambda sent: any(each.size_bytes == 200 for each in sent), [broken(), picture()], "broken images", [8, 9]),
        (lambda sent: any(each.width > 1500 for each in sent), [picture(1600), picture()], "shrunk", [1024, 8, 9]),
        (lambda sent: len(sent) > 2, [picture(), picture(), picture(7)], "older images", [7, 9]),
    ],
    ids=["broken", "large", "many"],
)
async def test_only_as_much_is_given_up_as_must_be(client, model, ask, refuses, images, words, later):
    model.script = lambda request: NO if refuses(request.images) else "ok"
    session, warned = {}, []
    for image in (*images, picture(9)):
        result = await ask(client, ["Look.", image], **session)
        session = {"session_id": result.session_id}
        warned += warnings(result)
    assert result.text == "ok" and words in warned[0]
    assert [image.width for image in model.requests[-1].images] == later


async def test_a_refused_pdf_goes_as_text_and_images_stay(client, model, ask):
    model.script = lambda request: NO if request.documents else "ok"
    result = await ask(client, [Document(pdf("Total 42")), picture()])
    assert result.text == "ok" and "Total 42" in model.requests[-1].last_text and model.requests[-1].images


@pytest.mark.parametrize(
    "refusal",
    [
        Failure(413),
        Failure(500, "image input is not supported"),
        Failure(404, "No endpoints found that support image input", code="404"),
    ],
)
async def test_an_image_that_is_refused_with_another_status_heals_too(client, model, ask, refusal):
    model.script = lambda request: refusal if request.images else "ok"
    result = await ask(client, ["Look.", picture()])
    assert (result.text, of(result.events, "compacted")) == ("ok", [])


async def test_bound_thinking_heals_where_the_profile_does_not_know_of_it(serve, model, ask, echo):
    name = "scripted:claude-opus-5-6"
    client = (await serve(f'[models."{name}"]\nbinds_thinking = false', api="anthropic")).client
    model.script = [Reply("One.", thinking="Old."), Reply(calls=[Call("echo")], thinking="New."), "Two."]
    first = await ask(client, model=name)
    second = await ask(client, model=name, session_id=first.session_id, tools=[echo])
    assert (second.text, len(model.rejections)) == ("Two.", 2)
    assert [each.thinking for each in model.requests[-1].messages if each.role == "assistant"] == ["", "New."]


async def test_a_schema_that_only_this_server_minds_is_simplified(client, model, ask):
    @tool
    async def book(seats: tuple[int, str]) -> str:
        return "booked"

    model.script = lambda request: NO if b"prefixItems" in request.raw else "ok"
    result = await ask(client, tools=[book])
    assert result.text == "ok" and "schemas were simplified" in warnings(result)[0]


@pytest.mark.parametrize(
    "wording", [NO.message, "Range of input length should be [1, 8192]", "Prompt exceeds max length"]
)
async def test_an_overflow_in_any_words_is_compacted(client, model, ask, wording):
    model.context_window = 2000
    model.reword = lambda _: wording
    model.script = lambda request: "They talked." if is_summary(request) else "ok"
    result = await ask(client, "My newest words.", history=talk(20), signals={"plan": "gold"})
    answered = model.requests[-1]
    assert result.text == "ok" and "They talked." in answered.messages[0].text
    assert "My newest words." in answered.last_text and "gold" in answered.last_text
    assert result.receipt.model_calls == len(model.requests)
    refused = len(model.rejections)
    await ask(client, session_id=result.session_id, signals={"plan": "gold"})
    assert model.requests[-1].messages[:-2] == answered.messages and len(model.rejections) == refused


async def test_the_summariser_is_asked_again_with_less_if_it_overflows_too(client, model, ask):
    model.context_window = 2000
    model.script = lambda request: "They talked." if is_summary(request) else "ok"
    result = await ask(client, history=talk(60))
    assert result.text == "ok" and "They talked." in model.requests[-1].messages[0].text
    assert not any("digest" in warning for warning in warnings(result))


async def test_a_huge_result_in_unknown_words_is_collapsed(client, model, ask):
    model.context_window = 2000
    model.script = lambda request: "ok" if request.step or not request.tools else Call("read")
    result = await ask(client, tools=[tool(lambda: "line\n" * 4000, name="read")], builtin_tools=[])
    assert result.text == "ok" and "rest of result 1 was removed" in model.requests[-1].results[0]


async def test_words_that_are_refused_only_together_are_set_aside_and_the_model_is_told_what_it_did(client, model, ask):
    def lose_contact() -> str:
        raise TimeoutError

    def script(request):
        if b"poison" in request.raw and b"Pay." in request.raw:
            return NO
        if "checks the connection" in request.last_text:
            return "OK"
        return "poison" if request.results else Call("pay") if request.last_text == "Pay." else "ok"

    model.script = script
    tools = [tool(lose_contact, name="pay")]
    first = await ask(client, "Pay.", tools=tools)
    second = await ask(client, "And now?", session_id=first.session_id, tools=tools)
    assert second.text == "ok" and "all before this run was left out" in warnings(second)[-1]
    assert all(words in model.requests[-1].last_text for words in ("And now?", "pay: unknown"))


async def test_a_request_that_is_wrong_in_itself_fails_fast_and_reduces_nothing(client, model, ask):
    model.script = lambda request: Failure(400, "No such temperature.") if "temperature" in request.body else "ok"
    result = await ask(client, ["Look.", picture()], history=talk(20), temperature=0.3)
    assert result.reason == "dead_letter" and "No such temperature." in result.receipt.error.message
    assert len(model.requests) == 4 and not any(map(is_summary, model.requests))
    assert warnings(result) == of(result.events, "compacted") == []
    await ask(client, session_id=result.session_id)
    assert len(model.requests[-1].messages) == 21 and model.requests[-1].images


async def test_one_stray_refusal_costs_no_history(client, model, ask):
    model.script = [NO, "OK", "done"]
    result = await ask(client, history=talk(20))
    assert (result.text, warnings(result), len(model.requests[-1].messages)) == ("done", [], 21)


@pytest.mark.parametrize("stray", [NO, Failure(413)], ids=["400", "413"])
@pytest.mark.parametrize("file", [picture(), Document(pdf("Total 42"))], ids=["image", "pdf"])
async def test_one_stray_refusal_costs_no_file(client, model, ask, stray, file):
    model.script = [stray, "I see it.", "Still."]
    first = await ask(client, ["Look.", file])
    assert (first.text, warnings(first), model.requests[1].raw) == ("I see it.", [], model.requests[0].raw)
    await ask(client, session_id=first.session_id)
    assert model.requests[-1].images or model.requests[-1].documents


def minds_length(gate=None):
    """A script that refuses a long history, and holds its first answer to a compacted one at the gate."""
    gates = [gate]

    def script(request):
        if is_summary(request):
            return "They talked."
        if len(request.messages) > 20:
            return NO
        return Reply("ok", hold=gates.pop() if gates and b"They talked." in request.raw else None)

    return script


@pytest.mark.slow
async def test_healing_goes_on_from_where_a_crash_left_it(spawn, serve, model, finish):
    server = await spawn("[timeouts]\nlease = 1")
    model.script = minds_length(gate := Gate())
    async with Client(server.address) as client:
        ack = await client.start("go", history=talk(20))
        await gate.reached()
    await server.kill()
    asked = len(model.requests)
    client = (await serve()).client
    result = await finish(client, await client.attach(ack.run_id))
    assert (result.text, result.receipt.attempts, len(of(result.events, "compacted"))) == ("ok", 2, 1)
    assert [request.raw for request in model.requests[asked:]] == [model.requests[asked - 1].raw]


async def test_an_outage_amid_healing_repeats_only_the_request_that_it_hit(client, model, ask):
    model.script = [NO, NO, Failure(503, retry_after=0.01), "ok"]
    result = await ask(client, ["Look.", picture()])
    assert (result.text, result.receipt.attempts) == ("ok", 2) and "images were replaced" in warnings(result)[0]
    assert [len(request.images) for request in model.requests] == [1, 1, 0, 0]


async def test_an_abort_amid_healing_keeps_nothing(client, model, finish):
    model.script = minds_length(gate := Gate())
    run = await client.run("go", history=talk(20))
    await gate.reached()
    await run.abort()
    result = await finish(client, run)
    assert (result.reason, warnings(result), of(result.events, "compacted")) == ("aborted", [], [])


async def test_a_steer_amid_healing_is_read_and_healed_too(client, model, finish):
    gate = Gate()

    def script(request):
        if "checks the connection" in request.last_text:
            return Reply("OK", hold=gate)
        return NO if request.images or "Never mind" not in request.last_text else "ok"

    model.script = script
    run = await client.run("go", history=talk(20))
    await gate.reached()
    await run.steer(["Never mind.", picture()])
    gate.open()
    result = await finish(client, run)
    assert (result.text, of(result.events, "compacted")) == ("ok", [])
    assert "images were replaced" in warnings(result)[0]


async def test_a_fallback_that_answers_amid_healing_shows_nothing_about_the_first_model(client, model, ask):
    model.script = [NO, NO, Failure(503), "ok", "again"]
    result = await ask(client, ["Look.", picture()], fallback_models=["scripted:b"])
    assert (result.text, warnings(result)) == ("ok", [])
    await ask(client, session_id=result.session_id)
    sent = [(request.model, len(request.images)) for request in model.requests[2:]]
    assert sent == [("m", 0), ("b", 1), ("m", 1)]


async def test_a_fallback_that_refuses_amid_healing_is_healed_from_the_start(client, model, ask):
    model.script = [NO, NO, Failure(503), NO, NO, "ok"]
    result = await ask(client, ["Look.", picture()], fallback_models=["scripted:b"])
    assert result.text == "ok" and "images were replaced" in warnings(result)[0]
    assert [(request.model, len(request.images)) for request in model.requests[3:]] == [("b", 1), ("b", 1), ("b", 0)]


async def test_an_overflow_and_then_another_refusal_are_both_healed(client, model, ask):
    def script(request):
        if is_summary(request):
            return "They talked."
        if len(request.messages) > 20:
            return Failure(400, code="context_length_exceeded")
        return NO if request.images else "ok"

    model.script = script
    result = await ask(client, ["Look.", picture()], history=talk(20))
    [warning] = warnings(result)
    assert (result.text, len(of(result.events, "compacted"))) == ("ok", 1) and "once images were replaced" in warning


async def test_no_request_follows_a_summary_that_spent_the_budget(client, model, ask):
    script = minds_length()
    model.script = lambda request: Reply("So.", usage=Usage(5000, 1)) if is_summary(request) else script(request)
    result = await ask(client, history=talk(20), max_tokens=5000)
    assert result.reason == "budget_exceeded" and is_summary(model.requests[-1])
    assert of(result.events, "compacted") == []


async def test_healing_stops_at_the_budget(client, model, ask):
    model.context_window = 2000
    model.script = lambda _: "ok"
    result = await ask(client, history=talk(20), max_tokens=5)
    assert (result.reason, len(model.requests)) == ("budget_exceeded", 2)


MODELS = ("claude-opus-5-6", "claude-haiku-4-5", "claude-fable-5-2", "gpt-6.2-sol", "blind", "m")
UNTOLD = '[models."scripted:claude-fable-5-2"]\nbinds_thinking = false\nmax_image_side = 20000'


def something(rng):
    """What a user or a tool may put into a history."""
    return rng.choice(
        [
            ["short"],
            ["word " * rng.randrange(3000)],
            [picture(40, 9000)],
            [picture(2100, 9, "JPEG")] * rng.choice([1, 25]),
            [picture(9, 9, "GIF")] * 110,
            [picture(1200, 1200, noisy=True)] if rng.random() < 0.1 else [broken()],
            [Document(pdf("Total 42"))],
        ]
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 2))))
@pytest.mark.parametrize("reworded", [False, True])
@pytest.mark.parametrize("api", APIS)
async def test_a_plain_turn_completes_after_any_history(serve, model, ask, api, reworded, seed):
    rng = random.Random(f"{api} {reworded} {seed}")
    client = (await serve(UNTOLD, api=api)).client
    model.context_window = 4000
    model.reword = (lambda _: f"E{rng.randrange(999)}") if reworded else None
    answers = []

    def script(request):
        is_step = answers and request.tools and "checks the connection" not in request.last_text
        return answers.pop(0) if is_step else Reply("Fine.", thinking="Easy.")

    model.script = script
    session = {}
    for _ in range(4):
        fetch = tool(lambda: something(rng), name=rng.choice(["fetch", "get_it"]))
        fetch.definition.input_schema_json = '{"type": "object", "properties": {"$ids": {"type": "array"}}}'
        gate = Gate() if rng.random() < 0.25 else None
        call = Call(fetch.definition.name, id=rng.choice(["", "call_0"]))
        answers[:] = [Reply(calls=[call], thinking="Hmm."), Reply("Got it.", thinking="So.", hold=gate)]
        options = {"model": f"scripted:{rng.choice(MODELS)}", "instructions": f"Rule {rng.randrange(2)}."}
        run = await client.run(something(rng), tools=[fetch], **options, **session)
        async for event in run:
            if gate and event.HasField("text_delta"):
                await run.abort()
                gate = None
        session = {"session_id": (await run.result()).session_id}
        answers.clear()
        if rng.random() < 0.25:
            await client.compact_session(session["session_id"])
        plain = await ask(client, "Still there?", model=f"scripted:{rng.choice(MODELS)}", **session)
        assert (plain.reason, plain.text) == ("completed", "Fine."), plain.receipt.error
        assert "Still there?" in model.requests[-1].last_text
