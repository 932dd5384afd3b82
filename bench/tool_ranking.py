"""How often `find_tools` finds the right one of BFCL's tools: python -m bench.tool_ranking [WHEEL]

The data is the Berkeley Function Calling Leaderboard's, read from the wheel of `bfcl-eval`, which is not installed.
"""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from bench import rig
from turnwire import v1 as pb
from turnwire_server.tools.ranking import ToolIndex

CATEGORIES = ("simple_python", "multiple", "live_simple", "live_multiple")


def fetch() -> Path:
    pins = ("-c", str(rig.HERE.parent / "constraints.txt"))
    pip = (sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", *pins, "--dest", str(rig.BUILD))
    subprocess.run([*pip, "bfcl-eval"], check=True)
    return max(rig.BUILD.glob("bfcl_eval-*.whl"), key=lambda path: path.stat().st_mtime)


def read(wheel: Path) -> tuple[list[pb.ToolDefinition], list[tuple[str, str]]]:
    """The first tool of each name, and each question with the name of its right tool."""
    tools: dict[str, pb.ToolDefinition] = {}
    questions = []
    for category in CATEGORIES:
        answers = _lines(wheel, f"possible_answer/BFCL_v4_{category}.json")
        for case, answer in zip(_lines(wheel, f"BFCL_v4_{category}.json"), answers, strict=True):
            for each in case["function"]:
                tool = pb.ToolDefinition(name=each["name"], description=each["description"])
                tool.input_schema_json = json.dumps(each["parameters"])
                tools.setdefault(tool.name, tool)
            said = " ".join(message["content"] for message in case["question"][0] if message["role"] == "user")
            [[right]] = answer["ground_truth"]
            questions.append((said, right))
    return list(tools.values()), questions


def _lines(wheel: Path, name: str) -> Iterator[Any]:
    with ZipFile(wheel) as archive:
        return map(json.loads, archive.read(f"bfcl_eval/data/{name}").splitlines())


def main(wheel: Path) -> None:
    tools, questions = read(wheel)
    began = time.process_time()
    index = ToolIndex(tools)
    indexed = time.process_time()
    found = [(right, index.best(question, 5)) for question, right in questions]
    each_ms = 1000 * (time.process_time() - indexed) / len(found)
    print(f"{len(tools):,} tools, indexed in {1000 * (indexed - began):.0f} ms")
    print(f"{len(found):,} questions, {each_ms:.1f} ms each")
    for count in (1, 5):
        print(f"in the first {count}: {sum(right in best[:count] for right, best in found) / len(found):.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else fetch())
