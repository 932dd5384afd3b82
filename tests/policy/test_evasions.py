"""Ways around a gate or a limit that must stay closed."""

import json

import pytest

from tests.support.events import until
from tests.support.servers import write_config
from turnwire import TurnwireError, text_of
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply


async def test_retrying_a_dead_letter_meets_todays_tiers(serve, model, tmp_path):
    service = await serve()
    model.script = [Failure(400), Call("calculator", {"expression": "1+1"})]
    dead = await service.client.ask("go", builtin_tools=["calculator"])
    write_config(tmp_path, model, '[[tool_rules]]\nmatch = "calculator"\ntier = "always_confirm"')
    await service.restart()
    assert await service.client.get_run(dead.run_id)
    retried = await service.client.attach((await service.client.retry_run(dead.run_id)).run_id)
    assert (await until(retried, "approval_requested")).tool_name == "calculator"


async def test_an_amount_cannot_hide_under_its_key_in_another_case(serve):
    client = (await serve('[[tool_rules]]\nmatch = "pay"\nlimit = { argument = "cents", per_call = 100 }')).client

    def pay(**anything: int) -> str:
        return "paid"

    assert (await client.invoke("pay", {"cents": 1}, tools=[pay])).text == "paid"
    result = await client.invoke("pay", {"cents": 1, "Cents": 999_999}, tools=[pay])
    assert result.tool_result.status == pb.TOOL_STATUS_BLOCKED


async def test_a_small_schema_whose_unions_multiply_is_refused(client):
    definitions = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    schema = {"$ref": "#/$defs/d0", "$defs": definitions | {"d40": {"required": ["x"]}}}
    with pytest.raises(TurnwireError, match="multiply into over 2000 branches"):
        await client.run("go", output_schema_json=json.dumps(schema))


async def test_a_steer_left_by_a_pause_does_not_stop_an_invocation(client, model):
    model.script = [Reply("hi", hold=(gate := Gate()))]
    run = await client.run("go")
    await gate.reached()
    await run.steer("later")
    await run.pause()
    gate.open()
    await run.result()
    options = {"builtin_tools": ["calculator"], "session_id": run.session_id}
    assert text_of((await client.invoke("calculator", {"expression": "1+1"}, **options)).tool_result.content) == "2"
