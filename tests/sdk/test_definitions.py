"""Functions as tool definitions, and keywords as a start."""

import enum
import inspect
import json
import subprocess
import sys
from functools import partial, wraps
from types import MethodType
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from turnwire import Client, Image, Run, RunOptions, SyncClient, SyncRun, Tier, ToolContext, tool
from turnwire import v1 as pb
from turnwire.options import start_message


class Colour(enum.Enum):
    RED = "red"


class Book(BaseModel):
    title: str
    colour: Colour


def schema(function):
    return json.loads(tool(function).definition.input_schema_json)


def test_the_signature_and_docstring_give_the_schema():
    def shelve(book: Book, context: ToolContext, copies: Annotated[int, Field(gt=0)] = 1, note=None):
        """Put a book on a shelf.

        It stays there.

        Args:
            book: 어느 책
        """

    assert tool(shelve).definition.description == "Put a book on a shelf.\n\nIt stays there."
    assert schema(shelve) == {
        "type": "object",
        "additionalProperties": False,
        "required": ["book"],
        "properties": {
            "book": {"$ref": "#/$defs/Book", "description": "어느 책"},
            "copies": {"type": "integer", "exclusiveMinimum": 0, "default": 1},
            "note": {"default": None},
        },
        "$defs": {
            "Book": {
                "type": "object",
                "required": ["title", "colour"],
                "properties": {"title": {"type": "string"}, "colour": {"$ref": "#/$defs/Colour"}},
            },
            "Colour": {"type": "string", "enum": ["red"]},
        },
    }


def test_parameters_keep_their_order_and_may_have_any_name():
    def odd(schema: str, model_config: "int", _x: Literal["a"], json: int = Field(3, description="Three.")): ...

    properties = schema(odd)["properties"]
    assert list(properties) == ["schema", "model_config", "_x", "json"]
    assert properties["json"] == {"type": "integer", "default": 3, "description": "Three."}


def test_an_argument_that_a_partial_has_bound_is_not_the_models_to_choose():
    def orders(status: str, customer: str): ...

    assert list(schema(partial(orders, customer="c1"))["properties"]) == ["status"]


def test_options_reach_the_definition():
    @tool(tier=Tier.MANUAL_ONLY, name="pay", abortable=False, intent="Pay {to}", timeout=3, preview=print)
    def function(to: str):
        return to

    assert function("me") == "me"
    definition = function.definition
    assert (definition.name, definition.tier, definition.timeout_seconds) == ("pay", pb.TIER_MANUAL_ONLY, 3)
    assert (definition.intent_mode, definition.intent_template) == (pb.INTENT_MODE_DERIVED, "Pay {to}")
    assert definition.has_preview and definition.HasField("abortable")
    assert not tool(function.function).definition.HasField("abortable")


def test_a_decorated_method_is_bound():
    class Till:
        total = 5

        @tool
        def add(self, cents: int):
            return self.total + cents

    till = Till()
    assert till.add(2) == 7
    assert list(json.loads(till.add.definition.input_schema_json)["properties"]) == ["cents"]
    assert till.add == till.add != Till().add


def takes_many(*numbers: int): ...
def takes_a_client(client: Client): ...
def takes_the_unknown(thing: "Missing"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: tool(takes_many), r"takes_many cannot be a tool.*\*numbers"),
        (lambda: tool(takes_a_client), "takes_a_client cannot be a tool.*Client"),
        (lambda: tool(takes_the_unknown), "takes_the_unknown cannot be a tool.*Missing"),
        (lambda: tool(lambda: 1), "name="),
        (lambda: tool(teir=Tier.MANUAL_ONLY)(schema), "unknown option 'teir'"),
        (lambda: start_message("x", None, {"modle": "a:b"}), "unknown option 'modle'"),
        (lambda: start_message("x", None, {"toolsets": "crm"}), "toolsets takes a list"),
        (lambda: start_message("x", None, {"on_busy": "wait"}), "one of reject, steer, queue, interrupt"),
        (lambda: start_message({"role": "user"}, None, {}), "input must be text"),
        (lambda: start_message("x", dict, {}), "Pydantic model"),
    ],
)
def test_a_mistake_is_named(make, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        make()


def test_keywords_override_a_copy_of_the_agent():
    agent = pb.Agent(model="a:b", toolsets=["old"], max_steps=3, budget=pb.Budget(max_tokens=9))
    options = {"agent": agent, "model": None, "toolsets": ["new"], "max_cost_usd": 1e-7, "interrupt_mode": "wait"}
    start = start_message(["look", Image(b"png")], None, options | {"on_busy": "queue", "temperature": 0})
    assert start.agent == pb.Agent(
        model="a:b",
        toolsets=["new"],
        max_steps=3,
        budget=pb.Budget(max_tokens=9, max_cost_usd="0.0000001"),
        interrupt_mode=pb.INTERRUPT_MODE_WAIT,
        temperature=0,
    )
    assert start.on_busy == pb.ON_BUSY_QUEUE
    assert [block.WhichOneof("kind") for block in start.input] == ["text", "image"]
    assert agent.toolsets == ["old"]


def test_every_field_of_a_start_has_a_keyword():
    fields = {field.name for message in (pb.Start, pb.Agent, pb.Budget) for field in message.DESCRIPTOR.fields}
    local = {"tools", "before_tool", "after_tool", "deps", "return_on_wait"}
    only_for_start = {"start_after_seconds", "start_time"}
    assert fields - {"input", "name"} - only_for_start == RunOptions.__optional_keys__ - local


@pytest.mark.parametrize(("async_type", "sync_type"), [(Client, SyncClient), (Run, SyncRun)])
def test_the_sync_classes_have_the_same_verbs(async_type, sync_type):
    for name, verb in inspect.getmembers(async_type, inspect.isfunction):
        if not name.startswith("_"):
            assert inspect.signature(getattr(sync_type, name)).parameters == inspect.signature(verb).parameters, name


def test_opentelemetry_is_not_imported_unasked():
    program = (
        "import sys, turnwire; turnwire.SyncClient().close(); print(any('opentelemetry' in m for m in sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_a_wrapped_tool_keeps_its_options():
    @tool(name="pay_back", tier=Tier.ALWAYS_CONFIRM, timeout=9)
    def refund(cents: int, user: str) -> str:
        return user

    @wraps(refund)
    def logged(**arguments):
        return refund(**arguments)

    for wrapped in (partial(refund, user="bob"), logged, partial(logged, user="bob"), MethodType(refund, 5), refund):
        made = tool(wrapped, timeout=5).definition
        assert (made.name, made.tier, made.timeout_seconds) == ("pay_back", Tier.ALWAYS_CONFIRM, 5)


def test_a_generator_is_refused():
    async def pay():
        yield "paid"

    with pytest.raises(TypeError, match="pay cannot be a tool: it is a generator"):
        tool(pay)
