"""Hooks run at least once, and what a hook has settled is never asked again."""

import pytest

from tests.support.events import results, until
from tests.support.faults import QUICK_STOP, Crash, at
from tests.support.promises import check_session
from turnwire import Tier, text_of, tool
from turnwire.testing import Call


@pytest.mark.parametrize(("logged", "cents"), [(True, 100), (False, 200)], ids=["logged", "not logged"])
async def test_the_tool_gets_the_rewrite_that_was_logged_and_approved(serve, model, clock, monkeypatch, logged, cents):
    rewrites, paid = iter([100, 200, 300]), []

    @tool(tier=Tier.ALWAYS_CONFIRM)
    async def refund(cents: int) -> str:
        paid.append(cents)
        return "paid"

    service = await serve(QUICK_STOP, clock=clock)
    crash = Crash(monkeypatch, at("tool_started"), after=logged)
    model.script = lambda request: [Call("refund", {"cents": 5}), "done"][request.step]
    run = await service.client.run("go", tools=[refund], before_tool=lambda _: {"cents": next(rewrites)})
    await crash.recover(service, clock)
    approval = await until(run, "approval_requested")
    await service.restart()
    await run.approve(approval.approval_id)
    await run.result()
    assert (approval.arguments_json, paid) == (f'{{"cents":{cents}}}', [cents])
    await check_session(service.client, run.session_id)


@pytest.mark.parametrize("logged", [True, False], ids=["logged", "not logged"])
async def test_no_crash_lets_a_result_past_its_after_hook(serve, model, clock, monkeypatch, logged):
    looked_up = []

    @tool
    async def card() -> str:
        looked_up.append(True)
        return "4111 1111"

    service = await serve(QUICK_STOP, clock=clock)
    crash = Crash(monkeypatch, at("tool_ended"), after=logged)
    model.script = lambda request: [Call("card"), "done"][request.step]
    run = await service.client.run("go", tools=[card], after_tool=lambda *_: "masked")
    await crash.recover(service, clock)
    await run.result()
    events = await check_session(service.client, run.session_id)
    assert [text_of(result.content) for result in results(events)] == model.requests[-1].results == ["masked"]
    assert len(looked_up) == 1 and not any("4111 1111" in str(event) for event in events)
