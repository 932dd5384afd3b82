"""Checking a value against a schema is bounded, gives the validator's verdict, and says what to mend."""

import json
import random
import subprocess
import sys
from functools import reduce
from pathlib import Path

import jsonschema_rs
import pytest

from tests.support.hard_inputs import FILTER_SCHEMA, nested_filter, random_case
from turnwire_server import schemas
from turnwire_server.schemas import patterns


def violations(schema, value):
    return schemas.violations(json.dumps(schema), value)


def test_the_wrong_leaf_of_a_deep_union_is_named():
    assert violations(FILTER_SCHEMA, nested_filter(25, 1)) == ""
    problem = violations(FILTER_SCHEMA, nested_filter(25, "one"))
    assert problem == "filter." + "args.0." * 25 + 'value: "one" is not of type "integer"'


TAGGED = {"oneOf": [{"properties": {"op": {"const": op}}, "required": ["op", op]} for op in ("a", "b")]}


@pytest.mark.parametrize(
    "schema, value, problem",
    [
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "x", 'type "integer", or "x" is not of type "null"'),
        (TAGGED, {"op": "b"}, '"b" is a required property'),
        (TAGGED, {"op": "c"}, 'op: "a" was expected, or "b" was expected'),
        ({"oneOf": [{}, {}]}, 1, "more than one"),
        ({"properties": {"a/b ~%": {"items": {"minimum": 2}}}}, {"a/b ~%": [2, 1]}, "a/b ~%.1: 1 is less than"),
        ({"properties": {"a": {}}, "additionalProperties": False}, {"b": 1}, "'b' was unexpected"),
        ({"patternProperties": {"^x": {"type": "null"}}}, {"x1": 1}, "x1: 1 is not of type"),
        ({"if": {"required": ["a"]}, "then": {"required": ["b"]}}, {"a": 1}, '"b" is a required property'),
        ({"propertyNames": {"pattern": "^a"}}, {"b": 1}, '"b" does not match "^a"'),
        ({"$id": "https://x.test/s", "items": {"$ref": "#"}, "type": "array"}, [[1]], "0.0: 1 is not of type"),
        ({"propertyNames": {"maxLength": 1}}, dict.fromkeys(map(str, range(80_000))), '"10" is longer than'),
        ({"dependentRequired": {"a": ["b"]}}, {"a": 1}, '"b" is a required property'),
        ({"items": [{"type": "null"}]}, [1], "0: 1 is not of type"),
        ({"items": {"minimum": 1, "exclusiveMinimum": True}}, [1], "0: 1 is less than or equal"),
        ({"items": {"type": "string"}}, [0] * 300_000, "4: 0 is not of type"),
    ],
)
def test_errors_say_what_to_mend(schema, value, problem):
    assert problem in violations(schema, value)


PATTERNS = [
    *(
        r"^\d+$",
        r"^\w+$",
        r"^[\w.-]+@[\w-]+$",
        r"^[^\W\d]+$",
        r"^\D*$",
        r"^\S+$",
        r"^[\p{L} ]{1,20}$",
        r"^\p{Lu}",
        "^a$",
    ),
    *(r"^[$]\d", r"^\u00e9", r"^\u{e9}", r"^\cJ", r"(?i)^A", r"^(?<x>.)\k<x>$", r"^(?!\s*$).+", r"\bb", r"^[\s\S]{2}$"),
]
TEXTS = ["", "a", "a\n", "aa", "12", "١٢", "é", "É b", "a.b@c-d", "$1", "\n", " ", "a_b", "💸💸"]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterns_mean_what_they_mean_to_the_validator(pattern):
    reference = jsonschema_rs.validator_for({"pattern": pattern})
    assert [text for text in TEXTS if not violations({"pattern": pattern}, text)] == list(
        filter(reference.is_valid, TEXTS)
    )


def test_long_valid_values_pass():
    assert not violations({"pattern": r"^(?!\s*$)[\s\S]+$"}, "word " * 200_000)
    assert not violations({"pattern": r"(?=.*[A-Z])(?=.*\d).{8,}"}, "a" * 200_000 + "A1")
    assert not violations({"items": {"pattern": r"^[a-z]+\d*$"}}, [f"id{n}" for n in range(10_000)])


def test_a_pattern_that_runs_out_of_time_never_passes_a_value():
    assert "too long to match" in violations({"not": {"pattern": r"^(a|aa)+\1$"}}, "a" * 200 + "!")
    assert "too long to match" in violations({"patternProperties": {r"(?=.*A)(?=.*\d).": {}}}, {"a" * 200_000: 1})


def test_slow_checks_take_nothing_from_the_next(monkeypatch):
    monkeypatch.setattr("turnwire_server.schemas.EXPLANATION_SECONDS", 60)
    allowing, allowed = patterns.allowing, []
    monkeypatch.setattr(patterns, "allowing", lambda seconds: allowed.append(seconds) or allowing(seconds))
    schema = {"anyOf": [FILTER_SCHEMA["properties"]["filter"], {"type": "string", "pattern": r"^(a|aa)+\1$"}]}
    schema["$defs"] = FILTER_SCHEMA["$defs"]
    for _ in range(100):
        assert "too long to match" in violations(schema, "a" * 200 + "!")
    assert allowed == allowed[:1] * 100
    assert violations(schema, nested_filter(25, "one")["filter"]).endswith('value: "one" is not of type "integer"')


def doubling(name, reference):
    levels = {f"d/{n}": name(n) | {"anyOf": [{"$ref": reference(n + 1)}] * 2} for n in range(40)}
    return {"$ref": reference(0), "$defs": levels | {"d/40": name(40) | {"required": ["x"]}}}


@pytest.mark.parametrize(
    "schema, cause",
    [
        (doubling(lambda n: {}, lambda n: f"#/%24defs/d~1{n}"), "branches"),
        (doubling(lambda n: {"$anchor": f"a{n}"}, lambda n: f"#a{n}"), "branches"),
        (doubling(lambda n: {"$id": f"https://x.test/{n}"}, lambda n: f"https://x.test/{n}"), "branches"),
        (reduce(lambda inner, _: {"allOf": [inner], "unevaluatedProperties": False}, range(28), {}), "branches"),
        ({"pattern": "((a{1000}){1000}){1000}"}, "repeats"),
        ({"pattern": "(" * 30 + "a" + ")+" * 30}, "repeats"),
        ({"pattern": "a" * 60_000}, "characters in all"),
        ({"pattern": "(a"}, "regex"),
        ({"patternProperties": {f"^x{n}": {} for n in range(200)}}, "patternProperties"),
    ],
)
def test_a_schema_that_is_costly_for_any_value_is_refused(schema, cause):
    with pytest.raises(ValueError, match=cause):
        schemas.compiled(json.dumps(schema))


def test_a_large_value_against_a_wide_union_is_refused():
    schema = {"items": {"anyOf": [{"minimum": -n} for n in range(1900)]}}
    assert not violations(schema, [-1899] * 100)
    assert "too many parts" in violations(schema, [-1899] * 100_000)


def check_random_cases(count):
    verdicts = set()
    for seed in range(count):
        schema, value, near_miss = random_case(random.Random(seed))
        for each in (value, near_miss):
            problem = violations(schema, each)
            assert len(problem) < 5000, seed
            if "too long to match" not in problem:
                assert bool(problem) != jsonschema_rs.is_valid(schema, each), seed
            verdicts.add(bool(problem))
    assert verdicts == {True, False}


@pytest.mark.slow
def test_no_random_schema_and_near_miss_passes_the_bounds():
    """The kernel enforces the bounds: one case of exponential cost would pass either of them many times over."""
    program = (
        "import resource; from tests.schemas.test_bounds import check_random_cases\n"
        "resource.setrlimit(resource.RLIMIT_DATA, (400 << 20,) * 2)\n"
        "resource.setrlimit(resource.RLIMIT_CPU, (30, 30))\n"
        "check_random_cases(40)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])
