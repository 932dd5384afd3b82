import pytest

from turnwire import v1 as pb
from turnwire.testing import Call, Gate, Reply


@pytest.mark.slow
async def test_typing_steers_ctrl_c_aborts_and_approvals_are_asked(cli, remote, model):
    client = await remote('[[tool_rules]]\nmatch = "calculator"\ntier = "always_confirm"')
    gate = Gate()
    model.script = [
        Reply("Paris", hold=gate),
        "Rome.",
        Reply("Endless", hold=Gate()),
        Call("calculator", {"expression": "6*7"}),
        "Forty-two.",
    ]
    terminal = await cli.on_terminal("chat", "--tools", "calculator")
    await terminal.expect(">")
    terminal.type("Name a city\r")
    await terminal.expect("Paris")
    (session,) = [session async for session in client.list_sessions()]
    terminal.type("In Italy\r")
    async with client.watch(session.session_id) as events:
        await anext(event async for event in events if event.input_queued.steer)
    gate.open()
    await terminal.expect("Rome.")
    await terminal.expect("completed")
    assert model.requests[1].last_text == "In Italy"

    terminal.type("Go on\r")
    await terminal.expect("Endless")
    terminal.type("\x03")
    await terminal.expect("aborted")

    terminal.type("Count\r")
    await terminal.expect("[y/n]")
    terminal.type("y\r")
    await terminal.expect("completed")
    assert model.requests[-1].results == ["42"]
    # Not Ctrl-D, which the terminal itself swallows if it comes while the prompt is printing.
    terminal.type("/exit\r")
    assert await terminal.exit_code() == 0
    ends = [run.receipt.stop_reason async for run in client.list_runs(session.session_id)]
    assert ends == [pb.STOP_REASON_COMPLETED, pb.STOP_REASON_ABORTED, pb.STOP_REASON_COMPLETED]
    assert f"--session {session.session_id}" in terminal.text


async def test_piped_lines_are_turns_of_one_session(cli, remote, model):
    await remote()
    model.script = lambda request: f"{request.step}: {request.last_text}"
    done = await cli("chat", stdin=b"one\r\n\ntwo")
    assert (done.code, done.out) == (0, "0: one\n1: two\n")


QUESTION = Call("ask_user", {"question": "Which city?", "choices": ["Oslo", "Rome"]})


async def test_the_models_question_is_put_to_the_person(cli, remote, model):
    await remote()
    model.script = [QUESTION, "Sunny."]
    terminal = await cli.on_terminal("chat", "--tools", "ask_user")
    await terminal.expect(">")
    terminal.type("Weather?\r")
    await terminal.expect("2. Rome")
    terminal.type("2\r")
    await terminal.expect("completed")
    assert model.requests[-1].results == ["Rome"]


async def test_with_no_terminal_a_question_is_answered_by_a_command(cli, remote, model):
    client = await remote()
    model.script = [QUESTION, "Sunny."]
    done = await cli("run", "Weather?", "--tools", "ask_user")
    [call] = [each async for each in client.list_calls()]
    assert done.code == 3 and f"turnwire calls resolve {call.call_id} ANSWER" in done.err
    assert f"{call.call_id}  waiting" in (await cli("calls")).out
    assert (await cli("calls", "resolve", call.call_id, "Oslo")).code == 0
    await (await client.attach(call.run_id)).result()
    assert model.requests[-1].results == ["Oslo"]
