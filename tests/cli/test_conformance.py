"""`turnwire conformance` as a command. tests/languages runs all of its cases."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


ADAPTER = [sys.executable, "-m", "turnwire.testing.adapter"]


def conformance(*arguments):
    command = [sys.executable, "-m", "turnwire_server", "conformance", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_it_prints_a_line_for_each_case():
    done = conformance("--only", "previews/h*", "--only", "previews/discarded", "--", *ADAPTER)
    lines = ["2 passed, 0 failed", "ok    previews/discarded", "ok    previews/hole"]
    assert (done.returncode, sorted(done.stdout.splitlines())) == (0, lines)


@pytest.mark.parametrize(
    ("program", "complaint"),
    [
        ("exit(3)", "the adapter exited with status 3"),
        ("print('Ready!')", "the adapter wrote a line that its protocol does not allow: b'Ready!"),
    ],
)
def test_an_adapter_that_does_not_work_fails_at_once(program, complaint):
    done = conformance("--only", "data/short-pages", "--", sys.executable, "-c", program)
    assert done.returncode == 1
    assert done.stdout.startswith(f"FAIL  data/short-pages: {complaint}")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "name the adapter's command"),
        (["--only", "cancle/*", "--", *ADAPTER], "no case matches 'cancle/*'"),
        (["--", "no-such-adapter"], "no-such-adapter: No such file or directory"),
    ],
)
def test_bad_usage(arguments, complaint):
    done = conformance(*arguments)
    assert (done.returncode, complaint in done.stderr) == (2, True), done.stderr
