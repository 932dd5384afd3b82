"""The table of profiles, schemas in each dialect, and arguments on their way back."""

import json

import jsonschema_rs
import pytest

from turnwire_server.models.profiles import profile_for
from turnwire_server.models.settings import ModelSettings
from turnwire_server.schemas.dialects import adapted


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("unheard-of", {"takes_images": "until-refused", "takes_pdfs": "until-refused"}),
        ("unheard-of", {"efforts": None, "schema_dialect": "standard"}),
        ("claude-3-5-sonnet-20241022", {"efforts": (), "default_output_tokens": 4096}),
        ("claude-3-7-sonnet-latest", {"thinking": "budget", "default_output_tokens": 32000}),
        ("claude-sonnet-4-20250514", {"thinking": "budget", "reasons_by_default": False}),
        ("us.anthropic.claude-haiku-4-5-20251001-v1:0", {"thinking": "budget", "binds_thinking": False}),
        ("anthropic/claude-opus-4.6", {"thinking": "adaptive", "takes_temperature": "unless-reasoning"}),
        ("claude-opus-5", {"binds_thinking": False, "reasons_by_default": True, "takes_temperature": False}),
        ("claude-haiku-5-5", {"binds_thinking": True}),
        ("claude-fable-5-1", {"binds_thinking": True}),
        ("openai/gpt-5.2-pro", {"efforts": ("medium", "high", "xhigh"), "leak_check": True}),
        ("gpt-6.1-terra", {"instructions_as_message": True, "retires": None}),
        ("gpt-oss:20b", {"takes_images": False, "takes_temperature": None}),
    ],
)
def test_a_name_finds_its_facts(name, facts):
    assert profile_for(name, "openai-chat", ModelSettings()).model_dump(include=set(facts)) == facts


OLD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "definitions": {"node": {"properties": {"next": {"$ref": "#/definitions/node"}, "id": {"const": 1}}}},
    "dependencies": {"pair": ["tree"]},
    "properties": {
        "tree": {"$ref": "#/definitions/node"},
        "pair": {"type": "array", "items": [{"type": "integer"}], "additionalItems": False},
        "first": {"$ref": "#/properties/pair/items/0"},
        "definitions": {"type": "string", "default": {"items": [1]}},
    },
}


@pytest.mark.parametrize(
    "value",
    [
        {"tree": {"next": {"id": 1}}, "pair": [1], "first": 2, "definitions": "x"},
        {"tree": {"next": {"id": 2}}},
        {"pair": [1]},
        {"tree": {}, "pair": [1, 2]},
        {"tree": {}, "pair": ["a"]},
        {"first": "a"},
        {"definitions": 1},
    ],
)
def test_an_old_schema_means_the_same_in_the_current_draft_and_no_less_when_simplified(value):
    valid = jsonschema_rs.is_valid(OLD, value)
    assert jsonschema_rs.Draft202012Validator(json.loads(adapted(json.dumps(OLD), "standard"))).is_valid(value) == valid
    basic = adapted(json.dumps(OLD), "basic")
    assert "$" not in basic and jsonschema_rs.is_valid(json.loads(basic), value) >= valid


@pytest.mark.parametrize("dialect", ["standard", "anthropic", "basic"])
def test_an_ordinary_schema_keeps_its_bytes(dialect):
    schema = '{"type": "object", "properties": {"id": {"type": "array", "items": {"minimum": 1.50}}}}'
    assert adapted(schema, dialect) == schema


def test_a_model_is_always_sent_its_own_call_ids():
    with pytest.raises(ValueError, match="call_ids"):
        ModelSettings(call_ids="turnwire")
