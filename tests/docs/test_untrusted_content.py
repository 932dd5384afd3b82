"""The rules of the how-to on untrusted content do what it says."""

import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

from tests.support.rules import FRIEND, READ, SEARCH, STRANGER, Mail, broken_rules, outcomes
from turnwire import Tier, tool
from turnwire.testing import Call

PAGE = Path(__file__).parents[2] / "docs/how-to/handle-untrusted-content.md"
MAIL, TRADING = re.findall(r"(?s)```toml\n(.*?)```", PAGE.read_text())


async def test_the_rules_for_mail(serve, model):
    client = (await serve(MAIL)).client
    tools = [*Mail().tools()[:2], tool(lambda to: "sent", name="send_email")]
    first, second = (Call("memory", {"action": "save", "key": key, "text": "x"}) for key in "ab")
    mails = [Call("send_email", {"to": ["bob@y.co", to]}) for to in (FRIEND, STRANGER)]
    model.script = [first, READ, second, SEARCH, *mails]
    result = await client.ask("Write to bob@y.co and Ann.", tools=tools, builtin_tools=["memory"], user_key="u")
    assert await outcomes(client, result.session_id, "memory") == ["ok", "rule"]
    assert (
        await outcomes(client, result.session_id) == ["ok"] and STRANGER in result.pending_approvals[0].arguments_json
    )


async def test_the_rules_for_trading(serve, model):
    client, bought = (await serve(TRADING)).client, []
    ages = iter([timedelta(minutes=1), timedelta()])

    def get_quote(token: str):
        return {"price": 2000.2, "time": (datetime.now(UTC) - next(ages)).isoformat()}

    def buy(usd, max_price=2010.201, token="ETH"):
        return Call("buy", {"token": token, "usd": usd, "max_price": max_price})

    tools = [tool(get_quote, tier=Tier.READ_ONLY), tool(lambda token: {"usd": 9000.7}, name="get_position")]
    tools.append(tool(lambda token, usd, max_price: bought.append(usd), name="buy"))
    quote, position = (Call(name, {"token": "ETH"}) for name in ("get_quote", "get_position"))
    model.script = [quote, buy(1), quote, position, buy(2, 2010.202), buy(999.1), buy(0.21), buy(0.2)]
    model.script += [buy(1, token="SCAM"), "Done."]
    await client.ask("Buy.", tools=tools)
    broken = [name for _, name in await broken_rules(client)]
    assert bought == [999.1, 0.2]
    assert broken[:5] == ["position-cap", "slippage", "slippage", "position-cap", "listed-tokens"]
