import asyncio
import inspect

import pytest

from turnwire import Client, SyncClient, SyncRun

LOCAL_VERBS = (
    "host",
    "watch",
    "list_runs",
    "list_messages",
    "list_sessions",
    "list_approvals",
    "list_audit",
    "list_effects",
    "text",
    "partial_outputs",
)


class InThreads:
    """A sync client, run, watch or toolset with the async one's face, so that one test drives both."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        member = getattr(self.inner, name)
        if not inspect.ismethod(member):
            return member
        if name in LOCAL_VERBS:
            return lambda *args, **kwargs: InThreads(member(*args, **kwargs))

        async def call(*args, **kwargs):
            value = await asyncio.to_thread(member, *args, **kwargs)
            return InThreads(value) if isinstance(value, SyncRun) else value

        return call

    def __aiter__(self):
        return self

    async def __anext__(self):
        if (item := await asyncio.to_thread(next, self.inner, None)) is None:
            raise StopAsyncIteration
        return item

    async def __aenter__(self):
        await asyncio.to_thread(self.inner.__enter__)
        return self

    async def __aexit__(self, *error):
        await asyncio.to_thread(self.inner.__exit__, *error)


@pytest.fixture(params=["async", "sync"])
async def connect(request):
    """Makes clients of one kind, and closes them after the test."""
    made = []

    def connect(address, **options):
        made.append(
            Client(address, **options) if request.param == "async" else InThreads(SyncClient(address, **options))
        )
        return made[-1]

    yield connect
    for client in made:
        await client.close(grace=0)


@pytest.fixture
async def server(serve):
    return await serve()


@pytest.fixture
def sdk(connect, server):
    return connect(server.address)
