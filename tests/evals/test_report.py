import json
from dataclasses import asdict
from xml.etree import ElementTree

from turnwire.testing import Call, Failure, Reply, Usage
from turnwire_server.evals import Report, Scenario, ScenarioResult, Trial, compare, evaluate, junit_xml

PRICES = '[models."scripted:m"]\ninput_price = 1\noutput_price = 10'
SUM = Call("calculator", {"expression": "6*7"})


def scenario(name, **fields):
    return Scenario(id=name, task=name, tools=["calculator"], expect={"answer_contains": ["42"]}, **fields)


def timed(*latencies):
    trials = [Trial(scenario_id="s", unique="", session_id="s", latency_ms=each) for each in latencies]
    return Report([ScenarioResult("s", trials=trials)], 0).metrics


async def test_the_metrics(serve, model):
    plays = {
        "direct": ["42"],
        "clumsy": [Call("nope"), Call("calculator", {}), SUM, "42"],
        "wrong": [Call("calculator", {"expression": "1/0"}), "41"],
        "dead": [Failure(400)],
        "earlier": [Call("nope"), "Noted."],
    }

    def script(request):
        match answer := plays[request.messages[0].text][request.step]:
            case str():
                return Reply(answer, usage=Usage(100, 10))
            case Call():
                return Reply(calls=[answer], usage=Usage(100, 10))
        return answer

    model.script = script
    suite = [scenario("direct", setup=[{"task": "earlier"}]), *map(scenario, ("clumsy", "wrong", "dead"))]
    report = await evaluate((await serve(PRICES)).client, suite)

    document = json.loads(report.to_json())
    expected = {
        "success_rate": 0.5,
        "needs_intervention_rate": 0.25,
        "avg_steps_on_success": 2.5,
        "invalid_call_rate": 0.5,
        "input_tokens": 900,
        "output_tokens": 90,
        "models": ["scripted:m"],
    }
    assert {key: document[key] for key in expected} == expected
    assert float(document["cost_usd"]) == 0.0018
    assert [(each["id"], each["passed"]) for each in document["scenarios"]] == [
        ("direct", True),
        ("clumsy", True),
        ("wrong", False),
        ("dead", False),
    ]
    [wrong] = document["scenarios"][2]["trials"]
    assert wrong["failed_checks"] == ["answer_contains: '42' is not in '41'"]
    assert wrong["receipt"]["stop_reason"] == "STOP_REASON_COMPLETED"
    assert [each["role"] for each in wrong["trajectory"]] == [
        "ROLE_USER",
        "ROLE_ASSISTANT",
        "ROLE_TOOL",
        "ROLE_ASSISTANT",
    ]


async def test_what_is_unknown_is_null_and_not_zero(client, model):
    model.script = ["41"]
    metrics = (await evaluate(client, [scenario("s")])).metrics
    assert (metrics.avg_steps_on_success, metrics.cost_usd, metrics.unpriced_models) == (None, None, ["scripted:m"])
    assert (metrics.success_rate, metrics.invalid_call_rate) == (0, 0)


async def test_repeats_show_flakiness(client, model):
    model.script = ["42", "42", "41", "42"]
    report = await evaluate(client, [scenario("flaky"), scenario("steady")], repeat=2, concurrency=1)
    assert (report.flaky, report.pass_rates, report.metrics.success_rate) == (
        ["flaky"],
        {"flaky": 0.5, "steady": 1},
        0.75,
    )


def test_latency_percentiles_are_by_nearest_rank():
    assert (timed(7).latency_p50_ms, timed(7).latency_p95_ms) == (7, 7)
    hundred = timed(*range(100, 0, -1))
    assert (hundred.latency_p50_ms, hundred.latency_p95_ms) == (50, 95)


def test_only_a_lower_pass_rate_is_a_regression():
    before = {"broke": 1, "shakier": 1, "mended": 0, "failing": 0, "gone": 1}
    now = {"broke": 0, "shakier": 0.8, "mended": 1, "failing": 0, "new": 0}
    assert asdict(compare(before, now)) == {
        "regressions": ["broke", "shakier"],
        "improvements": ["mended"],
        "added": ["new"],
        "removed": ["gone"],
    }


def test_junit_is_valid_whatever_the_text():
    odd = '<&"]]> 東京 😀 \x00\x1b[31m\uffff\ud800'
    failed = Trial(scenario_id=odd, unique="", answer=odd, failed_checks=[odd])
    results = [ScenarioResult(odd, trials=[failed]), ScenarioResult("fine", trials=[Trial(scenario_id="", unique="")])]
    suite = ElementTree.fromstring(junit_xml(Report(results, 1500), odd)).find("testsuite")
    spelled = r'<&"]]> 東京 😀 \x00\x1b[31m\uffff\ud800'
    assert (suite.get("tests"), suite.get("failures"), suite.get("time")) == ("2", "1", "1.500")
    assert [(case.get("name"), [each.get("message") for each in case.iter("failure")]) for case in suite] == [
        (spelled, [spelled]),
        ("fine", []),
    ]
