"""Hand-offs. One commit gives the run another agent's plan and ends its attempt, so the next one begins afresh."""

from collections.abc import Awaitable, Callable
from functools import partial

import orjson

from turnwire import v1 as pb
from turnwire_server.live.attempt import Attempt
from turnwire_server.session.changes.calls import skip_call
from turnwire_server.session.record_pb2 import Plan, Record
from turnwire_server.session.state import Run, SessionState, agent_name
from turnwire_server.session.transaction import Transaction
from turnwire_server.tools.source import Answered, Delivery, Source, text_answer
from turnwire_server.util.errors import Refused, StoreUnavailable

MAX_HAND_OFFS = 5

PlanHandOff = Callable[[str, Run, SessionState, str], Awaitable[Plan]]
"""Takes a tenant, a run, its session's state and the other agent's name."""


class HandOffs(Source):
    """The source for `hand_off`. The tool is exclusive, so no other call is under way."""

    def __init__(self, plan: PlanHandOff) -> None:
        self._plan = plan

    async def execute(self, delivery: Delivery) -> Answered:
        attempt = delivery.attempt
        arguments = orjson.loads(delivery.call.arguments_json)
        name = arguments["agent"]
        if len(attempt.run.info.hand_offs) >= MAX_HAND_OFFS:
            problem = f"this run has had its {MAX_HAND_OFFS} hand-offs. Answer the user yourself"
        elif isinstance(plan := await self._planned(attempt, name), Plan):
            answer = text_answer(
                f"Handed off. You are now the agent {name}: go on, by your own instructions and tools."
            )
            return answer._replace(then=partial(_hand_off, plan, arguments.get("note", "")))
        else:
            problem = plan
        return text_answer(f"Not handed off: {problem}.", is_error=True)

    async def follow(self, attempt: Attempt, name: str) -> None:
        """Gives a run that was planned before an earlier run's hand-off to the agent that has the conversation."""
        if isinstance(plan := await self._planned(attempt, name), Plan):
            if not plan.replaces_skills:  # It has had the conversation since before this run.
                plan.skills[:] = sorted({*plan.skills, *attempt.state.skills})
            attempt.stage(partial(_hand_off, plan, ""))
        else:
            attempt.stage(partial(Transaction.warn, message=f"the agent {name!r} cannot take this run: {plan}"))

    async def _planned(self, attempt: Attempt, name: str) -> Plan | str:
        """The other agent's plan, or why it has none."""
        try:
            return await self._plan(attempt.tenant, attempt.run, attempt.state, name)
        except StoreUnavailable:
            raise
        except Refused as refusal:
            return str(refusal)


def agent_to_follow(state: SessionState, run: Run) -> str:
    """The agent that has the conversation, if a run that has yet to take a step was planned for another."""
    asked = run.plan.asked.name or (run.plan.agent.name if run.plan.scheduling_call_id else "")
    if run.receipt.steps or run.info.hand_offs or run.traits.is_child or not asked:
        return ""
    holder = state.handed_to.get(agent_name(asked), asked)
    return holder if run.plan.agent.name not in (holder, agent_name(holder)) else ""


def _hand_off(plan: Plan, note: str, tx: Transaction) -> None:
    for call in tx.run.open_calls():
        skip_call(tx, call, "the conversation was handed off first")
    handed_off = pb.HandedOff(
        from_agent=tx.run.plan.agent.name, to_agent=plan.agent.name, to_version=plan.agent_version, note=note
    )
    tx.add(pb.Event(handed_off=handed_off), Record(plan=plan))
    for message in plan.warnings:
        tx.warn(message)
    if sorted(plan.skills) != tx.state.skills:
        tx.add(pb.Event(skills_changed=pb.SkillsChanged(names=sorted(plan.skills))))
