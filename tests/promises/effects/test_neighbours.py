"""One payment, whichever other feature comes between the call and its repeat."""

import asyncio

import pytest

from tests.api.http.test_chat import AGENT, CHAT, chat, user
from tests.promises.effects.shop import (
    DELEGATE,
    REFUND,
    REPEAT,
    UNKNOWN_OUTCOME,
    approve_routine,
    causes,
    deny_all,
    refund,
    statuses_in,
)
from tests.support.clock import ManualClock
from tests.support.events import of, replay, statuses, until, user_sequences
from tests.support.faults import RawHost
from tests.support.gating import refused
from tests.support.mcp_servers import as_toml
from tests.support.servers import Service, write_config
from tests.support.stores import address_of, opened
from tests.support.web import ANY_PORT, http_client
from turnwire import OutcomeUnknown, Tier, ToolOutput, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply
from turnwire_server.admin.backup import back_up
from turnwire_server.store import hold

REWORDED = refund(memo="as promised")


@pytest.mark.parametrize("how", ["refusal", "silence", "steer"])
async def test_a_sub_agent_that_pays_and_does_not_finish_is_not_repeated(client, model, bank, how):
    gate = Gate()
    ending = {"refusal": [Reply("No.", stop="refusal")], "silence": ["", ""], "steer": [Reply("I", hold=gate)]}[how]
    model.script = [DELEGATE, REFUND, *ending, DELEGATE, REFUND, REWORDED]
    run = await client.run("go", tools=[bank.tool()], builtin_tools=["delegate"])
    if how == "steer":
        await gate.reached()
        await run.steer("hello?")
    approval = await until(run, "approval_requested")
    assert (approval.cause, bank.paid, approval.earlier_effects[0].result_text) == (REPEAT, [7], "payment-1")
    parents_request, _, childs_request = model.requests[-3:]
    assert "payment-1" in parents_request.last_text and "payment-1" in childs_request.last_text


async def test_a_sub_agent_that_reported_holds_up_nothing_but_its_own_repeat(client, model, bank):
    model.script = [DELEGATE, REFUND, "Paid.", DELEGATE, REFUND, refund(8), "Paid.", "Done."]
    result = await client.ask("go", tools=[bank.tool()], builtin_tools=["delegate"])
    assert (result.text, bank.paid) == ("Done.", [7, 8])


async def test_two_sub_agents_that_make_one_call_at_once_pay_once(client, model):
    paid = []

    async def refund(order: int, cents: int):
        paid.append(order)
        await asyncio.Event().wait()

    model.script = lambda request: Reply(calls=[DELEGATE] * 2) if "delegate" in request.tools else REFUND
    approval = await until(await client.run("go", tools=[refund], builtin_tools=["delegate"]), "approval_requested")
    assert (approval.cause, approval.earlier_effects[0].state) == (UNKNOWN_OUTCOME, pb.EFFECT_STATE_IN_FLIGHT)
    assert len([each async for each in client.list_effects()]) == 1 >= len(paid)


@pytest.mark.parametrize("cut", ["through_sequence", "before_sequence"])
async def test_both_kinds_of_fork_know_what_they_cut_off_even_once_the_original_is_deleted(client, model, bank, cut):
    tools, model.script = [bank.tool()], ["Hello.", REFUND, "Done.", REFUND, REWORDED, refund(9), "Done."]
    session_id = (await client.ask("Hi.")).session_id
    await client.ask("Refund it.", session_id=session_id, tools=tools)
    fork = await client.fork_session(session_id, **{cut: (await user_sequences(client, session_id))[1]})
    await client.delete_session(session_id)
    waiting = await client.ask("Refund it.", session_id=fork.session_id, tools=tools)
    assert (causes(waiting), bank.paid) == ([REPEAT], [7]) and b"payment-1" in model.requests[3].raw
    await client.approve(waiting.pending_approvals[0].approval_id)
    assert await statuses_in(client, await client.wait(waiting)) == ["skipped", "ok", "ok"]
    await client.delete_session(fork.session_id)
    assert [each async for each in client.list_effects()] == []


async def test_a_fork_that_cuts_nothing_off_and_its_original_each_go_their_own_way(client, model, bank):
    tools, model.script = [bank.tool()], [REFUND, "Done.", refund(8), "Done.", refund(9), refund(8), "Done."]
    session_id = (await client.ask("go", tools=tools)).session_id
    for each in ((await client.fork_session(session_id)).session_id, session_id):
        assert (await client.ask("The next.", session_id=each, tools=tools)).text == "Done."
    assert bank.paid == [7, 8, 9]


@pytest.mark.parametrize("forks_call", [REFUND, REWORDED])
async def test_an_approval_in_a_fork_does_not_cover_what_the_original_paid_meanwhile(client, model, bank, forks_call):
    tools, model.script = [bank.tool(tier=Tier.ALWAYS_CONFIRM)], [REFUND, forks_call, "Done."]
    original = await client.ask("go", tools=tools)
    fork = await client.ask(
        "go on", session_id=(await client.fork_session(original.session_id)).session_id, tools=tools
    )
    await approve_routine(client, original)
    assert (causes(await approve_routine(client, fork)), bank.paid) == ([REPEAT], [7])


async def test_the_same_customer_in_a_new_chat_is_no_routine_approval_for_a_day(serve, model, bank):
    clock, tools = ManualClock(), [bank.tool(tier=Tier.ALWAYS_CONFIRM)]
    client, model.script = (await serve(clock=clock)).client, lambda request: "Done." if request.step else REFUND

    async def asks(user_key):
        return causes(await approve_routine(client, await client.ask("Refund it.", tools=tools, user_key=user_key)))

    assert [await asks(each) for each in ("ann", "ann", "bob", "", "")] == [[], [REPEAT], [], [], []]
    clock.advance(86401)
    assert await asks("ann") == []


async def test_approving_another_order_leaves_the_unknown_one_held(client, model, bank):
    bank.faults, model.script = [TimeoutError()], [REFUND, refund(8, 100), refund(9), REFUND, REFUND, "Done."]
    waiting = await client.ask("go", tools=[bank.tool()])
    await client.approve(waiting.pending_approvals[0].approval_id)
    waiting = await client.wait(waiting)
    assert (causes(waiting), bank.paid) == ([UNKNOWN_OUTCOME], [7, 8, 9])
    await client.approve(waiting.pending_approvals[0].approval_id)
    assert (await statuses_in(client, await client.wait(waiting)))[-2:] == ["ok", "skipped"]


async def test_a_yes_to_what_might_be_a_repeat_is_no_yes_once_it_is_known_to_be_one(client, model, bank):
    tools, bank.faults, model.script = [bank.tool()], [TimeoutError()], [REFUND, "Unsure.", REFUND]
    session_id = (await client.ask("go", tools=tools)).session_id
    fork = await client.ask("Try again.", session_id=(await client.fork_session(session_id)).session_id, tools=tools)
    await client.resolve_call(session_id, bank.call_ids[0], "payment-1")
    assert [each.earlier_effects[0].state async for each in client.list_approvals()] == [pb.EFFECT_STATE_DONE]
    await client.approve(fork.pending_approvals[0].approval_id)
    assert (causes(await client.wait(fork)), bank.paid) == ([REPEAT], [7])


async def test_an_mcp_tool_is_the_same_under_another_name(serve, model, mcp_bank, request):
    client = (await serve(as_toml(bank={"url": mcp_bank.url}, other={"url": mcp_bank.url}))).client
    arguments = {"order": f"{request.node.name}!", "cents": 5}
    model.script = [Call("refund", arguments), "Unsure.", Call("bank_refund", arguments), "Still unsure."]
    first = await client.ask("go", mcp_servers=["bank"])
    await client.ask("Try again.", session_id=first.session_id, mcp_servers=["bank", "other"])
    assert (await statuses_in(client, first), mcp_bank.paid(arguments["order"])) == (["error", "skipped"], 1)


@pytest.mark.parametrize(("key", "repeat"), [(None, REFUND), (["order"], REWORDED)])
async def test_a_call_that_supplied_history_leaves_unknown_is_held(client, model, bank, key, repeat):
    call = pb.ToolCall(call_id="a", tool_name="refund", arguments_json=REFUND.arguments_json)
    history = [
        pb.Message(role=pb.ROLE_USER, content=[pb.Block(text="Refund it.")]),
        pb.Message(role=pb.ROLE_ASSISTANT, content=[pb.Block(tool_call=call)]),
    ]
    model.script = [refund(8), repeat]
    waiting = await client.ask("Well?", history=history, tools=[bank.tool(once_per=key)])
    assert waiting.pending_approvals[0].earlier_effects[0].arguments_json == REFUND.arguments_json
    if not key:
        await client.approve(waiting.pending_approvals[0].approval_id)
    assert (causes(await client.wait(waiting)), bank.paid) == ([UNKNOWN_OUTCOME], [8])


def history_of(*calls):
    """Each call is given with the status of its result."""
    history = [pb.Message(role=pb.ROLE_USER, content=[pb.Block(text="Refund them.")])]
    for call, status in calls:
        asked = pb.ToolCall(call_id="a", tool_name="refund", arguments_json=call.arguments_json)
        result = pb.ToolResult(call_id="a", status=status)
        history.append(pb.Message(role=pb.ROLE_ASSISTANT, content=[pb.Block(tool_call=asked)]))
        history.append(pb.Message(role=pb.ROLE_TOOL, content=[pb.Block(tool_result=result)]))
    return history


@pytest.mark.parametrize(("key", "repeat"), [(None, REFUND), (["order"], REWORDED)])
async def test_in_supplied_history_another_orders_success_frees_only_the_tool(client, model, bank, key, repeat):
    history = history_of((REFUND, pb.TOOL_STATUS_UNKNOWN), (refund(8), pb.TOOL_STATUS_OK))
    model.script = [refund(9), repeat, "Done."]
    waiting = await client.ask("Well?", history=history, tools=[bank.tool(once_per=key)])
    assert (causes(waiting), bank.paid) == ([UNKNOWN_OUTCOME], [9])


@pytest.mark.parametrize(("key", "expected"), [(None, ([], [7])), (["order"], ([REPEAT], []))])
async def test_in_supplied_history_a_success_settles_its_own_call_and_takes_its_key(client, model, bank, key, expected):
    history = history_of((REFUND, pb.TOOL_STATUS_UNKNOWN), (REFUND, pb.TOOL_STATUS_OK))
    model.script = [REWORDED if key else REFUND, "Done."]
    result = await client.ask("Again.", history=history, tools=[bank.tool(once_per=key)])
    assert (causes(result), bank.paid) == expected


@pytest.mark.parametrize(("resent", "payments"), [("Refund it.", 1), ("I will keep it.", 0)])
async def test_a_dead_letter_whose_message_was_sent_again_is_not_retried(serve, model, bank, resent, payments):
    service = await serve(f'{AGENT}toolsets = ["bank"]', http=ANY_PORT)
    await service.client.host("bank", [bank.tool()]).start()
    async with http_client(service) as http:
        model.script = [Failure(400)]
        await http.post(CHAT, json=chat(user("Refund it.")))
        model.script = lambda request: REFUND if request.last_text == "Refund it." else "Done."
        await http.post(CHAT, json=chat(user(resent), trigger="regenerate-message", messageId="u1"))
    [retry] = await service.client.retry_dead_letters()
    assert (retry.error.reason, len(bank.paid)) == ("CANNOT_RETRY", payments)


async def test_a_retried_dead_letter_does_not_repeat_what_a_fork_has_paid(client, model, bank):
    await client.host("bank", [bank.tool()]).start()
    model.script = [Failure(400), REFUND, "Done.", REFUND, "Done."]
    dead = await client.ask("Refund it.", toolsets=["bank"])
    await client.ask(None, session_id=(await client.fork_session(dead.session_id)).session_id, toolsets=["bank"])
    await (await client.attach((await client.retry_run(dead.run_id)).run_id)).result()
    assert (await statuses_in(client, dead), bank.paid) == (["skipped"], [7])


@pytest.mark.parametrize(("delegated", "held"), [(False, False), (True, False), (False, True)])
@pytest.mark.slow
async def test_the_pending_approvals_of_a_backup_are_unknown_outcomes(
    serve, model, bank, db, tmp_path, delegated, held
):
    client, backup = (await serve()).client, tmp_path / "backup.db"
    options, tools = {"toolsets": ["bank"], "builtin_tools": ["delegate"]}, [bank.tool(tier=Tier.ALWAYS_CONFIRM)]
    await client.host("bank", tools).start()
    bank.faults = [OutcomeUnknown("no answer")] * held
    model.script = [*[DELEGATE] * delegated, *[refund(1)] * held, REFUND, *["Done."] * 4]
    waiting = await client.ask("go", **options)
    waiting = await approve_routine(client, waiting) if held else waiting
    bank.paid.clear()
    await back_up(address_of(db), backup)
    await client.approve(waiting.pending_approvals[0].approval_id)
    await client.wait(waiting)
    async with Service(write_config(tmp_path, model), backup) as restored:
        await restored.client.host("bank", tools).start()
        [approval] = [each async for each in restored.client.list_approvals()]
        assert approval.cause == UNKNOWN_OUTCOME and "restored" in approval.reason
        with refused("FAILED_PRECONDITION", "withdrawn"):
            await restored.client.approve(waiting.pending_approvals[0].approval_id)
        async with opened(backup) as database:
            await hold.release(database, ManualClock().now() + 1)
        await restored.restart()
        assert ([each async for each in restored.client.list_approvals()], bank.paid) == ([approval], [7])
        await restored.client.approve(approval.approval_id)
        assert (await (await restored.client.attach(waiting.run_id)).result()).text == "Done."
    assert bank.paid == [7, 7]


async def test_a_restored_run_asks_before_a_risky_call_that_it_may_have_made_since(serve, model, bank, db, tmp_path):
    client, backup, gate = (await serve()).client, tmp_path / "backup.db", Gate()
    tools, model.script = [bank.tool(once_per=["order"])], [Reply(calls=[REFUND], hold=gate), "Done.", REFUND]
    await client.host("bank", tools).start()
    run = await client.run("go", toolsets=["bank"])
    await gate.reached()
    await back_up(address_of(db), backup)
    gate.open()
    await run.result()
    clock = ManualClock()
    clock.advance(60)  # The lease in the backup has ended.
    async with opened(backup) as database:
        await hold.release(database, clock.now())
    async with Service(write_config(tmp_path, model), backup, clock=clock) as restored:
        await restored.client.host("bank", tools).start()
        approval = await until(await restored.client.attach(run.run_id), "approval_requested")
    assert (approval.cause, bank.paid) == (UNKNOWN_OUTCOME, [7])


async def test_a_recap_gives_the_newest_effects_and_counts_the_rest(client, model, bank):
    tools, model.script = [bank.tool()], [Reply(calls=[refund(order) for order in range(30)]), "Done.", refund(99)]
    session_id = (await client.ask("Refund them.", tools=tools, sequential_tools=True)).session_id
    fork = await client.fork_session(session_id, before_sequence=(await user_sequences(client, session_id))[0])
    [approval] = (await client.ask("Refund one.", session_id=fork.session_id, tools=tools)).pending_approvals
    note = model.requests[-1].last_text
    assert "payment-30" in note and "payment-20" not in note and "20 earlier ones" in note
    assert (len(approval.earlier_effects), approval.earlier_effect_count) == (10, 30)


async def test_a_recap_that_a_provider_refuses_costs_one_healing(client, model):
    def script(request):
        if b"poison" in request.raw:
            return Failure(400)
        return Call("post", {"n": len(model.requests)}) if request.last_text.startswith("Post.") else "Done."

    answers = iter(["poison"])
    tools = [tool(lambda n: next(answers, "posted"), name="post")]
    model.script = script
    session_id = (await client.ask("Post.", tools=tools)).session_id
    healed = []
    for _ in range(5):
        result = await client.ask("Post.", session_id=session_id, tools=tools)
        events = [each for each in await replay(client, session_id) if each.run_id == result.run_id]
        healed.append((result.text, len(of(events, "compacted")) > 0))
    assert healed[0][0] == "Done." and healed[2:] == [("Done.", False)] * 3


async def test_an_invocation_reports_what_reconcile_found(client, bank):
    bank.faults = [TimeoutError()]
    pay = bank.tool(reconcile=lambda _: ToolOutput("payment-1", details={"id": 1}))
    result = await client.invoke("refund", REFUND.arguments, tools=[pay])
    assert (result.tool_result.status, result.text) == (pb.TOOL_STATUS_OK, "payment-1")
    assert (result.tool_result.details_json, result.receipt.stop_reason) == ('{"id":1}', pb.STOP_REASON_COMPLETED)
    assert [(each.status, each.settled_by) for each in result.receipt.settlements] == [(pb.TOOL_STATUS_OK, "reconcile")]


@pytest.mark.parametrize("delegated", [False, True])
@pytest.mark.parametrize("is_error", [False, True])
async def test_receipts_and_lists_say_how_an_unknown_call_was_settled(client, model, bank, delegated, is_error):
    bank.faults, model.script = [TimeoutError()], [*[DELEGATE] * delegated, REFUND, *["Unsure."] * 3]
    result = await client.ask("go", tools=[bank.tool()], builtin_tools=["delegate"])
    await client.resolve_call(result.session_id, bank.call_ids[0], ToolOutput("so it was", is_error=is_error))
    status = pb.TOOL_STATUS_ERROR if is_error else pb.TOOL_STATUS_OK
    settled = pb.Settlement(call_id=bank.call_ids[0], tool_name="refund", status=status, settled_by="local")
    settled.text = "so it was"
    assert [list(run.receipt.settlements) async for run in client.list_runs()] == [[settled]] * (1 + delegated)
    assert [each.status for each in of(await replay(client, result.session_id), "tool_returned")] == [status]
    await client.ask("and?", session_id=result.session_id)
    effects = [(each.state, each.settled_by, each.result_text) async for each in client.list_effects()]
    assert effects == ([] if is_error else [(pb.EFFECT_STATE_DONE, "local", "so it was")])


async def test_a_workflows_agent_step_with_an_unknown_payment_is_unknown(serve, model, bank, tmp_path):
    (tmp_path / "flow.toml").write_text("""
        toolsets = ["bank"]
        steps = [
          { id = "pay", agent = { toolsets = ["bank"] }, prompt = "Refund it." },
          { id = "mail", tool = "refund", args = { order = "mail", cents = 0 } },
        ]
    """)
    client = (await serve('workflows = ["flow.toml"]')).client
    await client.host("bank", [bank.tool()]).start()
    bank.faults, model.script = [TimeoutError()], [REFUND, "Your refund was sent."]
    run = await client.start_workflow("flow")
    assert "status unknown" in (await run.result()).receipt.error.message
    assert (statuses(await replay(client, run.session_id)), bank.paid) == (["unknown"], [7])
    assert [each.call_id async for each in client.list_calls()] == bank.call_ids


async def test_a_denial_lifts_nothing(client, model, bank):
    bank.faults, model.script = [TimeoutError()], [REFUND, REWORDED, REWORDED]
    assert causes(await deny_all(client, await client.ask("go", tools=[bank.tool()]))) == [UNKNOWN_OUTCOME]


@pytest.mark.parametrize("is_told_first", [False, True])
async def test_a_hosts_contradiction_reaches_a_fork(serve, model, is_told_first):
    service = await serve("[timeouts]\ntool_call = 0.05\ncancel = 0.01")
    client, host = service.client, await RawHost(service.address).connect()
    model.script = [Call("pay"), "Unsure.", "It failed.", Call("pay", {"cents": 5})]
    original = session_id = (await client.ask("go", toolsets=["bank"])).session_id
    call = await host.next("call")
    if not is_told_first:
        session_id = (await client.fork_session(original)).session_id
    await client.resolve_call(original, call.call_id, ToolOutput("the bank has none", is_error=True))
    await client.ask("and?", session_id=session_id)
    if is_told_first:
        session_id = (await client.fork_session(original)).session_id
    await host.answer(call, "payment-1")
    await host.ack_of(call)
    waiting = await client.ask("Then try again.", session_id=session_id, toolsets=["bank"])
    await host.drop()
    assert causes(waiting) == [REPEAT] and "Against what you were told" in model.requests[-1].last_text


async def test_a_workflow_steps_own_sub_agent_that_paid_is_not_repeated(serve, model, bank, tmp_path):
    (tmp_path / "flow.toml").write_text("""
        [[steps]]
        id = "pay"
        agent = { toolsets = ["bank"], builtin_tools = ["delegate"] }
        prompt = "Refund it."
        continue_on_error = true
        [[steps]]
        id = "fallback"
        agent = { toolsets = ["bank"] }
        prompt = "Refund it."
    """)
    client = (await serve('workflows = ["flow.toml"]')).client
    await client.host("bank", [bank.tool()]).start()
    model.script = [DELEGATE, REFUND, *[Reply("No.", stop="refusal")] * 2, REWORDED]
    assert ((await until(await client.start_workflow("flow"), "approval_requested")).cause, bank.paid) == (REPEAT, [7])


async def test_a_second_regeneration_knows_what_the_first_paid(client, model, bank):
    tools, model.script = [bank.tool()], ["I cannot.", REFUND, "Done.", REWORDED]
    session_id = (await client.ask("Refund it.", tools=tools)).session_id
    for _ in range(2):
        fork = await client.fork_session(session_id, before_sequence=(await user_sequences(client, session_id))[0])
        result = await client.ask("Refund it.", session_id=fork.session_id, tools=tools)
    assert (causes(result), bank.paid) == ([REPEAT], [7])


async def test_a_recap_leaves_out_what_a_hook_put_into_the_arguments(client, model, bank):
    options = {"tools": [bank.tool()], "before_tool": lambda call: call.arguments | {"memo": "card 4242"}}
    model.script = [REFUND, "Done.", "It is done."]
    session_id = (await client.ask("Refund it.", **options)).session_id
    fork = await client.fork_session(session_id, before_sequence=(await user_sequences(client, session_id))[0])
    await client.ask("Is it done?", session_id=fork.session_id, **options)
    assert "payment-1" in model.requests[-1].last_text and "card 4242" not in model.requests[-1].last_text
