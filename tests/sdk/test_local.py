"""A local client as a guest in its program. tests/promises/durability/test_local_clients.py has its runs."""

import subprocess
import sys

import pytest

from tests.support.gating import principal
from tests.support.servers import write_config
from turnwire import SyncClient, TurnwireError

PROGRAM = """
import logging, multiprocessing, os, signal, threading
from concurrent.futures import ThreadPoolExecutor
from turnwire import SyncClient, TurnwireError, library_logs

def settings():
    loggers = [logging.getLogger(name) for name in ("", "httpx", "httpx2", "mcp", "client", "turnwire_server")]
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)]
    return [(each.level, list(each.handlers)) for each in loggers], handlers

def echo(text: str) -> str:
    "Echo."
    if text == "interrupt":
        os.kill(os.getpid(), signal.SIGINT)
    return text

def job(text):
    with SyncClient.local(db="jobs.db") as client:
        assert settings() == before
        return client.invoke("echo", {"text": text}, tools=[echo], request_id=text).text

def refusal(work):
    try:
        work()
    except (TurnwireError, RuntimeError) as error:
        return str(error)

def misuse(_):
    return refusal(lambda: job("x")), refusal(lambda: inherited.get_health())

def forked(work, texts):
    with multiprocessing.get_context("fork").Pool(len(texts)) as pool:
        return pool.map(work, texts)

before = settings()
with ThreadPoolExecutor() as threads:
    assert list(threads.map(job, "abc")) == list("abc")
assert forked(job, "de") == list("de")

import turnwire_server.tools.mcp.transports  # As a server with MCP servers does.
def log_errors():
    for name in ("client", "mcp.client.stdio"):
        logging.getLogger(name).error("logged by %s", threading.current_thread().name)
log_errors()
(as_the_server := threading.Thread(target=log_errors, name=library_logs.SERVER_THREAD)).start()
as_the_server.join()

try:
    job("interrupt")
except KeyboardInterrupt:
    print("again:", job("interrupt"))
inherited = SyncClient.local(db="jobs.db")
print(*forked(misuse, "x")[0], sep="\\n")
"""


@pytest.mark.slow
def test_it_works_in_threads_and_forks_and_leaves_the_program_its_signals_and_logging(tmp_path):
    ran = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert ran.returncode == 0 and "Traceback" not in ran.stderr, ran.stderr
    assert [line for line in ran.stderr.splitlines() if "logged by" in line] == ["logged by MainThread"] * 2
    again, opened, inherited = ran.stdout.splitlines()
    assert again == "again: interrupt"
    assert "make clients after the fork" in opened and "before its process forked" in inherited


@pytest.mark.slow
def test_it_has_the_defaults_of_the_cli_and_says_what_is_wrong(tmp_path, model, monkeypatch):
    def nothing() -> None:
        """Do nothing."""

    monkeypatch.chdir(tmp_path)
    with pytest.raises(TurnwireError, match=r"absent\.toml"):
        SyncClient.local(config="absent.toml")
    tenants = principal("ann", "a") + principal("bob", "b")
    write_config(tmp_path, model, f'db = "named.db"\n{tenants}')
    with pytest.raises(TurnwireError, match="tenant: name one of the config's tenants: a, b"):
        SyncClient.local()
    model.script = ["Hello."]
    with SyncClient.local(tenant="a") as client:
        assert client.ask("Hi").text == "Hello."
        with pytest.raises(TurnwireError, match="cannot reach a local client's own tools"):
            client.start("Hi", start_after=60, tools=[nothing])
    assert [file.name for file in tmp_path.glob("named.db*")] == ["named.db"], "a closed database has no side files"


@pytest.mark.slow
def test_the_sdk_alone_says_what_to_install():
    program = """
import sys, turnwire
sys.path[:] = [each for each in sys.path if not each.endswith("server")]
turnwire.SyncClient.local()
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "TurnwireError: a local client needs the server; install the package `turnwire`" in ran.stderr
