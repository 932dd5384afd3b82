"""Schemas in the words of OpenAPI 3.0 mean the same to the validator and to the model."""

import json

import jsonschema_rs
import pytest

from turnwire import ToolContext, tool
from turnwire.testing import Call
from turnwire_server import schemas
from turnwire_server.schemas.dialects import adapted

NAME = {"type": "string", "nullable": True}
POSITIVE = {"type": "number", "minimum": 0, "exclusiveMinimum": True}
ADDRESS = {"type": "object", "nullable": True, "properties": {"city": {"type": "string"}}}
DRAFTS = [{}, *({"$schema": f"http://json-schema.org/draft-0{number}/schema#"} for number in (4, 7))]


@pytest.mark.parametrize("draft", [*DRAFTS, {"$schema": "https://json-schema.org/draft/2020-12/schema"}])
@pytest.mark.parametrize(
    ("shape", "valid", "invalid"),
    [
        (NAME, [None, "a"], [1]),
        (NAME | {"nullable": False}, ["a"], [None]),
        (NAME | {"enum": ["a"]}, [None, "a"], ["b"]),
        ({"allOf": [{"$ref": "#/definitions/positive"}], "nullable": True}, [None, 1], [0]),
        ({"$ref": "#/properties/address"}, [None, {}], [1]),
        ({"$ref": "#/properties/address/properties/city"}, ["a"], [None]),
        ({"properties": {"nullable": {"enum": [{"nullable": True}]}}}, [{"nullable": {"nullable": True}}], []),
        (POSITIVE, [0.1], [0]),
        (POSITIVE | {"exclusiveMinimum": False, "maximum": 5, "exclusiveMaximum": True}, [0], [5]),
    ],
)
def test_both_read_it_alike(draft, shape, valid, invalid):
    schema = json.dumps(draft | {"properties": {"x": shape, "address": ADDRESS}, "definitions": {"positive": POSITIVE}})
    sent = jsonschema_rs.Draft202012Validator(json.loads(adapted(schema, "standard")))
    basic = jsonschema_rs.Draft202012Validator(json.loads(adapted(schema, "basic")))
    for value in (*valid, *invalid):
        assert (not schemas.violations(schema, {"x": value})) == sent.is_valid({"x": value}) == (value in valid), value
    assert all(basic.is_valid({"x": value}) for value in valid)


def test_a_boolean_bound_switches_off_no_newer_keyword():
    schema = json.dumps({"properties": {"a": POSITIVE, "b": {"exclusiveMinimum": 0}, "c": {"const": "EUR"}}})
    assert [bool(schemas.violations(schema, {name: 0})) for name in "abc"] == [True] * 3


async def test_a_field_can_be_cleared_in_a_call_and_in_an_answer(client, model):
    async def update(context: ToolContext, **_) -> object:
        return context.arguments

    schema = {"type": "object", "properties": {"name": NAME, "cents": POSITIVE}} | DRAFTS[2]
    made = tool(update)
    made.definition.input_schema_json = json.dumps(schema | {"nullable": True})
    model.script = [Call("update", {"name": None}), '{"name": null}']
    result = await client.ask("go", tools=[made], output_schema_json=json.dumps(schema))
    assert json.loads(model.requests[1].results[0]) == json.loads(result.text) == {"name": None}
    assert b"nullable" not in model.requests[0].raw
    assert model.requests[0].body["tools"][0]["function"]["parameters"]["type"] == "object"
