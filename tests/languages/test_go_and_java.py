"""The Go and Java SDKs' own checks, their READMEs followed in an empty folder, and their refund examples."""

import asyncio
import json
import re
import subprocess
import sys

import pytest

from tests.languages.sdks import JAVA, MAVEN_ENV
from tests.languages.toolchains import ROOT, call
from tests.promises.credentials.crm import config, token_for
from tests.support.web import ANY_PORT
from turnwire.testing import Call, Failure, Reply

pytestmark = [pytest.mark.languages, pytest.mark.timeout(600)]

ORDER = 9007199254740993  # The first integer that a double cannot hold.
NOTE = "상품이 파손되었습니다"
TOKEN = "the-token-of-the-tests"
PRINCIPAL = f"""
[principals.tests]
token = "{TOKEN}"
scopes = ["run", "read", "host", "approve", "edit", "admin"]
"""
SET_ANSWERS = {"Fail.": Failure(401, "Wrong key"), "Go on at length.": "가" * 349_520}  # Just under 1 MiB.
WORKFLOW = """
events = ["arrived"]
output = "${input.name}"
steps = [{ id = "greet", agent = { instructions = "Be brief." }, prompt = "Say hello." }]
"""
WEBHOOK = """
[[webhooks]]
url = "{url}"
secret = "whsec_{secret}"
events = ["call_unknown"]
"""


@pytest.fixture
def go(sdk):
    return sdk("go").checkout / "client/go"


@pytest.fixture
def java(sdk):
    return sdk("java").checkout / "client/java"


def pay_as_told(request):
    """Calls `pay` with the input as the arguments, and says the result. If it can, it first hands off to billing."""
    told = request.messages[0].text
    if told.startswith("Say "):
        return told.removeprefix("Say ")
    if told in SET_ANSWERS:
        return SET_ANSWERS[told]
    if "hand_off" in request.tools:
        return Call("hand_off", {"agent": "billing"})
    if request.step > ("You are billing." in request.system):
        return request.results[-1]
    return Call("pay", json.loads(told))


@pytest.fixture
async def server_env(spawn, model, crm, tmp_path):
    """Where the SDKs' own tests find a server that traces."""
    model.script = pay_as_told
    workflow = tmp_path / "greet.toml"
    workflow.write_text(WORKFLOW)
    extra = f'workflows = ["{workflow}"]' + PRINCIPAL + WEBHOOK.format(url=crm.url, secret="A" * 44)
    server = await spawn(config(crm, extra), http=ANY_PORT, env={"OTEL_TRACES_EXPORTER": "console"})
    discarding_spans = asyncio.create_task(server.process.stdout.read())
    tokens = {"TURNWIRE_TEST_TOKEN": TOKEN, "TURNWIRE_TEST_CRM_TOKEN": token_for(crm, "Ann")}
    yield {"TURNWIRE_TEST_ADDRESS": server.address, **tokens}
    discarding_spans.cancel()


def test_the_generated_go_is_not_stale(go):
    call(ROOT, sys.executable, "scripts/generate_go.py", "--check")


def test_go_style(go):
    assert call(go, "gofmt", "-l", ".") == ""
    call(go, "go", "mod", "tidy", "-diff")
    call(go, "go", "vet", "./...")
    call(go, call(go / "internal/tools", "go", "tool", "-n", "staticcheck").strip(), "./...")


async def test_go_tests(go, server_env):
    output = await asyncio.to_thread(call, go, "go", "test", "-v", "-count=1", "-timeout=2m", ".", **server_env)
    assert "SKIP" not in output


async def test_java_tests(java, server_env):
    """The build has checked the style."""
    output = await asyncio.to_thread(call, java, "mvn", "-B", "surefire:test", **MAVEN_ENV, **server_env)
    assert re.search(r"Tests run: [1-9]\d*, Failures: 0, Errors: 0, Skipped: 0\n", output)


@pytest.mark.parametrize(
    ("language", "files"),
    [("go", {"go": "main.go"}), ("java", {"java": "src/main/java/Shop.java", "xml": "pom.xml"})],
    ids=["go", "java"],
)
async def test_the_readme_works_in_an_empty_folder(sdk, language, files, spawn, model, tmp_path):
    checkout = sdk(language).checkout
    readme = (checkout / "client" / language / "README.md").read_text()
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", readme, re.S | re.M)
    project = tmp_path / "shop"
    for kind, name in files.items():
        [text] = [text for each, text in blocks if each == kind]
        assert len(text.splitlines()) < 40
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)

    model.script = lambda request: request.results[-1] if request.results else Call(*request.tools, {"id": ORDER})
    server = await spawn()
    [commands] = [text.replace("127.0.0.1:7420", server.address) for _, text in blocks if "127.0.0.1:7420" in text]
    output = call(project, "sh", "-ec", commands, TURNWIRE=str(checkout), **MAVEN_ENV)
    assert f"Order {ORDER} has shipped." in output and "completed" in output.lower()
    assert "WARNING" not in output


@pytest.fixture(params=["go", "java"])
def refund_example(request):
    """The command that runs the example, less the server's address."""
    folder = request.getfixturevalue(request.param)
    if request.param == "go":
        call(folder, "go", "build", "-o", "build/", "./examples/refund")
        return [folder / "build/refund", "-server"]
    return [*JAVA, "-cp", f"{folder}/target/*:{folder}/target/dependency/*", folder / "examples/Refund.java"]


async def test_the_refund_example_pays_only_when_a_person_says_so(refund_example, spawn, model):
    payment = {"order_id": ORDER, "note": NOTE}
    model.script = lambda request: (
        f"Result:\x1b {request.results[-1]}" if request.results else Reply("환불합니다.", [Call("refund", payment)])
    )
    server = await spawn("[timeouts]\nlease = 1\n")
    command = [*refund_example, server.address]

    def run():
        return subprocess.run(command, input="", capture_output=True, encoding="utf-8", timeout=120)

    process = await asyncio.create_subprocess_exec(*command, stdin=-1, stdout=-1)
    question = (await process.stdout.readuntil(b"[y/N] ")).decode()
    await server.kill()
    await server.start()
    answer = (await process.communicate(b"y\n"))[0].decode()
    assert f"Refund order {ORDER} in full." in question and NOTE in question
    assert (question + answer).count("환불합니다.") == 1
    assert json.loads(model.requests[-1].results[-1]) == payment
    assert "Result: {" in answer and answer.lower().endswith("completed steps=2 tools_ok=1]\n")

    unanswered = run()
    assert "Approve?" in unanswered.stdout and "tools_ok=0" in unanswered.stdout

    model.script = [Failure(401, "Wrong key")]
    failed = run()
    assert (failed.returncode, failed.stderr.startswith("error: "), "Wrong key" in failed.stderr) == (1, True, True)
