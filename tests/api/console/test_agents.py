"""The console's list of agents, and what it says differs between two versions."""

from turnwire import v1 as pb
from turnwire_server.api.http.console import differences
from turnwire_server.store import paging


async def test_the_chat_offers_stored_agents_and_their_versions(web, monkeypatch):
    monkeypatch.setattr(paging, "MAX_PAGE_BYTES", 1)
    service = await web("[agents.help]")
    await service.client.put_agent("draft", publish=False)
    await service.client.put_agent("support", description="<b>Orders</b>\nNot this line.")
    await service.client.put_agent("support", publish=False)
    listed = (await service.http.get("/console/agents")).text
    assert [f"chat?agent={name}" in listed for name in ("help", "draft", "support")] == [True, False, True]
    assert all(text in listed for text in ("only drafts", "version 1", "&lt;b&gt;Orders&lt;/b&gt;</bdi>"))
    for agent in ("support", "support@2", "draft@1"):
        page = await service.http.get("/console/chat", params={"agent": agent})
        assert f'name="agent" value="{agent}"' in page.text


def test_a_difference_marks_the_changed_words_and_folds_the_rest(monkeypatch):
    def shown(old, new):
        versions = (pb.AgentVersion(agent=pb.Agent(**each)) for each in (old, new))
        return {
            setting.name: [
                f"{kind} " + "".join(f"[{text}]" if is_changed else text for text, is_changed in pieces)
                for kind, pieces in setting.passages
            ]
            for setting in differences.differences(*versions)
            if setting.is_changed
        }

    start = "a\nb\nc\nd\ne\nf\n"
    old = {"instructions": f"{start}Pay 5 at most, at once.", "max_steps": 3, "model": "m"}
    new = {"instructions": f"{start}Pay 50 at most, at last.", "allowed_tools": [""], "model": "m"}
    assert shown(old, new) == {
        "instructions": [
            *("kept a\nb", "skipped 2 unchanged lines", "kept e\nf"),
            *("removed Pay [5] at most, at [once].", "added Pay [50] at most, at [last]."),
        ],
        "allowed_tools": ['added ""'],
        "max_steps": ["removed 3"],
    }
    monkeypatch.setattr(differences, "MAX_COMPARED", 3)
    assert shown(old, new)["instructions"][-1] == "added Pay [50 at most, at last]."
