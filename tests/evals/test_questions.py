import pytest

from tests.tools.mcp.test_questions import shop  # noqa: F401
from turnwire.testing import Call
from turnwire_server.evals import Scenario, evaluate


@pytest.mark.slow
async def test_a_servers_question_is_declined_with_a_warning(serve, shop, model):  # noqa: F811
    client = (await serve(shop.config("older"))).client
    model.script = [Call("order", {"item": "tea"}), "No tea."]
    scenario = Scenario(id="s", task="Tea.", expect={"answer_contains": ["No tea"]})
    [trial] = (await evaluate(client, [scenario], mcp_servers=["shop"])).scenarios[0].trials
    assert (trial.passed, model.requests[-1].last_text) == (True, "decline")
    assert "was declined, since no user is here: " in trial.warnings[-1]
