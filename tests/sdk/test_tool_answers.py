"""What the SDK answers for a tool or a hook: unknown outcomes, deferrals, requests for approval, reconciliation."""

import asyncio
import json
import socket
import struct
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import aiohttp
import grpc
import httpx
import pytest
import requests

from turnwire import (
    Deferred,
    Deny,
    NeedsApproval,
    OutcomeUnknown,
    Tier,
    ToolContext,
    ToolError,
    ToolOutput,
    text_of,
    tool,
)
from turnwire import v1 as pb
from turnwire._toolset import Execution, Toolset


def execution(tools, arguments, before_tool=None, after_tool=None):
    toolset = Toolset("shop", tools, before_tool, after_tool, private=False)
    call = pb.Call(token="t", call_id="c", toolset="shop", tool_name="pay", arguments_json=json.dumps(arguments))
    return Execution(toolset, ToolContext(call, print), ThreadPoolExecutor()), call


async def answer(function, **options):
    running, call = execution([tool(function, name="pay", **options)], {})
    return await running.run_tool(call, None)


async def verdict(kind, made, arguments, before_tool=None):
    running, call = execution([made], arguments, before_tool)
    return await running.run_hook(pb.HookCall(kind=kind, toolset="shop", call=call))


def outcome(result):
    if result.HasField("outcome_unknown"):
        assert not result.cancelled and not result.HasField("output")
        return "unknown"
    return {(False, False): "ok", (True, False): "certain", (True, True): "in doubt"}[
        result.output.is_error, result.output.in_doubt
    ]


def raised_from(error, cause):
    error.__cause__ = cause
    return error


class Bank:
    """A server on loopback that takes a payment, and then fails to answer in one of several ways."""

    def __init__(self, failure):
        self.failure = failure
        self.paid = threading.Event()
        self.sockets = ExitStack()
        self.listener = self.sockets.enter_context(socket.socket())
        self.listener.bind(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}/pay"
        self.patience = 0.2 if failure in ("hangs", "never accepts") else 30
        if failure != "refuses":
            self.listener.listen(0)
        if failure == "never accepts":  # With its backlog full, a listener lets connections time out.
            for _ in range(3):
                waiting = self.sockets.enter_context(socket.socket())
                waiting.setblocking(False)
                waiting.connect_ex(self.listener.getsockname())
        elif failure != "refuses":
            threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        connection = self.sockets.enter_context(self.listener.accept()[0])
        request = b""
        while not request.endswith(b"cents=5"):
            request += connection.recv(4096)
        self.paid.set()
        if self.failure == "resets":
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if self.failure == "cuts its answer":
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\npa")
        if self.failure.isdigit():
            connection.sendall(f"HTTP/1.1 {self.failure} No\r\nContent-Length: 0\r\n\r\n".encode())
        if self.failure != "hangs":
            connection.close()


def connect_seconds(bank):
    return bank.patience if bank.failure == "never accepts" else 30


def with_httpx(bank):
    timeout = httpx.Timeout(bank.patience, connect=connect_seconds(bank))
    httpx.post(bank.url, content=b"cents=5", timeout=timeout, trust_env=False, verify=False).raise_for_status()


async def with_async_httpx(bank):
    timeout = httpx.Timeout(bank.patience, connect=connect_seconds(bank))
    async with httpx.AsyncClient(timeout=timeout, trust_env=False, verify=False) as client:
        (await client.post(bank.url, content=b"cents=5")).raise_for_status()


def with_requests(bank):
    with requests.Session() as session:
        session.trust_env = False
        session.post(bank.url, data=b"cents=5", timeout=(connect_seconds(bank), bank.patience)).raise_for_status()


async def with_aiohttp(bank):
    timeout = aiohttp.ClientTimeout(sock_connect=connect_seconds(bank), sock_read=bank.patience)
    async with aiohttp.ClientSession(timeout=timeout) as session, session.post(bank.url, data=b"cents=5") as response:
        response.raise_for_status()
        await response.read()


async def with_aiohttp_total_timeout(bank):
    timeout = aiohttp.ClientTimeout(total=bank.patience + 0.3)
    async with aiohttp.ClientSession(timeout=timeout) as session, session.post(bank.url, data=b"cents=5") as response:
        await response.read()


def with_urllib(bank):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(bank.url, b"cents=5", bank.patience) as response:
        response.read()


async def post(library, bank):
    await (library(bank) if asyncio.iscoroutinefunction(library) else asyncio.to_thread(library, bank))


LIBRARIES = [with_httpx, with_async_httpx, with_requests, with_urllib]


@pytest.mark.parametrize("library", [*LIBRARIES, with_aiohttp, with_aiohttp_total_timeout])
@pytest.mark.parametrize("failure", ["hangs", "hangs up", "resets", "cuts its answer", "refuses", "never accepts"])
async def test_a_payment_with_no_answer_is_unknown_and_a_failure_to_connect_is_in_doubt(library, failure):
    bank = Bank(failure)

    async def pay():
        try:
            await post(library, bank)
        except Exception:
            raise RuntimeError("the payment failed") from None

    with bank.sockets:
        result = await answer(pay)
        if failure == "never accepts" and library in (with_urllib, with_aiohttp_total_timeout):
            assert outcome(result) == "unknown"  # These raise the same class as for a reply that is late.
        elif failure in ("refuses", "never accepts"):
            assert outcome(result) == "in doubt"
        else:
            assert outcome(result) == "unknown" and bank.paid.wait(30)


@pytest.mark.parametrize("library", [*LIBRARIES, with_aiohttp])
@pytest.mark.parametrize(
    ("status", "expected"), [("408", "unknown"), ("500", "unknown"), ("504", "unknown"), ("402", "in doubt")]
)
async def test_a_fault_of_the_bank_or_its_gateway_leaves_a_payment_unknown(library, status, expected):
    bank = Bank(status)

    async def pay():
        await post(library, bank)

    with bank.sockets:
        assert outcome(await answer(pay)) == expected


# With aiohttp, Python itself leaves the first try out of the chain.
@pytest.mark.parametrize("library", LIBRARIES)
async def test_a_retry_that_fails_to_connect_does_not_hide_the_first_try(library):
    first = Bank("hangs up")
    second = Bank("refuses")

    def pay_in_a_thread():
        try:
            library(first)
        except Exception:
            library(second)

    async def pay():
        try:
            await library(first)
        except Exception:
            await library(second)

    with first.sockets, second.sockets:
        assert outcome(await answer(pay if asyncio.iscoroutinefunction(library) else pay_in_a_thread)) == "unknown"


@pytest.mark.parametrize(
    ("error", "options", "expected"),
    [
        (OutcomeUnknown("no answer"), {}, "unknown"),
        (OutcomeUnknown("no answer"), {"unknown_on": None}, "unknown"),
        (TimeoutError(), {}, "unknown"),
        (ExceptionGroup("tasks", [ValueError(), ConnectionResetError()]), {}, "unknown"),
        (TimeoutError(), {"unknown_on": None}, "in doubt"),
        (TimeoutError(), {"idempotent": True}, "in doubt"),
        (TimeoutError(), {"tier": Tier.READ_ONLY}, "in doubt"),
        (TimeoutError(), {"unknown_on": (KeyError,)}, "unknown"),
        (KeyError(), {"unknown_on": (LookupError,)}, "unknown"),
        (KeyError(), {}, "in doubt"),
        (KeyError(), {"tier": Tier.READ_ONLY}, "in doubt"),
        (SystemExit(1), {}, "in doubt"),
        (OutcomeUnknown("no answer"), {"idempotent": True}, "unknown"),
        (asyncio.CancelledError(), {}, "unknown"),
        (raised_from(ConnectionRefusedError(), TimeoutError()), {}, "unknown"),
        (ToolError("no such order"), {}, "certain"),
        (ToolError("no such order"), {"unknown_on": Exception}, "certain"),
        (raised_from(ToolError("the lookup timed out"), TimeoutError()), {}, "certain"),
        (raised_from(RuntimeError(), ToolError("no such order")), {}, "in doubt"),
        (raised_from(TimeoutError(), ToolError("no such order")), {}, "unknown"),
        (ExceptionGroup("one of two tasks", [ToolError("no such order")]), {}, "in doubt"),
    ],
)
async def test_which_exceptions_are_certain_in_doubt_or_unknown(error, options, expected):
    def pay():
        raise error

    assert outcome(await answer(pay, **options)) == expected


async def test_a_grpc_call_that_breaks_is_unknown_only_if_it_was_sent():
    async def pay_and_fail(request, context):
        await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "the bank is slow")

    async def pay():
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
            await channel.unary_unary("/Bank/Pay")(b"")

    handler = grpc.method_handlers_generic_handler("Bank", {"Pay": grpc.unary_unary_rpc_method_handler(pay_and_fail)})
    bank = grpc.aio.server(handlers=[handler])
    port = bank.add_insecure_port("127.0.0.1:0")
    await bank.start()
    assert outcome(await answer(pay)) == "unknown"
    await bank.stop(None)
    assert outcome(await answer(pay)) == "in doubt"


async def test_a_stated_failure_is_certain_and_a_deferral_is_no_success():
    assert outcome(await answer(lambda: ToolOutput("timed out", is_error=True))) == "certain"
    deferred = await answer(lambda: Deferred(timeout=60))
    assert deferred == pb.CallResult(token="t", deferred=pb.Deferred(timeout_seconds=60))
    assert (await answer(lambda: Deferred())).HasField("deferred")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (ToolError("declined"), "certain"),
        (ValueError("declined"), "in doubt"),
        (OutcomeUnknown("no answer"), "unknown"),
        (NeedsApproval("large"), "in doubt"),
    ],
)
async def test_a_returned_exception_or_request_for_approval_is_no_success(value, expected):
    assert outcome(await answer(lambda: value)) == expected


async def test_a_tool_error_is_its_message_and_a_doubt_adds_no_words():
    assert text_of((await answer(lambda: ToolError("no such order"))).output.content) == "no such order"
    assert text_of((await answer(lambda: ToolError())).output.content) == "ToolError"
    assert text_of((await answer(lambda: KeyError(7))).output.content) == "KeyError: 7"


async def test_a_failure_before_the_function_begins_is_certain():
    assert outcome(await answer(lambda cents: None)) == "certain"
    assert outcome(await answer(lambda cents: None, lenient=True)) == "certain"
    running, call = execution([], {})
    assert outcome(await running.run_tool(call, None)) == "certain"


async def test_a_result_that_cannot_be_sent_is_never_a_certain_failure():
    assert outcome(await answer(lambda: object())) == "ok"
    huge = pb.ToolOutput(content=[pb.Block(text="x" * (33 << 20))], is_error=True, in_doubt=True)
    assert outcome(await answer(lambda: huge)) == "in doubt"


@pytest.mark.parametrize("reworded", [ToolOutput("hidden", is_error=True), pb.ToolOutput(is_error=True)])
@pytest.mark.parametrize(
    ("output", "in_doubt"),
    [
        (pb.ToolOutput(is_error=True, in_doubt=True), True),
        (pb.ToolOutput(), True),
        (pb.ToolOutput(is_error=True), False),
    ],
)
async def test_an_after_hook_cannot_make_a_failure_certain(reworded, output, in_doubt):
    running, call = execution([], {}, after_tool=lambda context, output: reworded)
    reply = await running.run_hook(pb.HookCall(kind=pb.HOOK_KIND_AFTER_TOOL, call=call, output=output))
    assert (reply.output.is_error, reply.output.in_doubt) == (True, in_doubt)


async def test_a_condition_sees_the_arguments_that_the_hook_left():
    @tool(needs_approval=lambda cents: cents > 5000)
    def pay(cents: int, note: str = ""): ...

    async def before(cents, hook=None):
        return await verdict(pb.HOOK_KIND_BEFORE_TOOL, pay, {"cents": cents}, hook)

    assert await before(5000) == pb.HookReply()
    asked = await before(5001)
    assert asked.needs_approval.reason and not asked.HasField("block")
    assert (await before(1, lambda _: {"cents": 9000})).needs_approval.arguments_json == '{"cents":9000}'
    assert await before(9000, lambda _: {"cents": 1}) == pb.HookReply(arguments_json='{"cents":1}')
    assert (await before(1, lambda _: NeedsApproval("a new customer"))).needs_approval.reason == "a new customer"
    assert await before(9000, lambda _: Deny("no")) == pb.HookReply(block="no")


async def test_a_condition_that_fails_blocks_the_call():
    pay = tool(lambda cents: None, name="pay", needs_approval=lambda cents: 1 / cents)
    reply = await verdict(pb.HOOK_KIND_BEFORE_TOOL, pay, {"cents": 0})
    assert "ZeroDivisionError" in reply.block and not reply.HasField("needs_approval")


async def test_reconcile_confirms_only_with_a_value():
    class Shop:
        def find(self, context):
            return {1: f"paid in {context.call_id}", 2: None}[context.arguments["cents"]]

        @tool(reconcile=find)
        def pay(self, cents: int): ...

    found, missing, failed = [await verdict(pb.HOOK_KIND_RECONCILE, Shop().pay, {"cents": n}) for n in (1, 2, 3)]
    assert text_of(found.output.content) == "paid in c"
    assert missing == failed == pb.HookReply()


async def test_an_unsendable_answer_of_reconcile_confirms_nothing():
    pay = tool(lambda: None, name="pay", reconcile=lambda context: httpx.Response(404))
    assert await verdict(pb.HOOK_KIND_RECONCILE, pay, {}) == pb.HookReply()


@pytest.mark.parametrize(
    "options", [{"needs_approval": lambda cent: True}, {"needs_approval": 5000}, {"unknown_on": "x"}, {"reconcile": 1}]
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(TypeError, match=f"pay: {next(iter(options))}"):
        tool(lambda cents: None, name="pay", **options)
