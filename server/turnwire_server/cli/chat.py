"""`turnwire chat`: keeps one session over many turns. On a terminal, conversation.py takes over."""

import asyncio
import sys
from collections.abc import AsyncIterator
from concurrent.futures import Future
from dataclasses import replace
from threading import Thread

from turnwire import Client
from turnwire_server.cli.agent_flags import DEFAULT_AGENT, AgentFlags
from turnwire_server.cli.connecting import EMBEDDED, Target
from turnwire_server.cli.following import Follower
from turnwire_server.cli.run import MAX_INPUT_BYTES, decoded
from turnwire_server.cli.terminal import Exit, note
from turnwire_server.cli.views import view_for_stdout


async def chat(*, flags: AgentFlags = DEFAULT_AGENT, target: Target = EMBEDDED) -> Exit:
    """Talk with an agent, and steer it while it works."""
    async with flags.connect(target) as client:
        if flags.session:
            await client.get_session(flags.session)
        if sys.stdin.isatty() and sys.stdout.isatty():
            from turnwire_server.cli.conversation import Conversation

            return await Conversation(client, flags).until_closed()
        return await _turn_by_turn(client, flags, target)


async def _turn_by_turn(client: Client, flags: AgentFlags, target: Target) -> Exit:
    """Each line is a turn. It stops at one that does not complete, since the later ones may rest on it."""
    code = Exit.OK
    async for line in _lines():
        if line.strip() == "/exit":
            break
        if line.strip():
            run = await flags.start(client, line)
            flags = replace(flags, session=run.session_id, session_key=None)
            if code := await Follower(client, run, target, view_for_stdout()).until_ended():
                break
    if flags.session:
        note(f"session {flags.session}")
    return code


async def _lines() -> AsyncIterator[str]:
    """Reads on daemon threads: the embedded server shares this loop, and Ctrl-C must not wait for a line."""
    stdin = open(0, "rb", closefd=False)  # noqa: SIM115  Python aborts at exit if a thread still holds sys.stdin.

    def read(into: Future[bytes]) -> None:
        try:
            into.set_result(stdin.readline(MAX_INPUT_BYTES + 1))
        except OSError as error:
            into.set_exception(error)

    while True:
        reading: Future[bytes] = Future()
        reading.set_running_or_notify_cancel()
        Thread(target=read, args=[reading], daemon=True).start()
        if not (line := await asyncio.wrap_future(reading)):
            return
        yield decoded(line)
