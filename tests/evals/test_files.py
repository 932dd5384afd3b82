import json

import pytest

from turnwire_server.evals import load_baseline, load_scenarios
from turnwire_server.util.errors import ConfigError

GOOD = {"id": "a", "task": "Go.", "expect": {"answer_contains": ["x"]}}
FOREIGN = {"id": "東京", "task": "Сколько\u2028будет?", "expect": {"answer_contains": ["٤٢"]}}
CLEAN = "".join(f"{json.dumps(each, ensure_ascii=False)}\n" for each in (GOOD, FOREIGN))


def line(**changes):
    return json.dumps(GOOD | {"id": "b"} | changes)


@pytest.mark.parametrize(
    "text",
    [CLEAN, f"\ufeff{CLEAN}", CLEAN.replace("\n", "\r\n"), "\n" + CLEAN.replace("\n", "\n \t\n\n"), CLEAN.strip()],
    ids=["clean", "bom", "crlf", "blank lines", "no last newline"],
)
def test_files_as_people_save_them(tmp_path, text):
    (path := tmp_path / "s.jsonl").write_bytes(text.encode())
    assert [each.model_dump(exclude_unset=True) for each in load_scenarios(path)] == [GOOD, FOREIGN]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("{", "this is not valid JSON"),
        ("[]", "expected an object"),
        (line(id="a"), "id: 'a' is also the id of"),
        (line(tool=[]), "tool: unknown key"),
        (line(expect={"answer_contain": ["x"]}), "expect.answer_contain: unknown key"),
        (line(expect={}), "expect: there is no check"),
        (line(expect={"answer_contains": [], "tools_called": []}), "expect: there is no check"),
        (line(expect={"answer_contains": [""]}), "expect.answer_contains.0: it must not be blank"),
        (line(expect={"answer_contains": "x"}), "expect.answer_contains: Input should be a valid list"),
        (line(expect={"answer_regex": "\b42"}), "expect.answer_regex: in JSON"),
        (line(expect={"answer_regex": "("}), "expect.answer_regex: this is not a regular expression"),
        (line(tools=["calculater"]), "tools.0: Input should be"),
        (line(setup=[{"tool": "memory", "task": "Go."}]), "setup.0: give either"),
        (line(timeout_seconds=0), "timeout_seconds: Input should be greater than 0"),
        (line()[:-1] + ', "task": "Again."}', "an object repeats a key"),
        ('{"id": "b", "task": "Go."}', "expect: Field required"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, bad, cause):
    (path := tmp_path / "s.jsonl").write_text(f"{json.dumps(GOOD)}\n\n{bad}\n")
    with pytest.raises(ConfigError) as raised:
        load_scenarios(path)
    assert str(raised.value).startswith(f"{path}: line 3: {cause}")


@pytest.mark.parametrize(("content", "cause"), [(b"\n", "no scenario"), (CLEAN.encode("utf-16"), "save it as UTF-8")])
def test_a_file_with_nothing_to_read(tmp_path, content, cause):
    (path := tmp_path / "s.jsonl").write_bytes(content)
    with pytest.raises(ConfigError, match=cause):
        load_scenarios(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_baseline_as_powershell_saves_it(tmp_path, encoding):
    report = json.dumps({"scenarios": [{"id": "東京", "pass_rate": 0.5}]}, indent=2)
    (path := tmp_path / "b.json").write_text(report, encoding=encoding, newline="\r\n")
    assert load_baseline(path) == {"東京": 0.5}


@pytest.mark.parametrize(
    ("text", "cause"), [("", "it is empty"), (CLEAN, "Extra data"), ("[]", "expected an object"), ("{}", "scenarios")]
)
def test_a_baseline_that_is_no_report(tmp_path, text, cause):
    (path := tmp_path / "b.json").write_bytes(text.encode())
    with pytest.raises(ConfigError, match=f"not a report of `turnwire eval`: {cause}"):
        load_baseline(path)
