"""An output schema is enforced where the provider can, in its own dialect, and the answer is found in its text."""

import json
from datetime import date
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from turnwire.testing import Call

CLAUDE = ("anthropic", "claude-opus-5")
GPT = ("openai", "gpt-5.5")


class Line(BaseModel):
    sku: str = Field(pattern="^[A-Z]+$", max_length=8)
    cents: int = Field(gt=0)


class Refund(BaseModel):
    first: Line = Field(description="The dearest.")
    others: list[Line] = Field(default_factory=list, max_length=5)
    due: date
    reason: Literal["broken", "late", 7] = "late"
    note: str | None = None


class Tree(BaseModel):
    name: str
    children: list["Tree"]


class Forest(BaseModel):
    trees: list[Tree]


class Stock(BaseModel):
    counts: dict[str, int]


REFUND = {"first": {"sku": "A", "cents": 5}, "due": "2027-01-02", "reason": "late", "note": None}


def enforced(request):
    """The schema that the request has the provider enforce, if any."""
    body = request.body
    answer = body.get("text", {}).get("format") or body.get("response_format", {}).get("json_schema") or {}
    return body.get("output_config", {}).get("format", answer if answer.get("strict") else {}).get("schema")


def object_of(**properties):
    return json.dumps({"type": "object", "properties": properties})


@pytest.mark.parametrize(("preset", "name"), [CLAUDE, GPT, ("gemini", "gemini-3.5-flash"), ("xai", "grok-4.6")])
async def test_a_schema_is_enforced_beside_tools_and_its_bounds_still_hold(as_preset, model, ask, echo, preset, name):
    free = REFUND | {"first": {"sku": "A", "cents": 0}}
    model.script = [Call("echo"), json.dumps(free), json.dumps(REFUND)]
    result = await ask(await as_preset(preset), model=f"p:{name}", output=Refund, tools=[echo])
    assert (result.output, model.rejections) == (Refund(**REFUND), [])
    assert [list(enforced(request)["properties"]) for request in model.requests] == [list(Refund.model_fields)] * 3


async def test_the_null_that_stands_for_an_absent_property_is_left_out_of_the_answer(as_preset, model, ask):
    model.script = [json.dumps(REFUND | {"others": None})]
    result = await ask(await as_preset("openai"), model="p:gpt-5.5", output=Refund)
    assert {"type": "null"} in enforced(model.requests[0])["properties"]["others"]["anyOf"]
    assert json.loads(result.output_json) == REFUND


@pytest.mark.parametrize(
    ("schema", "by_claude", "by_gpt"),
    [
        (json.dumps(Forest.model_json_schema()), False, True),
        (json.dumps(Stock.model_json_schema()), False, False),
        (object_of(anything={}), False, False),
        (object_of(cleared_or_kept={"type": ["string", "null"]}), True, False),
        (object_of(**{f"field_{each}": {"type": "string"} for each in range(25)}), False, True),
        (object_of(pair={"type": "array", "prefixItems": [{"type": "string"}]}), False, False),
        (object_of(kind={"oneOf": [{"const": "a"}, {"enum": [1, "b"]}]}), True, True),
        (json.dumps({"type": "object", "oneOf": [json.loads(object_of(a={"type": "string"}))]}), False, False),
        ('{"type": "array"}', False, False),
    ],
    ids=["recursive", "dictionary", "untyped", "patch", "many optional", "tuple", "choices", "root union", "list"],
)
@pytest.mark.parametrize(("preset", "name"), [CLAUDE, GPT])
async def test_a_schema_is_not_enforced_at_the_cost_of_its_meaning(
    as_preset, model, ask, preset, name, schema, by_claude, by_gpt
):
    model.script = lambda request: "{}"
    await ask(await as_preset(preset), model=f"p:{name}", output_schema_json=schema)
    assert (bool(enforced(model.requests[0])), model.rejections) == (by_gpt if preset == "openai" else by_claude, [])


async def test_a_server_whose_grammar_would_shut_out_calls_enforces_only_without_tools(as_preset, model, ask, echo):
    client = await as_preset("vllm")
    model.script = lambda request: json.dumps(REFUND)
    for tools in ([], [echo]):
        await ask(client, model="p:m", output=Refund, tools=tools)
    assert [bool(enforced(request)) for request in model.requests] == [True, False]


async def test_a_model_that_cannot_enforce_is_not_asked_to(as_preset, model, ask):
    model.script = [json.dumps(REFUND)]
    await ask(await as_preset("anthropic"), model="p:claude-sonnet-4-0", output=Refund)
    assert "output_config" not in model.requests[0].body


ONE = '{"sku": "A", "cents": 5}'


@pytest.mark.parametrize(
    ("text", "is_taken"),
    [
        (f"Here it is:\n```json\n{ONE}\n```\nAnything else?", True),
        (f'It was\n```\n{{"sku": "A"}}\n```\nand is now\n```JSON\n{ONE}\n```', True),
        (f"```json\n{ONE}\n```\nAgain:\n```json\n{ONE}\n```", True),
        (f'Either\n```json\n{ONE}\n```\nor\n```json\n{{"sku": "A", "cents": 500}}\n```', False),
        (f"```json\n{ONE}\n```\n" + "```x```" * 8, False),
        (f'```json\n{ONE}\n```\nWait, that is wrong: {{"sku": "A", "cents": 500}}', False),
        (f"Not {ONE}, but more.", False),
    ],
)
async def test_the_one_fenced_block_that_fits_is_the_answer(serve, model, ask, text, is_taken):
    model.script = [text, '{"sku": "B", "cents": 1}']
    result = await ask((await serve()).client, output=Line)
    assert result.output.sku == ("A" if is_taken else "B")
