"""This SDK's adapter for the conformance kit: `turnwire conformance -- python -m turnwire.testing.adapter`."""

import asyncio
import base64
import itertools
import json
import sys
from email.message import Message
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

from turnwire import (
    Client,
    Deferred,
    Deny,
    HostedToolset,
    NeedsApproval,
    OutcomeUnknown,
    Result,
    Run,
    Tier,
    Tls,
    ToolContext,
    ToolError,
    tool,
)
from turnwire import v1 as pb

Line = dict[str, Any]

_invocations = itertools.count(1)
_waiting: dict[int, asyncio.Future[Line]] = {}


class AdaptedClient:
    """A client with its tools and runs. Each request's `op` is a method here."""

    def __init__(self, request: Line) -> None:
        self._name = request["client"]
        self._client = Client(
            request["address"],
            tls=Tls(request["ca_file"]) if "ca_file" in request else None,
            token=Path(request["token_file"]).read_text if "token_file" in request else request.get("token"),
            reconnect_timeout=request.get("reconnect_timeout_ms", 60_000) / 1000,
        )
        self._toolsets: dict[str, HostedToolset] = {}
        self._runs: dict[str, Run] = {}
        self._asked: dict[str, Result] = {}

        async def any_tool(order: int, context: ToolContext) -> object:
            context.progress("working")
            return await self._invoke(context.tool_name, context, order)

        async def preview(context: ToolContext) -> object:
            return await self._invoke("preview", context)

        async def reconcile(context: ToolContext) -> object:
            return await self._invoke("reconcile", context)

        self._tools = [
            tool(any_tool, name="pay"),
            tool(any_tool, name="lookup", tier=Tier.READ_ONLY),
            tool(any_tool, name="ship", idempotent=True, once_per=["order"], once_within=3600),
            tool(any_tool, name="poll", repeatable=True),
            tool(any_tool, name="refund", tier=Tier.ALWAYS_CONFIRM, preview=preview, reconcile=reconcile),
        ]

    async def close(self, request: Line) -> None:
        await self._client.close(request["grace_ms"] / 1000)

    async def host(self, request: Line) -> None:
        async def before(context: ToolContext) -> object:
            return await self._invoke("before", context)

        async def after(context: ToolContext, output: pb.ToolOutput) -> object:
            return await self._invoke("after", context)

        hooks: dict[str, Any] = {"before_tool": before, "after_tool": after} if request["hooks"] else {}
        toolset = self._toolsets[request["toolset"]] = self._client.host(request["toolset"], self._tools, **hooks)
        await toolset.start()

    async def serve(self, request: Line) -> None:
        await self._toolsets[request["toolset"]].serve()

    async def run(self, request: Line) -> Line:
        return self._keep(await self._client.run(request["input"], **self._options(request)))

    async def attach(self, request: Line) -> Line:
        return self._keep(await self._client.attach(request["run_id"], after_sequence=request["after_sequence"]))

    async def follow(self, request: Line) -> Line:
        run = self._runs[request["run_id"]]
        async for event in run:
            _write_event(request, event)
        result = await run.result()
        return {"text": result.text, "stop_reason": result.receipt.stop_reason}

    async def ask(self, request: Line) -> Line:
        result = await self._client.ask(request["input"], **self._options(request))
        self._asked[result.run_id] = result
        approvals = [each.approval_id for each in result.pending_approvals]
        return {"run_id": result.run_id, "text": result.text, "pending_approvals": approvals}

    async def wait(self, request: Line) -> Line:
        return {"text": (await self._client.wait(self._asked[request["run_id"]])).text}

    async def watch(self, request: Line) -> None:
        async with self._client.watch(request["session_id"], request["after_sequence"]) as events:
            async for event in events:
                _write_event(request, event)
                if event.HasField("run_ended"):
                    break

    async def steer(self, request: Line) -> None:
        await self._runs[request["run_id"]].steer(request["text"])

    async def abort(self, request: Line) -> None:
        await self._runs[request["run_id"]].abort()

    async def approve(self, request: Line) -> None:
        await self._runs[request["run_id"]].approve(request["approval_id"])

    async def resolve(self, request: Line) -> None:
        await self._runs[request["run_id"]].resolve_call(request["call_id"], request["text"])

    async def blob(self, request: Line) -> Line:
        return {"text": (await self._client.blob(request["session_id"], request["blob_id"])).decode()}

    async def messages(self, request: Line) -> Line:
        return {"sequences": [each.sequence async for each in self._client.list_messages(request["session_id"])]}

    async def effects(self, request: Line) -> Line:
        effects = self._client.list_effects(tool_name=request["tool_name"], key=request["key"])
        return {"call_ids": [each.call_id async for each in effects]}

    async def put_agent(self, request: Line) -> None:
        lists: dict[str, Any] = {name: [] for name in request["empty"]}
        await self._client.put_agent(request["text"], extends=request["agent"], **lists)

    def _options(self, request: Line) -> dict[str, Any]:
        tools = self._tools if request["tools"] else None
        options = {"model": request["model"], "toolsets": request["toolsets"] or None, "tools": tools}
        options |= {name: request.get(name) for name in ("agent", "on_disconnect")}
        return options | {name: [] for name in request.get("empty", ())}

    def _keep(self, run: Run) -> Line:
        self._runs[run.run_id] = run
        return {"run_id": run.run_id, "session_id": run.session_id}

    async def _invoke(self, function: str, context: ToolContext, order: int | None = None) -> object:
        """Tells the kit that a function was called, and does as it answers."""
        number = next(_invocations)
        _waiting[number] = asyncio.get_running_loop().create_future()
        line = {"invocation": number, "client": self._name, "function": function, "call_id": context.call_id}
        _write(line if order is None else line | {"order": str(order)})
        try:
            return _act(await _waiting[number], order)
        except asyncio.CancelledError:
            _write({"cancelled": number, "client": self._name})
            raise
        finally:
            del _waiting[number]


def _act(answer: Line, order: int | None) -> object:
    text = answer["text"]
    match answer["action"]:
        case "return":
            return text * answer["repeat"]
        case "echo":
            return {"order": order}
        case "fail":
            raise RuntimeError(text)
        case "refuse":
            raise ToolError(text)
        case "http_error":
            raise HTTPError("/refunds", int(text), "the bank's client failed", Message(), None)
        case "disconnect":
            raise RuntimeError("the bank's client failed") from ConnectionResetError()
        case "unsendable":
            cycle: list[object] = []
            cycle.append(cycle)
            return cycle
        case "timeout":
            raise RuntimeError("the bank's client failed") from TimeoutError()
        case "unknown":
            raise OutcomeUnknown(text)
        case "defer":
            return Deferred()
        case "deny":
            return Deny(text)
        case "needs_approval":
            return NeedsApproval(text)
        case "rewrite":
            return json.loads(text)
    return None


def _write(line: Line) -> None:
    print(json.dumps(line), flush=True)


def _write_event(request: Line, event: pb.Event) -> None:
    _write({"id": request["id"], "event": base64.b64encode(event.SerializeToString()).decode()})


async def _serve(request: Line, clients: dict[str, AdaptedClient]) -> None:
    try:
        if request["op"] == "connect":
            clients[request["client"]] = AdaptedClient(request)
            answer = None
        else:
            answer = await getattr(clients[request["client"]], request["op"])(request)
    except Exception as error:
        _write({"id": request["id"], "error": {"reason": getattr(error, "reason", ""), "message": repr(error)}})
    else:
        _write({"id": request["id"], "ok": answer or {}})


async def main() -> None:
    clients: dict[str, AdaptedClient] = {}
    async with asyncio.TaskGroup() as requests:
        while line := await asyncio.to_thread(sys.stdin.buffer.readline):
            request = json.loads(line)
            if request["op"] != "answer":
                requests.create_task(_serve(request, clients))
            elif (waiting := _waiting.get(request["invocation"])) and not waiting.done():
                waiting.set_result(request)
        await asyncio.gather(*(client.close({"grace_ms": 0}) for client in clients.values()))


if __name__ == "__main__":
    asyncio.run(main())
