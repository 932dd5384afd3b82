"""One refund through four languages and two crashes. The other three SDKs are driven through their adapters."""

import asyncio
from contextlib import AsyncExitStack

import pytest
import trustme

from tests.languages.nginx import nginx_before
from tests.support.events import kind, of, replay, statuses, until
from tests.support.promises import check
from tests.support.servers import MODEL
from turnwire import Client, Tls
from turnwire import v1 as pb
from turnwire.testing import Call, Reply, Usage
from turnwire_server.conformance.adapter import Adapter, SdkClient

pytestmark = [pytest.mark.languages, pytest.mark.timeout(900)]

ORDER = 9007199254740993  # The first integer that a double cannot hold.
TIMEOUTS = "[timeouts]\nlease = 1\nhost_reconnect = 3\n"


@pytest.fixture
def adapters(sdk):
    return {language: sdk(language).adapter for language in ("typescript", "go", "java")}


@pytest.fixture
async def stack():
    async with AsyncExitStack() as entered:
        yield entered


def script(request):
    if not request.results:
        return Reply(calls=[Call("refund", {"order": ORDER})], usage=Usage(100, 10))
    return Reply("Refunded." if "The bank has it." in request.last_text else "I cannot tell.", usage=Usage(100, 10))


@pytest.mark.parametrize("route", ["direct", "tls", "nginx-with-tls"])
async def test_one_payment_no_gap_and_a_true_receipt(route, adapters, spawn, model, stack, tmp_path):
    model.script = script
    authority = trustme.CA()
    ca_file, pem, key = (tmp_path / name for name in ("ca.pem", "server.pem", "server.key"))
    authority.cert_pem.write_to_path(ca_file)
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_and_cert_chain_pem.write_to_path(pem)
    certificate.private_key_pem.write_to_path(key)
    server = await spawn(TIMEOUTS + (f'[tls]\ncertificate = "{pem}"\nkey = "{key}"\n' if route == "tls" else ""))
    nginx = await stack.enter_async_context(nginx_before(server.address, tmp_path, pem)) if "nginx" in route else None
    address = nginx.address if nginx else server.address
    trust = {} if route == "direct" else {"ca_file": str(ca_file)}

    async def start(language):
        adapter = await stack.enter_async_context(Adapter(adapters[language]))
        client = SdkClient(adapter, language)
        await client.do("connect", address=address, **trust)
        return adapter, client

    started = await asyncio.gather(*map(start, ("go", "go", "typescript", "java")))
    (host_process, host), (_, successor), (_, typescript), (_, java) = started
    python = await stack.enter_async_context(Client(address, tls=Tls(ca_file) if trust else None))

    # TypeScript starts the refund, and Python reads as far as the approval.
    await host.do("host", toolset="shop", hooks=False)
    run = await typescript.do("run", input="Refund it.", model=MODEL, toolsets=["shop"], tools=False)
    following = typescript.begin("follow", run_id=run["run_id"])
    (await host.invoked("preview")).answer("return", "It would pay $42.")
    watched = []
    async with python.watch(run["session_id"]) as watch:
        approval = await until(watch, "approval_requested", watched)
    watch = await stack.enter_async_context(python.watch(run["session_id"], watch.cursor))
    watching = asyncio.create_task(until(watch, "run_ended", watched))
    if nginx:
        await nginx.has_cut("Run", "Multiplex", "Host")

    # The server dies while the approval waits. Java approves.
    await server.kill()
    await server.start()
    await java.do("attach", run_id=run["run_id"], after_sequence=0)
    await java.do("approve", run_id=run["run_id"], approval_id=approval.approval_id)

    # The Go host dies just after it pays, and its successor finds the payment.
    (await host.invoked("preview")).answer("return", "It would pay $42.")
    payment = await host.invoked("refund")
    host_process.kill()
    await successor.do("host", toolset="shop", hooks=False)
    lookup = await successor.invoked("reconcile")
    lookup.answer("return", "The bank has it.")

    result = await following.result()
    receipt = (await watching).receipt
    assert (payment.order, lookup.call_id) == (str(ORDER), payment.call_id)
    host.check_nothing_else_ran()
    successor.check_nothing_else_ran()

    log = await replay(python, run["session_id"])
    check(log)
    assert [event for event in watched if event.sequence] == log
    assert [event for event in following.events if event.sequence] == log
    assert [kind(event) for event in log].count("tool_dispatched") == 1
    assert (statuses(log), [each.resolved_by for each in of(log, "tool_returned")]) == (["unknown"], ["reconcile"])

    assert (result["text"], receipt.stop_reason) == ("Refunded.", pb.STOP_REASON_COMPLETED)
    assert (receipt.tools.total, receipt.usage.input_tokens, len(model.requests)) == (1, 200, 2)
