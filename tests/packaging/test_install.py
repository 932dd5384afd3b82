"""Each way to install Turnwire, into a fresh environment outside the checkout."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from turnwire.testing import Call
from turnwire_server.api.http.console.routes import PAGES

ROOT = Path(__file__).parents[2]
STATIC = ROOT / "server/turnwire_server/api/http/console/static"
UV = (sys.executable, "-m", "uv")
SAMPLES = {"string": "7", "integer": 7, "number": 7, "boolean": True, "array": [], "object": {}}

pytestmark = pytest.mark.packaging


@pytest.fixture
def run(tmp_path):
    def run(*command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        environment["XDG_DATA_HOME"] = str(tmp_path / "data")
        done = subprocess.run(command, cwd=tmp_path, env=environment, input="", capture_output=True, text=True)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture
def install(run, tmp_path):
    def install(requirement):
        run(*UV, "venv", "--python", sys.executable, "venv")
        run(*UV, "pip", "install", "--python", "venv", "--constraint", ROOT / "constraints.txt", requirement)
        return tmp_path / "venv/bin"

    return install


@pytest.fixture
def wheel(run, tmp_path):
    def wheel(project):
        # By way of the source archive, which shows that it is complete too.
        run(*UV, "build", "--python", sys.executable, "--out-dir", "dist", project)
        (built,) = tmp_path.glob("dist/*.whl")
        return built

    return wheel


def test_the_demo_and_its_console_run_from_the_wheel(run, install, wheel, tmp_path):
    turnwire = install(wheel(ROOT)) / "turnwire"
    assert "scripted" in run(turnwire, "demo").lower()

    with subprocess.Popen([turnwire, "demo", "--console"], cwd=tmp_path, stdout=-1, stderr=-1, text=True) as demo:
        try:
            address = next(line for line in demo.stdout if "http://" in line).split()[-1]
            seen = visit_every_kind_of_page(address)
        finally:
            demo.send_signal(signal.SIGINT)
        assert "Traceback" not in demo.communicate()[1]
    assert "Refund an order" in seen["/"]
    assert {*(each.path for each in PAGES), *(f"/console/static/{file.name}" for file in STATIC.iterdir())} == set(seen)


def visit_every_kind_of_page(address):
    """Follows one link to each route, and every import of a script. Returns their texts."""
    seen, links = {}, ["/"]
    with httpx.Client(base_url=address, trust_env=False, timeout=60) as http:
        for link in links:
            route = re.sub(r"ses_\w+", "{session_id}", re.sub(r"run_\w+", "{run_id}", link.partition("?")[0]))
            if route not in seen:
                seen[route] = text = http.get(link).raise_for_status().text
                links += re.findall(r'(?:href|src)="(/[^"]*)"', text)
                links += [f"/console/static/{name}" for name in re.findall(r'from "\./(.+)"', text)]
    return seen


def test_the_demo_runs_from_a_git_url(run, install):
    """This installs the last commit, not the working tree."""
    assert "scripted" in run(install(f"git+{ROOT.as_uri()}") / "turnwire", "demo").lower()


def call_a_tool_then_answer(request):
    if request.results:
        return "Here is the answer."
    name, schema = next(iter(request.schemas.items()))
    return Call(name, {key: SAMPLES[schema["properties"][key]["type"]] for key in schema.get("required", ())})


async def test_the_client_alone_runs_the_readmes_example(run, install, wheel, spawn, model, tmp_path):
    python = install(wheel(ROOT / "client")) / "python"
    installed = set(re.findall(r"^[\w-]+", run(*UV, "pip", "freeze", "--python", python), re.MULTILINE))
    assert "turnwire-client" in installed
    assert not installed & {"turnwire", "aiohttp", "httpx", "mcp", "jsonschema-rs", "opentelemetry-sdk", "rich"}
    assert not list(tmp_path.glob("venv/**/turnwire_server"))
    assert list(tmp_path.glob("venv/**/turnwire/py.typed"))

    model.script, model.api_keys = call_a_tool_then_answer, ["test-key"]
    server = await spawn(model.config("openai", "openai-responses"))
    for readme in (ROOT / "README.md", ROOT / "client/README.md"):
        example = re.search(r"```python\n(.*?)```", readme.read_text(), re.DOTALL)[1]
        assert "127.0.0.1:7420" in example
        (tmp_path / "example.py").write_text(example.replace("127.0.0.1:7420", server.address))
        assert "Here is the answer." in run(python, "example.py")
    assert len(model.requests) == 4
