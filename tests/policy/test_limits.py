import asyncio
from collections import Counter

from tests.support.clock import ManualClock
from tests.support.events import of, replay, results
from tests.support.gating import Till, gate_of, outcome, pays, principal
from turnwire import Client, tool
from turnwire import v1 as pb

DAY = 24 * 3600


def rule(limits, match="pay", argument="cents"):
    return f'[[tool_rules]]\nmatch = "{match}"\nlimit = {{ argument = "{argument}", {limits} }}\n'


async def pay(client, till, cents, name="pay"):
    return outcome(await client.invoke(name, {"cents": cents}, tools=[till.tool]))


async def test_only_a_plain_amount_within_the_limit_passes(serve):
    client = (await serve(rule("per_call = 10.5", argument="sum.usd"))).client

    @tool(name="pay", lenient=True)
    async def take(sum: object = None) -> str:
        return "paid"

    async def send(arguments_json):
        request = pb.InvokeRequest(agent=pb.Agent(toolsets=["shop"]), tool_name="pay", arguments_json=arguments_json)
        return gate_of((await client.stubs.tool.Invoke(request)).result)

    await client.host("shop", [take]).start()

    for amount in ("0", "10.5", "10.50", "1e1", '"3.20"'):
        assert await send(f'{{"sum": {{"usd": {amount}}}}}') == "ok", amount
    over = ("10.500000000000000000000000000001", "11", "2e1", "1e99", "1e100", "9" * 50)
    for amount in (*over, "-1", "null", "true", "[1]", '""', '"NaN"', '"Infinity"', '"1_0"', '" 1"', '"１"'):
        assert await send(f'{{"sum": {{"usd": {amount}}}}}') == "limit", amount
    for missing in ("{}", '{"sum": 1}', '{"sum": {}}', '{"sum.usd": 1}'):
        assert await send(missing) == "limit", missing
    for unreadable in ('{"sum": {"usd": NaN}}', '{"sum": {"usd": 1e999}}', '{"sum": {"usd": 99, "usd": 1}}'):
        assert await send(unreadable) == "error", unreadable


async def test_a_daily_limit_holds_under_concurrent_runs_on_two_servers(serve):
    clients, till = [(await serve(rule("per_day = 100"))).client for _ in range(2)], Till()
    outcomes = await asyncio.gather(*(pay(clients[number % 2], till, 7) for number in range(30)))
    assert (Counter(outcomes), sum(till.paid)) == ({"ok": 14, "limit": 16}, 98)
    assert [await pay(clients[0], till, 3), await pay(clients[0], till, 2)] == ["limit", "ok"]


async def test_calls_of_one_step_share_what_is_left(serve, model):
    client, till, model.script = (await serve(rule("per_day = 10"))).client, Till(), pays(6, 5, 4, 1)
    result = await client.ask("go", tools=[till.tool])
    assert Counter(map(gate_of, results(await replay(client, result.session_id)))) == {"ok": 2, "limit": 2}
    assert sorted(till.paid) == [4, 6]
    assert "daily limit of 10, of which 0 is left" in result.text


async def test_the_total_survives_a_restart_and_a_delete_and_starts_again_at_midnight_utc(serve):
    clock, till = ManualClock(20_000 * DAY - 1.0), Till()
    service = await serve(rule("per_day = 10"), clock=clock)
    spent = await service.client.invoke("pay", {"cents": 10}, tools=[till.tool])
    await service.client.delete_session(spent.session_id)
    await service.restart()
    assert await pay(service.client, till, 1) == "limit"
    clock.advance(1)
    assert [await pay(service.client, till, 10), await pay(service.client, till, 1)] == ["ok", "limit"]


async def test_matching_tools_share_a_total_that_is_debited_once_and_is_each_tenants_own(serve):
    rules = rule("per_day = 50", "pay*") + rule("per_day = 10", "pay*") + rule("per_day = 3", "pay_card")
    service = await serve(rules + principal("ann", "a") + principal("bob", "b"), token="ann")
    cash, card = Till(), Till("pay_card")
    assert await pay(service.client, card, 4, "pay_card") == "limit"
    assert [await pay(service.client, cash, 7), await pay(service.client, card, 3, "pay_card")] == ["ok", "ok"]
    assert await pay(service.client, cash, 1) == "limit"
    async with Client(service.address, token="bob") as bob:
        assert await pay(bob, cash, 10) == "ok"


async def test_a_call_that_is_delivered_again_or_a_repeated_request_is_debited_once(serve):
    service = await serve("[timeouts]\nhost_reconnect = 0.05\n" + rule("per_day = 10"))
    client, till, reached = service.client, Till(idempotent=True), asyncio.Event()

    @tool(name="pay", idempotent=True)
    async def stuck(cents: int = 0) -> str:
        reached.set()
        await asyncio.Future()

    def invoke(cents, request_id=None):
        return client.invoke("pay", {"cents": cents}, toolsets=["shop"], request_id=request_id)

    doomed = Client(service.address)
    await doomed.host("shop", [stuck]).start()
    invoking = asyncio.create_task(invoke(6, "first"))
    await reached.wait()
    await doomed.close(grace=0)
    async with client.host("shop", [till.tool]):
        result = await invoking
        assert (await invoke(6, "first")).run_id == result.run_id
        assert [outcome(result), outcome(await invoke(4)), outcome(await invoke(1))] == ["ok", "ok", "limit"]
    assert [each.delivery for each in of(await replay(client, result.session_id), "tool_dispatched")] == [1, 2]
    assert till.paid == [6, 4]


async def test_the_limit_judges_the_arguments_that_a_hook_wrote(serve):
    client, till = (await serve(rule("per_call = 10"))).client, Till()
    result = await client.invoke("pay", {"cents": 1}, tools=[till.tool], before_tool=lambda call: {"cents": 11})
    assert (outcome(result), till.paid) == ("limit", [])
