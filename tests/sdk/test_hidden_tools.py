"""A wrapper or an overriding method cannot shed a tool's guards unnoticed."""

from functools import lru_cache, partial, wraps

import pytest

from turnwire import Tier, Tool, ToolContext, text_of, tool


@tool(tier=Tier.ALWAYS_CONFIRM, once_per=["order"])
def refund(order: int):
    return "refunded"


@tool(tier=Tier.READ_ONLY)
def look_up(order: int):
    return "found"


def logged(function):
    def wrapper(**arguments):
        return function(**arguments)

    return wrapper


class Retrying:
    def __init__(self, function):
        self.function = function

    def __call__(self, order: int):
        return self.function(order)


def helper(order):
    return [refund(each) for each in [order]]


class Shop:
    @tool(tier=Tier.ALWAYS_CONFIRM, once_per=["order"])
    def refund(self, order: int):
        return "refunded"

    def cancel(self, order: int):
        return self.refund(order)

    def close(self, order: int):
        return self.cancel(order)


class Plain(Shop):
    def refund(self, order: int): ...


class Bare(Shop):
    @tool
    def refund(self, order: int):
        return super().refund(order)


class Grandchild(Plain):
    def refund(self, order: int): ...


class OnlyTheTier(Shop):
    @tool(tier=Tier.ALWAYS_CONFIRM)
    def refund(self, order: int): ...


shop = Shop()


@pytest.mark.parametrize(
    "wrapper",
    [
        logged(refund),
        logged(logged(refund)),
        logged(partial(refund)),
        logged(shop.refund),
        Retrying(refund),
        lambda order: refund(order),
        lambda order: shop.refund(order),
        lambda order: helper(order),
        lru_cache(lambda order: refund(order)),
        partial(lambda order, then: then(order), then=refund),
        shop.cancel,
        shop.close,
        Tool.from_schema("pay", "", {}, lambda arguments, context: refund(**arguments)),
    ],
)
async def test_a_wrapper_that_would_shed_a_tier_is_refused(client, wrapper):
    with pytest.raises(TypeError, match="pay uses the tool refund, which would run without its `tier` and `once_per`"):
        await client.invoke("pay", {"order": 7}, tools=[tool(wrapper, name="pay")])


@pytest.mark.parametrize("guard", [{"needs_approval": True}, {"once_per": ["order"]}, {"reconcile": print}])
async def test_other_guards_count_too_and_so_do_tools_with_no_host(client, guard):
    wrapper = logged(tool(lambda order: None, name="pay", **guard))
    with pytest.raises(TypeError, match=f"without its `{next(iter(guard))}`"):
        client.host("shop", [wrapper])
    with pytest.raises(TypeError, match="wrapper uses the tool pay"):
        await client.ask("Pay.", deferred_tools=[wrapper])


@pytest.mark.parametrize("kind", [Plain, Bare, Grandchild, OnlyTheTier])
async def test_an_override_must_restate_each_guard(client, kind):
    with pytest.raises(TypeError, match=r"refund overrides a tool, and would run without its .*`once_per`"):
        await client.invoke("refund", {"order": 7}, tools=[kind().refund])


async def test_what_keeps_or_states_its_guards_is_hosted(client):
    class Inherits(Shop): ...

    class Restates(Shop):
        @tool(tier=Tier.CONFIRM_ONCE, once_per=None)
        def refund(self, order: int):
            return super().refund(order)

    @tool(name="refund", tier=Tier.CONFIRM_ONCE)
    def refund_and_mail(order: int):
        return refund(order)

    for made in (Inherits().refund, Restates().refund, refund_and_mail, wraps(refund)(logged(refund))):
        assert (await client.invoke("refund", {"order": 7}, tools=[made])).pending_approvals


async def test_a_tool_that_hides_nothing_or_says_so_runs(client):
    class Bank:
        def refund(self, order):
            return "found"

    class Desk(Shop):
        bank = Bank()

        @property
        def broken(self):
            raise AssertionError("a property was run")

        def ask_the_bank(self, order: int):
            return self.bank.refund(order) or self.broken or self.ask_the_bank(order)

    for made in (logged(look_up), Desk().ask_the_bank, tool(lambda order: refund and "found", name="x", tier=None)):
        assert (await client.invoke("find", {"order": 7}, tools=[tool(made, name="find")])).text == "found"


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_tool_that_is_looked_up_as_its_caller_runs_is_refused_then(client, is_async):
    def act(name: str, context: ToolContext):
        return context.deps[name](7)

    async def act_later(name: str, context: ToolContext):
        return act(name, context)

    async def outcome(name, **options):
        made = tool(act_later if is_async else act, name="act", **options)
        deps = {"refund": refund, "look_up": look_up}
        return text_of((await client.invoke("act", {"name": name}, tools=[made], deps=deps)).tool_result.content)

    assert "act uses the tool refund, which would run without its `tier`" in await outcome("refund")
    assert (await outcome("look_up"), await outcome("refund", tier=None)) == ("found", "refunded")
    assert refund(7) == "refunded"
