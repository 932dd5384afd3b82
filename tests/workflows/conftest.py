import asyncio
from collections import defaultdict

import pytest

from turnwire import Tier, tool
from turnwire import v1 as pb


@pytest.fixture
def write(tmp_path):
    """`write(name=text)` saves workflows, and gives the line of config that loads them."""

    def save(**files):
        folder = tmp_path / "workflows"
        folder.mkdir(exist_ok=True)
        for name, text in files.items():
            (folder / f"{name}.toml").write_text(text, encoding="utf-8")
        return 'workflows = ["workflows"]\n'

    return save


class Bank:
    """The tools of the toolset `bank`. `hold` runs until `release` is set."""

    def __init__(self):
        self.calls = defaultdict(list)
        self.holding, self.release = asyncio.Event(), asyncio.Event()

        @tool(tier=Tier.READ_ONLY)
        async def echo(value: object) -> object:
            self.calls["echo"].append(value)
            return value

        @tool
        async def book(entry: str) -> str:
            self.calls["book"].append(entry)
            return "booked"

        @tool
        async def hold() -> str:
            self.calls["hold"].append(True)
            self.holding.set()
            await self.release.wait()
            return "released"

        @tool
        async def broken() -> str:
            raise RuntimeError("the ledger is locked")

        @tool(tier=Tier.ALWAYS_CONFIRM)
        async def refund(cents: int) -> str:
            self.calls["refund"].append(cents)
            return "paid"

        @tool(tier=Tier.MANUAL_ONLY)
        async def close_account() -> str:
            self.calls["close_account"].append(True)
            return "closed"

        @tool
        async def partial() -> pb.ToolOutput:
            return pb.ToolOutput(content=[pb.Block(text="the first rows")], truncated=True)

        self.tools = [partial, echo, book, hold, broken, refund, close_account]


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
async def start(serve, write, bank):
    """`await start(text, config)` serves one workflow, `flow`, and hosts the bank."""

    async def started(text, config="", **options):
        service = await serve(write(flow=f'toolsets = ["bank"]\n{text}') + config, **options)
        await service.client.host("bank", bank.tools).__aenter__()
        return service

    return started
