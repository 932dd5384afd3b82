"""A real server for the SDK's tests, until standard input ends. It prints its address.

A run's input is its model's script: a JSON list with a text, or a tool's name and arguments, for each step. After the
last step, the model repeats what it was last told.
"""

import asyncio
import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from turnwire.testing import Call, ScriptedModel
from turnwire_server.app import Server
from turnwire_server.config import load_config
from turnwire_server.telemetry import from_environment

CONFIG = f"""
default_model = "scripted:m"
{os.environ.get("TURNWIRE_TEST_CONFIG", "")}
[principals.shop]
token = "right"
scopes = ["run", "read", "host", "approve", "edit", "admin"]
"""


def script(request):
    steps = json.loads(next(message.text for message in request.messages if message.role == "user"))
    step = steps[request.step] if request.step < len(steps) else request.last_text
    return step if isinstance(step, str) else Call(*step)


async def main():
    with TemporaryDirectory() as folder, ScriptedModel(script) as model:
        config = Path(folder, "turnwire.toml")
        config.write_text(CONFIG + model.config())
        options = {"db": Path(folder, "test.db"), "listen": "127.0.0.1:0", "telemetry": from_environment()}
        async with Server(load_config(config), **options) as server:
            print(server.address, file=sys.stderr, flush=True)  # Standard output takes the spans.
            await asyncio.to_thread(sys.stdin.read)


asyncio.run(main())
