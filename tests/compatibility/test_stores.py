"""A store that the released server filled opens whole with today's, and its runs go on, with either SDK."""

import json

import pytest

from turnwire.testing import Call, Failure, Gate, Reply

pytestmark = pytest.mark.timeout(300)

CONFIG = """
default_model = "scripted:m"
workflows = ["payout.toml"]
timeouts = { cancel = 0.1, drain = 0.1 }
tool_rules = [{ match = "tip", limit = { argument = "cents", per_day = 100 } }]

[models."scripted:leaky"]
leak_check = true

[agents.clerk]
builtin_tools = ["memory", "todo", "delegate"]
toolsets = ["bank"]
skills = ["invoices"]
"""
WORKFLOW = """
toolsets = ["bank"]
steps = [
  { id = "pay", tool = "refund", args = { cents = "${input.cents}" } },
  { id = "tell", agent = { instructions = "Be brief." }, prompt = "It was ${pay.text}." },
]
"""
SKILL = "---\ndescription: Handles invoices.\nkeywords: invoice\n---\nCheck the total."
LEAK = "Done.\n<|channel|>analysis"


def healthy(request):
    """Told "call NAME ARGUMENTS", calls that tool. Answers anything else with "Done."."""
    for message in reversed(request.messages):
        if message.role == "assistant":
            break
        if message.role == "user" and message.text.startswith("call "):
            _, name, arguments = message.text.splitlines()[0].split(" ", 2)
            return Call(name, json.loads(arguments))
    return "Done."


def troubled(request):
    """Fails in the way that the provider's name says. Each provider's key is its name."""
    troubles = {
        "missing": Failure(404),
        "broken": Failure(400),
        "busy": Failure(429, retry_after=900),
        "slow": Reply("Half", hold=Gate()),
    }
    if request.last_text == "leak":
        return LEAK
    return troubles.get(request.api_key) or healthy(request)


@pytest.fixture
def config(tmp_path, model):
    providers = [
        f'{model.config(name)}api_keys = ["{name}"]\n' for name in ("scripted", "missing", "broken", "busy", "slow")
    ]
    (tmp_path / "invoices").mkdir()
    (tmp_path / "invoices/SKILL.md").write_text(SKILL)
    (tmp_path / "payout.toml").write_text(WORKFLOW)
    (tmp_path / "turnwire.toml").write_text("\n".join([CONFIG, *providers]))
    return tmp_path / "turnwire.toml"


@pytest.fixture(
    params=[pytest.param("sqlite", marks=pytest.mark.packaging), pytest.param("postgresql", marks=pytest.mark.fleet)]
)
def db(request, tmp_path):
    return tmp_path / "turnwire.db" if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.mark.parametrize("sdk", ["released", "today"])
def test_a_released_store_goes_on_with_todays_server(sdk, released, today, config, db, model, tmp_path, request):
    notes = tmp_path / "notes.json"
    model.script = troubled
    with released.serve(config, db) as address:
        released.run("user_program.py", "fill", address, notes)

    model.script = healthy
    with today.serve(config, db) as address:
        request.getfixturevalue(sdk).run("user_program.py", "resume", address, notes)
