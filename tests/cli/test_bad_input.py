import socket
import sys

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["run", "--bogus"], 2, "--bogus"),
        (["serve", "--config", "typo.toml"], 2, "typo.toml: lisen: unknown key"),
        (["serve", "--config", "endless.toml"], 2, "timeouts.approval: Input should be less than"),
        (["serve", "--db", ":memory:"], 2, "cannot be in memory"),
        (["kill-switch", "engage", "--token", "secret"], 2, "need --server"),
        (["serve", "--listen", "TAKEN"], 2, "in use"),
        (["run", b"caf\xe9"], 2, "argument 2 is not UTF-8"),
        (["run", "Hi", "--image", "absent.png"], 2, "absent.png: No such file"),
        (["run", "Hi", "--model", "nobody:m"], 2, "nobody"),
        (["run", "Hi", "--server", "TAKEN"], 1, "cannot reach a Turnwire server"),
        (["sessions", "--db", "absent.db"], 2, "no database at absent.db"),
    ],
)
async def test_one_line_names_the_cause(cli, arguments, code, cause):
    (cli.folder / "typo.toml").write_text("lisen = 1")
    (cli.folder / "endless.toml").write_text("timeouts.approval = inf")
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        done = await cli(*(address if each == "TAKEN" else each for each in arguments))
    assert (done.code, done.out) == (code, "")
    (line,) = done.err.splitlines()
    assert line.startswith("turnwire: ") and cause in line


async def test_help_loads_neither_grpc_nor_the_server(cli):
    done = await cli("--help", program=(sys.executable, "-X", "importtime", "-m", "turnwire_server"))
    imported = {line.split()[-1] for line in done.err.splitlines()}
    assert "kill-switch" in done.out and "cyclopts" in imported
    assert not imported & {"grpc", "pydantic", "turnwire", "turnwire_server.app", "prompt_toolkit"}
