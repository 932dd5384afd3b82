"""Runs a model's Python over its session's results and attachments."""

from importlib.util import find_spec

from turnwire_server.tools.builtins.definition import define
from turnwire_server.tools.earlier_results import EarlierResults
from turnwire_server.tools.source import Answered, Delivery, text_answer
from turnwire_server.util.errors import invalid
from turnwire_server.util.fairness import Pool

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


async def run(sandboxes: Pool, delivery: Delivery, earlier: EarlierResults, code: str) -> Answered:
    return text_answer("Not run: this server cannot run code.", is_error=True)
