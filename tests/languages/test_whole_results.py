"""A tool in each SDK gives 10 MB, which passes that SDK's after-hook and is totalled to the cent."""

import asyncio

import pytest

from tests.languages.sdks import BUILDERS
from tests.support.long_results import TEN_MB, answers, summarise, table, total
from turnwire.testing import Call
from turnwire_server.conformance.adapter import Adapter
from turnwire_server.conformance.harness import SdkClient

pytestmark = [pytest.mark.languages, pytest.mark.timeout(600)]


@pytest.mark.parametrize("language", BUILDERS)
async def test_ten_megabytes_are_totalled_after_a_summary_and_a_restart(language, sdk, serve, model):
    text, expected = table(TEN_MB)
    service = await serve()
    async with Adapter(sdk(language).adapter) as adapter:
        host = SdkClient(adapter, "host")
        await host.do("connect", address=service.address)
        await host.do("host", toolset="books", hooks=True)
        model.script = [Call("pay", {"order": 1}), "Done."]
        asking = asyncio.create_task(service.client.ask("Export.", toolsets=["books"]))
        (await host.invoked("before")).answer("pass")
        (await host.invoked("pay")).answer("return", text)
        (await host.invoked("after")).answer("pass")
        session_id = (await asking).session_id
    await summarise(service.client, model, session_id)
    await service.restart()
    assert await answers(service.client, model, [total()], session_id) == [expected]
