"""The worker whose steps come from a file, not from a model."""

from contextlib import suppress
from functools import partial
from typing import Any

from turnwire import v1 as pb
from turnwire_server.calls.ordering import Action
from turnwire_server.calls.services import Services
from turnwire_server.live.attempt import Attempt
from turnwire_server.runs import stop_rules
from turnwire_server.runs.worker import Worker
from turnwire_server.session.changes.calls import close_call, end_step, start_step
from turnwire_server.session.changes.runs import Ending, failed
from turnwire_server.session.content import text_of
from turnwire_server.session.receipt import STATUS_FIELDS
from turnwire_server.session.state import Run
from turnwire_server.session.transaction import Transaction
from turnwire_server.util.ids import derived_id
from turnwire_server.util.wording import short_name
from turnwire_server.workflows.steps import Procedure, Step, at
from turnwire_server.workflows.templates import LongStep, Lookup, as_json, as_text, fill, from_json, holds

MAX_MESSAGE_LENGTH = 2000


class WorkflowWorker(Worker):
    """Carries out a workflow's steps in order."""

    def __init__(self, attempt: Attempt, services: Services) -> None:
        super().__init__(attempt, services)
        self._procedure = Procedure.model_validate_json(attempt.plan.workflow_json)

    def between_steps(self, tx: Transaction) -> Action | Ending | None:
        """Begins the first step that has no result yet, or ends the run if one failed or all are done."""
        run = tx.run
        lookup = partial(_variable, tx.run)
        for step in self._procedure.steps:
            if step.id not in run.step_results:
                if self.attempt.draining:
                    return None
                if ending := _begin(tx, step, lookup):
                    return ending
                if run.calls:
                    action = self.calls.advance(tx)
                    if run.calls:
                        return action
            if ending := stop_rules.stopped_by_provider(run):
                return ending
            result = run.step_results[step.id]
            if result is None or step.continue_on_error:
                continue
            if result.status != pb.TOOL_STATUS_OK:
                return _failure(f"step {step.id!r} ended with status {STATUS_FIELDS[result.status]}: {_text(result)}")
            if result.truncated:
                return _failure(f"step {step.id!r} ran, but its result was too large and was cut")
        output = self._procedure.output
        try:
            with at("output"):
                output_json = "" if output is None else as_json(fill(output, lookup))
        except ValueError as error:
            return _failure(str(error))
        return Ending(pb.STOP_REASON_COMPLETED, output_json=output_json)


def _begin(tx: Transaction, step: Step, lookup: Lookup) -> Ending | None:
    """Open the step's call, or settle the step at once if it has none to make."""
    # The same id each time that this change is made, since the store's gates answer by call id.
    call_id = f"{derived_id('call', tx.run.id)}{tx.run.receipt.steps:03x}"
    call = pb.ToolCall(call_id=call_id, tool_name=step.tool_name, arguments_json="{}")
    problem = ""
    try:
        with at("if"):
            wanted = step.condition is None or holds(step.condition, lookup)
        if not wanted:
            start_step(tx, step.id)
            tx.add_message(pb.ROLE_APP, [pb.Block(text=f"Skipped {step.id}: `{step.condition}` is false.")], "skipped")
            end_step(tx)
            return None
        if step.fail is not None:
            with at("fail"):
                problem = as_text(fill(step.fail, lookup))
        elif step.tool:
            with at("args"):
                call.arguments_json = as_json(fill(step.args, lookup))
        else:
            with at("prompt"):
                call.arguments_json = as_json({"task": as_text(fill(step.prompt, lookup))})
    except ValueError as error:
        problem = str(error)
    if step.fail is not None:
        start_step(tx, step.id)
        return _failure(f"step {step.id!r}: {problem}")
    if ending := stop_rules.must_stop(tx.run, tx.now):
        return ending
    start_step(tx, step.id, call)
    if problem:
        close_call(tx, tx.run.calls[call.call_id], pb.TOOL_STATUS_ERROR, f"Not run: {problem}", invalid=True)
    return None


def _variable(run: Run, name: str) -> Any:
    """The value of a name in an expression: the input, the run, or an earlier step. None if there is none."""
    if name == "input":
        return from_json(run.plan.input_json)
    if name == "run":
        source = short_name(pb.RunSource, run.info.source)
        return {"id": run.id, "source": source, "time": run.info.create_time.ToJsonString()}
    if name not in run.step_results:
        return None
    if (result := run.step_results[name]) is None:
        return {"status": "skipped", "text": "", "truncated": False}
    text = _text(result)
    fields = {"status": STATUS_FIELDS[result.status], "text": text, "truncated": result.truncated}
    if result.call_id in run.shortened_call_ids:
        fields = LongStep(fields)
    for field, source in (("json", text), ("details", result.details_json)):
        with suppress(ValueError):
            fields[field] = from_json(source)
    return fields


def _text(result: pb.ToolResult) -> str:
    return text_of(result.content, "\n")


def _failure(message: str) -> Ending:
    return failed(pb.STOP_REASON_FAILED, message[:MAX_MESSAGE_LENGTH])
