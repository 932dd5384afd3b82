import pytest

from tests.support.clock import ManualClock
from tests.support.faults import RawHost


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
async def raw_host(serve):
    """`await raw_host(service, instance, **definition)` gives a connected `RawHost`."""
    hosts = []

    async def connect(service, *instance, after_hook=False, **definition):
        hosts.append(host := RawHost(service.address, *instance, **definition))
        host.toolset.after_tool_hook = after_hook
        return await host.connect()

    yield connect
    for host in hosts:
        await host.drop()
