"""The `${...}` variables in an editor's MCP file."""

import json
import os
import re
from pathlib import Path
from typing import Any

_VARIABLE = re.compile(r"\$\{(?:(env|input|command|config):(?!-))?([^}]+?)(?::-([^}]*))?\}")


def project_of(path: Path) -> Path | None:
    """The project that the file belongs to, if it is where an editor keeps a project's servers."""
    path = Path(os.path.abspath(path))
    if path.parent.name in (".vscode", ".cursor") and path.parent.parent != Path.home():
        return path.parent.parent
    return path.parent if path.name == ".mcp.json" else None


class Variables:
    """Fills in the variables of one file. `inputs` is its list of what an editor would ask for."""

    def __init__(self, path: Path, inputs: Any) -> None:
        project = project_of(path) or Path.cwd()
        self._editors_own = {
            **dict.fromkeys(("workspaceFolder", "workspaceRoot", "CLAUDE_PROJECT_DIR"), str(project)),
            **dict.fromkeys(("pathSeparator", "/"), os.sep),
            "workspaceFolderBasename": project.name,
            "userHome": os.path.expanduser("~"),
            "cwd": os.getcwd(),
            "CLAUDE_PLUGIN_ROOT": str(path.parent.absolute()),
        }
        self._input_defaults = {
            str(each.get("id")): str(each["default"])
            for each in (inputs if isinstance(inputs, list) else ())
            if isinstance(each, dict) and each.get("default")
        }

    def expand(self, value: Any) -> Any:
        """The value with its variables filled in. Raises `LookupError` for one that has no value."""
        match value:
            case str():
                return _VARIABLE.sub(self._look_up, value)
            case list():
                return [self._as_text(item) for item in value]
            case dict():
                return {key: self._as_text(item) for key, item in value.items() if item is not None}
        return value

    def _as_text(self, item: Any) -> Any:
        # People write ports and switches without quotes.
        return json.dumps(item) if isinstance(item, int | float) else self.expand(item)

    def _look_up(self, match: re.Match[str]) -> str:
        kind, name, default = match.groups()
        if kind in ("command", "config"):
            raise LookupError(f"only an editor can fill in {match[0]}")
        if kind == "input":
            variable = f"TURNWIRE_INPUT_{re.sub(r'[^A-Za-z0-9]', '_', name).upper()}"
            found = os.environ.get(variable) or self._input_defaults.get(name, default)
            problem = f"an editor would ask for {match[0]}; set the environment variable {variable}"
        else:
            found = os.environ.get(name) or self._editors_own.get(name, default)
            problem = f"the environment variable {name} is not set"
        if found is None:
            raise LookupError(problem)
        return str(found)
