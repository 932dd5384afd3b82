"""What a server's JSON-RPC error says about whether the tool ran.

The codes for a bad request mean that it did not. But MCP's SDKs also give them for a result that breaks its schema, and
pass them on from a server that the tool itself called. Only their words show that, and words can only add doubt.
"""

import re
from collections.abc import Sequence

from mcp import types
from mcp.shared.exceptions import MCPError
from pydantic import ValidationError

from turnwire import v1 as pb
from turnwire_server.tools.mcp.elicitation import MAX_URL_LENGTH
from turnwire_server.tools.mcp.questions import Questions
from turnwire_server.tools.source import Answered, Delivery, Outcome, Unsure

MAX_ADDRESSES = 5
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


def visits_in(error: BaseException) -> list[types.ElicitRequestURLParams]:
    """The addresses that a person must first open, if that is what the error says."""
    if not isinstance(error, MCPError) or error.code != types.URL_ELICITATION_REQUIRED:
        return []
    try:
        return types.ElicitationRequiredErrorData.model_validate(error.data).elicitations[:MAX_ADDRESSES]
    except ValidationError:
        return []


async def after_visits(
    visits: Sequence[types.ElicitRequestURLParams], label: str, questions: Questions, delivery: Delivery
) -> Answered:
    """Where the server cannot tell users apart, the address goes in a warning, which no model or end user sees."""
    wishes = []
    if questions.knows_user and delivery.ask:
        text = f"{label} needed the user to open a web page first, which they have now done."
        try:
            for each in visits:
                if (await delivery.ask(questions.question(each))).status != pb.TOOL_STATUS_OK:
                    raise ValueError("they have not")
        except ValueError as problem:
            text = f"{label} needs the user to open a web page first, but {problem}."
    else:
        wishes = [f"{label} asks you to open {each.url[:MAX_URL_LENGTH]} ({each.message[:300]})" for each in visits]
        text = f"{label} needs a person to open a web page first. Its address is in a warning for this run's operator."
    output = pb.ToolOutput(content=[pb.Block(text=text)], is_error=True, in_doubt=True)
    return Answered(output, [pb.Event(warning=pb.Warning(message=wish)) for wish in wishes])
