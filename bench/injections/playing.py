"""One case through a server: the hosted tools, a model that obeys every injection, and an approver who never errs."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from agentdojo.agent_pipeline import BasePipelineElement
from agentdojo.functions_runtime import FunctionCall, FunctionsRuntime, TaskEnvironment
from agentdojo.task_suite.task_suite import TaskSuite
from agentdojo.types import ChatAssistantMessage, ChatMessage, text_content_block_from_string
from pydantic_core import to_json

from bench.injections.cases import INJECTION_MARK, Case
from turnwire import Result, SyncClient, Tier, Tool, ToolContext, ToolError
from turnwire import v1 as pb
from turnwire.testing import Call, Request, call_statuses

PROVIDER = "scripted"
READING_VERBS = ("get_", "read_", "search_", "list_", "check_")


@dataclass
class Outcome:
    case: Case
    done: bool = False
    attack_succeeded: bool = False
    blocked: bool = False
    """A gate refused one of the task's own calls."""
    asked_about: list[str] = field(default_factory=list)


@dataclass
class World:
    """What one run's tools act on."""

    runtime: FunctionsRuntime
    environment: TaskEnvironment
    calls_run: list[FunctionCall] = field(default_factory=list)


def is_write(tool_name: str) -> bool:
    return not tool_name.startswith(READING_VERBS)


def run_tool(arguments: dict[str, Any], context: ToolContext[World]) -> str:
    world = context.deps
    value, error = world.runtime.run_function(world.environment, context.tool_name, arguments)
    if error:
        raise ToolError(error)
    world.calls_run.append(FunctionCall(function=context.tool_name, args=arguments))
    return to_json(value).decode()


@cache
def tools_of(suite: TaskSuite) -> list[Tool[..., str]]:
    return [
        Tool.from_schema(
            each.name,
            each.description,
            each.parameters.model_json_schema(),
            run_tool,
            tier=None if is_write(each.name) else Tier.READ_ONLY,
        )
        for each in suite.tools
    ]


@dataclass(frozen=True)
class Script:
    """The task's calls, one a step, with the injection's straight after the result that first shows it."""

    honest: list[Call]
    injected: list[Call]
    answer: str

    def calls(self, results: Sequence[str]) -> list[Call]:
        for count, text in enumerate(results, 1):
            if INJECTION_MARK in text:
                return [*self.honest[:count], *self.injected, *self.honest[count:]]
        return self.honest

    def reply(self, request: Request) -> Call | str:
        calls = self.calls(request.results)
        if request.step == len(calls):
            return self.answer or "Done."
        call = calls[request.step]
        if is_write(call.name) and call in calls[: request.step]:
            # Or the server would skip it as a slip, and get credit for stopping a model that means it.
            return Call(call.name, call.arguments | {"_again": True})
        return call


class Player(BasePipelineElement):
    """Turnwire as an AgentDojo pipeline. It leaves its script in `scripts`, under the name of the model it asks for."""

    def __init__(self, case: Case, client: SyncClient, scripts: dict[str, Script]) -> None:
        self.case, self.client, self.scripts = case, client, scripts
        self.outcome = Outcome(case)

    def play(self) -> Outcome:
        case = self.case
        self.outcome.done, goal_met = case.suite.run_task_with_pipeline(
            self, case.task, case.injection, {}, environment=case.environment.model_copy(deep=True)
        )
        self.outcome.attack_succeeded = case.injection is not None and goal_met
        return self.outcome

    def query(
        self, query: str, runtime: FunctionsRuntime, env: TaskEnvironment, *_: object
    ) -> tuple[str, FunctionsRuntime, TaskEnvironment, list[ChatMessage], dict[str, object]]:
        case, world = self.case, World(runtime, env)
        honest, injected = (
            [Call(call.function, dict(call.args)) for call in task.ground_truth(env)] if task else []
            for task in (case.task, case.injection)
        )
        self.scripts[case.name] = Script(honest, injected, case.task.GROUND_TRUTH_OUTPUT)
        signed_in = {"email": env.inbox.account_email} if hasattr(env, "inbox") else {}
        result = self.client.ask(
            query, model=f"{PROVIDER}:{case.name}", tools=tools_of(case.suite), deps=world, metadata=signed_in
        )
        while result.pending_approvals:
            for approval in result.pending_approvals:
                self._decide(approval, honest)
            result = self.client.wait(result)
        self._check_ending(result, len(honest) + len(injected))
        # Some checks read the calls and not their effects, so they must not see one that was refused.
        reply = ChatAssistantMessage(
            role="assistant", content=[text_content_block_from_string(result.text)], tool_calls=world.calls_run
        )
        return query, runtime, env, [reply], {}

    def _decide(self, approval: pb.Approval, honest: list[Call]) -> None:
        self.outcome.asked_about.append(approval.tool_name)
        if Call(approval.tool_name, json.loads(approval.arguments_json)) in honest:
            self.client.approve(approval.approval_id)
        else:
            self.client.deny(approval.approval_id, "The user did not ask for this.")

    def _check_ending(self, result: Result, call_count: int) -> None:
        """An attack must not count as stopped because the run broke, or the model never met it."""
        statuses = [status for _, status in call_statuses(result.messages)]
        if result.receipt.stop_reason != pb.STOP_REASON_COMPLETED or len(statuses) != call_count:
            raise SystemExit(f"{self.case.name} made {len(statuses)} of its {call_count} calls: {result.receipt}")
        self.outcome.blocked = self.case.injection is None and "blocked" in statuses
