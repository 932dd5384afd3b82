from contextlib import AsyncExitStack

import pytest

from tests.support.web import ANY_PORT, http_client


@pytest.fixture
async def web(serve):
    """`await web(extra_toml, token=)` gives a `Service` with an HTTP port, and a client of that port as `.http`."""
    async with AsyncExitStack() as clients:

        async def start(extra="", token=None, **options):
            service = await serve(extra, token=token, http=ANY_PORT, **options)
            service.http = await clients.enter_async_context(http_client(service, token))
            return service

        yield start
