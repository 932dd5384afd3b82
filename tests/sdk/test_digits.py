"""A tool gets the digits that were approved."""

import json
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple

import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, WithJsonSchema
from typing_extensions import TypedDict

from turnwire import Tier, Tool, tool
from turnwire import v1 as pb
from turnwire.testing import Call

DIGITS = "90071992547409.93"
AMOUNT = Decimal(DIGITS)
NUMBER = {"type": "object", "properties": {"amount": {"type": "number"}, "rate": {"type": "number"}}}


class Line(BaseModel):
    model_config = ConfigDict(strict=True)
    kind: Literal["line"] = "line"
    amount: Decimal = Field(alias="sum")
    day: date | None = None
    parts: list["Line"] = []


class Weight(BaseModel):
    kind: Literal["weight"]
    sum: float


@dataclass
class Fee:
    amount: Decimal


class Tip(TypedDict):
    amount: Decimal


class Pair(NamedTuple):
    rate: float
    amount: Decimal


@pytest.mark.parametrize(
    ("annotation", "given", "expected"),
    [
        (Decimal, AMOUNT, AMOUNT),
        (Decimal, DIGITS, AMOUNT),
        (Decimal, Decimal("1.10"), Decimal("1.10")),
        (Decimal, 2**70 + 1, Decimal(2**70 + 1)),
        (Decimal | None, AMOUNT, AMOUNT),
        (Decimal | float, AMOUNT, AMOUNT),
        (Decimal | float, 1.5, 1.5),
        (Annotated[Decimal, Field(le=AMOUNT, decimal_places=2)], AMOUNT, AMOUNT),
        (Annotated[Decimal, AfterValidator(abs), WithJsonSchema({"type": "number"})], AMOUNT, AMOUNT),
        (dict[str, list[Decimal]], {"a": [AMOUNT]}, {"a": [AMOUNT]}),
        (tuple[float, Decimal], [AMOUNT, AMOUNT], (float(AMOUNT), AMOUNT)),
        (Pair, [1.5, AMOUNT], Pair(1.5, AMOUNT)),
        (Fee, {"amount": AMOUNT}, Fee(AMOUNT)),
        (Tip, {"amount": AMOUNT}, {"amount": AMOUNT}),
        (
            Line,
            {"sum": AMOUNT, "day": "2026-01-02", "parts": [{"sum": AMOUNT}]},
            Line(sum=AMOUNT, day=date(2026, 1, 2), parts=[Line(sum=AMOUNT)]),
        ),
        (
            list[Annotated[Line | Weight, Field(discriminator="kind")]],
            [{"kind": "line", "sum": AMOUNT}, {"kind": "weight", "sum": AMOUNT}],
            [Line(sum=AMOUNT), Weight(kind="weight", sum=float(AMOUNT))],
        ),
        (float, AMOUNT, float(AMOUNT)),
        (Any, 1.5, 1.5),
    ],
)
async def test_a_parameter_gets_its_own_type_and_a_decimal_every_digit(client, annotation, given, expected):
    def pay(value: annotation, fee: Decimal = Decimal(0)):
        return repr(value)

    assert (await client.invoke("pay", {"value": given}, tools=[pay])).text == repr(expected)


@pytest.mark.parametrize("hook", [None, lambda call: call.arguments, lambda call: call.arguments | {"rate": 2.5}])
async def test_the_condition_the_preview_the_approval_and_the_tool_agree(client, model, hook):
    paid = []

    @tool(needs_approval=lambda amount: amount == AMOUNT, preview=lambda amount: f"Pay {amount}")
    def pay(amount: Decimal, rate: float):
        paid.append(amount)
        return {"paid": amount}

    model.script = [Call("pay", f'{{"amount": {DIGITS}, "rate": 1.5}}'), "Done."]
    waiting = await client.ask("Pay.", tools=[pay], before_tool=hook)
    [approval] = waiting.pending_approvals
    assert approval.preview == f"Pay {DIGITS}"
    assert json.loads(approval.arguments_json, parse_float=Decimal)["amount"] == AMOUNT
    await client.approve(approval.approval_id)
    await client.wait(waiting)
    assert paid == [AMOUNT] and DIGITS in model.requests[-1].last_text


async def test_a_dict_of_arguments_has_a_decimal_only_where_a_float_would_round(client):
    def pay(arguments, context):
        assert arguments == context.arguments
        return repr(arguments)

    made = Tool.from_schema("pay", "Pay.", NUMBER, pay, tier=Tier.ALWAYS_CONFIRM, preview=lambda amount: repr(amount))
    waiting = await client.invoke("pay", {"amount": AMOUNT}, tools=[made], before_tool=lambda call: call.arguments)
    [approval] = waiting.pending_approvals
    assert approval.preview == repr(AMOUNT)
    await client.approve(approval.approval_id, arguments={"amount": AMOUNT - Decimal("0.02"), "rate": Decimal("0.10")})
    assert (await client.wait(waiting)).text == "{'amount': Decimal('90071992547409.91'), 'rate': 0.1}"


async def test_a_lenient_tool_keeps_the_digits_beside_an_argument_that_does_not_fit(client):
    @tool(lenient=True)
    def pay(amount: Decimal, rate: float, count: int):
        return repr([amount, rate, count])

    result = await client.invoke("pay", {"amount": AMOUNT, "rate": 1.5, "count": "a few"}, tools=[pay])
    assert result.text == repr([AMOUNT, 1.5, "a few"])


async def test_a_decimal_that_is_not_a_number_is_invalid(client):
    def pay(amount: Decimal): ...

    result = (await client.invoke("pay", {"amount": Decimal("NaN")}, tools=[pay])).tool_result
    assert result.status == pb.TOOL_STATUS_ERROR and not result.in_doubt


async def test_a_structured_answer_keeps_its_digits(client, model):
    class Invoice(BaseModel):
        total: Decimal

    model.script = [f'{{"total": {DIGITS}}}']
    assert (await client.ask("How much?", output=Invoice)).output.total == AMOUNT
