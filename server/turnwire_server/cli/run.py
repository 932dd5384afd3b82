"""`turnwire run`: starts one run from a prompt, and follows it to its end or stores it for later."""

import asyncio
import re
import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from turnwire import Document, Image
from turnwire_server.cli.agent_flags import DEFAULT_AGENT, AgentFlags, naming_flags
from turnwire_server.cli.connecting import EMBEDDED, Target
from turnwire_server.cli.durations import duration_of
from turnwire_server.cli.following import follow
from turnwire_server.cli.terminal import Exit, note, show, show_json
from turnwire_server.util.errors import ConfigError

MAX_INPUT_BYTES = 32 << 20


def _is_no_flag(_: object, prompt: str | None) -> None:
    """The prompt may be `-`, so the parser takes a misspelt flag for it too."""
    if prompt and re.fullmatch(r"--?[a-zA-Z]\S*", prompt):
        raise ValueError("There is no such option.")


def run(
    prompt: Annotated[str | None, Parameter(allow_leading_hyphen=True, validator=_is_no_flag)] = None,
    /,
    *,
    flags: AgentFlags = DEFAULT_AGENT,
    image: list[Path] | None = None,
    document: list[Path] | None = None,
    on_busy: Literal["reject", "steer", "queue", "interrupt", "aside"] | None = None,
    start_after: Annotated[str | None, Parameter(metavar="DURATION")] = None,
    start_at: Annotated[datetime | None, Parameter(metavar="TIME")] = None,
    json: bool = False,
    target: Target = EMBEDDED,
) -> Exit:
    """Run an agent on one prompt.

    Parameters
    ----------
    prompt
        What to ask, or `-` to read it from stdin. With none, `--session` continues a paused run.
    image
        A PNG, JPEG, GIF, WebP or HEIC file to send with it. Repeat it for more.
    document
        A PDF, xlsx, docx or text file to send with it. Repeat it for more.
    on_busy
        What to do if the session has a live run. The default is reject, and a later start always queues.
    start_after
        Store the run to begin in 30s, 15m, 12h, 3d or 2w, and print its id.
    start_at
        The same, for a time such as 2026-03-01T14:30. With no zone, it is local.
    json
        Print one event a line, in protobuf JSON.
    """
    if prompt is None and not (flags.session or flags.session_key or image or document):
        raise ConfigError('give a prompt, as in `turnwire run "What is 6 times 7?"`, or `-` to read it from stdin')
    delay = duration_of(start_after or "")
    if start_after is not None and delay is None:
        raise ConfigError("write --start-after as a number and a unit, such as 30s, 15m, 12h, 3d or 2w")
    if start_after and start_at:
        raise ConfigError("give --start-after or --start-at, not both")
    # Before there is an event loop, so that Ctrl-C interrupts the reading.
    text = decoded(sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)) if prompt == "-" else prompt
    if text is not None and not text.strip():
        raise ConfigError("the prompt is empty")
    files: list[Image | Document] = [*map(Image.from_file, image or ()), *map(Document.from_file, document or ())]
    content = [text, *files] if text else files

    async def start_and_follow() -> Exit:
        async with flags.connect(target) as client:
            return await follow(client, await flags.start(client, content, on_busy=on_busy), target, json=json)

    async def store_for_later() -> Exit:
        options = flags.options()
        options["on_busy"] = on_busy
        async with flags.connect(target) as client:
            with naming_flags():
                ack = await client.start(content, start_after=delay, start_at=start_at, **options)
        if json:
            show_json(ack)
        else:
            show(ack.run_id)
        note(f"session {ack.session_id}")
        if not target.server:
            note("The run begins only while `turnwire serve` is running on this database.", "yellow")
        return Exit.OK

    return asyncio.run(store_for_later() if start_after or start_at else start_and_follow())


def decoded(stdin: bytes) -> str:
    if len(stdin) > MAX_INPUT_BYTES:
        raise ConfigError(f"stdin is over the limit of {MAX_INPUT_BYTES >> 20} MiB")
    try:
        return stdin.decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeDecodeError:
        raise ConfigError("stdin is not UTF-8 text") from None
