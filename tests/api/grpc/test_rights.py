"""Walks the service descriptors, over gRPC and HTTP. An RPC that is missing from the tables here fails the tests."""

import asyncio
from functools import partial

import grpc
import pytest

from tests.support.events import replay, until
from tests.support.gating import SCOPES, Till, blocks, principal, refused
from tests.support.web import ANY_PORT
from turnwire import Client, Tier, TurnwireError
from turnwire import v1 as pb
from turnwire.testing import Call, Failure

ANY_OF = {
    "Run": "run read",
    "Ask": "run",
    "Watch": "read",
    "WatchActivity": "read",
    "ListWebhooks": "admin",
    "ResumeWebhooks": "admin",
    "Send": "run approve host",
    "GetRun": "read run",
    "ListRuns": "read admin",
    "RateRun": "run",
    "ListApprovals": "read approve",
    "ListCalls": "read approve",
    "GetModelRequest": "read",
    "GetUsage": "read admin",
    "ListAgents": "read run",
    "GetHealth": "admin",
    "BacktestRules": "",  # It needs two.
    "Rehearse": "",  # It needs two.
    "Host": "host",
    "ListTools": "read run",
    "Invoke": "run",
    "ListAudit": "read admin",
    "ListEffects": "read",
    "GetSession": "read",
    "ListSessions": "read",
    "ListMessages": "read run",
    "SearchSessions": "read",
    "ForkSession": "run",
    "CompactSession": "run",
    "DeleteSession": "admin",
    "GetBlob": "read",
    "ExportUser": "read",
    "EraseUser": "admin",
    "SetCredential": "run",
    "DeleteCredential": "run",
    "ListWorkflows": "read run",
    "StartWorkflow": "run",
    "EmitEvent": "run",
    "RetryRun": "admin",
    "RetryDeadLetters": "admin",
    "DismissRun": "admin",
    "SetKillSwitch": "admin",
    "ListKillSwitches": "admin",
    **dict.fromkeys(("PutAgent", "GetAgent", "ListAgentVersions", "PublishAgent", "ArchiveAgent"), "admin"),
}


@pytest.fixture
def serve(serve):
    return partial(serve, http=ANY_PORT)


async def test_every_rpc_refuses_a_caller_without_credentials(serve, connect):
    names, call = await connect(await serve(principal("ann")))
    assert names == set(ANY_OF)
    for name in names:
        for authorization in (None, "Bearer wrong", "Bearer", "Basic ann", "ann"):
            with refused("UNAUTHENTICATED", "not valid" if authorization else "send the metadata"):
                await call(name, authorization)
    assert await call("ListRuns", "bearer  ann")


async def test_every_rpc_needs_one_of_its_scopes_and_no_other(serve, connect):
    config = "".join(principal(scope, scopes=[scope]) for scope in SCOPES) + principal("none", scopes=[])
    names, call = await connect(await serve(config))
    fields = {"Send": {"command": {"decide": {}}}, "ListMessages": {"run_id": "run_1"}}
    sends = {"run": {"start": {}}, "host": {"command": {"resolve_call": {}}}}
    fields["WatchActivity"] = {"stop_at_end": True}
    for name in names:
        let_in = set()
        for scope in (*SCOPES, "none"):
            try:
                await call(
                    name,
                    f"Bearer {scope}",
                    **(sends.get(scope, fields[name]) if name == "Send" else fields.get(name, {})),
                )
            except TurnwireError as error:
                if error.code is grpc.StatusCode.PERMISSION_DENIED:
                    assert "lacks the scope" in error.message
                    continue
            let_in.add(scope)
        assert let_in == set(ANY_OF[name].split()), name


async def test_the_scopes_that_depend_on_the_request(serve, connect, model):
    config = "".join(principal(scope, scopes=[scope]) for scope in SCOPES) + principal("other", scopes=["run"])
    service, model.script = await serve(config, token="run"), ["hello"]
    _, call = await connect(service)
    history = [pb.Message(role=pb.ROLE_USER, content=blocks("hi"))]
    result = await service.client.ask("hi", history=history)
    run, session = {"run_id": result.run_id}, {"session_id": result.session_id}
    for name, fields in (("GetRun", run), ("Run", {"attach": run}), ("ListMessages", run | session)):
        assert await call(name, "Bearer run", **fields) == await call(name, "Bearer read", **fields)
        with refused("PERMISSION_DENIED", "'read'"):
            await call(name, "Bearer other", **fields)
    for name, token, fields, scope in (
        ("ListMessages", "run", session, "read"),
        ("Run", "read", {"start": {}}, "run"),
        ("Run", "read", {"attach": run | {"on_disconnect": pb.ON_DISCONNECT_ABORT}}, "run"),
        ("Send", "approve", {"start": {}}, "run"),
        ("Send", "approve", {"command": run | {"abort": {}}}, "run"),
        ("Send", "run", {"command": {"decide": {}}}, "approve"),
    ):
        with refused("PERMISSION_DENIED", f"'{scope}'"):
            await call(name, f"Bearer {token}", **fields)


def foreign_requests(session_id, run_id, approval_id, dead_id):
    """For each RPC, requests that name what only the first tenant has."""
    session, run, said = {"session_id": session_id}, {"run_id": run_id}, {"content": blocks("hi")}
    shop = {"agent": {"toolsets": ["shop"]}}
    starts = [{"start": {"input": blocks("hi"), "on_busy": pb.ON_BUSY_INTERRUPT, **each}} for each in (session, shop)]
    commands = {"steer": said, "follow_up": said, "abort": {}, "pause": {}, "append_message": said}
    commands["decide"] = {"approval_id": approval_id, "approve": True}
    commands["approve_edited"] = {"approval_id": approval_id, "arguments_json": "{}"}
    commands["resolve_call"] = session | said | {"call_id": "call_1"}
    assert set(commands) == {field.name for field in pb.Command.DESCRIPTOR.oneofs_by_name["kind"].fields}
    return {
        "Run": [*starts, {"attach": run}, {"attach": run | {"on_disconnect": pb.ON_DISCONNECT_ABORT}}],
        "Ask": [*starts],
        "Watch": [session],
        "Send": [*starts, *({"command": run | {kind: body}} for kind, body in commands.items())],
        "GetRun": [run],
        "RateRun": [{"run_id": dead_id, "score": 1}],
        "GetModelRequest": [run | {"step": 1}],
        "ListRuns": [session],
        "ListApprovals": [session],
        "ListCalls": [session],
        "ListEffects": [session],
        "ListTools": [shop],
        "Invoke": [session | {"tool_name": "todo", "agent": {"builtin_tools": ["todo"]}}, shop | {"tool_name": "pay"}],
        "ListAudit": [run],
        "GetSession": [session],
        "ListMessages": [session, session | run],
        "ForkSession": [session],
        "CompactSession": [session],
        "DeleteSession": [session],
        "GetBlob": [session | {"blob_id": "2.0"}],
        "StartWorkflow": [{"name": "sum"}],
        "RetryRun": [{"run_id": dead_id}],
        "DismissRun": [{"run_id": dead_id}],
        "PutAgent": [{"name": "mine", "agent": {"handoffs": ["own"]}}, {"name": "mine", "extends": "own"}],
        "GetAgent": [{"name": "own"}, {"name": "own", "version": 1}],
        "ListAgentVersions": [{"name": "own"}],
        "PublishAgent": [{"name": "own", "version": 1}],
        "ArchiveAgent": [{"name": "own"}],
    }


LISTS = {
    name: {} for name in ("ListRuns", "ListApprovals", "ListCalls", "ListAudit", "ListSessions", "ListWorkflows")
} | {
    "ListKillSwitches": {},
    "ListAgents": {},
    "ListEffects": {},
    "GetUsage": {},
    "GetHealth": {},
    "SearchSessions": {"query": "secret"},
    "EmitEvent": {"event": "go"},
}


async def test_no_rpc_reaches_another_tenant(serve, connect, model, tmp_path):
    steps = '[[steps]]\nid = "a"\ntool = "calculator"\nargs = { expression = "1" }'
    (tmp_path / "sum.toml").write_text(f'tenant = "a"\nevents = ["go"]\nbuiltin_tools = ["calculator"]\n{steps}')
    service = await serve('workflows = ["sum.toml"]\n' + principal("ann", "a") + principal("bob", "b"), token="ann")
    ann, till, (names, call) = service.client, Till(tier=Tier.ALWAYS_CONFIRM), await connect(service)
    model.script = [Failure(401), Call("pay", {"cents": 5}), "done", "bob's own"]
    [question] = (await ann.invoke("ask_user", {"question": "Sure?"}, builtin_tools=["ask_user"])).pending_calls
    await ann.invoke("pay", tools=[Till().tool])
    await ann.set_kill_switch("other")
    await ann.put_agent("own")
    dead = await ann.ask("hi")
    await service.restart()  # The refused key rests no longer.
    await ann.host("shop", [till.tool]).start()
    run = await ann.run("a secret", toolsets=["shop"], request_id="same")
    [approval_id] = (await until(run, "run_suspended")).approval_ids
    before = await replay(ann, run.session_id)

    requests = foreign_requests(run.session_id, run.run_id, approval_id, dead.run_id)
    answer = {"session_id": question.session_id, "call_id": question.call_id}
    requests["Send"] += [
        {"command": {"resolve_call": answer}},
        {"command": {"approve_edited": {"approval_id": approval_id}}},
    ]
    for agent in ({"name": "own"}, {"name": "own@1"}, {"handoffs": ["own"]}, {"sub_agents": ["own"]}):
        requests["Ask"].append({"start": {"input": blocks("hi"), "agent": agent}})
    from_config = ("ListWebhooks", "ResumeWebhooks")
    by_user_key = ("ExportUser", "EraseUser", "SetCredential", "DeleteCredential")  # In tests/admin.
    assert names == {
        *requests,
        *LISTS,
        *by_user_key,
        *from_config,
        "SetKillSwitch",
        "Host",
        "WatchActivity",
        "RetryDeadLetters",
        "BacktestRules",  # In tests/backtest.
        "Rehearse",  # In tests/rehearsal.
    }
    assert await call("RetryDeadLetters", "Bearer bob") == [pb.RetryDeadLettersResponse()]
    for name, each in requests.items():
        for fields in each:
            with refused("NOT_FOUND", "there is no"):
                await call(name, "Bearer bob", **fields)
    for name, fields in LISTS.items():
        [own], [foreign] = await call(name, "Bearer ann", **fields), await call(name, "Bearer bob", **fields)
        assert (bool(own.ByteSize()), foreign.ByteSize()) == (True, 0), name
    for token, sees in (("ann", True), ("bob", False)):
        frames = await call("WatchActivity", f"Bearer {token}", stop_at_end=True)
        assert any(frame.items for frame in frames) == sees
    assert await replay(ann, run.session_id) == before
    assert (await ann.get_run(dead.run_id)).state == pb.RUN_STATE_DEAD_LETTER

    async with Client(service.address, token="bob") as bob, bob.host("shop", [(lookalike := Till()).tool]):
        await bob.set_kill_switch("*")
        await bob.set_kill_switch("other", engaged=False)
        await run.approve(approval_id)
        assert (await run.result()).text == "done"
        assert (await bob.ask("a secret", request_id="same")).text == "bob's own"
    assert (till.paid, lookalike.paid, len(await ann.list_kill_switches())) == ([5], [], 1)


async def test_a_host_cannot_answer_another_tenants_call(serve):
    service = await serve(principal("ann", "a") + principal("bob", "b"), token="ann")
    own = service.client.stubs.tool.Host()
    await own.write(pb.HostRequest(hello=pb.Hello(instance_id="one")))
    await own.write(pb.HostRequest(register=pb.Toolset(name="shop", tools=[pb.ToolDefinition(name="pay")])))
    await own.read()
    invoking = asyncio.create_task(service.client.invoke("pay", toolsets=["shop"]))
    token = (await own.read()).calls[0].token

    def result(text):
        return pb.HostRequest(results=[pb.CallResult(token=token, output=pb.ToolOutput(content=blocks(text)))])

    async with Client(service.address, token="bob") as bob:
        foreign = bob.stubs.tool.Host()
        await foreign.write(pb.HostRequest(hello=pb.Hello(instance_id="one", held_tokens=[token])))
        await foreign.write(result("bob's"))
        assert (await foreign.read()).error.reason == "CALL_NOT_FOUND"
    await own.write(result("ann's"))
    assert (await invoking).text == "ann's"
