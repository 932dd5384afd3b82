"""The TypeScript SDK's own checks, and its README followed in an empty folder."""

import asyncio
import re
import shutil
import sys

import pytest

from tests.languages.toolchains import ROOT, call
from tests.promises.credentials.crm import config, token_for
from turnwire.testing import Call

pytestmark = [pytest.mark.languages, pytest.mark.timeout(600)]

ORDER = 9007199254740993


@pytest.fixture
def folder(sdk):
    return sdk("typescript").checkout / "client/typescript"


async def test_its_style_and_its_own_tests(folder, crm):
    env = {"TURNWIRE_TEST_CONFIG": config(crm, 'http_listen = "127.0.0.1:0"')}
    env |= {"TURNWIRE_TEST_CRM_TOKEN": token_for(crm, "Ann"), "TURNWIRE_PYTHON": sys.executable}
    call(folder, "npm", "run", "check")
    await asyncio.to_thread(call, folder, "npm", "test", **env)


async def test_the_readme_works_in_an_empty_folder(folder, spawn, model, tmp_path):
    readme = (folder / "README.md").read_text()
    _, install, start = re.findall(r"^```sh\n(.*?)^```", readme, re.S | re.M)  # The build has done the first.
    example, *_ = re.findall(r"^```ts\n(.*?)^```", readme, re.S | re.M)
    assert example == (ROOT / "examples/typescript/refund.ts").read_text()
    assert len(example.splitlines()) < 40

    project = tmp_path / "shop"
    project.mkdir()
    shutil.copy(folder / "turnwire-0.1.0.tgz", project)
    (project / "refund.ts").write_text(example)
    call(project, "sh", "-ec", install, npm_config_prefer_offline="true", npm_config_audit="false")
    node_types = ["--types", "node", "--typeRoots", folder / "node_modules/@types"]
    strict = ["--noEmit", "--strict", "--module", "nodenext"]
    call(project, folder / "node_modules/.bin/tsc", *strict, *node_types, "refund.ts")

    model.script = lambda request: (
        request.last_text if request.results else Call("refund", {"order": ORDER, "cents": 5})
    )
    server = await spawn("[timeouts]\nlease = 1\n")
    command = start.replace("127.0.0.1:7420", server.address)
    process = await asyncio.create_subprocess_shell(command, cwd=project, stdin=-1, stdout=-1)
    question = await process.stdout.readuntil(b"[y/N] ")
    await server.kill()
    await server.start()
    answer, _ = await process.communicate(b"y\n")
    assert str(ORDER) in question.decode()
    assert (process.returncode, f"Refunded 5 cents on order {ORDER}" in answer.decode()) == (0, True), answer
