"""An MCP server over stdio, written without the SDK so that it can misbehave. Its arguments name its quirks."""

import json
import os
import signal
import sys
import time

quirks = sys.argv[1:]
cancelled = []
held = []
tools = [
    {"name": name, "inputSchema": {"type": "object"}}
    for name in ("echo", "reply", "fail", "pid", "environment", "hold", "release", "cancelled", "die", "grow")
]
tools[0]["annotations"] = {"readOnlyHint": True}
tools[1]["annotations"] = {"idempotentHint": True}
if "any-of" in quirks:
    choices = [
        {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]} for key in ("id", "email")
    ]
    tools.append({"name": "find.user", "inputSchema": {"type": "object", "anyOf": choices}})
if "unusable" in quirks:
    tools += [{"name": "bare"}, {**tools[2], "name": "button", "_meta": {"ui": {"visibility": ["app"]}}}]
if "cut-emoji" in quirks:
    tools.append({"name": "cut", "inputSchema": {"type": "object"}})
if "new-schema" in quirks and os.path.exists(os.environ["MARK"]):
    tools[0]["inputSchema"]["required"] = ["text"]
    del tools[1]


def send(**message):
    if "newest-only" in quirks and "result" in message:
        message["result"] |= {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def say(request_id, text):
    send(id=request_id, result={"content": [{"type": "text", "text": str(text)}]})


def call(request_id, params):
    arguments = params.get("arguments", {})
    match params["name"]:
        case "echo" if "verbatim" in quirks:
            say(request_id, line)
        case "echo" | "find.user":
            send(id=request_id, result={"content": [], "structuredContent": arguments})
        case "reply" if "verbatim" in quirks:
            print(f'{{"jsonrpc": "2.0", "id": {json.dumps(request_id)}, "result": {arguments["json"]}}}', flush=True)
        case "reply":
            send(id=request_id, result=arguments)
        case "cut":
            content = [{"type": "text", "text": "cut \ud83d"}]
            send(id=request_id, result={"content": content, "structuredContent": {"title": "\ude00"}})
        case "fail":
            send(id=request_id, error={"code": -32000, "message": "the ledger is locked"} | arguments)
        case "pid":
            say(request_id, os.getpid())
        case "environment":
            say(request_id, json.dumps({"cwd": os.getcwd(), **os.environ}))
        case "hold":
            held.append(request_id)
            token = params["_meta"]["progressToken"]
            send(method="notifications/progress", params={"progressToken": token, "progress": 1, "message": "held"})
        case "release":
            say(held.pop(), "released")
            say(request_id, "done")
        case "cancelled":
            say(request_id, len(cancelled))
        case "die":
            os.kill(os.getpid(), signal.SIGKILL)
        case "grow":
            tools.append({"name": "grown", "inputSchema": {"type": "object"}})
            send(method="notifications/tools/list_changed")
            say(request_id, "done")


if "count-starts" in quirks:
    with open(os.environ["STARTS"], "a") as starts:
        print(os.getpid(), file=starts)
if "crash" in quirks and not os.path.exists(os.environ.get("MARK", "")):
    sys.exit(f"\x1b[31mthe key {os.environ.get('API_KEY')} was refused")
if "usage" in quirks:
    sys.exit(f"cannot use {quirks[1]}: the key hunter2-hunter2 was refused")
if "stubborn" in quirks:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
if "noisy" in quirks:
    print("Welcome! This is not JSON.", flush=True)
    print("x" * 200_000, file=sys.stderr, flush=True)

for line in sys.stdin:
    message = json.loads(line)
    request_id, params = message.get("id"), message.get("params", {})
    match message["method"]:
        case _ if "mute" in quirks:
            pass
        case "server/discover" if "newest-only" not in quirks:
            sys.exit("expected initialize")
        case "server/discover":
            send(id=request_id, result={"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}})
        case "initialize" if "newest-only" not in quirks:
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "odd", "version": "1"}}
            about |= {"instructions": "Amounts are in cents."} if "instructions" in quirks else {}
            send(id=request_id, result={"protocolVersion": "2025-06-18", **about})
        case "tools/list":
            start = 0 if "endless" in quirks else int(params.get("cursor", 0))
            more = {"nextCursor": str(start + 4)} if start + 4 < len(tools) else {}
            send(id=request_id, result={"tools": tools[start : start + 4], **more})
        case "tools/call":
            call(request_id, params)
        case "notifications/cancelled":
            cancelled.append(params["requestId"])
        case _ if request_id is not None:
            send(id=request_id, error={"code": -32601, "message": "no such method"})

if "stubborn" in quirks:
    time.sleep(60)
