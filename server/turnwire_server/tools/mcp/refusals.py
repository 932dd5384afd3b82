"""What a server's JSON-RPC error says about whether the tool ran.

The codes for a bad request mean that it did not. But MCP's SDKs also give them for a result that breaks its schema, and
pass them on from a server that the tool itself called. Only their words show that, and words can only add doubt.
"""

import re

from mcp import types
from mcp.shared.exceptions import MCPError
from pydantic import ValidationError

from turnwire import v1 as pb
from turnwire_server.tools.source import Answered, Outcome, Unsure

MAX_ADDRESSES = 5
MAX_ADDRESS_LENGTH = 4096
_REFUSED_TOOL = re.compile(
    r"""(?:Invalid arguments for tool|Unknown tool:?) ['"]?([\w./-]*\w)|Tool ([\w./-]+) (?:not found|disabled)"""
)
_AFTER_THE_TOOL = re.compile(r"output (schema|validation)|structured content|tools/call result", re.IGNORECASE)


def outcome_of(error: MCPError, tool_name: str, text: str) -> Outcome:
    """Of a call that the server answered with the code of a bad request. `text` describes that for the model."""
    output = pb.ToolOutput(content=[pb.Block(text=text)], is_error=True)
    if named := _REFUSED_TOOL.search(error.message):
        output.in_doubt = (named[1] or named[2]) != tool_name
    elif _AFTER_THE_TOOL.search(error.message):
        output.in_doubt = True
        return Unsure(output)
    return Answered(output)


def asking_for_a_visit(error: BaseException, label: str) -> Answered | None:
    """The outcome of a call for which a person must first open an address, if that is what the error says.

    Whoever opens it acts for all who share the connection. So it goes in a warning, which no model or end user sees.
    """
    if not isinstance(error, MCPError) or error.code != types.URL_ELICITATION_REQUIRED:
        return None
    try:
        asked = types.ElicitationRequiredErrorData.model_validate(error.data).elicitations[:MAX_ADDRESSES]
    except ValidationError:
        return None
    wishes = [f"{label} asks you to open {each.url[:MAX_ADDRESS_LENGTH]} ({each.message[:300]})" for each in asked]
    text = f"{label} needs a person to open a web page first. Its address is in a warning for this run's operator."
    output = pb.ToolOutput(content=[pb.Block(text=text)], is_error=True, in_doubt=True)
    return Answered(output, [pb.Event(warning=pb.Warning(message=wish)) for wish in wishes]) if wishes else None
