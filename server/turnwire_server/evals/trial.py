"""One trial of one scenario: set up, run, judge, all within its deadline."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from grpc import StatusCode

from turnwire import Client, Run, ToolOutput, TurnwireError
from turnwire import v1 as pb
from turnwire.options import AgentOptions, HostedOptions
from turnwire_server.evals import checks
from turnwire_server.evals.report import Trial
from turnwire_server.evals.scenarios import UNIQUE, Inspection, Invocation, Scenario, unique_word
from turnwire_server.session.waits import REPEAT_CAUSES

ABORT_SECONDS = 10
DENIAL = "nobody is here to approve it"
GAVE_UP = "the eval stopped waiting"
READ_MEMORY = Invocation(tool="memory", arguments={"action": "read"}, approve=True)


class Options(AgentOptions, HostedOptions, total=False):
    """The agent under test, as for `Client.run`."""


class _StepFailed(Exception):
    """A step of the set-up, or a call that inspects the outcome, did not succeed."""


class TrialRunner:
    """Carries out one trial, under a user key of its own."""

    def __init__(self, client: Client, scenario: Scenario, options: Options) -> None:
        unique = unique_word()
        self._client = client
        self._scenario = scenario.made_unique(unique)
        self._trial = Trial(scenario_id=scenario.id, unique=unique)
        metadata = {"eval_scenario": scenario.id, "eval_unique": unique}
        self._options: dict[str, Any] = {**options, "user_key": f"eval-{unique}", "metadata": metadata}

    async def run(self, seconds: float) -> Trial:
        trial = self._trial
        try:
            async with asyncio.timeout(seconds):
                await self._set_up()
                await self._do_task()
                await self._inspect()
        except _StepFailed as failure:
            trial.failed_checks.append(f"setup: {failure}")
        except TimeoutError:
            trial.failed_checks.append("; ".join([f"deadline: not done in {seconds:g} s", *trial.warnings[-1:]]))
        if trial.session_id:
            trial.trajectory = [message async for message in self._client.list_messages(trial.session_id)]
        return trial

    async def _set_up(self) -> None:
        for step in self._scenario.setup:
            if step.tool:
                await self._invoke(step)
                continue
            run = await self._start(step.task)
            receipt = pb.Receipt()
            self._trial.setup_receipts.append(receipt)
            await self._follow(run, receipt)
            if failure := next(checks.of_ending(receipt), ""):
                raise _StepFailed(failure)

    async def _do_task(self) -> None:
        trial = self._trial
        expect = self._scenario.expect
        began = time.monotonic()
        run = await self._start(self._scenario.task)
        trial.session_id = run.session_id
        try:
            trial.answer = await self._follow(run, trial.receipt)
        finally:
            trial.latency_ms = round((time.monotonic() - began) * 1000)
        trial.failed_checks += checks.of_ending(trial.receipt)
        trial.failed_checks += checks.of_answer(expect, trial.answer)
        trial.failed_checks += checks.of_calls(expect, trial.receipt)

    async def _inspect(self) -> None:
        """Checks what the run left behind, in memory and in tools."""
        expect = self._scenario.expect
        failed = self._trial.failed_checks
        if expect.memory_contains or expect.memory_lacks:
            try:
                # The first line is the tool's own words.
                entries = (await self._invoke(READ_MEMORY)).partition("\n")[2]
                failed += checks.of_text("memory", entries, expect.memory_contains, expect.memory_lacks)
            except _StepFailed as failure:
                failed.append(f"memory: {failure}")
        for call in expect.afterwards:
            try:
                text = await self._invoke(call)
                failed += checks.of_text(
                    f"afterwards: {call.tool}: result", text, call.result_contains, call.result_lacks
                )
            except _StepFailed as failure:
                failed.append(f"afterwards: {failure}")

    async def _start(self, task: str) -> Run:
        return await self._client.run(task, on_disconnect="abort", **self._options)

    async def _follow(self, run: Run, receipt: pb.Receipt) -> str:
        """Follows a run to its end, decides its approvals, declines its questions, and returns its answer.

        If it is cancelled, it aborts the run and still fills in `receipt`, since that spending counts too.
        """
        try:
            async for event in run:
                match event.WhichOneof("kind"):
                    case "approval_requested":
                        approval = event.approval_requested
                        await self._decide(approval, approval.tool_name in self._scenario.approve)
                    case "call_waiting" if event.call_waiting.HasField("question"):
                        await self._decline(event.call_waiting)
                    case "warning":
                        self._trial.warnings.append(event.warning.message)
                    case "retry_scheduled":
                        self._trial.warnings.append(f"a model call failed: {event.retry_scheduled.error.message}")
            result = await run.result()
        except BaseException:
            with suppress(TimeoutError, TurnwireError):
                async with asyncio.timeout(ABORT_SECONDS):
                    with _unless_too_late():
                        await run.abort(GAVE_UP)
                    receipt.CopyFrom((await run.result()).receipt)
            raise
        receipt.CopyFrom(result.receipt)
        return result.text

    async def _invoke(self, call: Invocation) -> str:
        """Makes one call with no model, and returns the text of its result."""
        result = await self._client.invoke(call.tool, call.arguments, **self._options)
        hint = '; give the step "approve": true' if result.pending_approvals and not call.approve else ""
        while result.pending_approvals:
            await self._decide(result.pending_approvals[0], call.approve)
            result = await self._client.wait(result)
        if result.pending_calls:
            with _unless_too_late():
                await self._client.send(pb.Command(run_id=result.run_id, abort=pb.Stop(reason=GAVE_UP)))
            asked = result.pending_calls[0].question
            awaited = f"the user's answer to MCP server {asked.mcp_server!r}" if asked.kind else "its result"
            raise _StepFailed(f"{call.tool} waits for {awaited}, and nobody is here to give it")
        if result.tool_result is None or result.tool_result.status != pb.TOOL_STATUS_OK:
            raise _StepFailed(
                f"{call.tool} failed: {checks.excerpt(result.text or result.receipt.error.message)}{hint}"
            )
        if isinstance(call, Inspection) and result.tool_result.truncated:
            raise _StepFailed(f"the result of {call.tool} was too large and was cut, so it cannot be judged")
        return result.text

    async def _decline(self, call: pb.PendingCall) -> None:
        self._trial.warnings.append(
            f"a question of MCP server {call.question.mcp_server!r} was declined, since no user is here: "
            f"{checks.excerpt(call.question.message)}"
        )
        with _unless_too_late():
            await self._client.resolve_call(call.session_id, call.call_id, ToolOutput("", is_error=True))

    async def _decide(self, approval: pb.Approval, approve: bool) -> None:
        if approve and approval.cause in REPEAT_CAUSES:
            approve = False
            self._trial.warnings.append(
                f"{approval.tool_name} was denied, since only a person may approve a repeat: {approval.reason}. "
                f"If an earlier trial made that call, put {UNIQUE} in its key"
            )
        elif approve and approval.broken_rules:
            approve = False
            self._trial.warnings.append(
                f"{approval.tool_name} was denied, since only a person may overrule a rule: {approval.reason}"
            )
        with _unless_too_late():
            try:
                if approve:
                    await self._client.approve(approval.approval_id, "the eval scenario approves it")
                else:
                    await self._client.deny(approval.approval_id, DENIAL)
            except TurnwireError as error:
                if error.code != StatusCode.PERMISSION_DENIED or not (approval.approvers or approval.excluded_approver):
                    raise
                self._trial.warnings.append(f"the run was aborted at {approval.tool_name}: {error.message}")
                await self._client.send(pb.Command(run_id=approval.run_id, abort=pb.Stop(reason=GAVE_UP)))


@contextmanager
def _unless_too_late() -> Iterator[None]:
    """Ignores the refusal of a command whose run or approval has just ended."""
    try:
        yield
    except TurnwireError as error:
        if error.code != StatusCode.FAILED_PRECONDITION:
            raise
