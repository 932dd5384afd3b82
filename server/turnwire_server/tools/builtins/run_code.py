"""Runs a model's Python over its session's results and attachments."""

import asyncio
from importlib.util import find_spec
from typing import Any

from turnwire_server.tools.builtins.definition import define
from turnwire_server.tools.earlier_results import EarlierResults
from turnwire_server.tools.source import Answered, Delivery, Stopped, text_answer
from turnwire_server.util.errors import invalid
from turnwire_server.util.fairness import Pool

MAX_CODE_LENGTH = 50_000

DEFINITION = define(
    "run_code",
    "Run Python, and get what it prints and its last value. In it, result(n) is the whole text of this conversation's "
    "nth tool result (-1 is the latest), and document(name) that of an attachment. It can import csv, decimal, json, "
    "re, math, statistics and datetime, but not io or pandas. It has no files or network, and keeps no variables.",
    {"code": {"type": "string", "description": "For example: len(result(-1).splitlines())"}},
    ["code"],
    intent="Run code",
)


def check_installed() -> None:
    if find_spec("pydantic_monty") is None:
        raise invalid("agent.builtin_tools", "run_code needs pydantic-monty; install Turnwire with its extra, `code`")


async def run(sandboxes: Pool, delivery: Delivery, earlier: EarlierResults, code: str) -> Answered | Stopped:
    if len(code) > MAX_CODE_LENGTH:
        return text_answer(f"Not run: the code is over {MAX_CODE_LENGTH:,} characters.", is_error=True)
    check_installed()  # Another replica may have planned the run.
    from turnwire_server.tools.sandbox import Sandbox

    async def in_turn() -> Answered:
        async with sandboxes.slot(delivery.attempt.turn_taker):
            text, has_failed = await Sandbox(earlier).run(code)
        return text_answer(text, is_error=has_failed)

    running = asyncio.create_task(in_turn())
    try:
        either: list[asyncio.Future[Any]] = [running, delivery.interrupted]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return running.result() if running.done() else Stopped()
    finally:
        running.cancel()
        await asyncio.wait([running])
