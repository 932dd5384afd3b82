"""The how-to's bridge, config and program, with the real FastMCP in front of a small REST API."""

import asyncio
import json
import os
import re
import socket
import sys
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest

from tests.promises.credentials.crm import KEY
from turnwire import text_of
from turnwire import v1 as pb
from turnwire.testing import Call

pytestmark = pytest.mark.packaging

PAGE = Path(__file__).parents[2] / "docs/how-to/use-an-openapi-service.md"
USERS = {"Bearer token-of-ann": "Ann", "Bearer token-of-bob": "Bob"}
OPERATIONS = {
    method: {"operationId": name, "responses": {"200": {"description": "Done"}}}
    for method, name in {"get": "list_orders", "post": "place_order"}.items()
}
OPENAPI = {"openapi": "3.1.0", "info": {"title": "Shop", "version": "1"}, "paths": {"/orders": OPERATIONS}}


class Shop(BaseHTTPRequestHandler):
    def do_GET(self):
        user = USERS.get(self.headers["authorization"])
        self.server.seen.append((self.command, user, self.headers["cookie"]))
        self.send_response(200 if user else 401)
        self.send_header("content-type", "application/json")
        self.send_header("set-cookie", f"session={user}")
        self.end_headers()
        self.wfile.write(json.dumps({"customer": user}).encode())

    do_POST = do_GET


@pytest.fixture
def shop():
    with ThreadingHTTPServer(("127.0.0.1", 0), Shop) as server:
        server.seen = []
        Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


@pytest.fixture
async def blocks(python_with_frameworks, shop, tmp_path):
    """The page's config and program, once its bridge is up."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        ports = {"8000": shop.server_port, "8001": free.getsockname()[1]}
    page = re.sub("800[01]", lambda port: str(ports[port[0]]), PAGE.read_text())
    bridge, *others = re.findall(r"(?ms)^```\w+\n(.*?)^```", page)
    (tmp_path / "openapi.json").write_text(json.dumps(OPENAPI))
    process = await asyncio.create_subprocess_exec(python_with_frameworks, "-c", bridge, cwd=tmp_path, stderr=-1)
    try:
        said = b""
        while b"Uvicorn running" not in said:
            said += (line := await process.stderr.readline())
            assert line, said.decode()
        yield others
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


async def test_each_user_reaches_the_api_with_their_own_token(blocks, shop, serve, model, monkeypatch):
    config, program = blocks
    monkeypatch.setenv("TURNWIRE_ENCRYPTION_KEY", KEY)
    service = await serve(config)
    client = service.client

    async def invoke(tool, user):
        return (await client.invoke(tool, mcp_servers=["shop"], user_key=user)).tool_result

    program, env = program.replace("127.0.0.1:7420", service.address), os.environ | {"SHOP_TOKEN": "token-of-ann"}
    first_call = await asyncio.create_subprocess_exec(sys.executable, "-c", program, env=env, stdout=-1)
    assert json.loads((await first_call.communicate())[0]) == {"customer": "Ann"}

    await client.set_credential("bob", "shop", "token-of-bob")
    orders = await asyncio.gather(invoke("place_order", "ann"), invoke("place_order", "bob"))
    assert [json.loads(text_of(each.content))["customer"] for each in orders] == ["Ann", "Bob"]
    assert "set_credential" in text_of((await invoke("list_orders", "eve")).content)
    assert sorted(shop.seen) == [("GET", "Ann", None), ("POST", "Ann", None), ("POST", "Bob", None)]
    assert [each.tool_name async for each in client.list_effects()] == ["place_order"] * 2

    await client.set_credential("bob", "shop", "token-that-expired")
    model.script = [Call("list_orders", {}), "I cannot."]
    assert (await client.ask("My orders?", mcp_servers=["shop"], user_key="bob")).text == "I cannot."
    assert "HTTP error 401: Unauthorized" in model.requests[-1].results[0]
    read, write = await invoke("list_orders", "bob"), await invoke("place_order", "bob")
    assert read.status == write.status == pb.TOOL_STATUS_ERROR
    assert (read.in_doubt, write.in_doubt) == (False, True)

    await client.set_credential("bob", "shop", "token-of-bob")
    assert "Bob" in text_of((await invoke("list_orders", "bob")).content)
