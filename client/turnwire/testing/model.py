"""The scripted model: it checks each request, asks the script, and streams the answer."""

import asyncio
import json
from collections.abc import Callable, Sequence
from typing import Self

from turnwire.testing.conversation import count_tokens
from turnwire.testing.request import DIALECTS, Api, Dialect, Request
from turnwire.testing.script import Answer, Call, Failure, Reply, Usage
from turnwire.testing.streaming import OVERFLOW, Answering, Mark, encode
from turnwire.testing.transport import Exchange, HttpServer

Script = Sequence[Answer] | Callable[[Request], Answer]

_APIS: dict[str, Api] = {
    "/v1/chat/completions": "openai-chat",
    "/v1/responses": "openai-responses",
    "/v1/messages": "anthropic",
}


class ScriptedModel:
    """A model provider on loopback that says what it is told to, and refuses what real providers refuse.

    It serves inside a `with` block. A script that is a function runs on the model's thread, for one request at a
    time, and must not block. If it raises, the request gets a 400 and the `with` block raises that error as it ends.
    """

    def __init__(
        self,
        script: Script = (),
        *,
        context_window: int | None = None,
        api_keys: Sequence[str] = (),
        text_only: Sequence[str] = (),
        reword: Callable[[str], str] | None = None,
    ) -> None:
        self.script = script
        self.context_window = context_window
        self.api_keys = list(api_keys)
        """The keys that it accepts. With none, it accepts any."""
        self.text_only = list(text_only)
        """The names of models that take no images and no PDFs."""
        self.reword = reword
        """Gives each refusal of a request's content other words, and takes away its code."""
        self.requests: list[Request] = []
        """Every request so far, refused ones included."""
        self.rejections: list[str] = []
        """Why it refused each request that it did. A script's own Failure is not among them."""
        self._server: HttpServer | None = None
        self._script_error: BaseException | None = None

    def __enter__(self) -> Self:
        self._server = HttpServer(self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._server:
            self._server.stop()
        if self._script_error:
            raise self._script_error

    @property
    def script(self) -> Script:
        """A sequence of answers, played in order, or a function. Assign a new one at any time."""
        return self._script

    @script.setter
    def script(self, script: Script) -> None:
        if isinstance(script, Answer):
            raise TypeError(f"a script is a list or a function: write [{script!r}]")
        self._script = script
        self._play = script if callable(script) else _in_order(script)

    @property
    def base_url(self) -> str:
        if not self._server:
            raise RuntimeError("the model has no address until it serves: use `with ScriptedModel(...) as model`")
        return f"http://127.0.0.1:{self._server.port}/v1"

    def config(self, name: str = "scripted", api: Api = "openai-chat") -> str:
        """A section of turnwire.toml that makes this the provider `name`. It answers to any model name."""
        settings = {
            "api": api,
            "base_url": self.base_url,
            "api_keys": self.api_keys,
            "context_window": self.context_window,
        }
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in settings.items() if value]
        return "".join([f"[providers.{name}]\n", *lines])

    async def _handle(self, exchange: Exchange) -> None:
        api = _APIS.get(exchange.path)
        if (exchange.method, exchange.path) == ("GET", "/v1/models"):
            # It answers to any name, so it lists none.
            exchange.start(200, {"content-type": "application/json"})
            await exchange.send(encode({"object": "list", "data": []}), last=True)
            return
        if not api or exchange.method != "POST":
            self.rejections.append(f"Invalid URL ({exchange.method} {exchange.path})")
            await _fail(exchange, DIALECTS["openai-chat"], Failure(404, self.rejections[-1], code="unknown_url"))
            return
        request = Request(api, exchange.headers, exchange.body, exchange.closed)
        self.requests.append(request)
        serial = len(self.requests)
        if refusal := self._refusal(request):
            self.rejections.append(refusal.message)
        answer = refusal or self._ask_script(request)
        try:
            if isinstance(answer, Failure):
                await _fail(exchange, DIALECTS[api], answer)
            else:
                await _stream(exchange, DIALECTS[api], Answering(answer, _usage(answer, request), request.body, serial))
        finally:
            request._shrink()

    def _refusal(self, request: Request) -> Failure | None:
        if self.api_keys and request.api_key not in self.api_keys:
            # OpenAI quotes the key too, so a client must not pass this message on as it is.
            return Failure(401, f"Incorrect API key provided: {request.api_key}.")
        refusal = self._refusal_of_content(request)
        return Failure(400, self.reword(refusal.message)) if refusal and self.reword else refusal

    def _refusal_of_content(self, request: Request) -> Failure | None:
        if request.problems:
            return Failure(400, request.problems[0])
        if request.model in self.text_only and (request.images or request.documents):
            return Failure(400, f"unknown variant `{'image_url' if request.images else 'file'}`, expected `text`")
        if self.context_window and request.input_tokens > self.context_window:
            sizes = f"{request.input_tokens} tokens > {self.context_window} maximum"
            message = sizes if request.api == "anthropic" else f"Your input exceeds the context window: {sizes}"
            return Failure(400, message, code=OVERFLOW)
        return None

    def _ask_script(self, request: Request) -> Reply | Failure:
        try:
            match self._play(request):
                case str(text):
                    return Reply(text)
                case Call() as call:
                    return Reply(calls=[call])
                case Reply() | Failure() as answer:
                    return answer
                case other:
                    raise TypeError(f"a script answers with a str, Call, Reply or Failure, not {other!r}")
        except BaseException as error:  # pytest's own failures are not Exceptions.
            self._script_error = self._script_error or error
            return Failure(400, f"The model's script raised {error!r}")


def _in_order(answers: Sequence[Answer]) -> Callable[[Request], Answer]:
    remaining = iter(answers)
    exhausted = Failure(400, f"The model's script is exhausted: it had {len(answers)} answer(s).")
    return lambda request: next(remaining, exhausted)


def _usage(reply: Reply, request: Request) -> Usage | None:
    if reply.usage != "estimate":
        return reply.usage
    reasoning = count_tokens(reply.thinking)
    visible = count_tokens(reply.text + "".join(call.name + call.arguments_json for call in reply.calls))
    return Usage(request.input_tokens, visible + reasoning, reasoning_tokens=reasoning)


async def _fail(exchange: Exchange, dialect: Dialect, failure: Failure) -> None:
    status, body = dialect.error(failure)
    retry = {} if failure.retry_after is None else {"retry-after": f"{failure.retry_after:.10g}"}
    exchange.start(status, {"content-type": "application/json", **retry, **(failure.headers or {})})
    await exchange.send(encode(body) if failure.body is None else json.dumps(failure.body).encode(), last=True)


async def _stream(exchange: Exchange, dialect: Dialect, answering: Answering) -> None:
    reply = answering.reply
    hold_at = Mark.MID_CALL if reply.hold and reply.hold.mid_call else Mark.AFTER_TEXT
    fault_at = Mark.MID_CALL if reply.calls else Mark.AFTER_TEXT
    unsent: list[bytes] = []
    position = 0

    async def flush(*, last: bool = False) -> None:
        await exchange.send(b"".join(unsent), last=last)
        unsent.clear()

    exchange.start(200, {"content-type": "text/event-stream; charset=utf-8"})
    for event in dialect.stream(answering):
        if not isinstance(event, Mark):
            unsent.append(dialect.frame(event, position))
            position += 1
            if reply.delay:
                await flush()
                await asyncio.sleep(reply.delay)
            continue
        if reply.hold and event is hold_at:
            await flush()
            await reply.hold._pass()
        if reply.fault and event is fault_at:
            break
    match reply.fault:
        case None:
            unsent.append(dialect.END)
        case Failure() as failure:
            unsent += [dialect.frame(event, at) for at, event in enumerate(dialect.error_events(failure), position)]
    await flush(last=reply.fault not in ("cut", "stall"))
    if reply.fault == "cut":
        exchange.cut()
