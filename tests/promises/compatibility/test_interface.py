"""A program that follows the newest release's docs keeps working, unless CHANGELOG.md gives its upgrade step."""

import json
import re

import pytest

from tests.promises.compatibility.versions import RELEASES

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(300)]

PAGES = ("README.md", "docs/**/*.md", "client/README.md", "client/*/README.md", "examples/**/*.md")
FOR_CONTRIBUTORS = "architecture.md"
PROGRAMS = ("examples/**/*.py", "examples/**/*.toml", "proto/**/*.proto")

# One of each kind, to show that the description reaches it.
DOCUMENTED = {
    "turnwire.Client.ask(max_steps=)",
    "turnwire.SyncClient.deny(reason) is at position 2",
    "turnwire.SyncClient.run().steer",
    "turnwire.ToolContext.call_id",
    "turnwire.testing.Reply.__init__(hold=)",
    "turnwire.v1.Event.sequence = 1, of type 3",
    "turnwire_server.app.Server.__init__(listen=)",
    "turnwire_server.evals.evaluate().metrics",
    "plugins: after_model",
    "config.tenants.*.tool_rules.*.limit.per_day",
    "config.scan_input = 'block'",
    "$ turnwire run --mcp-config",
    "$ turnwire run $TURNWIRE_TOKEN",
    "$ turnwire sessions fork --through",
}
UNDOCUMENTED = {"turnwire.TurnwireError.from_rpc", "$ turnwire run --empty-image"}


def names_in_code(markdown):
    """The names in a page's code blocks and code spans. A word in its prose may be there by chance."""
    code = " ".join(found[0] for found in re.finditer(r"(?s)```.*?```|`[^`]+`", markdown))
    return set(re.findall(r"[\w-]+", code))


def documented_names(source):
    pages = [page for pattern in PAGES for page in source.glob(pattern) if page.name != FOR_CONTRIBUTORS]
    programs = [file.read_text(encoding="utf-8") for pattern in PROGRAMS for file in source.glob(pattern)]
    in_pages = (names_in_code(page.read_text(encoding="utf-8")) for page in pages)
    return set(re.findall(r"\w+", " ".join(programs))).union(*in_pages)


def breaks(before, now, changelog):
    """What has gone or become required, and is not named in the changelog.

    To name a command, a class or a section is to name all that went with it. A value is named with its key.
    """
    named = names_in_code(changelog)
    gone = {entry: names for entry, names in before["offered"].items() if entry not in now["offered"]}
    announced = [names for entry, names in gone.items() if named.issuperset(names[-2 if "= '" in entry else -1 :])]
    unannounced = [entry for entry, names in gone.items() if not any(names[: len(each)] == each for each in announced)]
    newly_required = [
        f"{path} now requires {name}"
        for path, names in before["required"].items()
        for name in now["required"].get(path, ())
        if path in before["offered"] and name not in names and name not in named
    ]
    return [f"{entry} has gone" for entry in sorted(unannounced)] + newly_required


@pytest.fixture(scope="module")
def promised(installed):
    """The part of the newest release's interface that its docs show."""
    released = installed(RELEASES[-1])
    interface = json.loads(released.run("describe_interface.py"))
    assert interface["offered"].keys() >= DOCUMENTED | UNDOCUMENTED
    shown = documented_names(released.source)
    offered = {entry: names for entry, names in interface["offered"].items() if shown.issuperset(names)}
    assert offered.keys() & (DOCUMENTED | UNDOCUMENTED) == DOCUMENTED
    return interface | {"offered": offered}


def test_today_offers_all_that_was_documented_and_requires_no_more(promised, today):
    changelog = today.source / "CHANGELOG.md"
    steps = changelog.read_text(encoding="utf-8") if changelog.exists() else ""
    found = breaks(promised, json.loads(today.run("describe_interface.py")), steps)
    assert not found, "Keep these, or name each as code in CHANGELOG.md, with its upgrade step:\n" + "\n".join(found)


@pytest.mark.parametrize(
    ("entry", "too_little", "step"),
    [
        ("$ turnwire run --mcp-config", "Use `--mcp`, not --mcp-config.", "Write `--mcp` for `--mcp-config`."),
        ("config.compaction", "The section on compaction is gone.", "Delete `[compaction]`."),
        ("config.scan_input = 'block'", "A hook may `block`.", 'Remove `scan_input = "block"`.'),
    ],
)
def test_a_documented_name_goes_only_once_the_changelog_names_it(promised, entry, too_little, step):
    now = promised | {"offered": [each for each in promised["offered"] if not each.startswith(entry)]}
    assert f"{entry} has gone" in breaks(promised, now, too_little)
    assert not breaks(promised, now, step)


def test_a_new_required_argument_is_a_break(promised):
    now = promised | {"required": {"turnwire.Client.ask": ["self", "tenant"]}}
    assert breaks(promised, now, "") == ["turnwire.Client.ask now requires tenant"]
