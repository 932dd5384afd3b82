"""Small or ordinary inputs that can cost a server far more than their size. Tests and benchmarks share them."""

from typing import Literal

from pydantic import BaseModel


class Condition(BaseModel):
    field: str
    value: int


class And(BaseModel):
    op: Literal["and"]
    args: "list[And | Or | Not | Condition]"


class Or(BaseModel):
    op: Literal["or"]
    args: "list[And | Or | Not | Condition]"


class Not(BaseModel):
    op: Literal["not"]
    args: "list[And | Or | Not | Condition]"


class Query(BaseModel):
    filter: And | Or | Not | Condition


FILTER_SCHEMA = Query.model_json_schema()
PASSWORD_SCHEMA = {"properties": {"password": {"type": "string", "pattern": r"(?=.*[A-Z])(?=.*\d).{8,}"}}}
MANY_PATTERNS_SCHEMA = {
    "properties": {f"p{n}": {"pattern": rf"^[\p{{L}}\p{{N}} _-]{{1,100}}x{n}$"} for n in range(200)}
}


def nested_filter(depth, leaf_value):
    node = {"field": "a", "value": leaf_value}
    for level in range(depth):
        node = {"op": ("and", "or", "not")[level % 3], "args": [node]}
    return {"filter": node}


# Each leaf has a schema, a value that fits it, and one that nearly does.
_LEAVES = [
    ({"type": "integer", "maximum": 9}, 9, 10),
    ({"enum": ["x", "y"]}, "x", "z"),
    ({"type": "string", "pattern": "^(a+)+$"}, "a" * 40, "a" * 40 + "!"),
    ({"type": "string", "pattern": r"^(\w+\s?)*$"}, "word " * 12, "word " * 12 + "!"),
    ({"type": "string", "pattern": r"(?=.*[A-Z])(?=.*\d).{8,}"}, "a" * 300 + "A1", "a" * 300),
    ({"type": "string", "pattern": r"^[\p{L} -]{1,10}$"}, "Zoë", "Zoë1"),
]


def random_case(random):
    """A recursive schema of unions, a deep value of its shape, and the same value with one wrong leaf."""
    leaf_schema, right, wrong = random.choice(_LEAVES)
    node = {"$ref": "#/$defs/node"}
    in_list = random.random() < 0.5
    tags = "abcd"[: random.randint(2, 4)]
    tag_name = random.choice(("a_tag", "z_tag"))  # Checked before the recursion, or after it.
    inner = random.choice(
        (node, {"allOf": [node, node]}, {"anyOf": [node, {"type": "null"}]}, {"if": node, "else": node})
    )
    branches = [
        {
            "type": "object",
            "properties": {tag_name: {"const": tag}, "next": {"items": inner, "type": "array"} if in_list else inner},
            "required": ["next"],
        }
        | random.choice(({}, {"additionalProperties": False}, {"unevaluatedProperties": False}))
        for tag in tags
    ]
    branches.append({"type": "object", "properties": {"leaf": leaf_schema}, "required": ["leaf"]})
    random.shuffle(branches)
    union = {random.choice(("anyOf", "oneOf")): branches} | random.choice(({}, {"unevaluatedProperties": False}))
    path = random.choices(tags, k=random.randint(1, 30))

    def value(leaf):
        built = {"leaf": leaf}
        for tag in path:
            built = {"next": [built] if in_list else built, tag_name: tag}
        return built

    return {"$defs": {"node": union}} | node, value(right), value(wrong)
