import asyncio
import os
import sys

import httpx
import pytest

from tests.api.http.test_chat import chat, chunks, user
from tests.languages import toolchains
from tests.support.web import ANY_PORT, SECRET
from turnwire.testing import Call

pytestmark = [pytest.mark.languages, pytest.mark.timeout(300)]


async def test_the_page_builds_and_the_shops_token_opens_a_chat(serve, model, tmp_path, monkeypatch):
    folder = toolchains.copy("web", tmp_path / "checkout")
    toolchains.call(folder, "npm", "install", "--prefer-offline", "--no-audit", "--no-fund")
    toolchains.call(folder, "npm", "run", "build")
    monkeypatch.setenv("JWT_SECRET", SECRET)
    monkeypatch.setenv("SHOP_TOKEN", "shop")
    _, config = (folder / "turnwire.toml").read_text().split("\n", 1)  # Less its model.
    service, model.script = await serve(config, http=ANY_PORT), [Call("refund", {"order": 7, "cents": 4250})]
    flags = ["--server", service.address, "--http", f"http://{service.http_address}", "--port", "0"]
    shop = await asyncio.create_subprocess_exec(sys.executable, folder / "shop.py", *flags, stdout=-1, env=os.environ)
    try:
        url = (await shop.stdout.readline()).decode().split()[-1]
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as browser:
            assert "/build/chat.js" in (await browser.get("/")).text
            assert "Shop support" in (await browser.get("/build/chat.js")).text
            signed_in = (await browser.get("/sign-in")).json()
            headers = {"authorization": f"Bearer {signed_in['token']}", "origin": "http://localhost:8000"}
            reply = await browser.post(signed_in["api"], json=chat(user("Refund order 7")), headers=headers)
    finally:
        shop.kill()
        await shop.wait()
    assert "tool-approval-request" in [each["type"] for each in chunks(reply.text)]
