"""The manual's programs run, its configs load, its links lead somewhere, and its reference is whole."""

import asyncio
import os
import re
import sys
from pathlib import Path
from typing import get_args

import pytest
from pydantic import BaseModel

from tests.docs.reader import FILE_NAME
from tests.support.receiver import SECRET
from turnwire import v1 as pb
from turnwire.testing import Call
from turnwire_server.config import Config, load_config

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "client/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
OTHER_PAGES = [ROOT / "CHANGELOG.md", *sorted([*ROOT.glob("client/*/README.md"), *ROOT.glob("examples/*/README.md")])]
"""Only their links are checked here."""
ADDRESS = "127.0.0.1:7420"
SAMPLES = {"string": "7", "integer": 500, "number": 5, "boolean": True, "array": [], "object": {}}
KEYS_ELSEWHERE = {
    "providers": ["models"],
    "models": ["models"],
    "mcp_servers": ["mcp"],
    "retries": ["retries"],
    "temporal": ["fleet"],
    "tool_rules": ["approvals", "rules"],
    "principals": ["operations"],
    "tls": ["operations"],
    "tenants": ["operations", "approvals", "rules", "data", "loop", "end-users"],
    "end_user_limits": ["end-users"],
    "jwt": ["end-users"],
    "metrics": ["telemetry"],
    "retention": ["data"],
    "webhooks": ["activity"],
}
"""The pages that explain a section's keys, if not config.md. A tenant has rules, retention and a budget of its own."""


def needs_frameworks(code):
    return bool(re.search(r"(?m)^(from|import) (langchain_core|pydantic_ai|agents)\b", code))


def blocks(language):
    return [
        pytest.param(
            code, id=f"{page.relative_to(ROOT)}-{number}", marks=[pytest.mark.packaging] * needs_frameworks(code)
        )
        for page in PAGES
        for number, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M), 1)
    ]


def sample(schema):
    return {key: SAMPLES[schema["properties"][key]["type"]] for key in schema.get("required", ())}


def call_a_tool_then_answer(request):
    if request.tools and not request.results:
        return Call(request.tools[0], sample(request.schemas[request.tools[0]]))
    return '{"summary": "Done."}'


def is_a_guides_file(block):
    """test_guides.py runs these, through the commands of their page."""
    return block.id.startswith(("docs/tutorial", "docs/how-to/")) and FILE_NAME.match(block.values[0])


@pytest.mark.parametrize("code", [block for block in blocks("python") if not is_a_guides_file(block)])
@pytest.mark.slow
async def test_python_runs(code, serve, model, tmp_path, request):
    program = [request.getfixturevalue("python_with_frameworks") if needs_frameworks(code) else sys.executable]
    if re.search(r"(?m)^(async )?def test_", code):
        program += ["-m", "pytest"]
    model.script = call_a_tool_then_answer
    service = await serve(model.config("openai", "openai-responses") + 'api_keys = ["key"]')
    (tmp_path / "example.py").write_text(code.replace(ADDRESS, service.address))
    process = await asyncio.create_subprocess_exec(*program, "example.py", cwd=tmp_path, stdout=-1, stderr=-1)
    output, errors = await process.communicate()
    assert process.returncode == 0 and not re.search(b"Traceback|never awaited", errors), (output + errors).decode()

    receipts = [run.receipt async for run in service.client.list_runs()]
    if ADDRESS in code and re.search(r"\.(ask|run|start|invoke)\(", code.replace("asyncio.run(", "")):
        assert receipts, "it started no run"
    # A tool that fails does not fail its run, and neither does one that is never called.
    for receipt in receipts:
        assert receipt.stop_reason == pb.STOP_REASON_COMPLETED, receipt
        assert not receipt.tools.error, receipt
    if receipts and re.search(r"\b(tools|toolsets)=\[", code):
        assert any(receipt.tools.total for receipt in receipts), "no tool was called"


def test_no_block_escapes_these_tests():
    """A block is found by its exact fence, so one that is indented or has another name would never be tried."""
    fences = [line for page in PAGES for line in re.findall(r"(?im)^\s*?(?:```|~~~) *(?:py|toml).*", page.read_text())]
    assert {fence.lstrip("\n") for fence in fences} == {"```python", "```toml"}
    assert len(fences) == len(blocks("python")) + len(blocks("toml"))


@pytest.mark.parametrize("code", blocks("toml"))
def test_toml_loads(code, tmp_path, monkeypatch):
    for name in re.findall(r'"env:(\w+)"', code):
        url = f"{'postgresql' if name.endswith('_DB') else 'http'}://127.0.0.1/{name}"
        monkeypatch.setenv(name, os.environ.get(name) or (SECRET if "WEBHOOK" in name else url))
    file = tmp_path / "example.toml"
    file.write_text(code)
    if "[[steps]]" in code:
        assert Config(workflows=[file], default_model="ollama:any").load_workflows()
    else:
        assert load_config(file).model_fields_set


@pytest.mark.parametrize("page", [*PAGES, *OTHER_PAGES], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]+))?\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / target for target in re.findall(r"\]\(([^)#]+)", index.read_text())}
    assert not set(ROOT.glob("docs/**/*.md")) - listed - {index}


def glossary_terms_in(text):
    for_users = (ROOT / "docs/glossary.md").read_text().partition("\n## ")[0]
    _heading, *terms = re.findall(r"(?m)^\| \[?([\w -]+?)(?:\]| \|)", for_users)
    words = re.sub(r"[\W_]+", " ", re.sub(r"\]\(.*?\)", "", text))  # Code counts, and links' targets do not.
    stems = {term: term.replace("-", " ").removesuffix("e") for term in terms}
    return [term for term, stem in stems.items() if re.search(rf"(?i)\b{stem}(e|e?s|ed|ing)?\b", words)]


def test_the_tutorial_needs_a_dozen_terms_at_most():
    assert glossary_terms_in("It resolved two dead\nletters by `hand_off`.") == ["Dead letter", "Hand-off", "Resolve"]
    terms = glossary_terms_in((ROOT / "docs/tutorial.md").read_text())
    assert len(terms) <= 12, terms


def keys_of(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield name
            yield from keys_of(field.annotation)
    for argument in get_args(annotation):
        yield from keys_of(argument)


@pytest.mark.parametrize("section", Config.model_fields)
def test_every_config_key_is_in_the_reference(section):
    assert re.search(rf"[`\[]{section}\b", (ROOT / "docs/config.md").read_text())
    page = "".join((ROOT / f"docs/{name}.md").read_text() for name in KEYS_ELSEWHERE.get(section, ["config"]))
    keys = set(keys_of(Config.model_fields[section].annotation))
    # A key counts only where the text names it as code: not in an example, a link or a longer name.
    spans = re.findall(r"`([^`]+)`", re.sub(r"(?ms)^```.*?^```", "", page))
    assert not keys - {word for span in spans for word in re.findall(r"[\w-]+", span)}


def test_the_manual_stays_short():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in pages) <= 58_000
