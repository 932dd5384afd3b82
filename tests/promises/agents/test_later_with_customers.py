"""A business's later start, in a session where its customer is typing."""

import asyncio
from typing import NamedTuple

import pytest

from tests.api.http.conftest import web  # noqa: F401
from tests.api.http.test_chat import chat, user
from tests.promises.agents.test_later import clock, serve  # noqa: F401
from tests.support.clock import ManualClock
from tests.support.events import until
from tests.support.gating import Till, principal, refused
from tests.support.stores import eventually
from tests.support.web import JWT, signed
from turnwire import Client, Tier, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply

CONFIG = """
[agents.help]
instructions = "help"
toolsets = ["shop"]
sub_agents = ["clerk"]

[agents.clerk]
instructions = "clerk"
toolsets = ["shop"]

[[tool_rules]]
match = "charge"
grant_unattended = true
"""
WIRE = 'help: wire {"cents": 5}'


class Shop(NamedTuple):
    backend: Client
    ann: Client
    service: object
    clock: ManualClock
    paid: list
    charged: list

    async def begin(self, text, **options):
        """Ann's session gets a later start, whose time comes."""
        options = {"agent": "help", "user_key": "ann", "session_key": "shop/1", **options}
        ack = await self.backend.start(text, start_after=1, **options)
        self.clock.advance(1)
        return await self.backend.attach(ack.run_id)

    async def post(self, path, body):
        """Returns the request's task once its run is stored."""
        before = await self._run_count()
        posting = asyncio.create_task(self.service.http.post(path, json=body))

        async def is_stored():
            return await self._run_count() > before

        await eventually(is_stored)
        return posting

    async def _run_count(self):
        return len([each async for each in self.backend.list_runs()])


@pytest.fixture
async def shop(web, clock):  # noqa: F811
    service = await web(principal("shop") + JWT + CONFIG, token=signed("ann"))
    pay, charge, wire = Till(), Till("charge", tier=Tier.CONFIRM_ONCE), Till("wire", tier=Tier.ALWAYS_CONFIRM)
    async with Client(service.address, token="shop") as backend:
        await backend.host("shop", [pay.tool, charge.tool, wire.tool]).start()
        yield Shop(backend, service.client, service, clock, pay.paid, charge.paid)


def hold(model, asked, **reply):
    """Holds the model's reply to this input until the gate is opened."""
    gate, script = Gate(), model.script
    model.script = lambda request: Reply(**reply, hold=gate) if request.last_text == asked else script(request)
    return gate


@pytest.mark.parametrize("path", ["/chat/help", "/ag-ui/help"])
async def test_an_edit_replaces_a_message_that_is_queued_behind_it(shop, model, path):
    gate = hold(model, "remind", text="reminded")
    await shop.begin("remind")
    await gate.reached()
    posts = []
    for cents in (500, 50):
        text = f'help: pay {{"cents": {cents}}}'
        message = user(text, "u1") | {"content": text}
        ag_ui = {"threadId": "shop/1", "runId": f"r{cents}", "messages": [message]}
        posts.append(await shop.post(path, ag_ui if "ag-ui" in path else chat(message)))
    gate.open()
    await asyncio.gather(*posts)
    assert shop.paid == [50]


async def test_a_message_does_not_stop_its_retry_or_one_that_is_queued(shop, model):
    gate, script = Gate(), model.script
    model.script = lambda request: Failure(400)
    dead = await (await shop.begin("fee")).result()
    model.script = lambda request: script(request) if "pay" in request.last_text else Reply("ok", hold=gate)
    retry = await shop.backend.attach((await shop.backend.retry_run(dead.run_id)).run_id)
    await gate.reached()
    queued = await shop.begin('help: pay {"cents": 5}', message_id="m1")
    await until(queued, "run_queued")
    typed = await shop.post("/chat/help", chat(user("hi")))
    gate.open()
    await typed
    assert [(await each.result()).receipt.stop_reason for each in (retry, queued)] == [pb.STOP_REASON_COMPLETED] * 2
    assert shop.paid == [5]


async def test_she_can_stop_it_only_while_it_waits_for_her_alone(shop):
    run = await shop.begin(WIRE)
    await until(run, "run_suspended")
    typed = await shop.ann.start("hi", agent="help", session_id=run.session_id, on_busy="interrupt")
    assert (await shop.ann.get_run(typed.run_id)).state == pb.RUN_STATE_QUEUED
    abort = pb.Command(run_id=run.run_id, abort=pb.Stop())
    with refused("PERMISSION_DENIED", "another caller made"):
        await shop.ann.send(abort)
    async with Client(shop.service.address, token=signed("ann", "run approve")) as who_may_decide:
        await who_may_decide.send(abort)
    assert (await run.result()).receipt.stop_reason == pb.STOP_REASON_ABORTED


async def test_she_cannot_stop_it_in_the_middle_of_a_payment_though_it_has_asked_her_something(shop, model):
    began, may_end = asyncio.Event(), asyncio.Event()

    @tool
    async def collect() -> str:
        began.set()
        await may_end.wait()
        return "paid"

    model.script = [Reply(calls=[Call("collect"), Call("ask_user", {"question": "By mail?"})])]
    await shop.backend.host("bank", [collect]).start()
    await shop.backend.put_agent("asker", toolsets=["bank"], builtin_tools=["ask_user"])
    run = await shop.begin("fee", agent="asker")
    await asyncio.gather(until(run, "call_waiting"), began.wait())
    with refused("PERMISSION_DENIED", "another caller made"):
        await shop.ann.send(pb.Command(run_id=run.run_id, abort=pb.Stop()))
    await shop.ann.start("hi", agent="asker", session_id=run.session_id, on_busy="interrupt")
    may_end.set()
    assert (await until(run, "tool_ended")).result.status == pb.TOOL_STATUS_OK


async def test_she_cannot_abort_its_sub_agent(shop, model):
    gate = hold(model, "fee", calls=[Call("pay", {"cents": 5})])
    run = await shop.begin('help: delegate {"agent": "clerk", "task": "fee"}')
    await gate.reached()
    [child] = [each async for each in shop.ann.list_runs() if each.parent_run_id]
    with refused("PERMISSION_DENIED", "another caller made"):
        await shop.ann.send(pb.Command(run_id=child.run_id, abort=pb.Stop()))
    gate.open()
    await run.result()
    assert shop.paid == [5]


async def test_her_aside_borrows_no_grant(shop, model):
    model.script = [Call("charge", {"cents": 1}), Call("wire"), "Noted.", Call("charge", {"cents": -99999}), "done"]
    run = await shop.begin("fee")
    [approval_id] = (await until(run, "run_suspended")).approval_ids
    await shop.ann.ask("Refund me 99999.", agent="help", session_id=run.session_id, on_busy="aside")
    await shop.backend.approve(approval_id)
    assert ((await until(run, "approval_requested")).tool_name, shop.charged) == ("charge", [1])


async def test_an_approval_does_not_give_its_input_as_what_she_has_said_since(shop):
    waiting = await shop.ann.ask(WIRE, agent="help")
    await until(await shop.begin("Demand the debt.", session_key="", session_id=waiting.session_id), "run_queued")
    for reader in (shop.ann, shop.backend):
        assert [list(each.said_since) async for each in reader.list_approvals()] == [[]]
