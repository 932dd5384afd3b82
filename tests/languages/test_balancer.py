"""A server behind a real nginx with deploy/nginx.conf."""

import asyncio
import re
from pathlib import Path

import pytest

from scripts.fleet import free_port
from tests.languages.nginx import Balancer
from tests.support.gating import Till, pays
from tests.support.web import ANY_PORT
from turnwire import Client, Tier

pytestmark = [pytest.mark.languages, pytest.mark.timeout(300)]

SHIPPED = Path(__file__).parents[2] / "deploy/nginx.conf"
RUNS = 500


@pytest.fixture
async def client(spawn):
    ports = {7420: free_port(), 7421: free_port()}
    with Balancer(SHIPPED, [await spawn(http=ANY_PORT)], ports):
        async with Client(f"127.0.0.1:{ports[7420]}") as client:
            yield client


async def test_one_client_approves_all_of_its_runs_that_wait(client, model):
    till, model.script = Till(tier=Tier.ALWAYS_CONFIRM), pays(5)
    await client.host("bank", [till.tool]).start()
    waiting = []
    for _ in range(RUNS):
        async with asyncio.timeout(30):
            run = await client.run("pay", toolsets=["bank"])
            events = aiter(run)
            while not (event := await anext(events)).HasField("approval_requested"):
                pass
        waiting.append((run, events, event.approval_requested.approval_id))
    await asyncio.gather(*(client.approve(approval_id) for _, _, approval_id in waiting))
    assert [(await run.result()).text for run, _, _ in waiting] == ["paid"] * RUNS
    assert till.paid == [5] * RUNS


def test_nginx_may_open_a_file_for_each_connection():
    """A container's own limit may be 1,024."""
    numbers = dict(re.findall(r"(worker_\w+) (\d+);", SHIPPED.read_text()))
    assert int(numbers["worker_rlimit_nofile"]) > int(numbers["worker_connections"])
