"""A server behind a real nginx with deploy/nginx.conf."""

import asyncio
import re
from pathlib import Path

import pytest

from scripts.fleet import free_port
from tests.languages.nginx import Balancer
from tests.languages.sdks import BUILDERS
from tests.support.web import ANY_PORT
from turnwire.testing import Call
from turnwire_server.conformance.adapter import Adapter, SdkClient

pytestmark = [pytest.mark.languages, pytest.mark.timeout(600)]

SHIPPED = Path(__file__).parents[2] / "deploy/nginx.conf"
ORDERS = range(500)


@pytest.fixture
async def balancer_address(spawn, tmp_path):
    """It allows 100 streams on a connection, as many balancers do."""
    shipped = re.sub(r"http2_max_concurrent_streams \d+;", "", SHIPPED.read_text())
    config = tmp_path / "nginx.conf"
    config.write_text(shipped.replace("http {", "http { http2_max_concurrent_streams 100;"))
    ports = {7420: free_port(), 7421: free_port()}
    with Balancer(config, [await spawn(http=ANY_PORT)], ports):
        yield f"127.0.0.1:{ports[7420]}"


def refunds_the_order(request):
    return request.last_text if request.results else Call("refund", {"order": int(request.last_text)})


async def be_the_bank(invocations, paid):
    while True:
        invocation = await invocations.get()
        if invocation.function == "refund":
            paid.append(int(invocation.order))
        invocation.answer("return", invocation.function)


@pytest.mark.parametrize("language", BUILDERS)
async def test_one_client_approves_more_waiting_runs_than_a_connection_carries(sdk, language, balancer_address, model):
    model.script, paid = refunds_the_order, []
    async with Adapter(sdk(language).adapter) as adapter:
        client = SdkClient(adapter, "shop")
        bank = asyncio.create_task(be_the_bank(adapter.invocations["shop"], paid))
        try:
            await client.do("connect", address=balancer_address)
            await client.do("host", toolset="bank", hooks=False)
            options = {"model": "scripted:m", "toolsets": ["bank"], "tools": False}
            starts = [client.begin("run", input=str(order), **options) for order in ORDERS]
            run_ids = [(await start.result())["run_id"] for start in starts]
            follows = [client.begin("follow", run_id=run_id) for run_id in run_ids]
            approvals = [await follow.event("approval_requested") for follow in follows]
            assert paid == []

            decisions = [client.begin("approve", run_id=a.run_id, approval_id=a.approval_id) for a in approvals]
            for decision in decisions:
                await decision.result()
            assert {(await follow.result())["text"] for follow in follows} == {"refund"}
        finally:
            bank.cancel()
    assert sorted(paid) == list(ORDERS)


def test_nginx_may_open_a_file_for_each_connection():
    """A container's own limit may be 1,024."""
    numbers = dict(re.findall(r"(worker_\w+) (\d+);", SHIPPED.read_text()))
    assert int(numbers["worker_rlimit_nofile"]) > int(numbers["worker_connections"])
