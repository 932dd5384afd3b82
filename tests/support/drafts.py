"""What the backtest's tests share: drafts, and a model that makes the calls that it is told to."""

import json

from turnwire.testing import Call, Reply


def rule(require, match="pay", heading="tool_rules", **keys):
    """A value that begins with a brace is TOML already."""
    given = {"match": match, "require": require} | keys
    lines = (f"{key} = {each if str(each)[0] == '{' else json.dumps(each)}\n" for key, each in given.items() if each)
    return f"[[{heading}]]\n{''.join(lines)}"


def calling(name="pay", **arguments):
    """A line of a message, on which `script` makes this call."""
    return f"call {name} {json.dumps(arguments)}\n"


def script(request):
    lines = request.last_text.splitlines() if request.messages[-1].role == "user" else []
    calls = [Call(*line.split(" ", 2)[1:]) for line in lines if line.startswith("call ")]
    return Reply(calls=calls) if calls else "Done."


def failed_cents(report, index=0):
    return [json.loads(each.call.arguments_excerpt)["cents"] for each in report.rules[index].failed]
