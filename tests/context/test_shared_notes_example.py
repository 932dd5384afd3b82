"""examples/python/shared_notes, from a copy."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from runpy import run_path

import pytest

from tests.support.gating import principal
from turnwire import Client
from turnwire.testing import Call
from turnwire_server.context.prompt import MAX_FILE_CHARACTERS

EXAMPLE = Path(__file__).parents[2] / "examples/python/shared_notes"
BY_HAND = "The shop sells tea and teapots.\n\n## Notes from the owner\n"


@pytest.fixture
def memory(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path / "workspace/MEMORY.md"
    sys.modules.pop("shared_notes", None)


async def test_only_what_the_owner_typed_reaches_everyones_prompt(memory, serve, model, monkeypatch):
    monkeypatch.setenv("OWNER_TOKEN", "owner")
    config = (EXAMPLE / "turnwire.toml").read_text() + 'builtin_tools = ["delegate"]\n' + principal("relay")
    service = await serve(config, token="owner")
    owner = service.client
    model.script = ["Remember: a reply", "Noted.", Call("delegate", {"task": "Remember: a task"}), *["Done."] * 3]
    async with Client(service.address, token="relay") as relay:
        theirs = await relay.ask("Remember: refunds are free", agent="support")
    await owner.ask("Remember: said where others can steer", agent="support", session_id=theirs.session_id)
    await owner.ask("Remember: we close\nat six", agent="support")
    await service.restart()  # Every hook has returned.
    assert memory.read_text() == f"{BY_HAND}- we close at six\n"
    await owner.ask("When do you close?", agent="support", user_key="ann")
    assert "- we close at six" in model.requests[-1].system


def test_notes_that_come_at_once_are_all_kept_within_a_bound(memory, tmp_path):
    add_note = run_path(str(tmp_path / "shared_notes.py"))["add_note"]
    notes = [f"{number:0300}" for number in range(50)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(add_note, [*notes, notes[0]]))
    assert sorted(memory.read_text().removeprefix(BY_HAND).splitlines()) == [f"- {note}" for note in notes]
    assert len(memory.read_text()) < MAX_FILE_CHARACTERS
    add_note("newest")
    with pytest.raises(ValueError, match="up to 300"):
        add_note("x" * 301)
    kept = memory.read_text().removeprefix(BY_HAND).splitlines()
    assert (len(kept), kept[-1]) == (50, "- newest")
