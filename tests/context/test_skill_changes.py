"""Skills and signals as they change from run to run, and the tools that skills lock."""

import pytest

from turnwire import v1 as pb
from turnwire.testing import Call
from turnwire_server.context import notes
from turnwire_server.session.fold import fold
from turnwire_server.session.record_pb2 import Record
from turnwire_server.session.state import SessionState

SKILL = "---\ndescription: About {0}.\nkeywords: {0}\nallowed-tools: {1}\n---\nThe rules of {0}."


@pytest.fixture
def clerk(serve, model, tmp_path):
    """`await clerk(extra_toml)` gives a client. The skill `sums` locks the calculator."""
    for name, tools in {"sums": "calculator", "lists": "todo"}.items():
        (tmp_path / "skills" / name).mkdir(parents=True)
        (tmp_path / "skills" / name / "SKILL.md").write_text(SKILL.format(name, tools))
    model.script = lambda request: "Done."

    async def start(extra=""):
        agent = '[agents.clerk]\nskills = ["skills"]\nbuiltin_tools = ["calculator", "activate_skill"]\n'
        return (await serve(agent + extra)).client

    return start


def shown(model):
    return "\n".join(message.text for message in model.requests[-1].messages)


async def test_only_what_changed_is_appended(clerk, model):
    client = await clerk()
    session_id = None
    for turn, text in enumerate(["sums", "more", "lists", "more"]):
        signals = {"turn": str(turn), "profile": "A long profile."}
        session_id = (await client.ask(text, agent="clerk", signals=signals, session_id=session_id)).session_id
        assert f'"turn":"{turn}"' in model.requests[-1].last_text
    assert [shown(model).count(each) for each in ("rules of sums", "rules of lists", "long profile")] == [1, 1, 1]

    await client.ask("more", agent="clerk", signals={"turn": "3"}, session_id=session_id)
    assert model.requests[-1].last_text.endswith('{"profile":null}')
    await client.ask("more", agent="clerk", signals={"turn": "3"}, session_id=session_id)
    assert model.requests[-1].last_text == "more"


async def test_what_the_model_was_told_does_not_depend_on_the_wording(clerk, model, monkeypatch):
    monkeypatch.setattr(notes, "_SIGNALS", "Now in other words: ")
    client = await clerk()
    again = {"agent": "clerk", "signals": {"tier": "gold"}}
    again["session_id"] = (await client.ask("sums", **again)).session_id
    assert "Now in other words" in model.requests[-1].last_text
    await client.ask("more", **again)
    assert model.requests[-1].last_text == "more"


async def test_a_fork_knows_what_the_model_was_told(clerk, model, monkeypatch):
    monkeypatch.setattr(notes, "_SIGNALS", "Now in other words: ")
    client = await clerk()
    first = await client.ask("sums", agent="clerk", signals={"tier": "gold", "turn": "1"})
    fork = await client.fork_session(first.session_id)
    await client.ask("more", agent="clerk", signals={"tier": "gold"}, session_id=fork.session_id)
    assert shown(model).count("rules of sums") == 1 and model.requests[-1].last_text.endswith('{"turn":null}')


def test_notes_that_were_logged_with_only_their_words_are_read():
    state = SessionState()

    def after(*texts):
        note = {"role": pb.ROLE_NOTE, "label": "context", "content": [{"text": text} for text in texts]}
        fold(state, Record(event={"sequence": state.sequence + 1, "message_added": note}))
        return state.briefing.situation

    facts = 'Facts from the application: {"a":"1","b":"2"}'
    changed = 'These facts from the application have changed, and null means that one no longer holds: {"a":null}'
    warning = (
        "An earlier call of each of these tools may or may not have taken effect: mail, pay. "
        "Check before you call one again; that call will wait for approval."
    )
    lifted = "The warning about earlier calls with an unknown outcome no longer applies."
    sums = {"sums": "Add."}
    assert after("The skill sums is active.\nAdd.", facts, warning) == (sums, {"a": "1", "b": "2"})
    assert after("The skill sums is no longer active.", changed) == ({}, {"b": "2"})
    assert after("The skill sums is active again.\nFollow its instructions above.", lifted) == (sums, {"b": "2"})
    assert after('Facts from the application: {"c":"3"}\n\nMore text.') == (sums, {"c": "3"})
    assert after("The skills, signals and pending confirmations noted earlier no longer apply.") == ({}, {})


async def test_all_that_holds_is_said_again_after_a_compaction(clerk, model):
    client = await clerk()
    first = await client.ask("sums " + "word " * 3000, agent="clerk", signals={"tier": "gold", "turn": "1"})
    again = {"agent": "clerk", "session_id": first.session_id, "signals": {"tier": "gold", "turn": "2"}}
    await client.ask("more", **again)
    assert (await client.compact_session(first.session_id)).HasField("compacted")
    await client.ask("more", **again)
    assert shown(model).count("rules of sums") == 1
    assert model.requests[-1].last_text.endswith('{"tier":"gold","turn":"2"}')


async def test_skills_that_are_routed_at_each_run_turn_off_and_on(clerk, model):
    client = await clerk("route_skills_each_run = true")
    again = {"agent": "clerk", "session_id": (await client.ask("sums", agent="clerk")).session_id}

    model.script = [Call("calculator", {"expression": "6*7"}), "Done."] * 2
    await client.ask("lists", **again)
    assert "The skill sums is no longer active" in shown(model) and "blocked" in model.requests[-1].last_text
    await client.ask("sums", **again)
    assert "The skill sums is active again" in shown(model) and model.requests[-1].last_text == "42"
    assert shown(model).count("rules of sums") == 1


async def test_a_reference_for_an_agent_with_no_workspace_gives_a_warning(client, model):
    model.script = ["Done."]
    warnings = [event.warning.message async for event in await client.run("Read @file:a.txt")]
    assert "@file: stays as text, because the agent has no workspace" in warnings


async def test_invoke_is_blocked_until_the_tools_skill_is_active(clerk):
    client = await clerk()
    locked = await client.invoke("calculator", {"expression": "6*7"}, agent="clerk")
    assert locked.tool_result.status == pb.TOOL_STATUS_BLOCKED and "'sums'" in locked.text

    again = {"agent": "clerk", "session_id": locked.session_id}
    await client.invoke("activate_skill", {"name": "sums"}, **again)
    assert (await client.invoke("calculator", {"expression": "6*7"}, **again)).text == "42"
