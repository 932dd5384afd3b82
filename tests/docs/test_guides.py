"""The commands of the README, the tutorial and the how-tos work, in order, and print what their pages show."""

import asyncio
import re
import socket
import sys
from pathlib import Path

import httpx
import pytest

from tests.docs.reader import Reader
from turnwire import Tier, tool
from turnwire.testing import Call

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(300)]

DOCS = Path(__file__).parents[2] / "docs"
NEEDS_CONTAINERS = "deploy.md"
"""tests/promises/fleet/test_deploy_guide.py follows it."""
HOW_TOS = [
    page for page in sorted(DOCS.glob("how-to/*.md")) if "```sh" in page.read_text() and page.name != NEEDS_CONTAINERS
]


def play_a_real_model(request):
    task = request.messages[0].text
    if request.results:
        return request.results[-1]
    if "ask_user" in request.tools:
        return Call("ask_user", {"question": "Which colour?"})
    if request.tools == ["refund"]:
        return Call("refund", {"order_id": "7", "cents": 500})
    if "look_up_order" not in request.tools:  # `turnwire doctor` brings a tool of its own.
        schema = request.schemas[request.tools[0]] if request.tools else None
        return Call(request.tools[0], dict.fromkeys(schema.get("required", ()), "7")) if schema else "Hello."
    order = {"order_id": re.search(r"(?i)order ([\w-]+)", task)[1]}
    return Call("refund", {**order, "cents": 4250}) if "broken" in task else Call("look_up_order", order)


@pytest.fixture
def addresses():
    """A free address for each that the pages name."""
    with socket.create_server(("127.0.0.1", 0)) as grpc, socket.create_server(("127.0.0.1", 0)) as http:
        return {
            "127.0.0.1:7420": f"127.0.0.1:{grpc.getsockname()[1]}",
            "127.0.0.1:7421": f"127.0.0.1:{http.getsockname()[1]}",
        }


@pytest.fixture
async def reader(tmp_path, addresses):
    variables = {"MODEL": "anthropic:claude-sonnet-4-6", "CHEAPER_MODEL": "anthropic:claude-haiku-4-5"}
    async with Reader(tmp_path, variables, addresses) as reader:
        yield reader


@pytest.fixture
def keep_local(reader, model, addresses):
    """Moves the reader's project to a free port, and its provider to the fake."""

    def edit_config():
        model.script = play_a_real_model
        config = reader.folder / "turnwire.toml"
        provider = f'[providers.anthropic]\nbase_url = "{model.base_url}"\n'
        config.write_text(f'listen = "{addresses["127.0.0.1:7420"]}"\n{config.read_text()}\n{provider}')

    return edit_config


async def test_the_tutorial(reader, keep_local, addresses, model):
    # What comes before the first step installs Turnwire, as tests/packaging does.
    _, *steps = re.split(r"(?m)^## \d\. ", (DOCS / "tutorial.md").read_text())
    await reader.follow(steps[0])
    keep_local()
    await reader.follow("".join(steps[1:6]))
    assert len((reader.folder / "vouchers.txt").read_text().splitlines()) == 1

    await reader.type('turnwire run "Hello" --agent support')
    await reader.type('turnwire run "Ask me." --tools ask_user </dev/null')  # As a how-to does, with this script.

    async with httpx.AsyncClient(trust_env=False, follow_redirects=True) as browser:
        assert "Inbox" in (await browser.get(f"http://{addresses['127.0.0.1:7421']}/")).text
    await reader.type('turnwire run "Order 8 is late. Send a voucher." --agent support </dev/null')
    assert "earlier    done (settled by local)" in reader.transcript
    assert not model.requests, "only the last step needs a provider"
    await reader.follow("".join(steps[6:]))
    assert "teapot" in model.requests[-1].results[0]


@pytest.mark.parametrize("page", HOW_TOS, ids=lambda page: page.stem)
async def test_a_how_to(page, reader, keep_local):
    await reader.type("turnwire init shop && cd shop")
    keep_local()
    await reader.type("export ANTHROPIC_API_KEY=made-up TURNWIRE_SERVER=127.0.0.1:7420")
    await reader.type("turnwire serve 2>server.log & :")
    await reader.type("turnwire host tools:shop & :")
    await reader.type('turnwire run "What is in order 7?" --agent support')

    await reader.follow(page.read_text())


def first_block(language, page):
    return re.search(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())[1]


async def test_the_readme(reader, model, addresses):
    readme = DOCS.parent / "README.md"
    await reader.type("turnwire demo")
    shown = first_block("text", readme).splitlines()
    assert [line for line in reader.transcript.splitlines() if line in shown] == shown

    model.script = play_a_real_model
    address = addresses["127.0.0.1:7420"]
    config = f'listen = "{address}"\ndb = "turnwire.db"\n[providers.openai]\nbase_url = "{model.base_url}"\n'
    (reader.folder / "turnwire.toml").write_text(config)
    program = first_block("python", readme)
    assert len(program.splitlines()) <= 15 and not re.search(r"\b(json|v1|pb|protobuf)\b", program)
    (reader.folder / "first.py").write_text(program.replace("127.0.0.1:7420", address))
    await reader.type(re.search(r"(?m)^.* turnwire serve$", readme.read_text())[0] + " & :")
    await reader.type("python first.py")
    assert "Refunded 500 cents of order 7." in reader.transcript

    await reader.type("python -u first.py | sed 's/^A person must decide/It is ready for a person/;q' & :")
    await reader.type("turnwire approvals --server 127.0.0.1:7420")
    assert "result     Refunded 500 cents of order 7." in reader.transcript


@pytest.mark.parametrize(("answer", "refunds"), [("y", [500]), ("", [])])
async def test_the_approvals_page_does_as_its_person_says(answer, refunds, serve):
    paid = []

    @tool(tier=Tier.ALWAYS_CONFIRM)
    def refund(cents: int) -> None:
        """Refund."""
        paid.append(cents)

    service = await serve()
    waiting = await service.client.invoke("refund", {"cents": 500}, tools=[refund])
    program = first_block("python", DOCS / "how-to/ask-a-person.md").replace("127.0.0.1:7420", service.address)
    page = await asyncio.create_subprocess_exec(sys.executable, "-c", program, stdin=-1, stdout=-1)
    shown, _ = await page.communicate(f"{answer}\n".encode())
    assert page.returncode == 0 and b"500" in shown
    await service.client.wait(waiting)
    assert paid == refunds
