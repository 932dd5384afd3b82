import asyncio
import sys
from types import SimpleNamespace

import pytest

from tests.support.events import replay
from tests.support.promises import check
from turnwire import tool
from turnwire import v1 as pb


@pytest.fixture
def finish():
    """`await finish(client, run)` waits for a run or takes a result, and holds its session to the promises.

    The result gains the run's `events` and its `reason` as a word.
    """

    async def checked(client, run, **options):
        result = await run.result() if hasattr(run, "result") else run
        events = await replay(client, result.session_id)
        check(events, **options)
        result.events = [event for event in events if event.run_id == result.run_id]
        result.reason = pb.StopReason.Name(result.receipt.stop_reason).removeprefix("STOP_REASON_").lower()
        return result

    return checked


@pytest.fixture
def ask(finish):
    """`await ask(client, ...)` is `client.ask` and then `finish`."""

    async def checked(client, text="go", **options):
        return await finish(client, await client.ask(text, **options))

    return checked


@pytest.fixture
def plugged(serve, monkeypatch):
    """`await plugged(extra_toml, hook=function)` gives a client of a server with that plugin."""

    async def start(extra="", **hooks):
        monkeypatch.setitem(sys.modules, "a_plugin", SimpleNamespace(**hooks))
        return (await serve(f'plugins = ["a_plugin"]\n{extra}')).client

    return start


@pytest.fixture
def as_preset(serve, model):
    """`await as_preset("openai", extra_toml)` gives a client of a server whose provider `p` is the scripted model."""

    async def start(preset, extra=""):
        section = f'[providers.p]\npreset = "{preset}"\nbase_url = "{model.base_url}"\napi_keys = ["key"]'
        return (await serve(f"{section}\n{extra}")).client

    return start


@pytest.fixture
def held():
    """`held(name, **options)` is a tool that sets `began`, waits for `release`, and notes if it is `cancelled`."""

    def make(name="slow", **options):
        async def wait() -> str:
            made.began.set()
            try:
                await made.release.wait()
            except asyncio.CancelledError:
                made.cancelled = True
                raise
            return f"{name} is done"

        made = tool(wait, name=name, **options)
        made.began, made.release, made.cancelled = asyncio.Event(), asyncio.Event(), False
        return made

    return make


@pytest.fixture
def echo():
    """A tool that notes each text in its `heard`."""

    @tool
    async def echo(text: str = "") -> str:
        """Say it back."""
        echo.heard.append(text)
        return f"echo: {text}"

    echo.heard = []
    return echo
