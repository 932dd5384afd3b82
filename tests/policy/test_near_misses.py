"""A rule that nearly names a tool is off, and must not be so in silence."""

import pytest

from tests.support.stores import address_of
from turnwire_server.cli.doctor.setup_checks import check_services
from turnwire_server.config import load_config
from turnwire_server.policy.near_misses import near_misses
from turnwire_server.policy.rules import ToolRule

RULE = '[[tool_rules]]\nmatch = "{}"\ntier = "always_confirm"\n'
NAMES = ["refund", "send_email", "getaway"]


def refund(cents: int) -> str:
    return "paid"


def found(pattern, typos):
    return list(near_misses([ToolRule(match=pattern)], NAMES, typos=typos))


@pytest.mark.parametrize(
    "pattern", ["Refund", "refund ", "refund.", "ｒｅｆｕｎｄ", "REF*", "send-email", "sendEmail", "Send.*"]
)
def test_case_and_separators_are_near(pattern):
    assert repr(pattern) in found(pattern, typos=False)[0]


@pytest.mark.parametrize("pattern", ["refunds", "refnud", "send_mail"])
def test_a_typo_is_near_only_for_an_operator(pattern):
    assert found(pattern, typos=True) and not found(pattern, typos=False)


@pytest.mark.parametrize("pattern", ["refund", "ref*", "*", "delete_*", "get_*", "transfer"])
def test_a_rule_that_matches_or_is_for_other_tools_is_not(pattern):
    assert not found(pattern, typos=True)


async def test_the_log_the_run_and_doctor_each_name_it(serve, db, model, caplog):
    service = await serve(
        RULE.format("Refund") + RULE.format("calculater") + '[agents.a]\nbuiltin_tools = ["calculator"]'
    )
    warning = "match = 'Refund' does not apply to the tool 'refund'"
    model.script = ["Hello."]
    async with service.client.host("shop", [refund]):
        assert warning in caplog.text
        run = await service.client.run("Hi", toolsets=["shop"])
        assert [warning in event.warning.message async for event in run if event.HasField("warning")] == [True]

    findings = await check_services(load_config(service.config), address_of(db))
    first, second = (each.detail for each in findings if each.verdict == "warning")
    assert warning in first and "the tool 'calculator'" in second
