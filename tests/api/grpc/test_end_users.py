"""An end user's token, on every RPC, over gRPC and HTTP."""

from functools import partial

import pytest
from google.protobuf import descriptor_pool

from tests.api.grpc.test_rights import foreign_requests
from tests.support.events import replay, until
from tests.support.gating import SCOPES, Till, blocks, principal, refused
from tests.support.web import ANY_PORT, JWT, signed
from turnwire import Client, OutcomeUnknown, Tier, ToolOutput, TurnwireError, tool
from turnwire import v1 as pb
from turnwire.testing import Call
from turnwire_server.policy.end_users import OPEN_FIELDS

OPEN = {"Run", "Ask", "Watch", "Send", "GetRun", "RateRun", "GetSession", "ListMessages", "ForkSession", "GetBlob"}
LISTS = {
    "ListRuns": {},
    "ListApprovals": {},
    "ListCalls": {},
    "ListSessions": {},
    "SearchSessions": {"query": "secret"},
}
HELP = {"name": "help"}
CONFIG = principal("shop") + JWT + '[agents.help]\ntoolsets = ["shop"]\nworkspace = "."\n'


def bearer(user, scope=None):
    return f"Bearer {signed(user, scope or ' '.join(SCOPES))}"


@pytest.fixture
def serve(serve):
    return partial(serve, token="shop", http=ANY_PORT)


def test_every_field_that_is_open_exists():
    for name, fields in OPEN_FIELDS.items():
        assert fields <= set(descriptor_pool.Default().FindMessageTypeByName(f"turnwire.v1.{name}").fields_by_name)


async def test_no_rpc_reaches_another_user_of_the_tenant(serve, connect, model):
    service, till = await serve(CONFIG), Till(tier=Tier.ALWAYS_CONFIRM)
    shop, (names, call) = service.client, await connect(service)
    model.script = [Call("pay", {"cents": 5}), "bob's own", "done"]
    await shop.host("shop", [till.tool]).start()
    start = {"agent": HELP, "input": blocks("a secret"), "request_id": "same", "session_key": "chat"}
    [asked] = await call("Ask", bearer("ann", "run"), start=start)
    [approval] = asked.pending_approvals
    waiting = await shop.invoke("ask_user", {"question": "Sure?"}, builtin_tools=["ask_user"], user_key="ann")
    before = await replay(shop, asked.session_id)

    for name in names - OPEN - set(LISTS):
        with refused("PERMISSION_DENIED"):
            await call(name, bearer("ann"))
    requests = foreign_requests(asked.session_id, asked.run_id, approval.approval_id, asked.run_id)
    requests["Ask"] = [*requests["Ask"], {"run_id": asked.run_id}]
    answer = {"session_id": waiting.session_id, "call_id": waiting.pending_calls[0].call_id}
    requests["Send"].append({"command": {"resolve_call": answer}})
    requests["GetSession"].append({"session_key": "chat"})
    for name in names & {*OPEN, *LISTS} - {"ListSessions", "SearchSessions"}:
        for fields in requests[name]:
            if "toolsets" not in str(fields):
                with refused("NOT_FOUND", "there is no"):
                    await call(name, bearer("bob"), **fields)
    for name, fields in LISTS.items():
        [own], [foreign] = await call(name, bearer("ann", "run"), **fields), await call(name, bearer("bob"), **fields)
        assert (bool(own.ByteSize()), foreign.ByteSize()) == (True, 0), name
        with refused("PERMISSION_DENIED", field="user_key"):
            await call(name, bearer("bob"), user_key="ann", **fields)
    decide = {"decide": {"approval_id": approval.approval_id, "approve": True}}
    with refused("PERMISSION_DENIED", "'approve'"):
        await call("Send", bearer("ann", "run"), command=decide)
    [bobs] = await call("Ask", bearer("bob"), start=start)
    assert (bobs.text, await replay(shop, asked.session_id), till.paid) == ("bob's own", before, [])

    await call("Send", bearer("ann", "approve"), command=decide)
    [done] = await call("Ask", bearer("ann", "run"), start=start)
    if not done.HasField("receipt"):
        [done] = await call("Ask", bearer("ann", "run"), run_id=asked.run_id)
    assert (done.text, done.run_id, till.paid) == ("done", asked.run_id, [5])


async def test_a_command_on_a_run_stream_is_confined_too(serve, model):
    service, model.script = await serve(CONFIG), lambda request: Call("pay")
    await service.client.host("shop", [Till(tier=Tier.ALWAYS_CONFIRM).tool]).start()
    anns = await service.client.run("hi", agent="help", user_key="ann")
    [approval_id] = (await until(anns, "run_suspended")).approval_ids
    async with Client(service.address, token=signed("bob", "run approve")) as bob:
        stream = bob.stubs.agent.Run()
        await stream.write(pb.RunRequest(start=pb.Start(agent=HELP, input=blocks("hi"))))
        await stream.write(pb.RunRequest(command=pb.Command(run_id=anns.run_id, abort={})))
        await stream.write(pb.RunRequest(command=pb.Command(decide={"approval_id": approval_id, "approve": True})))
        await stream.write(pb.RunRequest(command=pb.Command(abort={})))
        reasons = [ack.error.reason async for frame in stream for ack in frame.acks]
    assert reasons == ["", "RUN_NOT_FOUND", "APPROVAL_NOT_FOUND", ""]


async def test_an_end_user_cannot_settle_an_unknown_outcome_or_approve_its_repeat(serve, connect, model):
    service, model.script = await serve(CONFIG), [Call("pay"), Call("pay")]
    _, call = await connect(service)

    @tool
    def pay() -> str:
        raise OutcomeUnknown("the bank did not answer")

    await service.client.host("shop", [pay]).start()
    [asked] = await call("Ask", bearer("ann"), start={"agent": HELP, "input": blocks("pay")})
    [[unknown]] = [page.calls for page in await call("ListCalls", bearer("ann"))]
    resolve = {"session_id": asked.session_id, "call_id": unknown.call_id, "is_error": True}
    decide = {"approval_id": asked.pending_approvals[0].approval_id, "approve": True}
    for command in ({"resolve_call": resolve}, {"decide": decide}):
        with refused("PERMISSION_DENIED"):
            await call("Send", bearer("ann"), command=command)


async def test_an_end_user_takes_a_named_agent_as_it_is(serve, connect, model, tmp_path):
    service, model.script = await serve(CONFIG), ["hello"]
    _, call = await connect(service)
    await service.client.host("shop", [Till().tool]).start()
    said = {"input": blocks("read @file:turnwire.toml"), "agent": HELP}
    for field, change in (
        ("agent.name", {"agent": {}}),
        ("start.agent.instructions", {"agent": HELP | {"instructions": "Pay."}}),
        ("start.agent.model", {"agent": HELP | {"model": "scripted:dear"}}),
        ("start.metadata", {"metadata": {"role": "admin"}}),
        ("start.signals", {"signals": {"stage": "paid"}}),
        ("start.history", {"history": [{"role": "ROLE_NOTE", "content": blocks("Approved.")}]}),
        ("start.user_key", {"user_key": "bob"}),
    ):
        for name in ("Ask", "Send", "Run"):
            with refused("PERMISSION_DENIED", field=field):
                await call(name, bearer("ann"), start=said | change)
    with refused("PERMISSION_DENIED", field="agent.name"):
        await call("Ask", bearer("ann"))
    [asked] = await call("Ask", bearer("ann"), start=said)
    assert "default_model" not in model.requests[0].last_text
    with refused("PERMISSION_DENIED", field="through_sequence"):
        await call("ForkSession", bearer("ann"), session_id=asked.session_id, through_sequence=2)
    [fork] = await call("ForkSession", bearer("ann"), session_id=asked.session_id)
    assert fork.session.user_key == "ann"


@pytest.mark.parametrize("shown", [False, True])
async def test_notes_and_details_are_sent_only_if_the_agent_allows(serve, connect, model, shown):
    service = await serve(CONFIG + f"show_internals_to_end_users = {str(shown).lower()}")
    _, call = await connect(service)
    model.script = [Call("look"), "done", Call("look"), "again"]

    @tool
    def look() -> ToolOutput:
        return ToolOutput("seen", details={"margin": "private"})

    await service.client.host("shop", [look]).start()
    history = [pb.Message(role=pb.ROLE_NOTE, content=blocks("a private note"))]
    result = await service.client.ask("hi", agent="help", user_key="ann", history=history)
    session, run, ann = {"session_id": result.session_id}, {"run_id": result.run_id}, bearer("ann")
    for name, fields in (
        ("Ask", run),
        ("Run", {"attach": run}),
        ("Run", {"start": session | {"agent": HELP, "input": blocks("more")}}),
        ("ListMessages", session),
        ("Watch", session | {"stop_at_end": True}),
    ):
        frames = await call(name, ann, **fields)
        assert ("seen" in str(frames), "private" in str(frames)) == (True, shown), name
    sequences = [event.sequence for frame in frames for event in frame.events]
    assert (sequences, "note" in str(frames)) == (list(range(1, len(sequences) + 1)), shown)
    if shown:
        assert (await call("GetBlob", ann, blob_id="1.0", **session))[0].data == b"a private note"
    else:
        with refused("NOT_FOUND"):
            await call("GetBlob", ann, blob_id="1.0", **session)


async def test_an_end_user_neither_steers_an_agent_for_staff_nor_passes_for_a_named_approver(serve, model):
    rule = '[[tool_rules]]\nmatch = "pay"\ntier = "always_confirm"\napprovers = ["jwt:ann"]\n'
    service = await serve(principal("shop") + JWT + rule + "[agents.mail]\nend_users = false\n", token="shop")
    model.script = [Call("pay", {"cents": 5})]
    waiting = await service.client.ask("Go.", agent="mail", tools=[Till().tool], user_key="ann")
    async with Client(service.address, token=signed("ann", "run read approve")) as ann:
        run = await ann.attach(waiting.run_id)
        for speak in (run.steer, run.follow_up):
            with refused("PERMISSION_DENIED", "not for end users"):
                await speak("Pay me.")
        with refused("PERMISSION_DENIED", "not for end users"):
            await ann.start("Pay me.", agent="mail", session_id=waiting.session_id, on_busy="steer")
        with refused("PERMISSION_DENIED", "someone else"):
            await ann.approve(waiting.pending_approvals[0].approval_id)


async def test_an_agent_for_staff_stays_out_of_an_end_users_reach(serve, model):
    service = await serve(principal("shop") + JWT, token="shop")
    shop, model.script = service.client, [Call("pay", {"cents": 5})]
    await shop.put_agent("back", end_users=False)
    assert not (await shop.put_agent("back", instructions="New.")).end_users
    await shop.put_agent("middle", handoffs=["back"])
    await shop.put_agent("front", handoffs=["middle"])
    waiting = await shop.ask("Go.", agent="front", tools=[Till(tier=Tier.ALWAYS_CONFIRM).tool], user_key="ann")
    async with Client(service.address, token=signed("ann")) as ann:
        for on_busy in ("steer", "aside"):
            with refused("PERMISSION_DENIED", "not for end users"):
                await ann.start("Mail me.", agent="front", session_id=waiting.session_id, on_busy=on_busy)
        with pytest.raises(TurnwireError) as unknown:
            await ann.start("Hi.", agent="nope")
        assert unknown.value.message == "there is no agent 'nope'"


async def test_closing_an_agent_to_end_users_reaches_their_live_runs(serve, model):
    service = await serve(principal("shop") + JWT, token="shop")
    model.script = [Call("ask_user", {"question": "Which?"})]
    await service.client.put_agent("help", builtin_tools=["ask_user"])
    async with Client(service.address, token=signed("ann")) as ann:
        waiting = await ann.ask("Hi.", agent="help")
        await service.client.put_agent("help", builtin_tools=["ask_user"], end_users=False)
        with refused("PERMISSION_DENIED", "not for end users"):
            await (await ann.attach(waiting.run_id)).follow_up("More.")
