import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def python_with_frameworks(tmp_path_factory):
    """An interpreter that has the SDK, and the frameworks that users bring tools from."""
    folder = tmp_path_factory.mktemp("frameworks")
    uv = (sys.executable, "-m", "uv", "--quiet")
    subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    wanted = ["--requirements", HERE / "frameworks.txt", "--editable", HERE.parents[1] / "client"]
    subprocess.run([*uv, "pip", "install", "--python", folder, *wanted], check=True)
    return folder / "bin/python"
