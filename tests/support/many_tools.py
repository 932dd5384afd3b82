"""What the tests of tool search share."""

import json

from turnwire import Tier, Tool
from turnwire.testing import Call

SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "The record's key"}}}
SEARCHING = ["find_tools", "call_tool", "read_result"]


def described(name, description="", **options):
    async def answer(*_, **__):
        return f"{name} ran"

    return Tool.from_schema(name, description, SCHEMA, answer, **{"tier": Tier.READ_ONLY} | options)


def registers(count):
    return [described(f"register_{number}_get_record", f"Reads register {number}. " * 12) for number in range(count)]


def find(query):
    return Call("find_tools", {"query": query})


def wrapped(name="pay", /, **arguments):
    return Call("call_tool", {"name": name, "arguments": arguments})


def found(result):
    return [json.loads(line)["name"] for line in result.splitlines() if line.startswith("{")]
