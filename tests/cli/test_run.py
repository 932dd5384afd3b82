import asyncio
import json
import os
import signal
import sys

import pytest
from google.protobuf.json_format import Parse

from tests.support.servers import write_config
from turnwire import tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply, Search

pytestmark = pytest.mark.slow


ASK_FIRST = '[[tool_rules]]\nmatch = "calculator"\ntier = "always_confirm"'
SUM = Call("calculator", {"expression": "6*7"})
MCP_SERVER = """
import json, sys
results = {
    "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                   "serverInfo": {"name": "shop", "version": "1"}},
    "tools/list": {"tools": [{"name": "opening_hours", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": "nine to five"}]},
}
for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = results.get(request["method"])
        answer = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
"""


async def test_a_pipe_gets_only_the_answer_through_a_cut_stream_and_tool_calls(cli, model):
    cli.configure("[retries]\nfirst_execution_wait = 0.1\njitter = 0\n[agents.clerk]\nbuiltin_tools = ['calculator']")
    (cli.folder / "mcp.json").write_text(
        json.dumps({"mcpServers": {"shop": {"command": sys.executable, "args": ["-Sc", MCP_SERVER]}}})
    )
    model.script = [
        Reply("It is surely 41", fault="cut"),
        Reply("Let me check.", [SUM, Call("opening_hours")]),
        "It is 42.",
    ]
    prompt = b"\xef\xbb\xbfWhat is\r\n6*7?\r\n"
    done = await cli("run", "-", "--agent", "clerk", "--mcp-config", "mcp.json", stdin=prompt)
    assert (done.code, done.out) == (0, "It is 42.\n")
    assert model.requests[0].last_text == "What is\n6*7?"
    assert model.requests[-1].results == ["42", "nine to five"]
    for told in ("retrying in 0.1 s", "(transport)", "Let me check.", "← calculator: 42", "completed · 2 steps"):
        assert told in done.err


async def test_json_is_one_event_a_line_and_flags_reach_the_model(cli, remote, model):
    client = await remote()
    model.script = ["First.", SUM, "42 \x1b[2J\x9b"]
    session = (await client.ask("Hello")).session_id
    (cli.folder / "cat.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(20))
    flags = ["--session", session, "--tools", "calculator,todo", "--instructions", "Be brief.", "--image", "cat.png"]
    done = await cli("run", "Count", "--json", *flags)
    events = [Parse(line, pb.Event()) for line in done.out.splitlines()]
    assert done.code == 0 and done.out.isascii()
    assert "".join(event.text_delta.text for event in events) == events[-1].run_ended.text == "42 \x1b[2J\x9b"
    assert json.loads(done.out.splitlines()[-1])["runEnded"]["receipt"]["stopReason"] == "STOP_REASON_COMPLETED"
    request = model.requests[1]
    assert (request.tools, request.step, request.messages[-1].images) == (["calculator", "todo"], 1, 1)
    assert "Be brief." in request.system


async def test_on_a_terminal_it_streams_asks_and_shows_text_as_text(cli, remote, model):
    await remote(ASK_FIRST)
    gate, hostile = Gate(), "\x1b]0;title\x07[bold]x[/bold]"
    model.script = [Reply(f"Working {hostile}", [SUM, Call("calculator", {"expression": "1+1"})], hold=gate), "Done."]
    terminal = await cli.on_terminal("run", "Count", "--tools", "calculator")
    await terminal.expect(r"Working \x1b]0;title\x07[bold]x[/bold]")
    terminal.type("y\r")  # Typed before any question, so it must approve nothing.
    await terminal.expect("y\n")
    gate.open()
    await terminal.expect('Allow calculator {"expression": "6*7"}?')
    terminal.type("no, too dear\r")
    await terminal.expect('Allow calculator {"expression": "1+1"}?')
    terminal.type("y\r")
    assert await terminal.exit_code() == 0
    denied, allowed = model.requests[-1].results
    assert "too dear" in denied and allowed == "2"
    assert b"\x1b]" not in terminal.raw and terminal.text.count("Done.") == 1


async def test_with_no_terminal_it_says_how_to_decide_and_the_run_waits(cli, serve, model):
    cli.configure(ASK_FIRST)
    model.script = [SUM, "It is 42."]
    done = await cli("run", "Count", "--tools", "calculator", stdin=b"y\n")
    assert (done.code, done.out) == (3, "")
    command = next(line.split() for line in done.err.splitlines() if "approvals approve" in line)
    assert (await cli(*command[1:])).code == 0
    client = (await serve(ASK_FIRST)).client
    (run,) = [run async for run in client.list_runs()]
    assert (await (await client.attach(run.run_id)).result()).text == "It is 42."


async def test_a_retry_is_announced_and_ctrl_c_aborts_the_wait(cli, remote, model):
    client = await remote()
    model.script = [Failure(429, "slow down", retry_after=90)]
    process = await cli.start("run", "Hi")
    line = await cli.read_until(process.stderr, "retrying in")
    assert "slow down" in line and "(capacity)" in line
    process.send_signal(signal.SIGINT)
    assert (await cli.finish(process)).code == 130
    assert [run.receipt.stop_reason async for run in client.list_runs()] == [pb.STOP_REASON_ABORTED]


async def test_a_second_ctrl_c_leaves_a_call_that_cannot_be_aborted(cli, remote, model):
    began, may_end = asyncio.Event(), asyncio.Event()

    @tool(abortable=False)
    async def pay() -> None:
        began.set()
        await may_end.wait()

    client = await remote('[agents.payer]\ntoolsets = ["bank"]')
    model.script = [Call("pay")]
    async with client.host("bank", [pay]):
        process = await cli.start("run", "Pay", "--agent", "payer")
        await cli.read_until(process.stderr, "→ pay")
        await began.wait()
        process.send_signal(signal.SIGINT)
        await cli.read_until(process.stderr, "abort asked for")
        process.send_signal(signal.SIGINT)
        done = await cli.finish(process)
        may_end.set()
    assert done.code == 130 and "before it had ended" in done.err


async def test_a_closed_pipe_aborts_the_run(cli, remote, model):
    client = await remote()
    model.script = [Reply("Never finished", hold=Gate())]
    reading, writing = os.pipe()
    os.close(reading)
    done = await cli("run", "Hi", "--json", stdout=writing)
    os.close(writing)
    assert (done.code, done.err) == (141, "turnwire: the output was closed before all was written\n")
    assert [run.receipt.stop_reason async for run in client.list_runs()] == [pb.STOP_REASON_ABORTED]


async def test_flags_limit_a_runs_steps_and_budget(cli, model):
    cli.configure("[agents.clerk]\nbuiltin_tools = ['calculator']\nmax_steps = 5")
    model.script = lambda request: "Enough." if request.tools_forbidden else SUM
    for command, flag, requests in ((["run", "Go"], "--max-steps", 2), (["chat"], "--max-tokens", 1)):
        model.requests.clear()
        done = await cli(*command, "--agent", "clerk", flag, "1", stdin=b"Go\n")
        assert (done.code, len(model.requests)) == (1, requests), done.err

    for flag, value in (("--max-steps", "6"), ("--max-cost-usd", "$1"), ("--max-seconds", "0")):
        refused = await cli("run", "Go", "--agent", "clerk", flag, value)
        assert refused.code and f"{flag}:" in refused.err, refused.err


async def test_a_document_goes_in_and_a_paused_answer_comes_out_whole_with_its_sources(cli, model):
    (cli.folder / "terms.md").write_text("Net 30.")
    write_config(cli.folder, model, 'db = "turnwire.db"\n[agents.a]\nprovider_tools = ["web_search"]', "anthropic")
    model.script = [Reply("It is ", stop="pause", searches=[Search("terms"), Search("more")]), "usual."]
    done = await cli("run", "Usual?", "--document", "terms.md", "--agent", "a")

    assert '<document name="terms.md">\nNet 30.' in model.requests[0].last_text
    assert done.out == "It is usual.\n"
    assert "source: https://example.com/ Example" in done.err
    assert "2 web searches" in done.err


async def test_a_plain_run_imports_no_library_that_it_does_not_use(cli, model):
    cli.configure()
    model.script = ["hello"]
    done = await cli("run", "hi", program=(sys.executable, "-X", "importtime", "-m", "turnwire_server"))
    imported = {line.rpartition("|")[2].strip() for line in done.err.splitlines()}
    assert done.out == "hello\n" and "aiohttp" in imported
    assert not imported & {"httpx", "jinja2", "jwt", "mcp", "PIL", "pypdf", "regex", "rich", "starlette", "yaml"}
    assert not imported & {"docx", "lxml", "openpyxl", "pi_heif", "webencodings"}


async def test_an_agent_with_hosted_tools_is_told_that_it_needs_a_server(cli):
    cli.configure('[agents.clerk]\ntoolsets = ["shop"]')
    done = await cli("run", "Hi", "--agent", "clerk")
    assert "name it with --server" in done.err


async def test_an_empty_tools_flag_takes_an_agents_own_away(cli, model):
    cli.configure('[agents.clerk]\nbuiltin_tools = ["calculator"]')
    model.script = lambda request: "Hello."
    for flags in ((), ("--tools", "")):
        assert (await cli("run", "Hi", "--agent", "clerk", *flags)).code == 0
    assert [request.tools for request in model.requests] == [["calculator"], []]


async def test_flags_switch_tool_search_and_pin_tools(cli, model):
    cli.configure('[agents.clerk]\ntool_search = true\ndeferred_tools = [{ name = "a" }, { name = "b" }]')
    model.script = lambda request: "Hello."
    for flags in (("--no-tool-search",), ("--pinned-tools", "b,c*")):
        assert (await cli("run", "Hi", "--agent", "clerk", *flags)).code == 0
    assert [request.tools[:2] for request in model.requests] == [["a", "b"], ["b", "find_tools"]]
