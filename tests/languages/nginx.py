"""A real nginx in front of a server. It speaks TLS, and ends every stream that is idle for 3 s."""

import asyncio
import os
import shutil
import socket
from contextlib import asynccontextmanager

from tests.languages.toolchains import need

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
