"""MCP's official conformance suite. Its client is a real server, whose model calls every tool that it is offered."""

import asyncio
import json
import os
import re
import shutil
from pathlib import Path
from tempfile import mkdtemp

import httpx
import pytest

from tests.docs.test_docs import sample
from tests.languages.toolchains import call
from tests.promises.credentials.crm import KEY, Browser
from tests.support.events import of, replay, statuses
from tests.support.servers import Service, write_config
from tests.support.web import ANY_PORT
from turnwire import ToolOutput
from turnwire import v1 as pb
from turnwire.testing import Call, Reply

pytestmark = pytest.mark.languages

REQUIRED = {"2025-11-25": 18, "2026-07-28": 32}
NOT_FOR_US = {
    "auth/client-credentials-jwt",
    "auth/dpop",
    "auth/dpop-nonce",
    "auth/enterprise-managed-authorization",
    "auth/wif-jwt-bearer",
    "json-schema-2020-12-preservation",
}
"""The suite requires none of these. docs/mcp.md says why they do not apply."""
WITHOUT_TOOLS = {"initialize", "request-metadata", "json-schema-ref-no-deref"}
REFUSALS = {
    "auth/resource-mismatch": "is for a different resource$",
    "auth/metadata-issuer-mismatch": "has a different issuer",
    "auth/iss-supported-missing": "has no iss",
    "auth/iss-wrong-issuer": "iss is not",
    "auth/iss-unexpected": "iss is not",
    "auth/iss-normalized": "iss is not",
}
"""A client that broke for any reason would pass these, so we must have given the right one."""
SHIM = """
exec 3<>/dev/tcp/127.0.0.1/{port}
echo "$MCP_CONFORMANCE_SCENARIO $1 ${{MCP_CONFORMANCE_CONTEXT:-{{\\}}}}" >&3
read -r <&3 || true
"""


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    """Its command."""
    node = os.environ.get("MCP_SUITE_NODE") or shutil.which("node")
    if not node or int(call(".", node, "--version")[1:].split(".")[0]) < 22:
        pytest.skip("MCP's conformance suite needs Node 22 or newer: put it on the PATH, or in MCP_SUITE_NODE")
    folder = shutil.copytree(Path(__file__).with_name("mcp_suite"), tmp_path_factory.mktemp("mcp") / "suite")
    call(folder, "npm", "install", "--prefer-offline", "--no-audit", "--no-fund", "--ignore-scripts")
    return node, folder / "node_modules/.bin/conformance"


async def config_for(scenario, url, context):
    """What an operator would write, who has been given `context`."""
    oauth = {key: context[key] for key in ("client_id", "client_secret", "issuer") if key in context}
    is_service = "client-credentials" in scenario
    if is_service:  # This context leaves out whose client it is.
        async with httpx.AsyncClient(trust_env=False) as http:
            about = await http.get(httpx.URL(url).join("/.well-known/oauth-protected-resource/mcp"))
        [oauth["issuer"]] = about.json()["authorization_servers"]
    if scenario == "auth/basic-cimd":
        oauth["client_metadata_url"] = "https://conformance-test.local/client-metadata.json"  # A name, never fetched.
    settings = {"url": url, "per_user": scenario.startswith("auth/") and not is_service}
    settings |= {f"oauth.{key}": value for key, value in oauth.items()}
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
    return f'encryption_key = "{KEY}"\n[mcp_servers.suite]\n{"".join(lines)}'


def call_each_tool(request):
    """The task holds the arguments that the scenario asks for."""
    given = {each["name"]: each["arguments"] for each in json.loads(request.messages[0].text)}
    called = {each.name for message in request.messages for each in message.calls}
    calls = [
        Call(name, given.get(name) or sample(request.schemas[name])) for name in request.tools if name not in called
    ]
    return Reply(calls=calls) if calls else "Done."


async def be_the_user(client, context):
    """Accepts each form as it is, and signs in. Gives the calls' statuses, the warnings and a failed sign-in's page."""
    result = await client.ask(json.dumps(context.get("toolCalls", [])), mcp_servers=["suite"], user_key="ann")
    failure = ""
    while result.pending_calls:
        waiting = result.pending_calls[0]
        if waiting.question.kind == pb.QUESTION_KIND_FORM:
            await client.resolve_call(result.session_id, waiting.call_id, {})
        else:
            async with Browser() as browser:
                page = await browser.begin(waiting.question.url)
            if page.is_error:
                failure = page.text
                await client.resolve_call(result.session_id, waiting.call_id, ToolOutput("", is_error=True))
        result = await client.wait(result)
    assert result.text == "Done."
    events = await replay(client, result.session_id)
    return statuses(events), [each.message for each in of(events, "warning")], failure


@pytest.mark.parametrize("version", REQUIRED)
async def test_every_required_scenario_passes(version, suite, model, tmp_path, caplog, lone_authority, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(lone_authority))  # Only npm needed the public ones.
    model.script = call_each_tool
    played = {}
    turns = asyncio.Semaphore(4)

    async def play(scenario, url, context):
        folder = Path(mkdtemp(dir=tmp_path))
        config = write_config(folder, model, await config_for(scenario, url, context))
        async with turns, Service(config, folder / "turnwire.db", http=ANY_PORT) as service:
            return await be_the_user(service.client, context)

    async def on_shim(reader, writer):
        scenario, url, context = (await reader.readline()).decode().split(" ", 2)
        if scenario not in NOT_FOR_US:
            played[scenario] = asyncio.create_task(play(scenario, url, json.loads(context)))
            await asyncio.wait([played[scenario]])
        writer.close()

    async with await asyncio.start_server(on_shim, "127.0.0.1", 0) as listener:
        (tmp_path / "shim").write_text(SHIM.format(port=listener.sockets[0].getsockname()[1]))
        flags = ["--requirements", version, "--command", "bash shim", "--timeout", "80000", "--output-dir", "results"]
        process = await asyncio.create_subprocess_exec(*suite, "client", *flags, cwd=tmp_path, stdout=-1, stderr=-1)
        report, errors = (each.decode() for each in await process.communicate())

    for scenario, task in played.items():
        results, warnings, last_page = task.result()
        if scenario in REFUSALS:
            reference = re.search(r"Reference: (\w+)", last_page)[1]
            [logged] = [each.getMessage() for each in caplog.records if reference in str(vars(each))]
            assert re.search(REFUSALS[scenario], logged), scenario
        if scenario in REFUSALS or scenario == "auth/scope-retry-limit":
            assert results == ["error"], scenario
        elif scenario in WITHOUT_TOOLS:
            assert not results and all("'lookup_user' is left out" in each for each in warnings), scenario
        else:
            assert set(results) == {"ok"}, scenario

    # Its exit code alone would let warnings through.
    assert process.returncode == 0, report + errors
    assert set(re.findall(r"(?m)^✓ (\S+): [1-9]\d* passed, 0 failed$", report)) == set(played), report
    assert len(played.keys() - {"auth/client-credentials-basic"}) == REQUIRED[version]
    files = [file for scenario in played for file in tmp_path.glob(f"results/{scenario}-2*/checks.json")]
    skipped = [each["name"] for file in files for each in json.loads(file.read_text()) if each["status"] == "SKIPPED"]
    assert all(re.search("Roots|Sampling|resources|prompts|initialize", name) for name in skipped), skipped
