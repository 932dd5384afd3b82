import asyncio
import json
import os
import sys
from types import SimpleNamespace

import pytest

from tests.support.mcp_servers import official_servers  # noqa: F401
from tests.support.servers import write_config
from turnwire_server.evals import Scenario, evaluate


@pytest.fixture
def judge(client):
    """Runs one scenario, given as keywords, and gives its trial."""

    async def judge(expect, *, hosted=(), **fields):
        report = await evaluate(client, [Scenario(id="s", expect=expect, **{"task": "Go.", **fields})], tools=hosted)
        [trial] = report.scenarios[0].trials
        return trial

    return judge


@pytest.fixture
def command(tmp_path, model):
    """Runs `turnwire eval` on these scenarios, in a folder whose config names the scripted model."""
    write_config(tmp_path, model, 'db = "users-own.db"')

    async def command(scenarios, *flags, env=None):
        if isinstance(scenarios, list):
            (tmp_path / "suite.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in scenarios))
            scenarios = "suite.jsonl"
        arguments = ["-P", "-m", "turnwire_server", "eval", *map(str, (scenarios, *flags))]
        process = await asyncio.create_subprocess_exec(
            sys.executable, *arguments, stdout=-1, stderr=-1, cwd=tmp_path, env={**os.environ, **(env or {})}
        )
        out, err = (text.decode() for text in await process.communicate())
        assert "Traceback" not in err, err
        return SimpleNamespace(code=process.returncode, out=out, err=err, report=json.loads(out) if out else None)

    return command
