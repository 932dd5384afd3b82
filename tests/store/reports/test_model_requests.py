import pytest

from tests.support.gating import refused
from turnwire import text_of, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply
from turnwire_server.runs import step_request

pytestmark = pytest.mark.parametrize("db", ["sqlite"], indirect=True)
SUM = Call("calculator", {"expression": "6 * 7"})


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "anthropic"])
async def test_each_step_is_rebuilt_as_it_was_sent(serve, model, api):
    service = await serve(api=api)
    client = service.client
    model.script = ["Hello.", Reply("", [SUM], "Let me think."), Failure(404), Call("no.such tool"), "42"]
    first = await client.ask("hi")
    options = {"builtin_tools": ["calculator"], "instructions": "Be exact.", "temperature": 0.3, "max_steps": 2}
    result = await client.ask("6 times 7?", session_id=first.session_id, fallback_models=["scripted:n"], **options)
    await service.restart()

    for step, sent in zip((1, 2, 3), (model.requests[1], *model.requests[3:]), strict=True):
        request = await client.get_model_request(result.run_id, step)
        assert request.digest_check == pb.DIGEST_CHECK_MATCHES
        assert (request.system, [each.name for each in request.tools]) == ([sent.system], ["calculator"])
        assert (request.model, request.forbid_tools) == ("scripted:m" if step == 1 else "scripted:n", step == 3)
        assert [text_of(message.content) for message in request.messages[:3]] == ["hi", "Hello.", "6 times 7?"]
        assert len(request.messages) == 1 + 2 * step
    for step in (0, 4):
        with refused("NOT_FOUND", field="step"):
            await client.get_model_request(result.run_id, step)


async def test_a_request_that_a_plugin_changed_is_marked(serve, model, tmp_path, monkeypatch):
    (tmp_path / "drops_history.py").write_text("def transform_context(run, messages):\n    return messages[-1:]\n")
    monkeypatch.syspath_prepend(tmp_path)
    client = (await serve('plugins = ["drops_history"]')).client
    model.script = ["one", "two", Reply("three", hold=(gate := Gate()))]
    first = await client.ask("hi")
    second = await client.ask("again", session_id=first.session_id)
    third = await client.start("and again")
    await gate.reached()
    checks = [(await client.get_model_request(run.run_id, 1)).digest_check for run in (first, second, third)]
    assert checks == [pb.DIGEST_CHECK_MATCHES, pb.DIGEST_CHECK_DIFFERS, pb.DIGEST_CHECK_UNSPECIFIED]
    gate.open()


async def test_a_request_over_the_size_of_a_frame_arrives(serve, model):
    client = (await serve('[models."scripted:m"]\ncontext_window = 100_000_000')).client
    model.script = ["ok"]
    result = await client.ask([*["word " * 180_000] * 6, "word " * 300_000])
    request = await client.get_model_request(result.run_id, 1)
    assert [len(text_of(message.content)) for message in request.messages[:-1]] == [900_000] * 6
    assert (request.abridged, request.digest_check) == (True, pb.DIGEST_CHECK_MATCHES)


async def test_a_step_digests_only_its_new_turns(client, model, monkeypatch):
    digested = []
    as_bytes = step_request._as_bytes
    monkeypatch.setattr(step_request, "_as_bytes", lambda turn: digested.append(turn) or as_bytes(turn))

    @tool
    async def echo(number: int) -> int:
        return number

    model.script = [*(Call("echo", {"number": number}) for number in range(20)), "done"]
    await client.ask("count", tools=[echo], max_steps=30)
    assert len(digested) == 1 + 3 * 20
