import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import troubles
from tests.support.gating import principal
from tests.support.web import ANY_PORT, JWT, http_client, signed
from turnwire import Client
from turnwire.testing import Call, Reply, Usage

METRICS = '[metrics]\ntoken = "scraper"\n'


async def scrape(service, token=None):
    """Gives a function that sums the samples of a name which have all of some label values."""
    async with http_client(service, token) as http:
        page = (await http.get("/metrics")).raise_for_status().text
    assert "private" not in page
    samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]

    def total(name, *values):
        found = [each.value for each in samples if each.name == name and set(values) <= set(each.labels.values())]
        return sum(found) if found else None

    return total


async def test_metrics_count_each_tenants_runs_waits_hosts_tokens_and_cost(serve, model):
    tenants = principal("ann", "acme") + principal("bob", "bolt")
    service = await serve(troubles.CONFIG + tenants + METRICS, token="ann", http=ANY_PORT)
    unknown, _ = await troubles.make_trouble(service.client, model)
    async with Client(service.address, token="bob") as bob:
        await bob.invoke("calculator", {"expression": "1"}, builtin_tools=["calculator"])

    total = await scrape(service, "scraper")
    for state in ("awaiting_approval", "awaiting_result", "dead_letter"):
        assert (total("turnwire_runs", "acme", state), total("turnwire_runs", "bolt", state)) == (1, 0)
    assert total("turnwire_runs", "ready") == 0
    for kind in ("approval", "result", "unknown_outcome"):
        assert (total("turnwire_waits", "acme", kind), total("turnwire_waits", "bolt", kind)) == (1, 0)
        assert 0 < total("turnwire_wait_age_seconds", "acme", kind) < 3600
    assert (total("turnwire_hosts", "acme"), total("turnwire_hosts", "bolt")) == (1, 0)
    assert total("turnwire_run_duration_seconds_count", "acme", "dead_letter") == 1
    assert total("turnwire_run_duration_seconds_count", "completed") == 2
    assert total("gen_ai_client_inference_usage_input_tokens_total", "acme", "m") == 3000
    assert total("turnwire_cost_total", "acme") == pytest.approx(float(unknown.receipt.cost.usd)) == 0.033
    assert total("gen_ai_client_operation_duration_seconds_count", "acme", "m") == 4
    assert total("turnwire_tool_duration_seconds_count", "wire", "unknown") == 1
    assert total("turnwire_retries_total", "acme", "capacity") == 1
    assert (total("turnwire_healthy"), total("turnwire_reload_failed")) == (2, 0)

    [call] = [call async for call in service.client.list_calls() if call.tool_name == "wire"]
    await service.client.resolve_call(call.session_id, call.call_id, "it was sent")
    total = await scrape(service, "scraper")
    assert total("turnwire_waits", "unknown_outcome") == total("turnwire_wait_age_seconds", "unknown_outcome") == 0


async def test_a_sub_agents_tokens_count_once(serve, model):
    service, usage = await serve(http=ANY_PORT), Usage(100, 1)
    delegating = Reply(calls=[Call("delegate", {"task": "look"})], usage=usage)
    model.script = [delegating, Reply("found", usage=usage), Reply("done", usage=usage)]
    result = await service.client.ask("go", builtin_tools=["delegate"])
    total = await scrape(service)
    assert total("gen_ai_client_inference_usage_input_tokens_total") == result.receipt.usage.input_tokens == 300


@pytest.mark.parametrize(
    ("config", "token", "status"),
    [
        ("", None, 200),
        (METRICS, None, 401),
        (principal("ann"), "ann", 401),
        (principal("ann") + METRICS, "ann", 401),
        (JWT, None, 401),
        (JWT + METRICS, signed("ann", "admin read metrics"), 401),
    ],
    ids=["open", "no token", "no section", "an admin", "jwt", "a signed token"],
)
async def test_where_there_are_credentials_metrics_need_their_own(serve, config, token, status):
    async with http_client(await serve(config, http=ANY_PORT), token) as http:
        assert (await http.get("/metrics")).status_code == status


async def test_the_token_for_metrics_opens_nothing_else(serve):
    service = await serve(principal("ann") + METRICS, http=ANY_PORT)
    async with http_client(service, "scraper") as http:
        assert (await http.post("/turnwire.v1.SessionService/ListSessions", json={})).status_code == 401
    assert (await scrape(service, "scraper"))("turnwire_credentials_refused_total") == 1
