"""Start PostgreSQL, Temporal's dev server and two replicas on this machine. Ctrl-C stops them and erases their data.

The replicas use turnwire.toml in the current folder, if there is one.
"""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

REPLICAS = ("127.0.0.1:7420", "127.0.0.1:7421")
START_SECONDS = 60
STOP_SECONDS = 30
GET_POSTGRES = "apt-get install postgresql, brew install postgresql, or conda install -c conda-forge postgresql"
GET_TEMPORAL = "brew install temporal, or conda install -c conda-forge temporalio-cli"


class CannotStart(Exception):
    pass


def find(name: str, how_to_get: str) -> Path:
    # Debian keeps PostgreSQL's server programs off the PATH.
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    if found := shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), *map(str, debian)])):
        return Path(found).resolve()
    raise CannotStart(f"`{name}` is not on the PATH. To get it: {how_to_get}")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Program:
    """A server with a folder of its own. It can be stopped and started again inside its `with` block."""

    stop_signal = signal.SIGTERM
    user: str | None = None
    command: list[str | Path]

    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="turnwire-fleet-"))
        self.log = self.folder / "log"
        self.process: subprocess.Popen[bytes] | None = None
        with ExitStack() as failed:
            failed.push(self.__exit__)
            self.prepare()
            self.start()
            failed.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self.folder)

    def prepare(self) -> None:
        """Set `command`."""

    def is_ready(self) -> bool:
        raise NotImplementedError

    def start(self) -> None:
        self.process = self.launch(self.command)
        deadline = time.monotonic() + START_SECONDS
        while not self.is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise self.failure()
            time.sleep(0.1)

    def stop(self, how: signal.Signals | None = None) -> None:
        if self.process is not None:
            self.process.send_signal(how or self.stop_signal)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(STOP_SECONDS)
            self.process.kill()
            self.process.wait()

    def launch(self, command: list[str | Path]) -> "subprocess.Popen[bytes]":
        if self.user:
            # Popen's own `user` needs a full fork, which can crash in a process that is running gRPC.
            command = ["setpriv", "--reuid", self.user, *command]
        # In a session of its own, so that Ctrl-C reaches only this script, which stops them in order.
        with self.log.open("ab") as log:
            cwd = self.folder if self.user else None
            return subprocess.Popen(command, stdout=log, stderr=log, cwd=cwd, start_new_session=True)

    def failure(self) -> CannotStart:
        return CannotStart(f"{type(self).__name__} stopped or did not start:\n{self.log.read_text()[-2000:].strip()}")


class Postgres(Program):
    stop_signal = signal.SIGINT

    def __init__(self) -> None:
        self._programs = find("initdb", GET_POSTGRES).parent
        self.port = free_port()
        self.password = secrets.token_hex(8)
        # PostgreSQL refuses to run as root.
        self.user = "nobody" if os.geteuid() == 0 else None

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://turnwire:{self.password}@127.0.0.1:{self.port}/{database}"

    def prepare(self) -> None:
        data = self.folder / "data"
        password = self.folder / "password"
        password.write_text(self.password)
        if self.user:
            shutil.chown(self.folder, self.user)
            shutil.chown(password, self.user)
        options = ["--username=turnwire", f"--pwfile={password}", "--auth=scram-sha-256", "--encoding=UTF8"]
        if self.launch([self._programs / "initdb", *options, "--no-locale", "--no-sync", data]).wait():
            raise self.failure()
        self.command = [self._programs / "postgres", "-D", data, "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]

    def is_ready(self) -> bool:
        command = [self._programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(self.port), "-U", "turnwire"]
        return subprocess.run([*command, "-d", "postgres"], check=False).returncode == 0


class Temporal(Program):
    # Asked nicely it lingers for every open poll, and all its data is about to go.
    stop_signal = signal.SIGKILL

    def __init__(self) -> None:
        self._program = find("temporal", GET_TEMPORAL)
        self._port = free_port()
        self.address = f"127.0.0.1:{self._port}"

    def prepare(self) -> None:
        options = ["--headless", "--ip=127.0.0.1", f"--port={self._port}", f"--db-filename={self.folder}/temporal.db"]
        self.command = [self._program, "server", "start-dev", *options]

    def is_ready(self) -> bool:
        return "Server:" in self.log.read_text()

    def start(self) -> None:
        self.log.write_text("")
        super().start()


class Replica(Program):
    def __init__(self, config: Path, db: str, listen: str) -> None:
        self.command = [sys.executable, "-m", "turnwire_server", "serve", "--config", config, "--listen", listen]
        self.command += ["--db", db]

    def is_ready(self) -> bool:
        return "listening on" in self.log.read_text()


def main() -> None:
    postgres = Postgres()
    temporal = Temporal()
    own = Path("turnwire.toml")
    with ExitStack() as running:
        running.enter_context(postgres)
        running.enter_context(temporal)
        # Beside the user's file, since its relative paths start from there.
        config = running.enter_context(tempfile.NamedTemporaryFile("w", suffix=".toml", prefix=".fleet-", dir="."))
        config.write(own.read_text(encoding="utf-8-sig") if own.is_file() else "")
        config.write(f'\n[temporal]\naddress = "{temporal.address}"\n')
        config.flush()
        # A command line is no place for a password.
        os.environ["PGPASSWORD"] = postgres.password
        db = postgres.url().replace(f":{postgres.password}", "")
        replicas = [running.enter_context(Replica(Path(config.name), db, listen)) for listen in REPLICAS]
        print(f"PostgreSQL  {postgres.url()}\nTemporal    {temporal.address}")
        for listen, replica in zip(REPLICAS, replicas, strict=True):
            assert replica.process is not None
            print(f"Replica     {listen}  (process {replica.process.pid}, log {replica.log})")
        print(f'Try: .venv/bin/turnwire run --server {REPLICAS[1]} --model MODEL "Hello"')
        print("Ctrl-C stops them all and erases their data.", flush=True)
        signal.pause()


if __name__ == "__main__":
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        main()
    except CannotStart as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        pass
