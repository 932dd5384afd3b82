"""The pytest plugin, as a user's own project has it."""

import subprocess
import sys

import pytest

from turnwire import tool
from turnwire import v1 as pb
from turnwire.testing import Failure
from turnwire_server.models import presets
from turnwire_server.testing import scripted_service
from turnwire_server.util.errors import ConfigError

pytestmark = pytest.mark.slow


PRODUCTION = """
db = "env:UNSET_DATABASE_URL"
default_model = "openai:gpt-5"
encryption_key = "env:UNSET_ENCRYPTION_KEY"
redact = ["cards"]
single_user = true
[mcp_servers.crm]
url = "http://127.0.0.1:1/mcp"
per_user = true
[providers.house]
base_url = "http://127.0.0.1:1/v1"
api_keys = ["env:UNSET_KEY"]
[principals.app]
token = "env:UNSET_TOKEN"
[agents.clerk]
model = "house:large"
instructions = "Be brief."
"""


def test_a_production_config_gives_its_agents_and_needs_none_of_its_secrets(tmp_path):
    (tmp_path / "turnwire.toml").write_text(PRODUCTION)
    with scripted_service(tmp_path, tmp_path / "turnwire.toml") as service:
        service.model.script = lambda request: request.model
        assert [service.client.ask("Hi", agent=agent).text for agent in (None, "clerk")] == ["gpt-5", "large"]
        assert "Be brief." in service.model.requests[1].system
        service.client.ask("My card is 4111 1111 1111 1111.")
        assert "4111 1111" not in service.model.requests[-1].last_text


def test_every_providers_name_leads_to_the_scripted_model(turnwire):
    turnwire.model.script = lambda request: "Scripted."
    for provider in (*presets.PRESETS, *presets.CLOUD_PRESETS):
        assert turnwire.client.ask("Hi", model=f"{provider}:some-model").text == "Scripted.", provider


@pytest.mark.parametrize(("text", "cause"), [("tool_rule = []", "unknown key"), ('plugins = ["absent"]', "absent")])
def test_a_config_that_would_not_serve_fails_the_test(tmp_path, text, cause):
    (tmp_path / "turnwire.toml").write_text(text)
    with pytest.raises(ConfigError, match=cause), scripted_service(tmp_path, tmp_path / "turnwire.toml"):
        pass


def test_retries_do_not_wait(turnwire):
    turnwire.model.script = lambda _: Failure(503)
    assert turnwire.client.ask("Hi").receipt.stop_reason == pb.STOP_REASON_DEAD_LETTER


async def test_the_async_fixture(async_turnwire):
    async_turnwire.model.script = ["Hello."]
    assert (await async_turnwire.client.ask("Hi")).text == "Hello."


def test_it_loads_nothing_until_it_is_used_and_works_under_anyio(tmp_path):
    (tmp_path / "test_theirs.py").write_text(
        """
import sys
import pytest

def test_unrelated():
    assert "pytest_turnwire" in sys.modules
    assert not {"turnwire", "turnwire_server", "grpc", "pydantic"} & sys.modules.keys()

@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_async(anyio_backend, async_turnwire):
    async_turnwire.model.script = ["Hello."]
    assert (await async_turnwire.client.ask("Hi")).text == "Hello."
"""
    )
    command = [sys.executable, "-m", "pytest", "-p", "no:asyncio", "-p", "no:hypothesispytest"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout


def test_the_marker_takes_an_mcp_file(tmp_path):
    (tmp_path / "turnwire.toml").write_text('[agents.clerk]\nmcp_servers = ["faq"]')
    (tmp_path / "mcp.json").write_text('{"mcpServers": {"faq": {"command": "./absent-faq"}}}')
    (tmp_path / "test_theirs.py").write_text(
        """
import pytest

@pytest.mark.turnwire(config="turnwire.toml", mcp_config="mcp.json")
def test_the_agent_has_the_files_server(turnwire):
    assert "absent-faq" in str(turnwire.client.list_tools(agent="clerk").warnings)
"""
    )
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in done.stdout, done.stdout


def test_a_model_that_needs_responses_is_given_its_tools(turnwire):
    turnwire.model.script = ["Scripted."]
    result = turnwire.client.ask("Hi", model="openai:gpt-6.2-sol", tools=[tool(lambda: "paid", name="pay")])
    assert (result.text, turnwire.model.rejections) == ("Scripted.", [])
