"""When a run must stop, and when the model gets a reminder instead. Each reads only the folded state."""

from decimal import Decimal
from typing import NamedTuple

from turnwire import v1 as pb
from turnwire_server.runs.output_schema import read_answer
from turnwire_server.session.calls import Call
from turnwire_server.session.changes.runs import ABORTED, Ending, failed
from turnwire_server.session.content import calls_of
from turnwire_server.session.receipt import spent_tokens, spent_usd
from turnwire_server.session.state import Run, SessionState
from turnwire_server.util.wording import count

DEFAULT_MAX_REPEATS = 3
MAX_INVALID_STEPS = 5
MAX_REMINDERS = 2
FINAL_ANSWER = "You have used all of your steps. Call no more tools, and give your final answer now."


class Reminder(NamedTuple):
    """A note that gives the model another chance, in place of ending its run."""

    label: str
    text: str


def _max_repeats(run: Run) -> int:
    return run.plan.agent.max_repeats or DEFAULT_MAX_REPEATS


def loop_warning(state: SessionState, run: Run) -> Reminder | None:
    """Warns the model when the results that it is about to read leave a call one repeat short of ending the run."""
    if all(repeats.times < _max_repeats(run) for repeats in run.repeats.values()):
        return None
    reply = next((message for message in reversed(state.history) if message.role == pb.ROLE_ASSISTANT), pb.Message())
    for request in calls_of(reply.content):
        if _is_looping(run, Call(request)):
            repeated = f"The same call of {request.tool_name} has given the same result {_max_repeats(run)} times."
            return Reminder(
                "loop", f"{repeated} If you make it again, you will be stopped. Try another way, or answer."
            )
    return None


def repeated_call(run: Run) -> Ending | None:
    """Ends a run whose reply makes a call that the model was warned about."""
    for call in run.calls.values():
        if _is_looping(run, call):
            message = f"the same call of {call.tool_name} gave the same result {_max_repeats(run)} times"
            return failed(pb.STOP_REASON_LOOP_DETECTED, f"{message}, and was made again")
    return None


def _is_looping(run: Run, call: Call) -> bool:
    return call.identity in run.repeats and run.repeats[call.identity].times >= _max_repeats(run)


def stopped_by_provider(run: Run) -> Ending | None:
    """A sub-agent's stop ends its parent, whose model could do the same itself, or delegate it again."""
    return None if run.stopped_child is None else Ending(pb.STOP_REASON_REFUSED, run.stopped_child)


def must_stop(run: Run, now: float) -> Ending | None:
    """The budget or limit that forbids another model call, if one does."""
    budget = run.plan.agent.budget
    receipt = run.receipt
    if ending := stopped_by_provider(run):
        return ending
    if run.invalid_steps >= MAX_INVALID_STEPS:
        return failed(pb.STOP_REASON_MODEL_ERROR, f"{MAX_INVALID_STEPS} steps in a row made only invalid calls")
    if budget.HasField("max_tokens") and spent_tokens(receipt) >= budget.max_tokens:
        return failed(pb.STOP_REASON_BUDGET_EXCEEDED, f"the budget of {budget.max_tokens} tokens is spent")
    if budget.HasField("max_cost_usd") and spent_usd(receipt) >= Decimal(budget.max_cost_usd):
        return failed(pb.STOP_REASON_BUDGET_EXCEEDED, f"the budget of {budget.max_cost_usd} USD is spent")
    if (left := run.seconds_left(now)) is not None and left <= 0:
        return _out_of_time(run)
    return None


def _out_of_time(run: Run) -> Ending:
    return failed(pb.STOP_REASON_BUDGET_EXCEEDED, f"the budget of {run.plan.agent.budget.max_seconds:g} s is spent")


def on_last_step(run: Run) -> bool:
    return run.receipt.steps > run.plan.agent.max_steps


def cut_off(run: Run, stop: pb.ModelStop.ValueType) -> Ending | None:
    """Whether the reply just logged ends the run, whatever input waits."""
    if run.abort is not None:
        return ABORTED
    if stop == pb.MODEL_STOP_INTERRUPTED:
        return _out_of_time(run)
    if stop == pb.MODEL_STOP_REFUSAL:
        return failed(pb.STOP_REASON_REFUSED, "the model refused to answer")
    if on_last_step(run):
        return failed(pb.STOP_REASON_STEP_LIMIT, f"the run used its {count(run.plan.agent.max_steps, 'step')}")
    if stop == pb.MODEL_STOP_LENGTH and not run.calls:
        return failed(pb.STOP_REASON_OUTPUT_LIMIT, "the reply reached the model's output limit")
    return None


def after_silence(state: SessionState, run: Run) -> Reminder | None:
    """A model that gives an empty reply to tool results is asked once to go on."""
    after_tools = run.receipt.tools.total or any(each.role == pb.ROLE_TOOL for each in state.history[-1:])
    if after_tools and not run.reminders.get("continue", 0):
        return Reminder("continue", "Your reply was empty. Continue: use the tool results above, and answer.")
    return None


def when_done(run: Run) -> Reminder | Ending:
    """How a run ends whose model has nothing more to do, unless its answer must be corrected."""
    if run.fell_silent:
        return failed(pb.STOP_REASON_MODEL_ERROR, "the model's reply was empty")
    if not (schema := run.plan.agent.output_schema_json):
        return Ending(pb.STOP_REASON_COMPLETED)
    answer, problems = read_answer(schema, run.text)
    if not problems:
        return Ending(pb.STOP_REASON_COMPLETED, output_json=answer)
    if run.reminders.get("schema", 0) >= MAX_REMINDERS:
        return failed(pb.STOP_REASON_MODEL_ERROR, f"the answer does not fit the output schema: {problems}")
    return Reminder(
        "schema", f"Your answer does not fit the output schema: {problems}. Answer again, with only the JSON."
    )
