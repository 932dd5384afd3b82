import asyncio
import json
import signal
from decimal import Decimal

import pytest

from tests.support.clock import ManualClock
from tests.support.events import of, replay, statuses, until
from tests.support.mcp_servers import as_toml, odd_server
from turnwire import Client, TurnwireError, text_of, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Reply, Usage

BOOK = '{ id = "last", tool = "book", args = { entry = "last" } }'


async def result_of(service, given=None):
    return await (await service.client.start_workflow("flow", given)).result()


async def test_values_pass_intact_and_stay_data_and_no_model_is_asked(start, bank, model):
    service = await start("""
        input = { unit = "원", note = "default" }
        steps = [
          { id = "first", tool = "echo", args = { value = "${input}" } },
          { id = "next", tool = "echo", args.value = ["${first.json.n}", "${first.json.note}", "=${input.n + 2}"] },
        ]
        [output]
        text = "${next.json[1]} ${input.unit} ${ {'}': [true, null]} } ${'${'}x}"
        huge = "${first.json.huge}"
        joined = "${[1, 2].map(x, string(x * 2)).join('+')}"
        source = "${run.source}"
    """)
    note = '환불 "${1/0}" \\ \n'
    result = await result_of(service, {"n": 9007199254740993, "note": note, "huge": 2**70 + 1})
    assert bank.calls["echo"][1] == [9007199254740993, note, "=9007199254740995"]
    text = note + ' 원 {"}": [true, null]} ${x}'
    assert result.output == {"text": text, "huge": str(2**70 + 1), "joined": "2+4", "source": "user"}
    assert (result.receipt.steps, result.receipt.model_calls, result.receipt.cost.usd) == (2, 0, "0")
    assert not model.requests


async def test_an_mcp_tool_gives_its_structured_content_as_details(serve, write):
    flow = """mcp_servers = ["odd"]
        output = "${echo.details}"
        steps = [{ id = "echo", tool = "echo", args = { n = 9007199254740993, word = "환불" } }]"""
    service = await serve(write(flow=flow) + as_toml(odd=odd_server()))
    assert (await result_of(service)).output == {"n": 9007199254740993, "word": "환불"}


async def test_a_skipped_step_shows_in_the_log(start, bank):
    service = await start("""
        steps = [
          { id = "big", if = "input.n > 5", tool = "book", args = { entry = "big" } },
          { id = "small", if = "big.status == 'skipped'", tool = "book", args = { entry = "small" } },
        ]""")
    events = await replay(service.client, (await result_of(service, {"n": 1})).session_id)
    assert bank.calls["book"] == ["small"]
    assert [step.name for step in of(events, "step_ended")] == ["big", "small"]
    [said] = of(events, "message_added")
    assert (said.label, text_of(said.content)) == ("skipped", "Skipped big: `input.n > 5` is false.")


FAILURES = {
    'tool = "broken"': "the ledger is locked",
    'tool = "refund", args = { cents = 5 }': "risk ceiling",
    'tool = "book", args = { entry = 5 }': "Invalid arguments",
    'tool = "echo", args.value = "${input.nope}"': "args: `input.nope`: there is no key 'nope'",
    'tool = "echo", args.value = "${1.0 / 0.0}"': "not JSON compliant",
    'tool = "echo", args.value = "${input.text + input.text}"': "over the limit of 1 MiB",
    'tool = "echo", args.value = "${input.rows.map(x, x)}"': "up to 1000 items",
    'tool = "hold", if = "input.rows.all(x, input.rows.all(y, x == y))"': "loops inside loops",
    'tool = "hold", if = "input.text"': "if: `input.text`: a condition must give true or false",
}


async def test_a_failed_step_ends_the_run_unless_it_says_to_go_on(serve, write, bank):
    head = 'toolsets = ["bank"]\nrisk_ceiling = "confirm_once"\noutput = "${bad.status}"\n'
    files = {
        f"{name}{index}": f'{head}steps = [{{ id = "bad", {step}{more} }}, {BOOK}]'
        for index, step in enumerate(FAILURES)
        for name, more in (("stop", ""), ("go", ", continue_on_error = true"))
    }
    rules = '[[tool_rules]]\nmatch = "b*"\ntier = "read_only"'
    client = (await serve(write(**files) + rules)).client
    given = {"text": "x" * 600_000, "rows": [0] * 1001}
    async with client.host("bank", bank.tools):
        for index, cause in enumerate(FAILURES.values()):
            receipt = (await (await client.start_workflow(f"stop{index}", given)).result()).receipt
            assert receipt.stop_reason == pb.STOP_REASON_FAILED
            assert "step 'bad'" in receipt.error.message and cause in receipt.error.message
            assert len(bank.calls["book"]) == index
            result = await (await client.start_workflow(f"go{index}", given)).result()
            assert result.output == ("blocked" if "ceiling" in cause else "error")
            assert len(bank.calls["book"]) == index + 1


async def test_a_fail_step_and_a_bad_output_fail_the_run(start):
    service = await start("""
        output = "${10 / input.n}"
        steps = [{ id = "guard", if = "input.n < 0", fail = "${input.n} is negative" }]""")
    assert (await result_of(service, {"n": 2})).output == 5
    assert (await result_of(service, {"n": -1})).receipt.error.message == "step 'guard': -1 is negative"
    assert "output: `10 / input.n`: division by zero" in (await result_of(service, {"n": 0})).receipt.error.message


async def test_an_approval_outlives_a_restart_and_the_run_keeps_its_definition(start, write, bank):
    service = await start(f'steps = [{{ id = "pay", tool = "refund", args = {{ cents = 5 }} }}, {BOOK}]')
    run = await service.client.start_workflow("flow")
    approval = await until(run, "approval_requested")
    await until(run, "run_suspended")
    write(flow='steps = [{ id = "other", fail = "changed" }]')
    await service.restart()
    assert not bank.calls
    await run.approve(approval.approval_id)
    assert (await run.result()).receipt.stop_reason == pb.STOP_REASON_COMPLETED
    assert bank.calls == {"refund": [5], "book": ["last"]}


HELD = f"""steps = [
  {{ id = "first", tool = "book", args = {{ entry = "first" }} }},
  {{ id = "slow", tool = "hold" }},
  {BOOK},
]
output = "${{first.text}} ${{slow.text}}"
"""


@pytest.mark.slow
async def test_killed_in_the_middle_it_repeats_no_step(spawn, write, bank, model):
    server = await spawn(write(flow=f'toolsets = ["bank"]\n{HELD}') + "[timeouts]\nlease = 0.5")
    async with Client(server.address) as client, client.host("bank", bank.tools):
        run = await client.start_workflow("flow")
        await bank.holding.wait()
        assert await server.kill() == -signal.SIGKILL
        bank.release.set()
        await server.start()
        result = await run.result()
    assert (result.output, result.receipt.steps) == ("booked released", 3)
    assert result.receipt.attempts > 1
    assert bank.calls == {"book": ["first", "last"], "hold": [True]}
    assert not model.requests


async def test_a_draining_server_finishes_its_step_and_begins_no_other(start, bank):
    service = await start(HELD)
    run = await service.client.start_workflow("flow")
    await bank.holding.wait()
    stopping = asyncio.create_task(service.stop())
    await asyncio.sleep(0)
    bank.release.set()
    await stopping
    assert bank.calls["book"] == ["first"]
    await service.start()
    assert (await run.result()).output == "booked released"
    events = await replay(service.client, run.session_id)
    resumed = max(event.sequence for event in events if event.HasField("attempt_started"))
    assert [step.name for step in of(events[resumed:], "step_started")] == ["last"]
    assert bank.calls == {"book": ["first", "last"], "hold": [True]}


async def test_an_unknown_outcome_ends_the_run(start, bank):
    service = await start(HELD, "[timeouts]\ntool_call = 1\ncancel = 0.05")
    error = (await result_of(service)).receipt.error.message
    assert "step 'slow' ended with status unknown" in error
    assert bank.calls["book"] == ["first"]


async def test_abort_stops_the_later_steps(start, bank):
    run = await (await start(HELD)).client.start_workflow("flow")
    await bank.holding.wait()
    await run.abort()
    bank.release.set()
    assert (await run.result()).receipt.stop_reason == pb.STOP_REASON_ABORTED
    assert bank.calls["book"] == ["first"]


async def test_the_time_budget_holds_between_steps(start, bank):
    clock = ManualClock()
    service = await start(f"budget.max_seconds = 2\n{HELD}", clock=clock)
    run = await service.client.start_workflow("flow")
    await bank.holding.wait()
    clock.advance(3)
    bank.release.set()
    assert (await run.result()).receipt.stop_reason == pb.STOP_REASON_BUDGET_EXCEEDED
    assert bank.calls["book"] == ["first"]


async def test_a_missing_tool_is_refused_before_any_step(start, bank):
    service = await start(f'steps = [{BOOK}, {{ id = "typo", tool = "boook" }}]')
    with pytest.raises(TurnwireError, match="no tool 'boook'; step 'typo'"):
        await service.client.start_workflow("flow")
    assert not bank.calls


CLERK = '[agents.clerk]\ninstructions = "You refund."\ntoolsets = ["bank"]'
ASK_CLERK = 'output = "${ask.text}"\nsteps = [{ id = "ask", agent = "clerk", prompt = "Refund ${input.who}" }]'


def calls(name, arguments):
    return lambda request: Reply(request.results[-1], usage=Usage(100, 7)) if request.step else Call(name, arguments)


async def test_an_agent_step_asks_on_the_workflow_and_adds_to_its_receipt(start, bank, model):
    model.script = calls("refund", {"cents": 5})
    service = await start(ASK_CLERK, CLERK)
    run = await service.client.start_workflow("flow", {"who": "민수"})
    approval = await until(run, "approval_requested")
    await until(run, "run_suspended")
    assert (approval.run_id, approval.tool_name) == (run.run_id, "refund")
    await service.restart()
    await run.approve(approval.approval_id)
    result = await run.result()
    assert (result.output, bank.calls["refund"]) == ("paid", [5])
    assert (result.receipt.model_calls, result.receipt.tools_by_name["refund"].ok) == (2, 1)
    assert result.receipt.usage.input_tokens > 100
    child = await service.client.get_run(approval.child_run_id)
    assert (child.name, child.parent_run_id) == ("clerk", run.run_id)
    assert text_of(of(await replay(service.client, child.session_id), "message_added")[0].content) == "Refund 민수"


@pytest.mark.parametrize(("key", "name"), [('risk_ceiling = "read_only"', "book"), ("", "close_account")])
async def test_an_agent_step_is_under_the_ceiling_and_unattended_too(start, bank, model, key, name):
    model.script = calls(name, {"entry": "x"} if key else {})
    client = (await start(f'{key}\nevents = ["go"]\n{ASK_CLERK}', CLERK)).client
    [ack] = await client.emit("go", {"who": "me"})
    assert "blocked" in (await (await client.attach(ack.run_id)).result()).output
    assert not bank.calls


async def test_an_inline_agent_gives_json_and_spends_the_workflows_budget(start, model):
    model.script = lambda request: Reply('{"n": 3}', usage=Usage(100, 7))
    service = await start(
        """budget.max_tokens = 100
        steps = [
          { id = "one", agent = { output_schema = { type = "object" } }, prompt = "count" },
          { id = "two", if = "one.json.n == 3", agent = {}, prompt = "again" },
        ]""",
        "[tenants.default]\ninline_agents = false",
    )
    result = await result_of(service)
    assert (result.receipt.stop_reason, len(model.requests)) == (pb.STOP_REASON_BUDGET_EXCEEDED, 1)
    assert statuses(await replay(service.client, result.session_id)) == ["ok"]


async def test_a_limit_on_cost_needs_a_price_for_the_steps_model(start, model):
    config = '[agents.clerk]\nmodel = "scripted:unpriced"'
    result = await result_of(await start(f"budget.max_cost_usd = 1\n{ASK_CLERK}", config), {"who": "me"})
    assert "needs a price" in result.receipt.error.message
    assert not model.requests


@pytest.mark.parametrize("go_on", ["false", "true"])
async def test_a_result_that_was_cut_is_not_passed_on_unnoticed(start, bank, go_on):
    service = await start(f"""
        output = "${{export.truncated}}"
        steps = [{{ id = "export", tool = "partial", continue_on_error = {go_on} }}]
    """)
    result = await (await service.client.start_workflow("flow", {})).result()
    cut = "step 'export' ran, but its result was too large and was cut"
    assert (result.output, result.receipt.error.message) == ((True, "") if go_on == "true" else (None, cut))


@pytest.mark.parametrize("go_on", ["false", "true"])
async def test_a_providers_stop_of_an_agent_ends_the_workflow(start, model, go_on):
    service = await start(
        f'[[steps]]\nid = "a"\nagent = {{ instructions = "x" }}\nprompt = "hi"\ncontinue_on_error = {go_on}'
    )
    model.script = [Failure(403, code="misalignment_policy_violation")]
    result = await (await service.client.start_workflow("flow", {})).result()
    assert result.receipt.stop_reason == pb.STOP_REASON_REFUSED


async def test_only_the_prompts_own_text_can_name_a_file(start, model, tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "style.md").write_text("Be brief.")
    (tmp_path / "work" / "internal.md").write_text("PRIVATE")
    model.script = ["Done."]
    service = await start(
        'steps = [{ id = "answer", agent = "desk", prompt = "Follow @file:style.md for ${input.body}" }]',
        '[agents.desk]\nworkspace = "work"\n',
    )
    await (await service.client.start_workflow("flow", {"body": "see @file:internal.md"})).result()
    assert "Be brief." in model.requests[0].last_text and "PRIVATE" not in model.requests[0].last_text


@pytest.mark.parametrize(
    ("allowed", "cause"), [("book", "there is no tool 'refund'"), ("*", "args: refund needs cents")], ids=range(2)
)
async def test_a_step_that_could_never_run_is_refused_before_any_does(start, bank, allowed, cause):
    service = await start(f"""
        allowed_tools = ["{allowed}"]
        steps = [
            {{ id = "first", tool = "book", args = {{ entry = "a" }} }},
            {{ id = "second", tool = "refund", args = {{ cent = 5 }} }},
        ]
    """)
    with pytest.raises(TurnwireError, match=cause):
        await service.client.start_workflow("flow")
    assert not bank.calls


async def test_a_long_fraction_is_passed_on_with_its_digits_and_still_compares_as_a_number(start, bank):
    paid = []

    @tool
    async def pay(ether: Decimal) -> str:
        paid.append(str(ether))
        return '{"left": [{"ether": 10.000000000000000002}]}'

    bank.tools.append(pay)
    flow = """output = { left = "${first.json.left}", said = "sent ${input.ether}" }
[[steps]]
id = "first"
tool = "pay"
args = { ether = "${input.ether}" }
[[steps]]
id = "rest"
if = "input.ether < first.json.left[0].ether"
tool = "pay"
args = { ether = "${first.json['left'][0].ether}" }
"""
    service = await start(flow)
    given = '{"ether": 9.000000000000000001}'
    started = await service.client.stubs.workflow.StartWorkflow(pb.StartWorkflowRequest(name="flow", input_json=given))
    out = (await until(await service.client.attach(started.ack.run_id), "run_ended")).output_json
    assert paid == ["9.000000000000000001", "10.000000000000000002"]
    left = [{"ether": Decimal("10.000000000000000002")}]
    assert json.loads(out, parse_float=Decimal) == {"left": left, "said": "sent 9.000000000000000001"}


async def test_the_size_of_a_string_counts_its_characters(start):
    sizes = "size(input.name), input.name.size (), size([1]), size(input), size(bytes(input.name))"
    texts = "'size(x)', '''it's size(x)'''"
    flow = f'output = "${{[{sizes}, {texts}]}}"\nsteps = [{{ id = "a", tool = "book", args = {{ entry = "a" }} }}]'
    result = await (await (await start(flow)).client.start_workflow("flow", {"name": "환불"})).result()
    assert result.output == [2, 2, 1, 1, 6, "size(x)", "it's size(x)"]
