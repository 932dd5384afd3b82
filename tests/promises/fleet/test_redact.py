"""`redact` on a result that reaches its run through the log."""

import pytest

from tests.support.stores import rows_by_table
from turnwire import tool
from turnwire.testing import Call

pytestmark = pytest.mark.fleet


async def test_a_result_from_a_host_on_another_replica_is_redacted_before_it_is_stored(serve, model):
    config = '[agents.help]\nredact = ["cards"]\ntoolsets = ["shop"]'
    here, there = await serve(config), await serve(config)
    model.script = [Call("look"), "Seen."]

    @tool
    def look() -> str:
        return "card 4532015112830366"

    async with there.client.host("shop", [look]):
        await here.client.ask("go", agent="help")
    stored = repr(await rows_by_table(here.db))
    assert (model.requests[1].results, "4532015112830366" in stored) == (["card [card ending 0366]"], False)
