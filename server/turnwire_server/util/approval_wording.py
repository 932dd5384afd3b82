"""What the command line and the console say of an approval, beside its call."""

import json

from turnwire import v1 as pb
from turnwire_server.util.wording import visible

SAID_SINCE = "The user has since said"
SWITCHED_OFF = "This tool is switched off, so the call will not run if it is approved now."


def has_new_preview(approval: pb.Approval) -> bool:
    """One that asks again for a graver cause, such as a repeat, may have one too."""
    return approval.cause == pb.APPROVAL_CAUSE_PREVIEW_CHANGED or bool(approval.earlier_preview)


def grounds(approval: pb.Approval) -> dict[str, list[str]]:
    """Under each label, the lines that a person decides by. No text in them can begin a line or hide a character."""
    lines = {
        # The approval's own reason names every broken rule, and gives each one's reason.
        "rule": [_requirement(each) for each in approval.broken_rules if each.error or not each.reason],
        "origin": [f"{_quoted(each.argument)}  {_quoted(each.value)}  {_origin(each)}" for each in approval.origins],
        "decider": list(filter(None, [_deciders(approval)])),
        "warning": [SWITCHED_OFF] if approval.switched_off else [],
    }
    return {label: [visible(line).replace("\n", "\\n") for line in each] for label, each in lines.items() if each}


def _origin(value: pb.ValueOrigin) -> str:
    match value.source:
        case pb.VALUE_SOURCE_USER:
            return "the user typed it"
        case pb.VALUE_SOURCE_ATTACHMENT:
            place = "an attachment"
        case pb.VALUE_SOURCE_RESULT:
            place = value.tool_name + (f" at step {value.step}" if value.step else "")
        case _:
            return "not from the user or any tool"
    return f"first in {place}; the user {'typed it later' if value.user_said else 'never typed it'}"


def _requirement(rule: pb.BrokenRule) -> str:
    unchecked = f" (it could not be checked: {rule.error})" if rule.error else ""
    return " ".join(f"{rule.name} requires {rule.require}{unchecked}".split())


def _deciders(approval: pb.Approval) -> str:
    excluded = approval.excluded_approver
    if approval.approvers:
        return " or ".join(each for each in approval.approvers if each != excluded) or "nobody"
    return excluded and f"anyone but {excluded}"


def _quoted(text: str) -> str:
    """So that a value's own words cannot pass for its origin."""
    quoted = json.dumps(text, ensure_ascii=False)
    return text if text.split() == [text] and quoted[1:-1] == text else quoted
