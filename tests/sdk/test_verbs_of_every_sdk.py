"""The four SDKs have the same verbs. This reads the other three's sources, so it needs none of their toolchains."""

import re
from pathlib import Path

import pytest

import turnwire

SDKS = Path(__file__).parents[2] / "client"

VERBS = {
    "Client": """
        run ask start attach invoke wait watch activity host stubs close local
        send approve deny resolve_call list_approvals list_calls list_effects list_audit list_tools
        get_run list_runs rate_run get_model_request get_usage retry_run retry_dead_letters dismiss_run
        get_session list_sessions list_messages search_sessions fork_session compact_session delete_session blob
        set_credential delete_credential erase_user export_user
        put_agent get_agent list_agents list_agent_versions publish_agent archive_agent rehearse
        list_workflows start_workflow emit
        set_kill_switch list_kill_switches list_webhooks resume_webhooks get_health backtest_rules
    """,
    "Run": "text partial_outputs result steer follow_up abort pause approve deny resolve_call append_message",
    "HostedToolset": "start serve stop drain",
    "Result": "output citations stop_reason raise_for_failure",
}
ONLY_IN = {
    "Client.local": {"python"},
    "Run.partial_outputs": {"python", "typescript"},
    "HostedToolset.start": {"python", "go"},  # In the others, `host` has started it.
}
OTHER_NAMES = {
    "typescript": {"list_messages": "messages", "serve": "stopped"},
    "go": {
        "HostedToolset": "Registration",
        "resolve_call": "Resolve",
        "list_messages": "Messages",
        "stubs": "Conn",
        "serve": "Wait",
        "raise_for_failure": "Err",
    },
    "java": {
        "Client": "TurnwireClient",
        "HostedToolset": "Registration",
        "resolve_call": "resolve",
        "list_messages": "messages",
        "stubs": "channel",
        "wait": "await",
        "serve": "await",
        "raise_for_failure": "throwIfFailed",
    },
}


def python_members(owner):
    cls = getattr(turnwire, owner)
    return {name for name in dir(cls) if not name.startswith("_")} - set(getattr(cls, "__dataclass_fields__", ()))


def source(folder, pattern):
    return "\n".join(path.read_text() for path in (SDKS / folder).glob(pattern) if not path.stem.endswith("_test"))


def class_members(text, owner, member):
    """With those that it inherits. The formatters indent a member by two spaces, and end a class at the margin."""
    heading, body = re.search(
        rf"^(?:\w+ )*(?:class|interface) {owner}\b([^{{]*)\{{(.*?)^\}}", text, re.S | re.M
    ).groups()
    base = re.search(r"extends (\w*Verbs)", heading)
    return set(re.findall(member, body, re.M)) | (class_members(text, base[1], member) if base else set())


def typescript_members(owner):
    member = r"^  (?:async |readonly |get )?\*?(\w+)[(<:]"
    return class_members(source("typescript/src", "**/*.ts"), owner, member)


def java_members(owner):
    return class_members(source("java/src/main", "**/*.java"), owner, r"^  public [^(={]* (\w+)\(")


def go_members(owner):
    text = source("go", "*.go")
    fields = re.search(rf"^type {owner} struct \{{(.*?)^\}}", text, re.S | re.M)[1]
    return {*re.findall(rf"^func \(\w+ \*?{owner}\) (\w+)", text, re.M), *re.findall(r"^\t(\w+) ", fields, re.M)}


MEMBERS = {"python": python_members, "typescript": typescript_members, "go": go_members, "java": java_members}


def name_in(language, name):
    if language == "python":
        return name
    camel = re.sub(r"_(.)", lambda match: match[1].upper(), name)
    return OTHER_NAMES[language].get(name, camel[0].upper() + camel[1:] if language == "go" else camel)


@pytest.mark.parametrize("language", MEMBERS)
def test_the_sdk_has_every_verb(language):
    missing = []
    for owner, verbs in VERBS.items():
        members = MEMBERS[language](name_in(language, owner))
        wanted = [verb for verb in verbs.split() if language in ONLY_IN.get(f"{owner}.{verb}", MEMBERS)]
        missing += [f"{owner}.{verb}" for verb in wanted if name_in(language, verb) not in members]
    assert missing == []


@pytest.mark.parametrize("owner", VERBS)
def test_the_list_has_every_verb_of_pythons(owner):
    assert python_members(owner) - set(VERBS[owner].split()) == set()
