"""A real server for the SDK's tests, until standard input ends. It prints its address.

A run's input is its model's script: a JSON list with a text, or a tool's name and arguments, for each step. After the
last step, the model repeats what it was last told. A step may also be an object: `status` fails, `text` and `calls`
make one reply, and `cut` is the text of a first try whose connection drops.
"""

import asyncio
import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from turnwire.testing import Call, Failure, Reply, ScriptedModel
from turnwire_server.app import Server
from turnwire_server.config import load_config
from turnwire_server.telemetry import from_environment

CONFIG = f"""
default_model = "scripted:m"
workflows = ["greet.toml"]
{os.environ.get("TURNWIRE_TEST_CONFIG", "")}
[retries]
first_execution_wait = 0
[principals.shop]
token = "right"
scopes = ["run", "read", "host", "approve", "edit", "admin"]
[principals.office]
token = "office"
tenant = "office"
scopes = ["run", "read", "host", "approve", "edit", "admin"]
"""
WORKFLOW = """
tenant = "office"
events = ["arrived"]
builtin_tools = ["calculator"]
output = { hello = "${input.name}" }
steps = [{ id = "sum", tool = "calculator", args = { expression = "1 + 1" } }]
"""
already_cut = set()


def script(request):
    written = next(message.text for message in request.messages if message.role == "user")
    steps = json.loads(written) if written.startswith("[") else ["A summary."]
    step = steps[request.step] if request.step < len(steps) else request.last_text
    if not isinstance(step, dict):
        return step if isinstance(step, str) else Call(*step)
    if "status" in step:
        return Failure(step["status"])
    if "cut" in step and written not in already_cut:
        already_cut.add(written)
        return Reply(step["cut"], fault="cut", delay=0.01)
    calls = [Call(*call) for call in step.get("calls", ())]
    return Reply(step.get("text", "") * step.get("repeat", 1), calls, thinking="Hm.", delay=step.get("delay", 0))


async def main():
    with TemporaryDirectory() as folder, ScriptedModel(script) as model:
        config = Path(folder, "turnwire.toml")
        config.write_text(CONFIG + model.config())
        Path(folder, "greet.toml").write_text(WORKFLOW)
        options = {"db": Path(folder, "test.db"), "listen": "127.0.0.1:0", "telemetry": from_environment()}
        async with Server(load_config(config), **options) as server:
            print(server.address, file=sys.stderr, flush=True)  # Standard output takes the spans.
            await asyncio.to_thread(sys.stdin.read)


asyncio.run(main())
