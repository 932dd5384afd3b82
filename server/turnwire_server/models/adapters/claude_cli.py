"""The `claude` command as a plain text model: one process for each call, with everything else that it can do off."""

import asyncio
import os
import re
import shutil
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

import orjson

from turnwire import v1 as pb
from turnwire_server.models.adapters.anthropic import MessagesParser, image_part
from turnwire_server.models.adapters.stream_parser import Json, is_object
from turnwire_server.models.errors import classify
from turnwire_server.models.interface import MAX_REPLY_BYTES, Listener, ModelError, ModelRequest, Reply, Turn
from turnwire_server.models.keys.pool import Key
from turnwire_server.models.settings import ProviderSettings
from turnwire_server.session import documents
from turnwire_server.util.retry_after import as_wait

MAX_LINE_BYTES = 8 * MAX_REPLY_BYTES
"""A whole reply comes again as one line, with JSON's escapes."""
EXIT_SECONDS = 2
_STDERR_BYTES = 600

_FLAGS = (
    *("-p", "--verbose", "--include-partial-messages"),
    *("--input-format", "stream-json", "--output-format", "stream-json"),
    *("--tools", "", "--setting-sources", "", "--max-turns", "1"),
    *("--strict-mcp-config", "--disable-slash-commands", "--no-session-persistence"),
)
_ENVIRONMENT = {
    # Otherwise "@/some/path" in a message would read that file from the server's disk.
    "CLAUDE_CODE_DISABLE_ATTACHMENTS": "1",
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
    "CLAUDE_CODE_DISABLE_CLAUDE_MDS": "1",
    # Retries and compaction are the loop's business.
    "CLAUDE_CODE_MAX_RETRIES": "0",
    "CLAUDE_CODE_DISABLE_NONSTREAMING_FALLBACK": "1",
    "DISABLE_AUTO_COMPACT": "1",
}
_API_KEYS = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")
"""The command would bill these instead of the subscription."""
_FRAMING = "The conversation comes in <user> and <assistant> tags. Write the assistant's next message, without a tag."
_ROLE_TAG = re.compile(r"<(?=/?(?:user|assistant)>)", re.IGNORECASE)
_STATUSES = {
    "authentication_failed": 401,
    "billing_error": 402,
    "model_not_found": 404,
    "rate_limit": 429,
    "invalid_request": 400,
}
_LOGGED_OUT = re.compile(r"not logged in|/login", re.IGNORECASE)


class ClaudeCli:
    """Asks one model through the command, which signs in by itself and so needs no key."""

    def __init__(self, name: str, settings: ProviderSettings) -> None:
        self._model = name.partition(":")[2]
        self._settings = settings

    def digest(self, request: ModelRequest) -> bytes:
        return sha256(b"".join(block.SerializeToString() for turn in request.turns for block in turn.blocks)).digest()

    async def send(self, key: Key, request: ModelRequest, listener: Listener) -> Reply:
        """`request` holds no tools, calls or results: the text protocol has turned them into text."""
        # The folder is empty but for our files, so the command finds no project to read.
        with TemporaryDirectory(prefix="turnwire-claude-", ignore_cleanup_errors=True) as folder:
            process = await _start(self._settings.command, self._model, request, Path(folder))
            assert process.stdout and process.stderr
            stderr_tail = asyncio.create_task(_tail(process.stderr))
            try:
                reply = await _Output(listener).read(process.stdout, self._settings.idle_seconds)
                if reply is None or reply.stop == pb.MODEL_STOP_END:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(EXIT_SECONDS):
                            await process.wait()
                            await asyncio.wait([stderr_tail])
                if reply is None:
                    raise _ended_early(process.returncode, stderr_tail.result() if stderr_tail.done() else "")
                return reply
            finally:
                _kill(process)
                stderr_tail.cancel()
                with suppress(TimeoutError):
                    async with asyncio.timeout(EXIT_SECONDS):
                        await asyncio.wait([stderr_tail])
                        await process.communicate()  # Its pipes close only once they are read to the end.


async def _start(command: Sequence[str], model: str, request: ModelRequest, folder: Path) -> asyncio.subprocess.Process:
    if not (program := shutil.which(command[0])):
        problem = f"the command {command[0]!r} was not found: install Claude Code, or set the provider's `command`"
        raise ModelError(pb.FAILURE_CAUSE_NOT_FOUND, problem)
    system = folder / "system.txt"
    prompt = folder / "prompt.jsonl"
    # With "=", no value can be taken for an option.
    options = [f"--model={model}", f"--system-prompt-file={system}"]
    if request.reasoning_effort not in (None, "none"):
        options.append(f"--effort={'low' if request.reasoning_effort == 'minimal' else request.reasoning_effort}")
    environment = {name: value for name, value in os.environ.items() if name not in _API_KEYS} | _ENVIRONMENT
    if request.max_output_tokens:
        environment["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = str(request.max_output_tokens)
    content = [part for turn in request.turns for part in _parts(turn)]
    try:
        system.write_bytes("\n\n".join([*request.system, _FRAMING]).encode())
        prompt.write_bytes(orjson.dumps({"type": "user", "message": {"role": "user", "content": content}}) + b"\n")
        with prompt.open("rb") as stdin:
            return await asyncio.create_subprocess_exec(
                *(os.path.abspath(program), *command[1:], *_FLAGS, *options),
                stdin=stdin,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                cwd=folder,
                env=environment,
                limit=MAX_LINE_BYTES,
                start_new_session=True,
            )
    except (OSError, ValueError) as error:
        raise ModelError(pb.FAILURE_CAUSE_TRANSPORT, f"{program} could not be started: {error}") from None


def _parts(turn: Turn) -> Iterator[Json]:
    """The command takes only user messages, so the history goes as a transcript."""
    texts = (documents.as_text(block.document) if block.HasField("document") else block.text for block in turn.blocks)
    text = "\n".join(_ROLE_TAG.sub("&lt;", text) for text in texts if text)
    for block in turn.blocks:
        if block.HasField("image"):
            yield image_part(block.image)
    yield {"type": "text", "text": f"<{turn.role}>\n{text}\n</{turn.role}>"}


class _Output:
    """The command's lines of JSON, which wrap the events of Anthropic's API."""

    def __init__(self, listener: Listener) -> None:
        self._parser = MessagesParser(listener)
        self._status = 0
        self._retry_after: float | None = None

    async def read(self, stdout: asyncio.StreamReader, idle_seconds: float) -> Reply | None:
        """None if the output ends with no result."""
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(idle_seconds) as deadline:
                async for line in stdout:
                    size = self._parser.size
                    if is_object(text := line.decode(errors="replace")) and (reply := self._take(orjson.loads(text))):
                        return reply
                    if self._parser.size != size:
                        deadline.reschedule(loop.time() + idle_seconds)
        except TimeoutError:
            raise ModelError(pb.FAILURE_CAUSE_TIMEOUT, f"the command sent no content for {idle_seconds:g} s") from None
        except (ValueError, TypeError, AttributeError) as error:
            problem = f"the command's output could not be read, or has a line over {MAX_LINE_BYTES >> 20} MiB: {error}"
            raise ModelError(pb.FAILURE_CAUSE_BAD_RESPONSE, problem) from None
        return None

    def _take(self, line: Json) -> Reply | None:
        match line:
            case {"type": "stream_event", "event": {"type": "message_start"}} if self._parser.parts:
                raise ModelError(pb.FAILURE_CAUSE_TRANSPORT, "the command began its reply again")
            case {"type": "stream_event", "event": event}:
                self._feed(event)
                # Left alone, the command would ask the model to go on, and pay for it.
                if self._parser.done and self._parser.stop in (pb.MODEL_STOP_LENGTH, pb.MODEL_STOP_REFUSAL):
                    return self._parser.finish()
            case {"type": "system", "subtype": "init", "tools": [_, *_] as tools}:
                raise ModelError(pb.FAILURE_CAUSE_INVALID_REQUEST, f"the command kept its own tools on: {tools}")
            case {"type": "assistant", "error": str(kind)}:
                self._status = _STATUSES.get(kind, 0)
            case {"type": "rate_limit_event", "rate_limit_info": {"status": "rejected", "resetsAt": int(moment)}}:
                self._retry_after = as_wait(moment - time.time())
            case {"type": "result"}:
                return self._finish(line)
        return None

    def _finish(self, result: Json) -> Reply:
        usage = result.get("usage") or {}
        if usage.get("input_tokens") or usage.get("output_tokens"):
            self._feed({"type": "message_delta", "usage": usage})
        if result.get("is_error") or result.get("subtype", "success") != "success":
            message = result.get("result") or "; ".join(result.get("errors") or ()) or result.get("subtype", "")
            status = result.get("api_error_status") or self._status or (401 if _LOGGED_OUT.search(message) else 0)
            raise classify(message, status, self._retry_after)
        if not self._parser.parts:  # The command did not stream, so the result has the only copy of the text.
            block = {"type": "text", "text": result.get("result")}
            self._feed({"type": "content_block_start", "index": 0, "content_block": block})
            self._feed({"type": "message_delta", "delta": {"stop_reason": result.get("stop_reason") or "end_turn"}})
        return self._parser.finish()

    def _feed(self, event: Json) -> None:
        self._parser.feed(b"data: %b\n\n" % orjson.dumps(event))


async def _tail(stderr: asyncio.StreamReader) -> str:
    kept = b""
    while chunk := await stderr.read(1 << 16):
        kept = (kept + chunk)[-_STDERR_BYTES:]
    return kept.decode(errors="replace").strip()


def _ended_early(status: int | None, stderr: str) -> ModelError:
    if _LOGGED_OUT.search(stderr):
        cause = pb.FAILURE_CAUSE_AUTH
    elif "unknown option" in stderr:
        cause = pb.FAILURE_CAUSE_INVALID_REQUEST
        stderr = f"{stderr} (update Claude Code)"
    else:
        cause = pb.FAILURE_CAUSE_TRANSPORT
    return ModelError(cause, f"the command ended before its reply did (exit status {status}). {stderr}".strip())


def _kill(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGKILL)  # It leads its own group, so its children go too.
