"""When `ask` and `invoke` stop waiting, and the one reducer that tells every reader what a run waits for."""

import pytest

from tests.support.gating import principal
from turnwire import v1 as pb
from turnwire.testing import Call
from turnwire_server.session.pending import Pending
from turnwire_server.session.waits import WAIT_KINDS

AGENT = principal("app", scopes=["run"]) + '[agents.help]\nbuiltin_tools = ["ask_user", "delegate"]\n'
QUESTION = Call("ask_user", {"question": "Which?"})


@pytest.mark.parametrize(
    "script",
    [[QUESTION, "Done."], [Call("delegate", {"task": "ask"}), QUESTION, "Red.", "Done."]],
    ids=["own", "child"],
)
async def test_ask_returns_with_the_question_of_an_agent_in_the_config(serve, model, script):
    client, model.script = (await serve(AGENT, token="app")).client, list(script)
    asked = await client.ask("go", agent="help")
    [call] = asked.pending_calls
    assert (call.tool_name, call.brought_by_request) == ("ask_user", False)
    assert (await client.wait(asked)).pending_calls == [call]
    await client.resolve_call(call.session_id, call.call_id, "red")
    assert (await client.wait(asked)).text == "Done."


async def test_invoke_returns_with_the_question_of_an_agent_in_the_config(serve):
    client = (await serve(AGENT, token="app")).client
    asked = await client.invoke("ask_user", {"question": "Which?"}, agent="help")
    [call] = asked.pending_calls
    await client.resolve_call(call.session_id, call.call_id, "red")
    assert (await client.wait(asked)).text == "red"


@pytest.mark.parametrize("kind", WAIT_KINDS.values(), ids=lambda kind: kind.opened_by)
def test_each_kind_of_wait_opens_suspends_and_closes_by_the_fields_that_it_names(kind):
    assert all(kind.returned_in in each.DESCRIPTOR.fields_by_name for each in (pb.AskResponse, pb.InvokeResponse))
    for closer, path in kind.closed_by.items():
        pending = Pending()
        for wait_id in ("first", "second", "unlisted"):
            pending.add(pb.Event(run_id="run", **{kind.opened_by: {kind.id_field: wait_id, "run_id": "run"}}))
        pending.add(pb.Event(run_id="run", run_suspended={kind.listed_in: ["first", "second"]}))
        pending.add(pb.Event(run_id="run", tool_returned={"call_id": "late"}))
        pending.add(pb.Event(run_id="queued", run_ended={}))
        assert (list(pending.waits), pending.suspended) == (["first", "second"], True)
        closing = "first"
        for name in reversed([closer, *path.split(".")]):
            closing = {name: closing}
        assert pending.add(pb.Event(run_id="run", **closing)).id == "first"
        assert (list(pending.waits), pending.suspended) == (["second"], False)
        pending.add(pb.Event(run_id="run", run_ended={}))
        assert not pending.waits
