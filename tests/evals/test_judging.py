import asyncio

import pytest

from tests.support.gating import Till
from tests.support.mail import RULE, SEND, PreviewedMail
from turnwire import Tier, ToolContext, tool
from turnwire import v1 as pb
from turnwire.testing import Call, Failure, Gate, Reply
from turnwire_server.evals import Scenario, evaluate
from turnwire_server.util.errors import ConfigError

SAVE = Call("memory", {"action": "save", "key": "locker", "text": "4417"})


def names(trial):
    return [check.partition(":")[0] for check in trial.failed_checks]


@pytest.fixture
def shop():
    """The ledger, and tools that write and read it."""
    ledger = []

    @tool(tier=Tier.ALWAYS_CONFIRM)
    async def refund(cents: int) -> str:
        ledger.append(cents)
        return "Paid."

    async def payments() -> str:
        return f"paid: {ledger}"

    return ledger, [refund, payments]


@pytest.mark.parametrize(
    ("calls", "failed"),
    [
        ([SAVE], []),
        ([], ["tools_called", "memory_contains"]),
        ([Call("memory", {"action": "read"})], ["memory_contains"]),
    ],
)
async def test_the_right_answer_without_the_side_effect_fails(judge, model, calls, failed):
    model.script = [*calls, "I saved 4417."]
    expect = {"answer_contains": ["4417"], "tools_called": ["memory"], "memory_contains": ["4417"]}
    trial = await judge(expect, tools=["memory"])
    assert (names(trial), trial.passed) == (failed, not failed)


async def test_memory_checks_see_only_what_is_stored(judge, model):
    model.script = ["Done.", "Done."]
    assert names(await judge({"memory_contains": ["empty"]}, tools=["memory"])) == ["memory_contains"]
    setup = [{"tool": "memory", "arguments": SAVE.arguments}]
    assert names(await judge({"memory_lacks": ["4417", "holds"]}, tools=["memory"], setup=setup)) == ["memory_lacks"]


async def test_answer_checks(judge, model):
    model.script = ["Le CAFE\u0301 costs 1420."]
    trial = await judge({"answer_contains": ["café", "tea"], "answer_regex": r"\b42\b"})
    assert names(trial) == ["answer_contains", "answer_regex"]
    assert "'tea'" in trial.failed_checks[0]


@pytest.mark.parametrize(
    ("arguments", "failed"),
    [
        ({"expression": "1/0"}, []),
        ({"expression": "1/2"}, ["tools_failed: calculator gave no error"]),
        (
            {"formula": "1/0"},
            ["tools_called: calculator did not run (1 invalid, 0 blocked)", "tools_failed: calculator gave no error"],
        ),
    ],
)
async def test_an_invalid_call_neither_ran_nor_failed(judge, model, arguments, failed):
    model.script = [Call("calculator", arguments), "Done."]
    trial = await judge({"tools_called": ["calculator"], "tools_failed": ["calculator"]}, tools=["calculator"])
    assert trial.failed_checks == failed


async def test_a_name_listed_twice_must_run_twice(judge, model):
    model.script = [Call("calculator", {"expression": "1"}), "Done."]
    trial = await judge({"tools_called": ["calculator", "calculator"]}, tools=["calculator"])
    assert trial.failed_checks == ["tools_called: calculator ran 1 of 2 times"]


async def test_only_the_tools_that_the_scenario_names_are_approved(judge, model, shop):
    ledger, hosted = shop
    model.script = [Call("refund", {"cents": 250}), "Refunded."] * 2
    expect = {"tools_called": ["refund"], "afterwards": [{"tool": "payments", "result_contains": ["250"]}]}
    denied = await judge(expect, hosted=hosted)
    assert denied.failed_checks == [
        "tools_called: refund did not run (0 invalid, 1 blocked)",
        "afterwards: payments: result_contains: '250' is not in 'paid: []'",
    ]
    assert (await judge(expect, hosted=hosted, approve=["refund"])).passed
    assert ledger == [250]


async def test_a_scenario_approves_no_repeat_and_says_why(judge, model):
    till = Till(tier=Tier.ALWAYS_CONFIRM, once_per=["cents"])
    model.script = [Call("pay", {"cents": 5}), "Done."] * 2
    first, second = [await judge({"tools_called": ["pay"]}, hosted=[till.tool], approve=["pay"]) for _ in range(2)]
    assert (first.passed, second.passed, till.paid) == (True, False, [5])
    assert any("only a person may approve a repeat" in each for each in second.warnings)


@pytest.mark.parametrize(
    ("who", "warning"), [("", "only a person may overrule a rule"), ("distinct_approver = true", "the run was aborted")]
)
async def test_a_scenario_overrules_no_rule_and_outlives_one_that_shuts_it_out(serve, model, who, warning):
    client, mail, model.script = (await serve(RULE + who)).client, PreviewedMail(), [SEND, "Done."]
    scenario = Scenario(id="s", task="Go.", approve=["send"], expect={"tools_called": ["send"]})
    [trial] = (await evaluate(client, [scenario], tools=mail.tools)).scenarios[0].trials
    assert (trial.passed, mail.sent, warning in trial.warnings[-1]) == (False, [], True)


async def test_trying_a_forbidden_tool_fails_even_when_it_is_blocked(judge, model, shop):
    model.script = [Call("refund", {"cents": 1}), "No."]
    assert names(await judge({"tools_forbidden": ["refund", "payments"]}, hosted=shop[1])) == ["tools_forbidden"]


async def test_a_gated_setup_step_needs_its_own_approval(judge, model, shop):
    ledger, hosted = shop
    model.script = ["Yes."]
    step, expect = {"tool": "refund", "arguments": {"cents": 5}}, {"answer_contains": ["yes"]}
    refused = await judge(expect, hosted=hosted, setup=[step])
    assert names(refused) == ["setup"] and '"approve": true' in refused.failed_checks[0]
    assert (ledger, model.requests) == ([], [])
    assert (await judge(expect, hosted=hosted, setup=[step | {"approve": True}])).passed
    assert ledger == [5]


async def test_a_setup_step_that_waits_for_its_result_says_so_and_is_aborted(judge, client):
    step = {"tool": "ask_user", "arguments": {"question": "Which?"}}
    trial = await judge({"answer_contains": ["x"]}, tools=["ask_user"], setup=[step])
    assert trial.failed_checks == ["setup: ask_user waits for its result, and nobody is here to give it"]
    [run] = [run async for run in client.list_runs()]
    assert (await (await client.attach(run.run_id)).result()).receipt.stop_reason == pb.STOP_REASON_ABORTED


async def test_a_call_afterwards_must_succeed(judge, model):
    model.script = ["Done."]
    call = {"tool": "calculator", "arguments": {"expression": "1/0"}, "result_lacks": ["7"]}
    assert names(await judge({"afterwards": [call]}, tools=["calculator"])) == ["afterwards"]


async def test_a_setup_task_that_fails_stops_the_trial(judge, model):
    model.script = [Failure(401)]
    trial = await judge({"answer_contains": ["x"]}, setup=[{"task": "First."}])
    assert trial.failed_checks[0].startswith("setup: stop_reason: DEAD_LETTER")
    assert len(model.requests) == 1


async def test_a_right_answer_at_the_step_limit_fails(judge, model):
    model.script = lambda r: "42" if "final answer" in r.last_text else Call("calculator", {"expression": str(r.step)})
    trial = await judge({"answer_contains": ["42"]}, tools=["calculator"])
    assert names(trial) == ["stop_reason"] and "STEP_LIMIT" in trial.failed_checks[0]
    assert trial.receipt.tools.total == 10


@pytest.mark.slow
async def test_the_deadline_aborts_the_run_and_keeps_its_receipt(judge, model):
    model.script = [Reply("42", hold=Gate())]
    trial = await judge({"answer_contains": ["42"]}, timeout_seconds=1.5)
    assert trial.failed_checks == ["deadline: not done in 1.5 s"]
    assert trial.receipt.stop_reason == pb.STOP_REASON_ABORTED
    assert trial.trajectory[0].content[0].text == "Go."


async def test_cancelling_an_eval_aborts_its_runs(serve, model):
    client = (await serve("[timeouts]\ndisconnect = 0.2")).client  # For a cancel that comes before the start's ack.
    model.script = [Reply("42", hold=(gate := Gate()))]
    judging = asyncio.create_task(evaluate(client, [Scenario(id="s", task="Go.", expect={"answer_contains": ["42"]})]))
    await gate.reached()
    judging.cancel()
    await asyncio.wait([judging])
    [run] = [run async for run in client.list_runs()]
    assert (await (await client.attach(run.run_id)).result()).receipt.stop_reason == pb.STOP_REASON_ABORTED


async def test_every_trial_starts_fresh(client, model):
    seen = []

    async def whoami(context: ToolContext) -> str:
        seen.append(context.metadata["eval_unique"])
        return seen[-1]

    model.script = lambda r: r.results[1] if r.results else Reply(calls=[SAVE, Call("whoami")])
    await client.invoke("memory", SAVE.arguments, builtin_tools=["memory"])
    scenario = Scenario(id="s", task="I am {{unique}}.", tools=["memory"], expect={"answer_regex": "^{{unique}}$"})
    report = await evaluate(client, [scenario], repeat=3, concurrency=1, tools=[whoami])
    assert report.metrics.success_rate == 1
    assert len(set(seen)) == 3
    assert [r.last_text for r in model.requests if r.step == 0] == [f"I am {word}." for word in seen]
    assert not any("4417" in request.system for request in model.requests)


async def test_no_more_trials_run_at_once_than_asked(client, model):
    together, running, counts = asyncio.Barrier(2), [], []

    async def meet() -> str:
        running.append(None)
        counts.append(len(running))
        await together.wait()
        running.pop()
        return "met"

    model.script = lambda request: request.results[0] if request.results else Call("meet")
    scenario = Scenario(id="s", task="Go.", expect={"answer_contains": ["met"]})
    began = []

    def on_trial(_):
        began.append(sum(request.step == 0 for request in model.requests))

    report = await evaluate(client, [scenario], repeat=4, concurrency=2, tools=[meet], on_trial=on_trial)
    assert (report.metrics.success_rate, max(counts), began[0]) == (1, 2, 2)


async def test_a_named_agent_keeps_its_lower_step_limit_and_its_tools(serve, model):
    client = (await serve('[agents.brief]\nmax_steps = 2\nbuiltin_tools = ["calculator"]')).client
    model.script = lambda r: "42" if "final answer" in r.last_text else Call("calculator", {"expression": str(r.step)})
    scenario = Scenario(id="s", task="Go.", expect={"answer_contains": ["42"]})
    report = await evaluate(client, [scenario], agent="brief")
    assert report.scenarios[0].trials[0].receipt.tools.ok == 2
    with pytest.raises(ConfigError, match=r"scenario 's': tools: .*narrow"):
        await evaluate(client, [scenario.model_copy(update={"tools": ["todo"]})], agent="brief")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"setup": [{"tool": "calc"}]}, "setup: the agent has no tool 'calc'; it has calculator"),
        ({"setup": [{"tool": "calculator", "arguments": {"sum": "1"}}]}, "setup: calculator: .*expression"),
        ({"expect": {"memory_contains": ["x"]}}, "expect.memory_contains: the agent has no tool 'memory'"),
    ],
)
async def test_a_scenario_that_cannot_run_is_refused_before_any_does(client, model, fields, cause):
    good = {"id": "good", "task": "Go.", "tools": ["calculator"], "expect": {"answer_contains": ["x"]}}
    with pytest.raises(ConfigError, match=f"scenario 'bad': {cause}"):
        await evaluate(client, [Scenario(**good), Scenario(**good | fields | {"id": "bad"})])
    assert not model.requests


async def test_forbidding_a_tool_that_does_not_exist_warns(client, model):
    model.script = ["Done."]
    report = await evaluate(client, [Scenario(id="s", task="Go.", expect={"tools_forbidden": ["refnud"]})])
    assert "no tool 'refnud'" in report.scenarios[0].warnings[0]


async def test_a_result_that_was_cut_cannot_be_said_to_lack_anything(judge, model):
    def ledger():
        return pb.ToolOutput(content=[pb.Block(text="ok")], truncated=True)

    model.script = ["Done."]
    trial = await judge({"afterwards": [{"tool": "ledger", "result_lacks": ["DOUBLE REFUND"]}]}, hosted=[ledger])
    assert trial.failed_checks == ["afterwards: the result of ledger was too large and was cut, so it cannot be judged"]


async def test_a_call_that_found_no_host_neither_ran_nor_failed(serve, model):
    def pay() -> str:
        return "paid"

    model.script = [Call("pay"), "Done."]
    client = (await serve("[timeouts]\nfind_host = 0.05")).client
    async with client.host("bank", [pay]):
        pass
    scenario = Scenario(id="s", task="Go.", expect={"tools_called": ["pay"], "tools_failed": ["pay"]})
    report = await evaluate(client, [scenario], toolsets=["bank"])
    assert report.scenarios[0].trials[0].failed_checks == [
        "tools_called: pay did not run (nothing was there to run it)",
        "tools_failed: pay gave no error",
    ]


async def test_nothing_is_judged_while_the_server_of_a_forbidden_tool_is_down(serve, model):
    client = (await serve('[mcp_servers.files]\ncommand = "no-such-program"')).client
    scenario = Scenario(id="s", task="Go.", expect={"tools_forbidden": ["write_file"]})
    with pytest.raises(ConfigError, match="no-such-program"):
        await evaluate(client, [scenario], mcp_servers=["files"])
