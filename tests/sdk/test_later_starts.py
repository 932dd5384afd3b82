"""A later start's own tools, which must still be hosted when its time comes."""

from tests.support.clock import ManualClock
from turnwire import hosting
from turnwire.testing import Call

DAY = 86400


def pay() -> str:
    return "Paid."


def script(request):
    if "hand_off" in request.tools and request.last_text == "Pay.":
        return Call("hand_off", {"agent": "billing"})
    return Call("pay") if "pay" in request.tools and request.last_text != "Paid." else request.last_text


async def test_they_outlast_sweeps_a_fork_and_a_hand_off_and_can_be_taken_back(connect, serve, model, monkeypatch):
    monkeypatch.setattr(hosting, "SPARE_TOOLSETS", 1)
    model.script, clock = script, ManualClock()
    service = await serve('[agents.billing]\n[agents.triage]\nhandoffs = ["billing"]\n', clock=clock)
    first, second = connect(service.address), connect(service.address)
    await first.ask("Hi.", agent="triage", session_key="chat")
    kept = await first.start("Pay.", agent="triage", tools=[pay], session_key="chat", start_after=DAY)
    left = await first.start("Pay.", tools=[pay], request_id="left", start_after=3 * DAY)
    for number in range(4):
        await first.ask("Hi.", tools=[pay], request_id=str(number))
    fork = await first.fork_session(kept.session_id, take_session_key=True)
    clock.advance(2 * DAY)
    result = await (await second.attach(kept.run_id)).result()
    assert (result.text, result.session_id, len(result.messages)) == ("Paid.", fork.session_id, 6)

    await first.close()
    run = await second.attach(left.run_id, tools=[pay])
    clock.advance(2 * DAY)
    assert (await run.result()).text == "Paid."
