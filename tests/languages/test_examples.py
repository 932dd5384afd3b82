import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from tests.languages import toolchains
from tests.support.events import of, replay, statuses
from tests.support.promises import check
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply, Usage

pytestmark = [pytest.mark.languages, pytest.mark.timeout(300)]

ORDER = 9007199254740993  # The first integer that a double cannot hold.
NOTE = "상품이 파손되었습니다"
STEER = "Also say when the money will arrive."
MODEL = "scripted:chosen"


@pytest.fixture(params=["go", "java"])
def command(request, tmp_path):
    return getattr(toolchains, request.param)(tmp_path / "checkout")


@asynccontextmanager
async def running(arguments):
    process = await asyncio.create_subprocess_exec(*arguments, stdout=-1, stderr=-1)
    try:
        async with asyncio.timeout(60):
            yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def read_until(process, text):
    try:
        return (await process.stdout.readuntil(text.encode())).decode()
    except asyncio.IncompleteReadError as end:
        pytest.fail(f"It ended before {text!r}:\n{(end.partial + await process.stderr.read()).decode()}")


async def failure_of(arguments):
    async with running(arguments) as process:
        output, errors = await process.communicate()
    assert process.returncode == 1
    return output.decode(), errors.decode()


# One test for each language, so that parallel workers never build the same example twice.
async def test_example(command, serve, model):
    service = await serve()
    await refunds(command(service.address, MODEL), service.client, model)

    _, errors = await failure_of(command(service.address, "nowhere:m"))
    assert errors.startswith("error: ") and "nowhere" in errors and errors.count("\n") == 1

    model.script = [Failure(401, "Wrong key")]
    output, errors = await failure_of(command(service.address, MODEL))
    assert "[STOP_REASON_DEAD_LETTER" in output
    assert errors.startswith("error: ") and "Wrong key" in errors

    await service.stop()
    _, errors = await failure_of(command(service.address, MODEL))
    assert errors.startswith("error: ") and "unavailable" in errors.lower() and errors.count("\n") == 1


async def refunds(arguments, client, model):
    streaming, steering = Gate(), Gate()
    usage = Usage(100, 10)

    def script(request):
        if not request.results:
            return Reply(
                "환불을 시작합니다.", [Call("refund", {"order_id": ORDER, "note": NOTE})], hold=streaming, usage=usage
            )
        if any(message.text == STEER for message in request.messages):
            return Reply("It arrives in\x1b three days.", usage=usage)
        return Reply("Refunded.", hold=steering, usage=usage)  # The run must not end before the steer comes.

    model.script = script
    async with running(arguments) as process:
        await read_until(process, "환불을 시작합니다.")  # While the reply is still held, so it was streamed.
        streaming.open()
        output = await read_until(process, "[steer accepted]")
        steering.open()
        rest, errors = await process.communicate()
    assert process.returncode == 0, errors.decode()

    first, last = model.requests[0], model.requests[-1]
    assert first.model == "chosen"
    assert first.last_text == f"Refund order {ORDER} with the note: {NOTE}"
    assert output.index("[approving refund") < output.index(f"[refunding {ORDER}: {NOTE}]")
    assert [json.loads(result) for result in last.results] == [{"refunded": ORDER, "note": NOTE}]
    assert last.last_text == STEER

    steps = len(model.requests)
    receipt = f"[STOP_REASON_COMPLETED steps={steps} tools_ok=1 input_tokens={100 * steps} output_tokens={10 * steps}]"
    assert rest.decode().endswith(f"It arrives in three days.\n{receipt}\n")

    [session] = (await client.stubs.session.ListSessions(pb.ListSessionsRequest())).sessions
    events = await replay(client, session.session_id)
    check(events)
    assert [decision.verdict for decision in of(events, "approval_decided")] == [pb.VERDICT_APPROVED]
    assert statuses(events) == ["ok"]
