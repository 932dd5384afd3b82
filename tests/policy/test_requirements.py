"""What an expression of a rule means, and what is refused at load."""

import json
import random
from decimal import Decimal

import pytest

from tests.support.gating import principal
from tests.support.rules import rule
from tests.support.servers import write_config
from turnwire import v1 as pb
from turnwire_server.config import load_config
from turnwire_server.policy.evidence import Evidence
from turnwire_server.policy.requirements import Requirement
from turnwire_server.session.record_pb2 import Passage, Plan
from turnwire_server.session.state import Run
from turnwire_server.util.errors import ConfigError

RUN = Run(pb.RunInfo(metadata={"desk": "4"}), Plan(user_key="ann", agent=pb.Agent(name="support")), {})


def said(text):
    return Passage(author=Passage.AUTHOR_USER, texts=[text])


def result(*texts, tool="look", arguments="{}", status=pb.TOOL_STATUS_OK):
    fields = {"tool_names": [tool], "texts": texts, "arguments_json": arguments, "status": status}
    return Passage(author=Passage.AUTHOR_TOOL, **fields)


def verdict(source, arguments="{}", *passages):
    """True, False, or why it has no value."""
    requirement = Requirement(source)
    evidence = Evidence([requirement])
    for passage in passages:
        evidence.add(passage)
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    error = evidence.judge(requirement, RUN, pb.ToolStarted(tool_name="pay", arguments_json=text), 86400.0)
    return error is None or error or False


@pytest.mark.parametrize(
    ("text", "value", "expected"),
    [
        ("Write to Ann@X.co.", "ann@x.CO", True),
        ("(ann@x.co), please", "ann@x.co", True),
        ("ann@x.co.uk", "ann@x.co", False),
        ("ann@x.co.uk or ann@x.co", "ann@x.co", True),
        ("jo.ann@x.co", "ann@x.co", False),
        ("jo-ann@x.co", "ann@x.co", False),
        ("joann@x.co", "ann@x.co", False),
        ("ann@x.com", "ann@x.co", False),
        ("ann@x.co-op.org", "ann@x.co", False),
        ("ann@x.co", "x.co", False),
        ("ann@x.co", "ann", False),
        ("éann@x.co", "ann@x.co", False),
        ("ann@x.co\u0301", "ann@x.co", False),
        ("ann@strasse.de", "ann@straße.de", False),
        ("kim@x.co", "\u212aim@x.co", False),
        ("ΟΔΟΣ 5", "οδος", True),
        ("请发给ann@x.co。谢谢", "ann@x.co", True),
        ("ann@x.co로 보내줘", "ann@x.co", True),
        ("发给张三丰", "张三", False),
        ("发给：张三", "张三", True),
        ("pay 7.50", 7, False),
        ("pay 7.50", 50, False),
        ("pay $7.50.", 7.5, True),
        ("pay 7", 7.0, True),
        ("pay 7.00", 7, True),
        ("pay -7", 7, False),
        ("pay 70", 7, False),
        ("ann_lee@x.co ann+lee@x.co o'lee@x.co", "lee@x.co", False),
        ("'lee@x.co'", "lee@x.co", True),
        ("_lee@x.co_", "lee@x.co", True),
        ("a@x.co,lee@x.co", "lee@x.co", True),
        ("x.co/acme_corp", "x.co/acme", False),
        ("Ann's", "ann", True),
        ("pay 1,500", 500, False),
        ("pay 1,500", 1, False),
        ("pay 1,500", 1500, True),
        ("pay 7,50", 50, False),
        ("orders 7,8 and 10, 11", 8, True),
        ("orders 7,8 and 10, 11", 10, True),
        ("a.b", "a.b*", False),
        ("a b", "", False),
        ("a  b", " ", False),
    ],
)
def test_the_user_has_said_a_value_only_if_they_typed_it_whole(text, value, expected):
    assert verdict("user_said(args.value)", {"value": value}, said(text)) is expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("returned('a@x.co', 'look')", True),
        ("returned('a@x.co', 'lo*', 'email')", True),
        ("returned('b@x.co', 'look', 'email')", True),
        ("returned('A@x.co', 'look')", False),
        ("returned('a@x.c', 'look')", False),
        ("returned('email', 'look')", False),
        ("returned('a@x.co', 'other')", False),
        ("returned('a@x.co', 'Look')", "`returned` needs the exact spelling of a tool's name"),
        ("returned('a@x.co', 'look', 'people')", False),
        ("returned('c@x.co', 'look')", False),
        ("returned('c@x.co', 'look', 'email')", False),
        ("returned(7.0, 'look', 'id')", True),
        ("returned('7', 'look')", False),
        ("returned(true, 'look')", False),
        ("returned({'email': ['b@x.co']}, 'look', 'people')", True),
        ("returned(args.big, 'look')", False),
        ("returned(args.big + 1, 'look')", True),
    ],
)
def test_a_result_has_returned_exactly_the_values_in_its_json(source, expected):
    people = [{"email": "a@x.co", "id": 7, "note": '{"email": "c@x.co"}'}, {"email": ["b@x.co"]}]
    found = result(json.dumps({"people": people, "count": 1, "big": 10**30 + 1}))
    others = [result("c@x.co"), result('{"email": "c@x.co"}', status=pb.TOOL_STATUS_ERROR)]
    assert verdict(source, {"big": 10**30}, found, *others) == expected


@pytest.mark.parametrize(
    "source",
    [
        "results('*').map(r, r.tool) == ['look', 'other', 'look']",
        "results('look')[0].args.id == 1 && results('look')[0].json.a.b == [2]",
        "results('look')[0]['json']['a'] == {'b': [2], 'c': 3}",
        "size(results('look')[0].json.a) == 2 && results('look')[0].json.a.b[0] == 2",
        "results('look')[1].json == [{'n': 1}, {'n': 2}]",
        "results('other').all(r, r.text == 'plain' && !has(r.json))",
        "results('look')[0] != results('look')[1] && size(results('Look')) == 2",
        "size(results(tool)) == 0 && size(results('oth' + 'er')) == 1",
        "tool == 'pay' && run.user_key == 'ann' && run.metadata.desk == '4' && run.agent == 'support'",
        "!run.unattended && now - timestamp('1970-01-01T00:00:00Z') >= duration('24h') // a comment",
        "size('é') == 1 && 'A'.lowerAscii() + 'b' == 'ab' && 'a < b' == \"a < b\"",
    ],
)
def test_results_and_the_runs_facts_read_as_documented(source):
    first = result('{"a": {"b": [2], "c": 3}}', arguments='{"id": 1}')
    assert verdict(source, "{}", first, result("plain", tool="other"), result('{"n": 1}', '{"n": 2}')) is True


@pytest.mark.parametrize(
    ("source", "amount", "expected"),
    [
        ("args.n <= 100", "100.000000000000000001", False),
        ("args.n <= 100", "99.999999999999999999", True),
        ("args.n == 100", "100.000000000000000001", False),
        ("args.n in [100]", "1e2", True),
        ("args.n <= 9007199254740992.0", "9007199254740993", False),
        ("args.n == 9007199254740992.0", "9007199254740993", False),
        ("args.n <= 1e20", "100000000000000000001", False),
        ("args.n > 0", "1e-90", True),
        ("args.n > 0", "1e-400", "a number has too many digits"),
        ("args.n != 666", "666." + "0" * 101, "a number has too many digits"),
        ("duration(args.n) <= duration('24h')", '"30months"', "a duration must be written like 1h30m"),
        ("duration(args.n) == duration('90m')", '"1h30m"', True),
        (
            "string(args.n) == '100000000000000000001' && -duration('1s') < duration('0s')",
            "100000000000000000001",
            True,
        ),
        ("args.n <= '900.00'", '"1,000"', "a text is not a decimal number, or has too many digits"),
        ("args.n <= '$900'", '"$1000"', "a text is not a decimal number, or has too many digits"),
        ("'10.00' + args.n <= '900.00'", '"5000"', "two amounts are text; put each in double()"),
        ("args.n < '2024-05-15' && 'a' < 'b'", '"2024-05-14T23:00"', True),
        ("!has(args.cc) && args.n == 1", '1, "CC": "x"', "the arguments have 'cc' in another case"),
        ("args.n.all(each, !('cc' in each))", '[{"Cc": "x"}]', "the arguments have 'cc' in another case"),
        ("args.n + 0.7 < 0.8", "0.1", False),
        ("args.n + 0.2 <= 0.3", "0.1", True),
        ("[args.n, 0.2].sum() == 0.3 && max(args.n, -1) == 0.1", "0.1", True),
        ("args.n / 100 <= 50", "5099", False),
        ("args.n * 1.01 == 101", "100", True),
        ("1 - 2 - -args.n * 3 % 4 == 1 ? -1 < 0 : false", "2", True),
        ("args.n + 1 > 0", "9223372036854775807", True),
        ("double(args.n) <= 100", '"100.000000000000000001"', False),
        ("args.n <= '900'", '"1000"', False),
        ("args.n <= 100", '"5"', "text cannot be compared with a number"),
        ("args.n <= 100", "true", "true or false cannot be compared with a number"),
        ("args.n <= 100", "null", "null cannot be compared with a number"),
        ("int(args.n) <= 100", "100.9", "int() would drop a fraction"),
        ("double(args.n) <= 100", '"NaN"', "a text is not a decimal number, or has too many digits"),
        ("1 / args.n > 0", "0.0", "it divides by zero"),
        ("args.m <= 100", "1", "there is no key 'm'"),
        ("run.metadata[args.n] == ''", '"private"', "a key is missing"),
        ("args.n", "1", "it gave neither true nor false"),
        ("args.n <= 100", '1, "N": 999', "the arguments have 'n' in another case"),
    ],
)
def test_no_rounding_passes_an_amount(source, amount, expected):
    assert verdict(source, f'{{"n": {amount}}}') == expected


def test_arithmetic_agrees_with_decimals():
    draw = random.Random(1)
    for _ in range(300):
        a, b, c = (Decimal(draw.randrange(-(10**8), 10**8)).scaleb(-draw.randrange(9)) for _ in range(3))
        limit = a * b - c + draw.choice([0, 1, -1]) * Decimal("1e-11")
        arguments = f'{{"a": {a}, "b": {b}, "c": {c}, "limit": {limit}}}'
        assert verdict("args.a * args.b - args.c <= args.limit", arguments) is (a * b - c <= limit)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("args.l.all(a, args.l.all(b, args.l.all(c, true)))", "it ran for over 0.1 s"),
        ("args.l.all(a, args.l.all(b, args.l.all(c, true)) || true)", "it ran for over 0.1 s"),
        ("size(args.wide) > 0", "what it reads of the arguments is over 50,000 values"),
        ("results('look').all(r, size(r.json) > 0)", "what it reads of the results is over 50,000 values"),
    ],
)
def test_the_work_of_a_rule_is_bounded(source, cause):
    wide = [0] * 60_000
    assert verdict(source, {"l": list(range(2000)), "wide": wide}, result(json.dumps(wide))) == cause


def test_a_result_that_is_not_json_is_named_as_the_cause():
    assert "was cut for its size" in verdict("results('look').all(r, r.json.n > 0)", "{}", result('{"n": 1, [cut]'))


def test_a_list_that_was_cut_clears_nobody():
    cut = result('["a@x.co", "b@x.co", [The rest is cut.]')
    assert "was cut for its size" in verdict("!returned('a@x.co', 'look')", "{}", cut)


def test_a_pattern_that_could_take_minutes_is_not_tried():
    assert verdict("args.a.matches('^(a{1,100}){1,100}b')", {"a": "a" * 10_000}).startswith("a text is too long")
    assert verdict(r"args.a.matches(r'^[(a]{1,100}\(?a*$')", {"a": "a" * 10_000}) is True


def test_what_a_rule_does_not_read_is_not_held_against_it():
    large = result(json.dumps({"paid": 5, "lines": [0] * 60_000}))
    assert verdict("results('look').exists(r, r.json.paid == args.n)", {"n": 5, "wide": [0] * 60_000}, large) is True


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            rule("args.cents <=", name="cap"),
            "tool_rules.0: rule 'cap': require: `args.cents <=`: this is not valid CEL: 1:14",
        ),
        (
            rule("true") + rule("arg.cents < 5"),
            "tool_rules.1: rule 'send_email'.*'arg' is unknown; here you can use args",
        ),
        (rule("run.user == 'a'"), "run has no 'user'; it has user_key"),
        (rule("results('a').all(r, r.result == 1)"), "r has no 'result'; it has tool, args, text, json"),
        (rule("usersaid(args.to)"), "there is no function 'usersaid'"),
        (rule("returned(args.to)"), r"write returned\(VALUE, PATTERN\) or"),
        (rule("args.to.user_said()"), r"write user_said\(VALUE\)"),
        (rule("size(results()) == 0"), r"write results\(PATTERN\)"),
        (rule("size(results('a'))"), "it must give true or false"),
        (rule("args.to.matches('(a')"), "matches cannot take"),
        (rule("now < timestamp('tomorrow')"), "timestamp cannot take 'tomorrow'"),
        (rule("now - now < duration('1h 30m')"), "duration cannot take '1h 30m'"),
        (rule("args.to.any(to, user_said(to))"), "there is no function 'any'"),
        (rule(" "), "this is not valid CEL"),
        (rule("1 + " * 700 + "1 > 0"), "up to 2000 characters"),
        (rule("1+" * 900 + "1 > 0"), "rule 'send_email': require"),
        (rule("true", otherwise="deny"), "tool_rules.0.otherwise: Input should be 'block', 'ask' or 'log'"),
        (rule("", otherwise="ask"), "otherwise needs require"),
        (rule("x").replace("[[", "[[tenants.default."), "tenants.default.tool_rules.0: rule 'send_email'"),
        (principal("ann") + rule("", approvers=["anne"]), "there is no principal 'anne'"),
    ],
    ids=range(20),
)
def test_a_rule_with_a_mistake_is_refused_at_load_with_its_name_and_place(tmp_path, model, text, words):
    with pytest.raises(ConfigError, match=words):
        load_config(write_config(tmp_path, model, text))
