"""An MCP tool gives 10 MB, which is stored once and totalled to the cent."""

import sys
from contextlib import ExitStack

import pytest

from tests.support.events import of, replay
from tests.support.long_results import TEN_MB, answers, stored_bytes, summarise, table, total
from tests.support.mcp_servers import FOLDER, HttpServer, as_toml
from turnwire.testing import Call


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_ten_megabytes_are_totalled_after_a_summary_and_a_restart(serve, model, db, tmp_path, transport):
    text, expected = table(TEN_MB)
    (tmp_path / "a.csv").write_text(text)
    program = str(FOLDER / "sdk_server.py")
    with ExitStack() as stack:
        config = as_toml(books={"command": sys.executable, "args": [program, "stdio"]})
        if transport == "http":
            url = stack.enter_context(HttpServer([sys.executable, program])).url
            config = as_toml(books={"url": url}) + 'headers.Authorization = "Bearer right-token"'
        service = await serve(config)
        model.script = [Call("read_text", {"path": str(tmp_path / "a.csv")}), "Done."]
        session_id = (await service.client.ask("Export.", mcp_servers=["books"])).session_id
        assert not of(await replay(service.client, session_id), "warning")
        await summarise(service.client, model, session_id)
        await service.restart()
        assert await answers(service.client, model, [total()], session_id) == [expected]
    assert await stored_bytes(db) < 1.1 * len(text)
