"""Web search that the provider runs, beside our own tools."""

from decimal import Decimal

import pytest

from tests.models.harness import Heard, read
from tests.models.test_recordings import CASES, RECORDINGS
from turnwire import tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply, Search, Usage
from turnwire_server.models import provider_tools
from turnwire_server.models.interface import ModelRequest, Turn

AGENT = """
[agents.researcher]
provider_tools = ["web_search"]
[models."scripted:m"]
input_price = 1
output_price = 1
web_search_price = 10
"""
RATES = Search("euro rate", "https://bank.example/rates", "Rates")
PAUSE = Reply("Looking. ", thinking="Two searches.", stop="pause", searches=[RATES, Search("more")])
BOTH_APIS = pytest.mark.parametrize("api", ["anthropic", "openai-responses"])


@tool
def note():
    """Takes a note."""
    return "noted"


async def warnings_of(run):
    return [event.warning.message async for event in run if event.HasField("warning")]


@BOTH_APIS
async def test_a_search_is_stored_cited_charged_and_replayed_after_a_restart(serve, model, api):
    service = await serve(AGENT, api=api)
    usage = Usage(1000, 0)
    searching = Reply("It is 1.1.", [Call("note")], "Search.", searches=[RATES, RATES], usage=usage)
    model.script = [searching, Reply("Noted.", usage=usage), "Still 1.1."]
    result = await service.client.ask("The rate?", agent="researcher", tools=[note])

    assert (model.requests[0].tools, model.requests[0].provider_tools) == (["note"], ["web_search"])
    assert [(each.url, each.title) for each in result.citations] == [(RATES.url, "Rates")]
    assert "euro rate" in result.messages[1].content[1].provider_tool_use.input_json
    assert result.receipt.usage.web_searches == 2
    assert Decimal(result.receipt.cost.usd) == Decimal("0.022")
    assert result.receipt.tools.total == 1

    await service.restart()
    await service.client.ask("Sure?", agent="researcher", session_id=result.session_id)
    assert [request.searches for request in model.requests[1:]] == [["euro rate"] * 2] * 2
    assert model.requests[2].messages[1].thinking == "Search."
    assert ("encrypted_index" in model.requests[2].raw.decode()) == (api == "anthropic")


@BOTH_APIS
async def test_usage_that_is_summed_over_searches_is_not_taken_for_the_size_of_the_prompt(serve, model, api):
    client = (await serve(AGENT, api=api)).client
    size = Usage(171_682, 10)
    model.script = ["One.", "Two.", Reply("Three.", searches=[RATES] * 4, usage=size), Reply("Four.", usage=size)]
    session_id = (await client.ask("word " * 9000, agent="researcher")).session_id
    for _ in range(3):
        result = await client.ask("word " * 9000, agent="researcher", session_id=session_id)
    assert (result.text, len(model.requests)) == ("Four.", 4)

    model.script = lambda request: "Five."
    await client.ask("And now?", agent="researcher", session_id=session_id)
    assert len(model.requests[-1].messages) < 9, "the same count with no search is the prompt's size"


async def test_a_paused_reply_is_sent_back_as_it_is_and_continues(serve, model):
    client = (await serve(AGENT, api="anthropic")).client
    model.script = [PAUSE, Reply(stop="pause", searches=[Search("last")]), "It is 1.1.", "Yes."]
    result = await client.ask("The rate?", agent="researcher")

    assert result.text == "Looking. It is 1.1."
    assert result.receipt.model_calls_by_stop == {"paused": 2, "end": 1}
    assert [request.messages[-1].role for request in model.requests] == ["user", "assistant", "assistant"]
    await client.ask("Sure?", agent="researcher", session_id=result.session_id)
    assert model.requests[-1].searches == ["euro rate", "more", "last"]


async def test_endless_pauses_meet_the_step_limit_and_the_session_goes_on(serve, model):
    client = (await serve(AGENT, api="anthropic")).client
    model.script = lambda request: PAUSE
    result = await client.ask("The rate?", agent="researcher", max_steps=2)
    assert result.receipt.stop_reason == pb.STOP_REASON_STEP_LIMIT

    model.script = ["Hello."]
    assert (await client.ask("Hello?", agent="researcher", session_id=result.session_id)).text == "Hello."


async def test_a_steer_during_a_pause_leaves_out_the_unfinished_search(serve, model):
    client = (await serve(AGENT, api="anthropic")).client
    gate = Gate()
    model.script = [Reply("Looking.", stop="pause", searches=[RATES], hold=gate), "Stopped."]
    run = await client.run("The rate?", agent="researcher")
    await gate.reached()
    await run.steer("Never mind.")
    gate.open()

    assert (await run.result()).text == "Stopped."
    assert [message.text for message in model.requests[1].messages[1:]] == ["Looking.", "Never mind."]
    assert model.requests[1].searches == []


async def test_another_model_is_told_to_go_on_after_a_pause(serve, model):
    client = (await serve(AGENT + model.config("chat"), api="anthropic")).client
    model.script = [PAUSE, Failure(529), "I cannot search."]
    run = await client.run("The rate?", agent="researcher", fallback_models=["chat:m"])

    assert "chat:m has no provider tools, so it goes without web_search" in await warnings_of(run)
    assert (await run.result()).receipt.stop_reason == pb.STOP_REASON_COMPLETED
    assert (model.requests[2].last_text, "tools" in model.requests[2].body) == ("Go on.", False)


@BOTH_APIS
async def test_a_kill_switch_removes_the_tool_from_the_next_request(serve, model, api):
    client = (await serve(AGENT, api=api)).client
    gate = Gate()
    model.script = [Reply("Found.", [Call("note")], searches=[RATES], hold=gate), Call("note"), "Done."]
    run = await client.run("The rate?", agent="researcher", tools=[note])
    await gate.reached()
    await client.set_kill_switch("web_*")
    gate.open()

    assert await warnings_of(run) == ["an operator has switched web_search off, so the model goes without it"]
    assert [request.provider_tools for request in model.requests] == [["web_search"], [], []]
    assert (await run.result()).text == "Done."


async def test_a_caller_can_take_the_tool_away_and_one_of_ours_wins_its_name(serve, model):
    @tool
    def web_search():
        """Searches our own index."""

    client = (await serve(AGENT, api="anthropic")).client
    model.script = lambda request: "Done."
    await client.ask("Hi")
    await client.ask("Hi", agent="researcher", tools=[note], allowed_tools=["note"])
    await client.ask("Hi", agent="researcher", tools=[web_search])
    assert [request.provider_tools for request in model.requests] == [[], [], []]


def test_a_result_whose_search_was_compacted_away_is_not_sent():
    orphan = pb.Block(provider_tool_use={"tool_name": "web_search"}, replay_json='{"block": {"tool_use_id": "gone"}}')
    said = Turn("user", [pb.Block(text="Hi")])
    request = ModelRequest([], [said, Turn("assistant", [orphan, pb.Block(text="Found.")], "p:m"), said])
    assert provider_tools.fit(request, "p:m", offered=True).turns[1].issuer == ""


@pytest.mark.skipif(not CASES, reason="../shared/recordings is not there")
@pytest.mark.parametrize("case", ["openai-responses/openai-web-search-items"])
def test_a_recorded_search_is_read(case):
    heard = Heard()
    reply = read(case.partition("/")[0], (RECORDINGS / case / "response.sse").read_bytes(), heard)
    [search] = [block.provider_tool_use for block in reply.content if block.HasField("provider_tool_use")]
    assert "San Francisco" in search.input_json
    assert heard.used.web_searches == 1
