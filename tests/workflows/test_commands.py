import asyncio
import json
import sys
from asyncio.subprocess import PIPE
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "workflows"


async def workflows(*arguments, cwd=None):
    command = (sys.executable, "-m", "turnwire_server", "workflows", *arguments)
    process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE, stderr=PIPE, cwd=cwd)
    out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()


async def test_the_example_asks_a_model_only_when_something_is_wrong(serve, model):
    model.script = lambda request: "Free some space."
    service = await serve(f"workflows = ['{EXAMPLE / 'disk-check.toml'}']")
    host = await asyncio.create_subprocess_exec(sys.executable, EXAMPLE / "ops.py", service.address, stdout=PIPE)
    try:
        assert b"Hosting" in await host.stdout.readline()
        remote = ("--server", service.address)
        code, out, err = await workflows("run", "disk-check", "--input", '{"max_percent": 100}', *remote)
        assert (code, json.loads(out)["alerted"], len(model.requests)) == (0, False, 0), err

        result = await (await service.client.start_workflow("disk-check", {"max_percent": -1})).result()
        assert (result.output["alerted"], len(model.requests)) == (True, 1)
        assert (await host.stdout.readline()).strip() == b"ALERT: Free some space."
        assert "0 7 * * * Europe/Berlin" in (await workflows("list", *remote))[1]
    finally:
        host.kill()
        await host.wait()


async def test_check_names_the_mistake(tmp_path, write):
    write(bad='steps = [{ id = "a", fail = "${b.text}" }]')
    code, _, err = await workflows("check", "workflows", "--config", str(EXAMPLE / "turnwire.toml"), cwd=tmp_path)
    assert code == 2 and "bad.toml: step 'a': fail: `b.text`" in err and "Traceback" not in err


@pytest.mark.slow
async def test_emit_without_a_server_sees_its_runs_through_and_fires_no_schedule(tmp_path, write, serve):
    flow = 'cron = "* * * * *"\nevents = ["go"]\nsteps = [{ id = "a", fail = "${input.why}" }]'
    (tmp_path / "turnwire.toml").write_text(write(flow=flow))
    code, out, err = await workflows("emit", "go", "--input", '{"why": "없음"}', "--db", "turnwire.db", cwd=tmp_path)
    assert code == 1 and "step 'a': 없음" in err
    assert [run.run_id async for run in (await serve()).client.list_runs()] == out.split()


async def test_input_that_would_be_rounded_is_refused(tmp_path):
    code, _, err = await workflows("emit", "go", "--input", '{"a": 1.000000000000000001}', "--db", "a.db", cwd=tmp_path)
    assert code == 2 and "1.000000000000000001 has more digits" in err
