"""Runs Python in Monty, an interpreter with no files or network. It is an optional extra, so import this late.

Each run has a process of its own, which takes a few milliseconds to start, so nothing is left for the next.
"""

import ast
import asyncio
import os
import warnings
from contextlib import suppress
from typing import Any

import pydantic_monty as monty

from turnwire_server.tools.earlier_results import EarlierResults, Unreadable

SECONDS = 10
SECONDS_WITH_READS = 30
MEMORY_BYTES = 512 << 20
MAX_OUTPUT_LENGTH = 50_000
MAX_ERROR_LENGTH = 2000
NICENESS = 10
_PRELUDE = """
def result(n=-1): return _result(int(n))
def document(name): return _document(str(name))
def _show(value):
    if value is not None: print(value)
"""


class Sandbox:
    """One run of some code."""

    def __init__(self, earlier: EarlierResults) -> None:
        self._earlier = earlier
        self._printed: list[str] = []
        self._room = MAX_OUTPUT_LENGTH
        self._deadline = asyncio.timeout(SECONDS_WITH_READS)

    async def run(self, code: str) -> tuple[str, bool]:
        """What it printed, with its last value or its error; and whether it failed."""
        problem = ""
        try:
            async with self._deadline:
                await self._feed(_showing_last_value(code))
        except TimeoutError:
            problem = f"The code was stopped: with what it read, it took over {SECONDS_WITH_READS} s."
        except monty.MontyError as error:
            problem = _explained(error)
        if self._room < 0:
            problem = f"The code was stopped: its output is over {MAX_OUTPUT_LENGTH:,} characters. Print less."
        cuts = (f"[A part of result {each} was lost at a limit.]" for each in sorted(self._earlier.cut_numbers))
        text = "\n".join(filter(None, ("".join(self._printed).removesuffix("\n"), problem, *cuts)))
        return text or "The code printed nothing, and its last line has no value.", bool(problem)

    async def _feed(self, code: str) -> None:
        limits = monty.ResourceLimits(max_feed_duration_secs=SECONDS, max_memory=MEMORY_BYTES)
        async with (
            monty.AsyncMonty(min_processes=0, max_processes=1) as pool,
            pool.checkout(limits=limits, os_policy={"sleep": "zero"}) as session,
        ):
            await session.feed_run(_PRELUDE)
            if pid := session.worker_pid:
                with suppress(OSError):  # So that the server comes first for the CPU.
                    os.setpriority(os.PRIO_PROCESS, pid, NICENESS)
            # Monty's own way to call a coroutine would make the code await it.
            paused = await session.feed_start(code, print_callback=self._print)
            while not isinstance(paused, monty.MontyComplete):
                if isinstance(paused, monty.AsyncFunctionSnapshot) and paused.function_name in ("_result", "_document"):
                    paused = await paused.resume(await self._read(paused.function_name, paused.args))
                else:
                    paused = await paused.resume_auto()

    async def _read(self, function: str, arguments: tuple[Any, ...]) -> monty.ExternalResult:
        try:
            match function, arguments:
                case "_result", (int(n),) if n.bit_length() < 64:
                    return {"return_value": await self._earlier.result(n)}
                case "_document", (str(name),):
                    return {"return_value": await self._earlier.document(name)}
        except Unreadable as problem:
            return {"exception": LookupError(str(problem))}
        return {"exception": ValueError("give a result's number, or an attachment's name")}

    def _print(self, stream: str, text: str) -> None:
        if self._room >= 0:
            self._printed.append(text[: self._room])
            self._room -= len(text)
            if self._room < 0 and not self._deadline.expired():
                self._deadline.reschedule(0)


def _showing_last_value(code: str) -> str:
    """The code prints that itself. Written out here, a huge value would cost the server's time and memory."""
    last = None
    with warnings.catch_warnings(action="ignore"), suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        last = ast.parse(code).body[-1:]
    if last and isinstance(value := last[0], ast.Expr) and value.end_lineno and value.end_col_offset:
        lines = code.encode().splitlines(keepends=True)
        start = sum(map(len, lines[: value.lineno - 1])) + value.col_offset
        end = sum(map(len, lines[: value.end_lineno - 1])) + value.end_col_offset
        whole = b"".join(lines)
        return (b"%b_show((%b))%b" % (whole[:start], whole[start:end], whole[end:])).decode()
    return f"{code}\nNone"


def _explained(error: monty.MontyError) -> str:
    if isinstance(error, monty.MontyCrashedError):
        return f"The code was stopped: it ran for over {SECONDS} s." if error.timed_out else "The sandbox crashed."
    text = error.display() if isinstance(error, monty.MontySyntaxError | monty.MontyRuntimeError) else str(error)
    if "No module named 'io'" in text:
        text += "\nIn place of io.StringIO(text), use text.splitlines()."
    half = MAX_ERROR_LENGTH // 2
    return text if len(text) <= MAX_ERROR_LENGTH else f"{text[:half]}\n[…]\n{text[-half:]}"
