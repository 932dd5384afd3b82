"""What stands around a production PostgreSQL: a pooler, TLS and a standby."""

import shutil
import signal
import socket
import subprocess
from contextlib import suppress

from scripts.fleet import GET_POSTGRES, Postgres, Program, find, free_port


class PgBouncer(Program):
    """It has its defaults, but for the mode and the pool's size."""

    stop_signal = signal.SIGKILL

    def __init__(self, postgres, mode="session"):
        self._program = shutil.which("pgbouncer", path="/usr/sbin") or find("pgbouncer", "apt-get install pgbouncer")
        self._postgres, self._mode = postgres, mode
        self.port = free_port()
        self.user = postgres.user

    def prepare(self):
        (self.folder / "users").write_text(f'"turnwire" "{self._postgres.password}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self._postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = {self.folder}/users\n"
            f"pool_mode = {self._mode}\ndefault_pool_size = 30\n"
        )
        if self.user:
            shutil.chown(self.folder, self.user)
        self.command = [self._program, self.folder / "pgbouncer.ini"]

    def is_ready(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False


class TlsPostgres(Postgres):
    """It takes connections only over TLS, and shows a certificate for `localhost` from this authority."""

    def __init__(self, authority):
        super().__init__()
        self._certificate = authority.issue_cert("localhost")

    def prepare(self):
        super().prepare()
        pem = self.folder / "server.pem"
        self._certificate.private_key_and_cert_chain_pem.write_to_path(pem)
        pem.chmod(0o600)
        if self.user:
            shutil.chown(pem, self.user)
        (self.folder / "data/pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 scram-sha-256\n")
        self.command += ["-c", "ssl=on", "-c", f"ssl_cert_file={pem}", "-c", f"ssl_key_file={pem}"]


class Standby(Postgres):
    """A streaming standby, without which its primary confirms no commit."""

    def __init__(self, primary):
        super().__init__()
        self._primary = primary
        self.password = primary.password

    def prepare(self):
        data = self.folder / "data"
        if self.user:
            shutil.chown(self.folder, self.user)
        options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", f"--dbname={self._primary.url()}"]
        if self.launch([self._programs / "pg_basebackup", *options, f"--pgdata={data}"]).wait():
            raise self.failure()
        self.command = [self._programs / "postgres", "-D", data, "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        psql(self._primary, "ALTER SYSTEM SET synchronous_standby_names = '*'")
        psql(self._primary, "SELECT pg_reload_conf()")

    def promote(self):
        assert psql(self, "SELECT pg_promote()") == "t"


def psql(postgres, sql):
    program = find("initdb", GET_POSTGRES).with_name("psql")
    command = [program, "--no-psqlrc", "--tuples-only", "--no-align", "-c", sql, postgres.url()]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
