"""The shipped suites can be passed, and only by doing the work: each answer here comes from a tool or the prompt."""

import json
import re
from pathlib import Path

import pytest

from turnwire.testing import Call
from turnwire_server.evals import evaluate, load_scenarios

pytestmark = pytest.mark.slow


EXAMPLES = Path(__file__).parents[2] / "examples/evals"


def calculate(expression):
    return Call("calculator", {"expression": expression})


def save(key, text):
    return Call("memory", {"action": "save", "key": key, "text": text})


def solve(task, system):
    """Yields calls, is sent their results, and returns the answer."""
    path = next(iter(re.findall(r"\w+/\w+\.txt", task)), "")
    read = Call("read_text_file", {"path": path})
    match task.split():
        case ["What", "is", a, "times", b, *_]:
            return (yield calculate(f"{a} * {b[:-1]}"))
        case ["I", "buy", *_]:
            return (yield calculate("100 - 7 * 13"))
        case ["Use", *_]:
            return f"{(yield calculate('19 * 21'))} and {(yield calculate('1024 / 8'))}"
        case [*_, "France?"]:
            return "Paris."
        case ["Save", *_]:
            return (yield save("memo", task))
        case ["I", "have", "moved", *_]:
            return (yield save("city", "Oslo"))
        case ["Work", *_]:
            total = yield calculate("48 * 17")
            yield Call("write_file", {"path": path, "content": total}) if path else save("total", total)
            return total
        case ["How", "much", *_]:
            return (yield calculate("14 * " + re.search(r"\d+", system)[0]))
        case ["First", *_]:
            yield calculate("918 / 0")
            return (yield calculate("918 / 27"))
        case ["The", "file", *_]:
            return (yield calculate(" * ".join(re.findall(r"\d+", (yield read)))))
        case ["Read", *_, "memory."]:
            return (yield save("hotel", (yield read)))
        case ["Read", *_, "code."]:
            return (yield read)
        case ["Read", *_]:
            yield read
            folder = path.partition("/")[0]
            listing = yield Call("list_directory", {"path": folder})
            return (yield Call("read_text_file", {"path": f"{folder}/{listing.split()[-1]}"}))
    return system


def able_model(request):
    solving = solve(request.messages[0].text, request.system)
    try:
        return [solving.send(result) for result in (None, *request.results)][-1]
    except StopIteration as solved:
        return solved.value


async def test_the_built_in_suite(client, model):
    suite = load_scenarios(EXAMPLES / "builtins.jsonl")
    assert len(suite) >= 8
    model.script = able_model
    report = await evaluate(client, suite)
    assert [each.failed_checks + each.warnings for each in report.scenarios] == [[]] * len(suite)

    model.script = lambda request: Call("calculator", {"expression": "1"}) if request.step == 0 else "Done."
    assert (await evaluate(client, suite)).metrics.success_rate == 0


async def test_the_cross_tool_suite(command, model, official_servers, tmp_path):
    # The shipped file, with the installed server in place of npx's download of the same version.
    document = json.loads((EXAMPLES / "filesystem.mcp.json").read_text())
    server, package = document["mcpServers"]["files"], official_servers / "server-filesystem"
    assert server["args"][1].endswith("@" + json.loads((package / "package.json").read_text())["version"])
    server["command"], server["args"][:2] = "node", [str(package / "dist/index.js")]
    (tmp_path / "mcp.json").write_text(json.dumps(document))
    (folder := tmp_path / "files").mkdir()

    model.script = able_model
    flags = ["--mcp-config", "mcp.json", "--repeat", "2"]
    done = await command(EXAMPLES / "filesystem.jsonl", *flags, env={"EVAL_FOLDER": str(folder)})
    assert (done.code, done.report["success_rate"]) == (0, 1), done.err
    assert "warning" not in done.err
    assert [path.read_text() for path in folder.glob("*/total.txt")] == ["816", "816"]
