import fcntl
import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.languages.sdks import BUILDERS
from tests.promises.credentials.crm import crm  # noqa: F401
from tests.tools.mcp.test_questions import shop  # noqa: F401


class Sdk(NamedTuple):
    checkout: Path
    adapter: list[str]


@pytest.fixture(scope="session")
def sdk(tmp_path_factory):
    """`sdk(language)` gives an `Sdk`, which is built once for all tests and all of pytest's workers."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def built(language):
        checkout = shared / f"sdk-{language}"
        command = shared / f"sdk-{language}.json"
        with (shared / f"sdk-{language}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not command.exists():
                shutil.rmtree(checkout, ignore_errors=True)
                command.write_text(json.dumps([str(part) for part in BUILDERS[language](checkout)]))
        return Sdk(checkout, json.loads(command.read_text()))

    return built
