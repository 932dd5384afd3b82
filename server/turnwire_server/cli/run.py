"""`turnwire run`: starts one run from a prompt, and follows it to its end."""

import asyncio
import re
import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from turnwire import Document, Image
from turnwire_server.cli.agent_flags import DEFAULT_AGENT, AgentFlags
from turnwire_server.cli.connecting import EMBEDDED, Target
from turnwire_server.cli.following import follow
from turnwire_server.cli.terminal import Exit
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
    on_busy: Literal["reject", "steer", "queue", "interrupt", "aside"] = "reject",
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
        What to do if the session has a live run.
    json
        Print one event a line, in protobuf JSON.
    """
    if prompt is None and not (flags.session or flags.session_key or image or document):
        raise ConfigError('give a prompt, as in `turnwire run "What is 6 times 7?"`, or `-` to read it from stdin')
    # Before there is an event loop, so that Ctrl-C interrupts the reading.
    text = decoded(sys.stdin.buffer.read(MAX_INPUT_BYTES + 1)) if prompt == "-" else prompt
    if text is not None and not text.strip():
        raise ConfigError("the prompt is empty")
    files: list[Image | Document] = [*map(Image.from_file, image or ()), *map(Document.from_file, document or ())]
    content = [text, *files] if text else files

    async def start_and_follow() -> Exit:
        async with flags.connect(target) as client:
            return await follow(client, await flags.start(client, content, on_busy=on_busy), target, json=json)

    return asyncio.run(start_and_follow())


def decoded(stdin: bytes) -> str:
    if len(stdin) > MAX_INPUT_BYTES:
        raise ConfigError(f"stdin is over the limit of {MAX_INPUT_BYTES >> 20} MiB")
    try:
        return stdin.decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeDecodeError:
        raise ConfigError("stdin is not UTF-8 text") from None
