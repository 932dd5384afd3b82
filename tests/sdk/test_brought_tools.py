"""Tools that were written for something else: by their schema, or refused with what to write."""

import json
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import pytest

from turnwire import Tier, Tool, tool
from turnwire import v1 as pb

SCHEMA = {"type": "object", "properties": {"cents": {"type": "integer"}, "from": {}}, "required": ["cents"]}


def pay(given, call):
    return [given, call.deps]


async def pay_later(given, call):
    return pay(given, call)


@pytest.mark.parametrize("function", [pay, pay_later, lambda *both: pay_later(*both)])
async def test_a_tool_from_a_schema_gets_the_arguments_and_the_context(client, function):
    made = Tool.from_schema("pay", "Pay.", SCHEMA, function)
    arguments = {"cents": 2**60 + 1, "from": "é", "context": 1}
    assert json.loads((await client.invoke("pay", arguments, tools=[made], deps="bank")).text) == [arguments, "bank"]
    assert (await client.invoke("pay", {"cents": "x"}, tools=[made])).tool_result.status == pb.TOOL_STATUS_ERROR


def test_it_keeps_its_schema_when_it_is_given_more_options():
    made = tool(Tool.from_schema("pay", "Pay.", SCHEMA, pay), tier=Tier.CONFIRM_ONCE).definition
    assert (made.description, json.loads(made.input_schema_json), made.tier) == ("Pay.", SCHEMA, Tier.CONFIRM_ONCE)


@pytest.mark.parametrize("condition", [lambda cents: cents > 50, lambda arguments, context: arguments["cents"] > 50])
async def test_its_condition_takes_arguments_by_name_or_whole(client, condition):
    made = Tool.from_schema("pay", "Pay.", SCHEMA, pay, needs_approval=condition)
    assert not (await client.invoke("pay", {"cents": 50}, tools=[made])).pending_approvals
    assert (await client.invoke("pay", {"cents": 51, "arguments": {"cents": 1}}, tools=[made])).pending_approvals


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Tool.from_schema("pay", "", "{}", pay), "schema must be a dict"),
        (lambda: Tool.from_schema("pay", "", None, pay), "schema must be a dict"),
        (lambda: Tool.from_schema("pay", "", SCHEMA, lambda cents: 1), r"\(arguments, context\)"),
        (lambda: Tool.from_schema("pay", "", SCHEMA, pay, needs_approval=lambda cent: 1), "takes `cent`"),
        (lambda: tool(pay, tier=lambda cents: Tier.READ_ONLY), "write needs_approval=lambda"),
        (lambda: tool(pay, tier="always_confirm"), "tier is one of .*Tier.ALWAYS_CONFIRM"),
        (lambda: tool(pay, idempotent=lambda: True), "idempotent is the same for every call"),
        (lambda: tool(object()), "Tool.from_schema"),
    ],
)
def test_a_mistake_says_what_to_write(make, cause):
    with pytest.raises(TypeError, match=cause):
        make()


class Depends:
    """As FastAPI's. tests/packaging tries the real ones."""


@dataclass
class RunContext:
    deps: str


RunContext.__module__ = "pydantic_ai.tools"


def marked(order: str, user: Annotated[str, Depends()]): ...
def by_default(order: str, user: str = Depends()): ...
def session(order: str, user: sqlite3.Connection | None = None): ...
def callback(order: str, user: Callable[[], str]): ...
def foreign(order: str, user: RunContext): ...


@pytest.mark.parametrize("function", [marked, by_default, session, callback, foreign])
def test_a_parameter_that_is_not_the_models_is_refused_by_name(function):
    with pytest.raises(TypeError, match=r"`user`.*context\.deps.*deps="):
        tool(function)
