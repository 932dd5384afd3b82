"""`once_per`, `once_within` and `repeatable` in definitions, and the keys of `list_effects`."""

import math
from datetime import timedelta
from decimal import Decimal
from functools import partial
from uuid import UUID

import grpc
import pytest

from turnwire import Tool, ToolContext, ToolError, ToolOutput, tool
from turnwire import v1 as pb
from turnwire.options import start_message

OPTIONS = {"once_per": ["order.id", "line"], "once_within": 60, "repeatable": True}
SCHEMA = {"type": "object", "properties": {"order": {"type": "object"}, "line": {"type": "integer"}}}


def refund(order: dict, line: int, context: ToolContext, shop: str = ""): ...


class Shop:
    @tool(**OPTIONS)
    def refund(self, order: dict, line: int): ...


@pytest.mark.parametrize(
    "made",
    [
        tool(refund, **OPTIONS),
        partial(tool(refund, **OPTIONS), shop="north"),
        Shop().refund,
        tool(lambda **arguments: None, name="refund", **OPTIONS),
        Tool.from_schema("refund", "", SCHEMA, lambda arguments, context: None, **OPTIONS),
        Tool.from_schema("refund", "", {"allOf": [SCHEMA]}, lambda arguments, context: None, **OPTIONS),
    ],
)
def test_the_options_reach_the_definition(made):
    [sent] = start_message("Go", None, {"deferred_tools": [made]}).agent.deferred_tools
    assert (sent.once_per, sent.once_within_seconds, sent.repeatable) == (["order.id", "line"], 60, True)


def test_by_default_a_key_is_held_for_ever():
    assert not tool(refund, once_per=("line",)).definition.HasField("once_within_seconds")


@pytest.mark.parametrize(
    ("options", "kind", "complaint"),
    [
        ({"once_per": "line"}, TypeError, "once_per is a list"),
        ({"once_per": [7]}, TypeError, "once_per is a list"),
        ({"once_per": lambda line: line}, TypeError, "once_per is a list"),
        ({"once_per": []}, ValueError, "once_per is empty"),
        ({"once_per": ["order."]}, ValueError, "not a path"),
        ({"once_per": ["ordr.id"]}, ValueError, "`ordr`, which is not a parameter"),
        ({"once_per": ["context"]}, ValueError, "`context`, which is not a parameter"),
        ({"once_within": 60}, ValueError, "needs once_per"),
        *(({"once_per": ["line"], "once_within": bad}, ValueError, "positive") for bad in (0, -1, math.nan, math.inf)),
        *(({"once_per": ["line"], "once_within": bad}, TypeError, "seconds") for bad in ("60", True, timedelta(1))),
        ({"repeatable": lambda: True}, TypeError, "the same for every call"),
    ],
)
def test_a_mistake_is_refused_at_the_definition(options, kind, complaint):
    with pytest.raises(kind, match=f"refund: .*{complaint}"):
        tool(refund, **options)
    with pytest.raises(kind, match=f"refund: .*{complaint}"):
        Tool.from_schema("refund", "", SCHEMA, lambda arguments, context: None, **options)


def test_a_partial_cannot_bind_a_part_of_the_key():
    with pytest.raises(ValueError, match="`line`, which a partial has bound"):
        tool(partial(tool(refund, **OPTIONS), line=1))


@pytest.fixture
async def ledger():
    """A server whose ListEffects has two pages, and the requests that it got."""
    requests = []

    async def list_effects(request, context):
        requests.append(request)
        if request.page_token:
            return pb.ListEffectsResponse(effects=[pb.Effect(call_id="older")])
        return pb.ListEffectsResponse(effects=[pb.Effect(call_id="newer")], next_page_token="next")

    method = grpc.unary_unary_rpc_method_handler(
        list_effects, pb.ListEffectsRequest.FromString, pb.ListEffectsResponse.SerializeToString
    )
    handler = grpc.method_handlers_generic_handler("turnwire.v1.ToolService", {"ListEffects": method})
    server = grpc.aio.server(handlers=[handler])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    yield f"127.0.0.1:{port}", requests
    await server.stop(None)


async def test_list_effects_pages_and_sends_each_value_of_a_key_as_text(connect, ledger):
    address, requests = ledger
    sdk = connect(address)
    for key, texts in [
        (None, []),
        (0, ["0"]),
        ("A-7", ["A-7"]),
        (Decimal("90071992547409.93"), ["90071992547409.93"]),
        (UUID(int=0), ["00000000-0000-0000-0000-000000000000"]),
        ((7, True, 1.5), ["7", "true", "1.5"]),
        ({"order": 7, "shop": "north"}, ["7", "north"]),
    ]:
        effects = sdk.list_effects(tool_name="refund", key=key, session_id="s")
        assert [effect.call_id async for effect in effects] == ["newer", "older"]
        assert requests[-1] == pb.ListEffectsRequest(tool_name="refund", key=texts, session_id="s", page_token="next")


async def test_an_empty_key_never_lists_everything(connect, ledger):
    address, requests = ledger
    sdk = connect(address)
    for key in ("", [], (), {}, [7, None], {"order": None}, object()):
        with pytest.raises((ValueError, TypeError), match="key must"):
            await anext(sdk.list_effects(key=key))
    assert not requests


async def test_a_key_is_held_by_any_failure_but_a_certain_one(sdk):
    @tool(once_per=["order"])
    def pay(order: int):
        if order > 7:
            raise ToolError("no such order") if order == 8 else KeyError("receipt")

    def reword(context, output):
        return ToolOutput("It failed.", is_error=True) if output.is_error else None

    for order, states in [(7, [pb.EFFECT_STATE_DONE]), (8, []), (9, [pb.EFFECT_STATE_IN_DOUBT])]:
        await sdk.invoke("pay", {"order": order}, tools=[pay], after_tool=reword)
        assert [effect.state async for effect in sdk.list_effects(tool_name="pay", key=order)] == states
        assert len((await sdk.invoke("pay", {"order": order}, tools=[pay])).pending_approvals) == len(states)
