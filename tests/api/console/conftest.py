import pytest

from tests.api.console.visiting import CONFIG, Shop, script
from tests.api.http.conftest import web  # noqa: F401
from tests.promises.credentials.crm import crm  # noqa: F401
from tests.support.browser import chromium
from tests.support.web import ANY_PORT
from tests.tools.mcp.test_questions import shop  # noqa: F401


@pytest.fixture
def till():
    return Shop()


@pytest.fixture
async def page():
    """A script error, a breach of the content security policy or an alert fails the test."""
    faults = []

    async def on_dialog(dialog):
        if dialog.type != "confirm":
            faults.append(dialog.message)
        await dialog.accept()

    async with chromium() as browser:
        page = await browser.new_page()
        page.on("dialog", on_dialog)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda line: faults.append(line.text) if "Content Security Policy" in line.text else None)
        yield page
    assert not faults


@pytest.fixture
def console(serve, model, page, till):
    async def start(extra="", token=None):
        model.script = script
        service = await serve(CONFIG + extra, token=token, http=ANY_PORT)
        await service.client.host("shop", till.tools).start()
        await page.goto(f"http://{service.http_address}/")
        return service

    return start
