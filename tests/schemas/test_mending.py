"""A model's arguments are mended where the schema leaves one reading, and before anything judges them."""

import json
import random
from decimal import Decimal

import pytest

from tests.support.events import of, replay, statuses
from tests.support.gating import Till, outcome, refused
from turnwire import Tier, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Reply
from turnwire_server import schemas
from turnwire_server.schemas.dialects import plain_name
from turnwire_server.schemas.mending import mended
from turnwire_server.session.record_pb2 import BoundTool, Plan
from turnwire_server.tools.registry import InvalidCall, Registry, wire_name

INTEGER, NUMBER, STRING, BOOLEAN, OBJECT, NULL = (
    {"type": name} for name in ("integer", "number", "string", "boolean", "object", "null")
)


def having(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def bound(schema, **options):
    return BoundTool(definition=pb.ToolDefinition(name="t", input_schema_json=json.dumps(schema), **options))


def prepared(schema, arguments_json, **options):
    registry = Registry(Plan(tools=[bound(schema, **options)]))
    return registry.prepare(pb.ToolCall(tool_name="t", arguments_json=arguments_json)).arguments_json


TAGGED = {"oneOf": [having(by={"const": "card"}, id=INTEGER), having(by={"const": "iban"}, id=STRING)]}
EITHER = {"anyOf": [having(["a"], a=INTEGER), having(["b"], b=INTEGER)]}


@pytest.mark.parametrize(
    ("shape", "written", "expected"),
    [
        (INTEGER, "20", "20"),
        (INTEGER, "-123456789012345678901234567890", "-123456789012345678901234567890"),
        (NUMBER, "90071992547409.93", "90071992547409.93"),
        (NUMBER, "1.10", "1.10"),
        (NUMBER, "0.125", "0.125"),
        (BOOLEAN, "false", "false"),
        ({"enum": [1, 2]}, "2", "2"),
        ({"anyOf": [INTEGER, NULL]}, "null", "null"),
        (INTEGER | {"nullable": True}, "3", "3"),
        ({"allOf": [{"type": ["string", "integer"]}, NUMBER]}, "3", "3"),
        (OBJECT, '{"a": 1.0}', '{"a":1.0}'),
        ({"anyOf": [{"$ref": "#/$defs/it"}, NULL]}, "{}", "{}"),
        ({"type": "array", "items": OBJECT}, '["{}"]', "[{}]"),
        ({"type": "array", "items": having(a=INTEGER, b=STRING)}, '[{"a": "1", "b": null}]', '[{"a":1}]'),
        ({"prefixItems": [STRING], "items": INTEGER}, ["1", "2"], '["1",2]'),
        ({"additionalProperties": INTEGER}, {"a": "1"}, '{"a":1}'),
        (having(**{"$a": OBJECT}), {plain_name("$a"): "{}"}, '{"$a":{}}'),
        (having(**{"$a": {}}), {plain_name("$a"): 1}, '{"$a":1}'),
        (TAGGED, {"by": "card", "id": "7"}, '{"by":"card","id":7}'),
        (EITHER, {"a": "7"}, '{"a":7}'),
    ],
)
def test_a_value_with_one_reading_is_mended(shape, written, expected):
    schema = having(x=shape) | {"$defs": {"it": OBJECT}}
    assert prepared(schema, json.dumps({"_i": None, "x": written})) == f'{{"x":{expected}}}'


@pytest.mark.parametrize(
    ("shape", "written"),
    [
        *(
            (NUMBER, text)
            for text in ("1,000", "1.000", "12.500", "007", "1e3", "+1", " 1", "1\n", "", "$5", "٢", "NaN")
        ),
        *((INTEGER, value) for value in ("20.00", "20.5", "true", "null", True, "9" * 5000)),
        *((BOOLEAN, value) for value in ("yes", "1", 1)),
        (STRING, 7),
        (OBJECT, "[]"),
        (OBJECT, '{"a": 1, "a": 2}'),
        ({"type": "array"}, "a"),
        ({"type": "array", "items": INTEGER}, [1, None]),
        ({"anyOf": [INTEGER, STRING | {"pattern": "^id"}]}, "20"),
        ({"additionalProperties": STRING}, {"key": None}),
        (having(["a"], a=INTEGER), {"a": None}),
        ({"anyOf": [having(a=INTEGER, b=STRING), having(a=STRING, b=INTEGER)]}, {"a": "1", "b": "2"}),
    ],
)
def test_a_value_with_two_readings_or_none_is_refused(shape, written):
    arguments = json.dumps({"x": written})
    assert mended(json.dumps(having(x=shape)), arguments) == arguments
    with pytest.raises(InvalidCall, match="Invalid arguments for t: x"):
        prepared(having(x=shape), arguments)


@pytest.mark.parametrize(
    ("shape", "written"),
    [
        ({"type": ["string", "integer"]}, "20"),
        ({"anyOf": [OBJECT, STRING]}, "{}"),
        ({}, "{}"),
        ({"anyOf": [INTEGER, NULL], "default": 5}, None),
        (STRING | {"nullable": True}, None),
        ({"anyOf": [having(a=INTEGER), OBJECT]}, {"a": "1"}),
        (TAGGED, {"by": "iban", "id": "7"}),
        ({"properties": {"$a": {}}}, {"$a": 1, plain_name("$a"): 2}),
    ],
)
def test_a_valid_value_stays_even_beside_one_that_is_mended(shape, written):
    schema, arguments = having(x=shape, n=INTEGER), json.dumps({"x": written})
    assert prepared(schema, arguments) == arguments
    assert json.loads(prepared(schema, json.dumps({"x": written, "n": "1"}))) == {"x": written, "n": 1}


def test_a_null_for_an_optional_property_is_left_out_unless_the_tool_is_lenient():
    for default in ({}, *({"default": each} for each in (None, 0, 10))):
        assert prepared(having(x=INTEGER | default), '{"x": null}') == "{}"
    assert prepared(having(x=INTEGER, n=INTEGER), '{"x": null, "n": "1"}', lenient=True) == '{"x":null,"n":1}'


def test_the_model_hears_only_of_what_could_not_be_mended():
    with pytest.raises(InvalidCall, match=r'for t: b: "x" is not of type "integer"\. Correct'):
        prepared(having(a=INTEGER, b=INTEGER), '{"a": "1", "b": "x"}')


def test_arguments_that_are_one_string_of_json_are_decoded():
    assert prepared({}, json.dumps('{"a": 1.50}')) == '{"a":1.50}'


def test_arguments_too_intricate_to_walk_stay_as_written():
    intricate = json.dumps({"properties": {"x": {"anyOf": [{"type": "array", "items": OBJECT}] * 300}}})
    assert mended(intricate, '{"x": ["{}"]}') == '{"x":[{}]}'
    many = json.dumps({"x": ["{}"] * 1000})
    assert mended(intricate, many) == many
    multiplying = json.dumps(having(x=INTEGER) | {"allOf": [{"anyOf": [{}, {}]} for _ in range(60)]})
    assert mended(multiplying, '{"x": "1"}') == '{"x": "1"}'


def random_case(rng, depth, with_unions):
    """A schema, a value that fits it, and that value as a careless model might write it."""
    kind = rng.choice(["leaf"] + ["array", "object", "object"] * bool(depth) + ["union"] * (with_unions and depth))
    if kind == "leaf":
        text = rng.choice(["20", "007", "null", "true", "{}", "[1]", ""])
        whole, fraction = rng.randrange(-(10**20), 10**20), rng.randrange(10**6) / 100
        schema, value = rng.choice([(INTEGER, whole), (NUMBER, fraction), (BOOLEAN, whole > 0), (STRING, text)])
        written = value
    elif kind == "union":
        (schema, value, written), (other, _, _) = (random_case(rng, depth - 1, True) for _ in range(2))
        return {"anyOf": rng.sample([schema, other, NULL], 3)}, value, written
    elif kind == "array":
        item, value, written = random_case(rng, depth - 1, with_unions)
        schema, value, written = {"type": "array", "items": item}, [value], [written]
    else:
        members = {name: random_case(rng, depth - 1, with_unions) for name in rng.sample("abc", 2)}
        shapes, value, written = ({name: case[index] for name, case in members.items()} for index in range(3))
        schema = having(rng.sample(list(shapes), 1), **shapes, spare=STRING)
        written |= rng.choice([{}, {"spare": None}])
    return schema, value, json.dumps(written) if schema != STRING and rng.random() < 0.4 else written


@pytest.mark.parametrize("with_unions", [False, True])
def test_random_arguments_are_mended_to_what_was_meant_and_valid_ones_never_change(with_unions):
    rng = random.Random(7)
    changed = 0
    for _ in range(400):
        shape, value, written = random_case(rng, 3, with_unions)
        schema = having(x=shape)
        meant, careless = json.dumps({"x": value}), json.dumps({"x": written})
        assert mended(json.dumps(schema), meant) == meant
        result = mended(json.dumps(schema), careless)
        assert mended(json.dumps(schema), result) == result
        if not schemas.violations(json.dumps(schema), {"x": written}):
            assert result == careless
        if not with_unions:
            assert json.loads(result, parse_float=Decimal) == json.loads(meant, parse_float=Decimal)
        changed += result != careless
    assert changed > 100


async def test_what_is_approved_is_what_runs_and_a_repeat_is_known_however_it_is_written(serve, model):
    rule = '[[tool_rules]]\nmatch = "pay"\nlimit = { argument = "cents", ask_above = 50 }\n'
    client, paid, hooked = (await serve(rule)).client, [], []

    @tool
    async def pay(cents: int, memo: str = "") -> str:
        paid.append((cents, memo))
        return "paid"

    twins = [Call("pay", {"cents": "60", "memo": None}), Call("pay", {"cents": 60})]
    model.script = [Reply(calls=twins), Call("pay", {"cents": 60}), Call("pay", {"cents": "60"}), "done"]
    waiting = await client.ask("go", tools=[pay], before_tool=lambda call: hooked.append(call.arguments))
    [approval] = waiting.pending_approvals
    assert approval.arguments_json == '{"cents":60}'
    await client.approve(approval.approval_id)
    await client.wait(waiting)
    assert statuses(await replay(client, waiting.session_id)) == ["ok", "skipped", "skipped", "skipped"]
    assert (paid, hooked) == ([(60, "")], [{"cents": 60}] * 4)


async def test_a_key_is_read_from_the_mended_arguments(client, model):
    refunded = []

    @tool(once_per=["orders"])
    async def refund(orders: list[int], cents: int) -> str:
        refunded.append(orders)
        return "refunded"

    model.script = [Call("refund", {"orders": [7], "cents": 1}), Call("refund", {"orders": "[ 7 ]", "cents": "2"})]
    [approval] = (await client.ask("go", tools=[refund])).pending_approvals
    assert (approval.arguments_json, approval.earlier_effect_count) == ('{"orders":[7],"cents":2}', 1)
    assert refunded == [[7]]


async def test_what_a_person_or_a_program_wrote_is_not_mended(client, model):
    till = Till(tier=Tier.ALWAYS_CONFIRM)
    invoked = await client.invoke("pay", {"cents": "20"}, tools=[till.tool])
    assert outcome(invoked) == "error"
    [started] = of(await replay(client, invoked.session_id), "tool_started")
    assert json.loads(started.arguments_json) == {"cents": "20"}

    model.script = [Call("pay", {"cents": 5}), "done", Call("pay", {"cents": 5})]
    await client.ask("go", tools=[till.tool], before_tool=lambda _: {"cents": "20"})
    assert "a hook gave arguments that are not valid" in model.requests[1].results[0]

    [approval] = (await client.ask("go", tools=[till.tool])).pending_approvals
    with refused("INVALID_ARGUMENT", 'null is not of type "integer"'):
        await client.approve(approval.approval_id, arguments={"cents": None})
    assert till.paid == []


async def test_a_name_starts_as_gemini_requires(client, model):
    tills = [Till(name) for name in ("3ds_pay", "-pay", "_3ds_pay", "pay-3ds")]
    model.script = lambda request: "done" if request.step else Reply(calls=[*map(Call, request.tools)])
    await client.ask("go", tools=[each.tool for each in tills])
    sent = list(model.requests[0].tools)
    assert [name[0] for name in sent] == ["_", "_", "_", "p"] and sent[2:] == ["_3ds_pay", "pay-3ds"]
    assert [each.paid for each in tills] == [[0]] * 4
    assert len(long := wire_name("3" * 64)) == 64 and wire_name(long) == long
