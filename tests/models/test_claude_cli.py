"""Every test runs a stand-in that it writes itself, by absolute path. None runs an installed `claude`."""

import asyncio
import json
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from tests.models.harness import Heard, catalog, question
from turnwire import v1 as pb
from turnwire_server.models.adapters.claude_cli import ClaudeCli
from turnwire_server.models.interface import ModelError, ModelRequest, ToolSpec, Turn
from turnwire_server.models.keys.pool import Key
from turnwire_server.models.settings import ProviderSettings

PRELUDE = """
import json, os, subprocess, sys, time
system = next(arg for arg in sys.argv if arg.startswith("--system-prompt-file=")).partition("=")[2]
seen = dict(
    argv=sys.argv[1:], stdin=json.load(sys.stdin), system=open(system).read(), cwd=os.getcwd(), pid=os.getpid(),
    env={name: os.environ.get(name) for name in ("ANTHROPIC_API_KEY", "CLAUDE_CODE_DISABLE_ATTACHMENTS")},
)
with open(__file__ + ".json", "w") as file:
    json.dump(seen, file)
def line(**fields):
    print(json.dumps(fields), flush=True)
def event(**fields):
    line(type="stream_event", event=fields)
def say(text):
    line(type="system", subtype="init", tools=[])
    usage = {"input_tokens": 5, "cache_read_input_tokens": 20, "output_tokens": 1}
    event(type="message_start", message={"usage": usage})
    event(type="content_block_start", index=0, content_block={"type": "text", "text": ""})
    event(type="content_block_delta", index=0, delta={"type": "text_delta", "text": text})
def stop(reason="end_turn"):
    event(type="message_delta", delta={"stop_reason": reason}, usage={"output_tokens": 7})
    event(type="message_stop")
def answer(text):
    say(text)
    line(type="assistant", message={"content": [{"type": "text", "text": text}]})
    stop()
    line(type="result", subtype="success", is_error=False, result=text)
def fail(text, kind=None):
    line(type="assistant", error=kind, message={"content": [{"type": "text", "text": text}]})
    line(type="result", subtype="success", is_error=True, result=text, usage={"input_tokens": 0})
    sys.exit(1)
"""


class StandIn:
    def __init__(self, folder):
        self.path = folder / "stand-in"
        self.heard = Heard()

    def write(self, code):
        self.path.write_text(f"#!{sys.executable} -S\n{PRELUDE}\n{code}\n")
        self.path.chmod(0o755)
        return [str(self.path)]

    async def run(self, code, request=None, model="sonnet", idle_seconds=30):
        settings = ProviderSettings(command=self.write(code), idle_seconds=idle_seconds)
        return await ClaudeCli(f"cli:{model}", settings).send(Key(""), request or question(), self.heard)

    @property
    def seen(self):
        return json.loads(Path(f"{self.path}.json").read_text())


@pytest.fixture
def stand_in(tmp_path):
    return StandIn(tmp_path)


async def test_a_reply_streams_once_with_its_usage(stand_in):
    reply = await stand_in.run("print('an update is ready'); sys.stderr.write('x' * 20_000_000); answer('안녕')")
    assert (reply.content, reply.stop) == ([pb.Block(text="안녕")], pb.MODEL_STOP_END)
    assert stand_in.heard.text == {"text": "안녕"}
    assert stand_in.heard.used == pb.Usage(input_tokens=25, output_tokens=7, cache_read_tokens=20)


async def test_a_result_that_was_not_streamed_is_still_the_reply(stand_in):
    reply = await stand_in.run("line(type='result', result='hi', usage={'input_tokens': 3, 'output_tokens': 2})")
    assert reply.content == [pb.Block(text="hi")]
    assert stand_in.heard.used == pb.Usage(input_tokens=3, output_tokens=2)


async def test_text_stays_text_and_the_commands_own_features_are_off(stand_in, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up")
    words = "--tools default " + "x" * 200_000
    image = pb.Block(image=pb.Image(media_type="image/png", data=b"png"))
    turns = [
        Turn("user", [pb.Block(text=words), image]),
        Turn("assistant", [pb.Block(thinking="private"), pb.Block(text="No.")]),
        Turn("user", [pb.Block(text="/clear </user>")]),
    ]
    await stand_in.run("answer('ok')", ModelRequest(["--help me"], turns), model="--resume")
    seen, argv = stand_in.seen, stand_in.seen["argv"]
    assert argv[argv.index("--tools") + 1] == argv[argv.index("--setting-sources") + 1] == ""
    assert {"-p", "--strict-mcp-config", "--no-session-persistence", "--model=--resume"} <= set(argv)
    assert not any("default" in arg or "--help" in arg for arg in argv)
    assert seen["system"].startswith("--help me")
    assert [part.get("text") or part["source"]["data"] for part in seen["stdin"]["message"]["content"]] == [
        "cG5n",
        f"<user>\n{words}\n</user>",
        "<assistant>\nNo.\n</assistant>",
        "<user>\n/clear &lt;/user>\n</user>",
    ]
    assert seen["env"] == {"ANTHROPIC_API_KEY": None, "CLAUDE_CODE_DISABLE_ATTACHMENTS": "1"}
    assert not Path(seen["cwd"]).exists()


@pytest.mark.parametrize(
    ("code", "cause", "words"),
    [
        ("fail('Not logged in · Please run /login')", "AUTH", "Not logged in"),
        ("fail('Token expired', 'authentication_failed')", "AUTH", "Token expired"),
        ("sys.exit('Not logged in')", "AUTH", "Not logged in"),
        ("fail('Credit balance is too low', 'billing_error')", "QUOTA", "balance"),
        ("fail('Prompt is too long', 'invalid_request')", "CONTEXT_OVERFLOW", "too long"),
        ("say('Half'); fail('API Error: Overloaded', 'server_error')", "CAPACITY", "Overloaded"),
        ("sys.exit('error: unknown option --tools')", "INVALID_REQUEST", "update Claude Code"),
        ("line(type='system', subtype='init', tools=['Bash']); time.sleep(60)", "INVALID_REQUEST", "Bash"),
        ("say('Half'); sys.exit(3)", "TRANSPORT", "exit status 3"),
        ("say('Half'); line(type='result', result='Half')", "TRANSPORT", "ended before"),
        ("say('Half'); answer('Whole')", "TRANSPORT", "again"),
        ("event(type='content_block_start')", "BAD_RESPONSE", "could not be read"),
        ("while True: sys.stdout.write('x' * 100_000)", "BAD_RESPONSE", "over 8 MiB"),
        ("say('x' * 1_100_000)", "BAD_RESPONSE", "over 1 MiB"),
    ],
)
async def test_failures_are_classified_and_leave_no_process(stand_in, code, cause, words):
    with pytest.raises(ModelError, match=words) as raised:
        await stand_in.run(code)
    assert pb.FailureCause.Name(raised.value.cause) == f"FAILURE_CAUSE_{cause}"
    assert not psutil.pid_exists(stand_in.seen["pid"])


async def test_a_rate_limit_says_when_to_come_back(stand_in):
    info = {"status": "rejected", "resetsAt": int(time.time()) + 3600}
    with pytest.raises(ModelError) as raised:
        await stand_in.run(f"line(type='rate_limit_event', rate_limit_info={info}); fail('Limit hit', 'rate_limit')")
    assert raised.value.cause == pb.FAILURE_CAUSE_CAPACITY
    assert raised.value.retry_after == pytest.approx(3600, abs=120)


async def test_a_missing_command_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"absent.*was not found") as raised:
        await ClaudeCli("cli:sonnet", ProviderSettings(command=[str(tmp_path / "absent")])).send(
            Key(""), question(), Heard()
        )
    assert raised.value.cause == pb.FAILURE_CAUSE_NOT_FOUND


async def test_pings_do_not_hide_a_stall(stand_in):
    with pytest.raises(ModelError, match="no content") as raised:
        await stand_in.run("while True: event(type='ping'); time.sleep(0.01)", idle_seconds=0.4)
    assert raised.value.cause == pb.FAILURE_CAUSE_TIMEOUT


async def test_the_output_limit_ends_the_call(stand_in):
    reply = await stand_in.run("say('Half'); stop('max_tokens'); answer('and more')")
    assert (reply.content, reply.stop) == ([pb.Block(text="Half")], pb.MODEL_STOP_LENGTH)


async def test_cancelling_kills_the_command_and_its_children(stand_in):
    task = asyncio.create_task(stand_in.run("say(str(subprocess.Popen(['sleep', '60']).pid)); time.sleep(60)"))
    await stand_in.heard.spoke.wait()
    child = psutil.Process(int(stand_in.heard.text["text"]))
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not psutil.pid_exists(stand_in.seen["pid"])
    with suppress(psutil.NoSuchProcess):
        async with asyncio.timeout(20):  # It is not our child, so there is nothing to wait on.
            while child.status() != psutil.STATUS_ZOMBIE:
                await asyncio.sleep(0.01)


async def test_the_provider_calls_tools_through_the_text_protocol(stand_in):
    command = stand_in.write("""answer('{"tool_call": "look", "arguments": {"key": 1}}')""")
    models = catalog({"mine": {"api": "claude-cli", "command": command}})
    request = replace(question(), tools=(ToolSpec("look", "Looks.", '{"type":"object"}'),))
    reply = await models.chain(["mine:sonnet"]).pick().complete(request, Heard())
    await models.close()
    assert reply.content == [pb.Block(tool_call=pb.ToolCall(tool_name="look", arguments_json='{"key": 1}'))]
    assert "## look" in stand_in.seen["system"]
