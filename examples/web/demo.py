"""Runs the whole example with no key: Turnwire on a scratch database, the shop, and a script in place of a model."""

import argparse
import asyncio
import os
import re
import secrets
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import shop

from turnwire.testing import Call, Reply, Request, ScriptedModel

PACE = 0.04


def answer(request: Request) -> Call | Reply:
    if request.messages[-1].role == "tool":
        return Reply(f"Here is what I was told: {request.last_text}", delay=PACE)
    said = request.last_text.lower().rpartition("\n")[2]  # Turnwire's notes to the model come first.
    if asked := re.search(r"refund \$?(\d+(?:\.\d+)?) .*order (\d+)", said):
        return Call("refund", {"order": int(asked[2]), "cents": round(float(asked[1]) * 100)})
    if "time" in said and "local_time" in request.tools:
        return Call("local_time")
    return Reply("I am only a script. Ask me to refund $5 of order 7, or what time it is.", delay=PACE)


async def main(port: int) -> None:
    for name in ("JWT_SECRET", "SHOP_TOKEN", "MANAGER_TOKEN"):
        os.environ[name] = secrets.token_hex(16)
    with ScriptedModel(answer) as model, TemporaryDirectory() as folder:
        config = (shop.HERE / "turnwire.toml").read_text().replace("localhost:8000", f"localhost:{port}")
        config = re.sub(r"default_model = .*", 'default_model = "scripted:demo"', config)
        Path(folder, "turnwire.toml").write_text(config + model.config())
        flags = ["--config=turnwire.toml", "--db=turnwire.db", "--listen=127.0.0.1:0", "--http=127.0.0.1:0"]
        serve = ["-m", "turnwire_server", "serve", *flags]
        server = await asyncio.create_subprocess_exec(
            sys.executable, *serve, cwd=folder, stdout=asyncio.subprocess.PIPE
        )
        try:
            assert server.stdout
            grpc, http = [(await server.stdout.readline()).decode().split()[-1] for _ in range(2)]
            print(f"Managers sign in at http://{http} with {os.environ['MANAGER_TOKEN']}")
            await shop.main(grpc, f"http://{http}", port)
        finally:
            with suppress(ProcessLookupError):
                server.terminate()
            await server.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    with suppress(KeyboardInterrupt):
        asyncio.run(main(parser.parse_args().port))
