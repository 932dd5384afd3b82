"""A real nginx in front of servers: with the shipped config, or with one that cuts idle streams."""

import asyncio
import os
import re
import shutil
import socket
from contextlib import asynccontextmanager

from scripts.fleet import Program, find
from tests.languages.toolchains import need

GET_NGINX = "apt-get install nginx-light, or brew install nginx, and put its folder on the PATH"
CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
  client_body_temp_path tmp;
  fastcgi_temp_path tmp;
  proxy_temp_path tmp;
  scgi_temp_path tmp;
  uwsgi_temp_path tmp;
  log_format calls '$uri $request_time';
  access_log calls.log calls;
  server {{
    listen 127.0.0.1:{port} ssl http2;
    ssl_certificate {pem};
    ssl_certificate_key {pem};
    client_max_body_size 0;
    client_body_timeout 3s;
    keepalive_timeout 3s;
    location / {{
      grpc_pass {upstream};
      grpc_read_timeout 3s;
      grpc_send_timeout 3s;
    }}
  }}
}}
"""


class Balancer(Program):
    """nginx with the shipped config, but for its addresses."""

    def __init__(self, config, replicas, ports):
        self._text = config.read_text()
        folders = [f"{kind}_temp_path tmp;" for kind in ("client_body", "fastcgi", "proxy", "scgi", "uwsgi")]
        self._text = re.sub(r"resolver .*;", " ".join(folders), self._text)
        for shipped, attribute in ((7420, "address"), (7421, "http_address")):
            servers = " ".join(f"server {getattr(replica, attribute)};" for replica in replicas)
            self._text = self._text.replace("http {", f"http {{ upstream port{shipped} {{ {servers} }}")
            self._text = self._text.replace(f"$replicas:{shipped}", f"port{shipped}")
            self._text = self._text.replace(f"listen {shipped}", f"listen 127.0.0.1:{ports[shipped]}")

    def prepare(self):
        (self.folder / "nginx.conf").write_text(f"daemon off; master_process off; pid nginx.pid;\n{self._text}")
        program = shutil.which("nginx", path="/usr/sbin") or find("nginx", GET_NGINX)
        self.command = [program, "-p", self.folder, "-c", "nginx.conf", "-e", "stderr"]

    def is_ready(self):
        return (self.folder / "nginx.pid").exists()  # It writes this once it listens.


class Nginx:
    def __init__(self, folder, port):
        self.address = f"127.0.0.1:{port}"
        self._calls = folder / "calls.log"

    async def has_cut(self, *methods):
        """Waits until it has ended a call of each of these RPCs for being idle."""
        async with asyncio.timeout(60):
            while not set(methods) <= self._methods_cut():
                await asyncio.sleep(0.1)

    def _methods_cut(self):
        calls = (line.split() for line in self._calls.read_text().splitlines())
        return {path.rpartition("/")[2] for path, seconds in calls if float(seconds) >= 3}


@asynccontextmanager
async def nginx_before(upstream, folder, pem):
    """It speaks TLS, and ends every stream that is idle for 3 s."""
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin") or "nginx"
    need(program, remedy="on Debian 12, run .ci/install-languages as root")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "nginx.conf").write_text(CONFIG.format(port=port, pem=pem, upstream=upstream))
    process = await asyncio.create_subprocess_exec(program, "-p", folder, "-c", "nginx.conf", "-e", "error.log")
    try:
        while not (folder / "nginx.pid").exists():  # It writes this once it listens.
            assert process.returncode is None, (folder / "error.log").read_text()
            await asyncio.sleep(0.05)
        yield Nginx(folder, port)
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()
