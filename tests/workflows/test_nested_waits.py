"""What a sub-agent of a workflow's agent step waits for is shown, and answered, two levels above it."""

import pytest

from tests.support.clock import ManualClock
from tests.support.events import until
from turnwire import v1 as pb
from turnwire.testing import Call

CLERK = '[agents.clerk]\ntoolsets = ["bank"]\nbuiltin_tools = ["delegate", "ask_user"]\n'
FLOW = 'output = "${ask.text}"\nsteps = [{ id = "ask", agent = "clerk", prompt = "go" }]'
REFUND = Call("refund", {"cents": 5})
QUESTION = Call("ask_user", {"question": "Which?"})


def delegates(call):
    def script(request):
        if request.step:
            return request.results[-1]
        return Call("delegate", {"task": "do it"}) if "delegate" in request.tools else call

    return script


async def nothing_is_pending(client):
    return not [each async for each in client.list_approvals()] and not [each async for each in client.list_calls()]


@pytest.mark.parametrize(
    ("answer", "words", "paid"),
    [("approve", "paid", [5]), ("edit", "paid", [3]), ("deny", "was denied", []), ("expire", "in time", [])],
)
async def test_an_approval(start, bank, model, answer, words, paid):
    clock, model.script = ManualClock(), delegates(REFUND)
    service = await start(FLOW, CLERK, clock=clock)
    run = await service.client.start_workflow("flow")
    approval = await until(run, "approval_requested")
    await until(run, "run_suspended")
    await service.restart()
    if answer == "expire":
        clock.advance(24 * 3600)
    elif answer == "edit":
        await run.approve(approval.approval_id, arguments={"cents": 3})
    else:
        await getattr(run, answer)(approval.approval_id)
    assert words in (await run.result()).output
    assert bank.calls["refund"] == paid
    assert await nothing_is_pending(service.client)


async def test_a_tool_step_can_ask_the_user(start):
    step = '{ id = "ask", tool = "ask_user", args = { question = "Which?" } }'
    client = (await start(f'builtin_tools = ["ask_user"]\noutput = "${{ask.text}}"\nsteps = [{step}]')).client
    run = await client.start_workflow("flow")
    call = await until(run, "call_waiting")
    await client.resolve_call(call.session_id, call.call_id, "red")
    await until(run, "run_ended")
    assert (await run.result()).output == "red"


@pytest.mark.parametrize(("answer", "words"), [("red", "red"), (None, "did not come in time")])
async def test_a_question(start, model, answer, words):
    clock, model.script = ManualClock(), delegates(QUESTION)
    service = await start(FLOW, CLERK, clock=clock)
    run = await service.client.start_workflow("flow")
    call = await until(run, "call_waiting")
    await until(run, "run_waiting")
    await service.restart()
    if answer:
        await service.client.resolve_call(call.session_id, call.call_id, answer)
    else:
        clock.advance(24 * 3600)
    assert words in (await run.result()).output
    assert await nothing_is_pending(service.client)


@pytest.mark.parametrize(
    ("call", "opened", "suspended"),
    [(REFUND, "approval_requested", "run_suspended"), (QUESTION, "call_waiting", "run_waiting")],
)
async def test_an_abort_ends_every_level(start, bank, model, call, opened, suspended):
    model.script = delegates(call)
    client = (await start(FLOW, CLERK)).client
    run = await client.start_workflow("flow")
    request = await until(run, opened)
    await until(run, suspended)
    await run.abort()
    assert (await until(run, "run_ended")).receipt.stop_reason == pb.STOP_REASON_ABORTED
    assert (await client.get_run(request.child_run_id)).receipt.stop_reason == pb.STOP_REASON_ABORTED
    assert not bank.calls["refund"]
    assert await nothing_is_pending(client)
